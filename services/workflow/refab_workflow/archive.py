"""The table of finished workflows that have left the core, so that its memory does not grow with history."""

import json
from collections.abc import Collection

from sqlalchemy import BigInteger, Column, Connection, Double, Integer, MetaData, Table, Text, delete, select

from refab_common.contracts.workflows import WorkflowView
from refab_workflow.domain.core import WorkflowCore, WorkflowSettings
from refab_workflow.domain.graph import WorkflowGraph

IDS_PER_QUERY = 10_000

metadata = MetaData()

ended = Table(
    "ended_workflows",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("ended_at", Double, nullable=False, index=True),
    Column("summary", Text, nullable=False),  # The `WorkflowView` that lists show, as JSON.
    Column("records", Text, nullable=False),  # All that the core stored about it, as JSON.
)


def present(connection: Connection, ids: Collection[int]) -> list[str]:
    """Those of the ids that are in the archive."""
    listed = list(ids)
    parts = (listed[start : start + IDS_PER_QUERY] for start in range(0, len(listed), IDS_PER_QUERY))
    return [str(id) for part in parts for id in connection.scalars(select(ended.c.id).where(ended.c.id.in_(part)))]


def records_of(connection: Connection, id: str) -> str | None:
    return connection.scalars(select(ended.c.records).where(ended.c.id == int(id))).first()


def rebuilt(id: str, records: str) -> WorkflowGraph:
    """Builds an archived workflow's graph by loading its records into a temporary core."""
    core = WorkflowCore(WorkflowSettings())
    core.restore(json.loads(records))
    graph = core.graphs[id]
    core.restore({})  # The core refers to itself, so it would keep the graph alive until a garbage collection.
    return graph


def summaries(connection: Connection, after: int, limit: int) -> list[WorkflowView]:
    page = select(ended.c.summary).where(ended.c.id > after).order_by(ended.c.id).limit(limit)
    return [WorkflowView.model_validate_json(summary) for summary in connection.scalars(page)]


def expire(connection: Connection, before: float) -> None:
    connection.execute(delete(ended).where(ended.c.ended_at < before))
