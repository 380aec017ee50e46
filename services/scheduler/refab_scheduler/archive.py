"""Finished jobs. The core writes them once and forgets them, so its memory does not grow with history."""

from collections.abc import Sequence

from sqlalchemy import BigInteger, Column, Connection, Double, MetaData, Table, Text, bindparam, select, tuple_

from refab_common.contracts.jobs import State
from refab_common.contracts.requests import ListJobs
from refab_scheduler.domain.book import submission_json, tried_json
from refab_scheduler.domain.records import Submission
from refab_scheduler.domain.views import Ended

metadata = MetaData()

submissions = Table(
    "submissions",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("owner", Text, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("submitted_at", Double, nullable=False),
    Column("ended_at", Double, nullable=False, index=True),
    Column("succeeded", BigInteger, nullable=False),
    Column("failed", BigInteger, nullable=False),
    Column("cancelled", BigInteger, nullable=False),
    Column("body", Text, nullable=False),
    sqlite_with_rowid=False,
)

jobs = Table(
    "jobs",
    metadata,
    Column("submission", BigInteger, primary_key=True, autoincrement=False),
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("state", Text, nullable=False),
    Column("body", Text, nullable=False),
    sqlite_with_rowid=False,
)

EXPIRED = -1.0
"""The end time of a submission whose rows are being deleted."""

IDS_PER_QUERY = 10_000
_bodies = select(submissions.c.body).where(submissions.c.ended_at != EXPIRED)
_named = _bodies.where(submissions.c.id.in_(bindparam("ids", expanding=True)))


class SqlArchive:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def submissions(self, query: ListJobs, first: int) -> list[Submission]:
        columns = submissions.c
        page = _bodies.where(columns.id >= first).order_by(columns.id).limit(query.limit)
        if query.state is not None:
            if query.state not in columns:
                return []
            page = page.where(columns[query.state] > 0)
        for column, wanted in (
            (columns.owner, query.user),
            (columns.namespace, query.namespace),
            (columns.name, query.name),
        ):
            if wanted is not None:
                page = page.where(column == wanted)
        if query.since is not None:
            page = page.where(columns.submitted_at >= query.since)
        return [submission_json.validate_json(body) for body in self._connection.scalars(page)]

    def named(self, ids: Sequence[int]) -> list[Submission]:
        parts = (ids[start : start + IDS_PER_QUERY] for start in range(0, len(ids), IDS_PER_QUERY))
        bodies = (body for part in parts for body in self._connection.scalars(_named, {"ids": part}))
        return [submission_json.validate_json(body) for body in bodies]

    def jobs(self, ids: Sequence[int], after: tuple[int, int], state: State | None, limit: int) -> list[Ended]:
        key = (jobs.c.submission, jobs.c.position)
        page = select(jobs).where(jobs.c.submission.in_(ids), tuple_(*key) > after).order_by(*key).limit(limit)
        rows = self._connection.execute(page.where(jobs.c.state == state) if state else page)
        return [Ended(row.submission, row.position, row.state, tried_json.validate_json(row.body)) for row in rows]
