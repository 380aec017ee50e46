"""The archive of finished jobs in SQL. The core writes the rows and forgets them, so its memory does not grow.

A job's `position` is its index in its array, and `body` is the whole record as JSON. A submission that is being rescued
has the end time `REVIVED`, and its rescued jobs have the state `pending`, so that queries skip those rows.
The table `earlier_attempts` has the attempts that no longer fit in a job's record, whether or not that job has ended.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Double,
    Index,
    Integer,
    MetaData,
    Select,
    Table,
    Text,
    bindparam,
    event,
    false,
    or_,
    select,
    tuple_,
)

from refab_common.contracts.jobs import State
from refab_common.contracts.requests.scheduler import ListJobs
from refab_scheduler.adapters.archive_sql import create_newest_view_and_checks
from refab_scheduler.domain.jobs.archive import REVIVED, ArchivedJob, attempt_json, job_json, submission_json
from refab_scheduler.domain.model.jobs import AttemptRecord, Submission

metadata = MetaData()

# This table has a row id, unlike `jobs`. Without one, SQLite gives each row over 1 KB a page of its own.
submissions = Table(
    "submissions",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    Column("owner", Text, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("submitted_at", Double, nullable=False),
    Column("ended_at", Double, nullable=False, index=True),
    Column("succeeded", BigInteger, nullable=False),
    Column("failed", BigInteger, nullable=False),
    Column("cancelled", BigInteger, nullable=False),
    Column("body", Text, nullable=False),
    Column("first_slurm_id", BigInteger),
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

earlier_attempts = Table(
    "earlier_attempts",
    metadata,
    Column("submission", BigInteger, primary_key=True, autoincrement=False),
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("body", Text, nullable=False),
    sqlite_with_rowid=False,
)

Index("submissions_searched", *(column for column in submissions.c if column.name not in ("body", "first_slurm_id")))
_is_array = submissions.c.first_slurm_id.is_not(None)
Index("arrays_by_slurm_id", submissions.c.first_slurm_id, sqlite_where=_is_array, postgresql_where=_is_array)
Index("jobs_by_state", jobs.c.submission, jobs.c.state, jobs.c.position)
event.listen(metadata, "after_create", lambda _, connection, **options: create_newest_view_and_checks(connection))

EXPIRED = -1.0
"""The end time of a submission whose rows are being deleted."""

IDS_PER_QUERY = 10_000
_is_finished = (submissions.c.ended_at != EXPIRED) & (submissions.c.ended_at != REVIVED)
_bodies = select(submissions.c.body).where(_is_finished)
_bodies_by_id = _bodies.where(submissions.c.id.in_(bindparam("ids", expanding=True)))

_totals = select(*submissions.c["id", "succeeded", "failed", "cancelled"]).where(_is_finished)
_totals_by_id = _totals.where(submissions.c.id.in_(bindparam("ids", expanding=True)))


class SqlArchive:
    """The `Archive` that the service reads, within one transaction of its database."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def submissions(self, query: ListJobs, first: int) -> list[Submission]:
        return self._with_ids(_matching(query).where(submissions.c.id >= first).order_by(submissions.c.id))

    def newest(self, query: ListJobs, text: str, among: range) -> list[Submission]:
        """The newest submissions with ids in the range that match the query and have the text in their name."""
        ids = _matching(query).where(submissions.c.id.between(among.start, among.stop - 1))
        ids = ids.where(submissions.c.name.icontains(text, autoescape=True)) if text else ids
        return self._with_ids(ids.order_by(submissions.c.id.desc()))

    def _with_ids(self, ids: Select[int]) -> list[Submission]:
        return sorted(self.by_ids(self._connection.scalars(ids).all()), key=lambda submission: submission.id)

    def by_ids(self, ids: Sequence[int]) -> list[Submission]:
        return [submission_json.validate_json(row.body) for row in self._rows_by_id(_bodies_by_id, ids)]

    def by_slurm_id(self, slurm_id: int) -> list[Submission]:
        first = submissions.c.first_slurm_id
        return self._with_ids(select(submissions.c.id).where(first <= slurm_id).order_by(first.desc()).limit(1))

    def totals(self, ids: Sequence[int]) -> dict[int, tuple[int, int, int]]:
        return {row.id: (row.succeeded, row.failed, row.cancelled) for row in self._rows_by_id(_totals_by_id, ids)}

    def _rows_by_id(self, query: Select[Any], ids: Sequence[int]) -> Iterator[Any]:
        for start in range(0, len(ids), IDS_PER_QUERY):
            yield from self._connection.execute(query, {"ids": ids[start : start + IDS_PER_QUERY]})

    def earlier_attempts(self, submission: int, position: int, numbers: range) -> list[AttemptRecord]:
        columns = earlier_attempts.c
        of_job = select(columns.body).where(columns.submission == submission, columns.position == position)
        page = of_job.where(columns.number >= numbers.start, columns.number < numbers.stop).order_by(columns.number)
        return [attempt_json.validate_json(body) for body in self._connection.scalars(page)]

    def jobs(self, ids: Sequence[int], after: tuple[int, int], state: State | None, limit: int) -> list[ArchivedJob]:
        if state == "pending":  # Such rows are those of rescued jobs, which the core has again.
            return []
        key = (jobs.c.submission, jobs.c.position)
        found: list[ArchivedJob] = []
        later = [number for number in ids if number > after[0]]
        # There are two queries, because comparing both columns at once makes SQLite read an array from its start.
        rest_of_first = jobs.c.submission.in_({after[0]}.intersection(ids)) & (jobs.c.position > after[1])
        for part in (rest_of_first, jobs.c.submission.in_(later)):
            wanted = jobs.c.state == state if state else jobs.c.state != "pending"
            page = select(jobs).where(part, wanted).order_by(*key).limit(limit - len(found))
            if state:  # SQLite turns to the index by state only if that alone gives the answer.
                page = select(jobs).where(tuple_(*key).in_(page.with_only_columns(*key).correlate(None))).order_by(*key)
            for row in self._connection.execute(page):
                found.append(ArchivedJob(row.submission, row.position, row.state, job_json.validate_json(row.body)))
            if not later or len(found) == limit:
                break
        return found


def _matching(query: ListJobs) -> Select[int]:
    """Selects only the ids, so that the index has the whole answer and no body is read."""
    columns = submissions.c
    ids = select(columns.id).where(_is_finished).limit(query.limit)
    if query.states:
        ids = ids.where(or_(false(), *(columns[state] > 0 for state in query.states if state in columns)))
    wanted = {"owner": query.user, "namespace": query.namespace, "name": query.name}
    ids = ids.where(*(columns[name] == value for name, value in wanted.items() if value is not None))
    if query.active_since is not None:
        ids = ids.where(columns.ended_at >= query.active_since)
    return ids if query.since is None else ids.where(columns.submitted_at >= query.since)
