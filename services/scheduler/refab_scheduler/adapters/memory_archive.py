"""The archive of finished jobs for a scheduler core that runs without a database."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import islice
from operator import itemgetter
from typing import Any, TypeVar

from pydantic import TypeAdapter

from refab_common.contracts.jobs import State
from refab_common.contracts.requests.scheduler import ListJobs
from refab_common.core import stored_row
from refab_scheduler.domain.jobs.archive import REVIVED, ArchivedJob, attempt_json, job_json, submission_json
from refab_scheduler.domain.model.jobs import AttemptRecord, Submission
from refab_scheduler.domain.queries.views import ArchiveViews

Record = TypeVar("Record")


class MemoryArchive:
    """The archive of finished jobs, read from the rows that a core wrote, for simulations and replays.

    A later row replaces an earlier one with the same key. The end time `REVIVED` and the state `pending` mark
    submissions and jobs that were rescued, and so are unfinished again.
    """

    def __init__(self, rows: dict[str, list[dict[str, Any]]]) -> None:
        newest = {row["id"]: row for row in rows.get("submissions", [])}
        self._submissions = {number: row for number, row in newest.items() if row["ended_at"] != REVIVED}
        self._ids = sorted(self._submissions)
        latest = {(row["submission"], row["position"]): row for row in rows.get("jobs", [])}
        self._jobs = sorted((*at, row["state"], row) for at, row in latest.items() if row["state"] != "pending")
        attempts = rows.get("earlier_attempts", [])
        self._attempts = {(row["submission"], row["position"], row["number"]): row for row in attempts}

    def submissions(self, query: ListJobs, first: int) -> list[Submission]:
        ids = self._ids[bisect_left(self._ids, first) :]
        recent = (number for number in ids if self._submissions[number]["ended_at"] >= (query.active_since or 0))
        later = (self.by_ids([number])[0] for number in recent)
        return list(islice((one for one in later if ArchiveViews(self).matches(one, query)), query.limit))

    def by_ids(self, ids: Sequence[int]) -> list[Submission]:
        return [_body(self._submissions[number], submission_json) for number in ids if number in self._submissions]

    def by_slurm_id(self, slurm_id: int) -> list[Submission]:
        firsts = {row["first_slurm_id"]: row["id"] for row in self._submissions.values() if row["first_slurm_id"]}
        return self.by_ids([firsts[first] for first in sorted(firsts) if first <= slurm_id][-1:])

    def jobs(self, ids: Sequence[int], after: tuple[int, int], state: State | None, limit: int) -> list[ArchivedJob]:
        wanted = set(ids)
        start = bisect_right(self._jobs, max(after, (min(ids, default=0), -1)), key=itemgetter(0, 1))
        end = bisect_right(self._jobs, max(ids, default=0), key=itemgetter(0))
        rows = (self._jobs[at] for at in range(start, end))
        found = islice((row for row in rows if row[0] in wanted and state in (None, row[2])), limit)
        return [ArchivedJob(number, index, final, _body(row, job_json)) for number, index, final, row in found]

    def totals(self, ids: Sequence[int]) -> dict[int, tuple[int, int, int]]:
        rows = filter(None, map(self._submissions.get, ids))
        return {row["id"]: (row["succeeded"], row["failed"], row["cancelled"]) for row in rows}

    def earlier_attempts(self, submission: int, position: int, numbers: range) -> list[AttemptRecord]:
        """A replay lacks the attempts that had left their records before its first snapshot."""
        rows = (self._attempts.get((submission, position, number)) for number in numbers)
        return [_body(row, attempt_json) for row in rows if row]


def _body(row: dict[str, Any], adapter: TypeAdapter[Record]) -> Record:
    return adapter.validate_json(stored_row(row)["body"])
