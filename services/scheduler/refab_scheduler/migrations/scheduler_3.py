"""The table of earlier attempts. Until now a job's record held all of its attempts, so long records are split."""

import json
from typing import Any

from alembic import op
from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Table,
    TableClause,
    Text,
    column,
    func,
    insert,
    inspect,
    select,
    table,
    true,
    update,
)

from refab_scheduler.adapters.archive_sql import add_earlier_attempts_to_view

revision = "scheduler_3"
down_revision = "scheduler_2"

KEPT_ATTEMPTS = 10
LONG_RECORD = 20_000
"""A record with fewer characters does no harm, and leaving it alone keeps the migration from needing much room."""


def upgrade() -> None:
    earlier_attempts = op.create_table(
        "earlier_attempts",
        Column("submission", BigInteger, primary_key=True, autoincrement=False),
        Column("position", BigInteger, primary_key=True, autoincrement=False),
        Column("number", BigInteger, primary_key=True, autoincrement=False),
        Column("body", Text, nullable=False),
        sqlite_with_rowid=False,
    )
    jobs = table("jobs", column("submission", BigInteger), column("position", BigInteger), column("body", Text))
    records = table("records", column("kind", Text), column("key", Text), column("body", Text))
    _split_records(jobs, ("submission", "position"), true(), earlier_attempts)
    if inspect(op.get_bind()).has_table("records"):  # In a new database, the runtime's tables may be created later.
        _split_records(records, ("kind", "key"), records.c.kind == "tried", earlier_attempts)
    add_earlier_attempts_to_view(op.get_bind())


def _split_records(holder: TableClause, key: tuple[str, str], is_job: ColumnElement[bool], attempts: Table) -> None:
    connection = op.get_bind()
    long_ones = select(*holder.c[key]).where(is_job, func.length(holder.c.body) > LONG_RECORD)
    for values in connection.execute(long_ones).all():
        is_this_row = [holder.c[name] == value for name, value in zip(key, values, strict=True)]
        job = json.loads(connection.execute(select(holder.c.body).where(*is_this_row)).scalar_one())
        if len(job["attempts"]) > KEPT_ATTEMPTS:
            _move_attempts(job, attempts)
            connection.execute(update(holder).where(*is_this_row).values(body=json.dumps(job)))


def _move_attempts(job: dict[str, Any], earlier_attempts: Table) -> None:
    moved = job["attempts"][:-KEPT_ATTEMPTS]
    job["attempts"] = job["attempts"][-KEPT_ATTEMPTS:]
    job["earlier_attempts"] = len(moved)
    job["earlier_checkpoint"] = next((one["checkpoint"] for one in reversed(moved) if one.get("checkpoint")), None)
    of_job = {"submission": job["submission"], "position": job["index"]}
    rows = [of_job | {"number": number, "body": json.dumps(attempt)} for number, attempt in enumerate(moved, 1)]
    op.get_bind().execute(insert(earlier_attempts), rows)
