"""The interface of the archive of finished jobs. The core writes rows to it and forgets them; only queries read it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from pydantic import TypeAdapter

from refab_common.contracts.jobs import State
from refab_common.contracts.requests.scheduler import ListJobs
from refab_scheduler.domain.model.jobs import AttemptRecord, JobRecord, Submission

REVIVED = 2.0**62
"""The end time in the row of a submission that was rescued. The rows of its rescued jobs have the state `pending`."""

submission_json = TypeAdapter(Submission)
job_json = TypeAdapter(JobRecord)
attempt_json = TypeAdapter(AttemptRecord)


class ArchivedJob(NamedTuple):
    submission: int
    position: int
    """The job's index in its array."""
    state: State
    record: JobRecord


class Archive(Protocol):
    def submissions(self, query: ListJobs, first: int) -> list[Submission]:
        """The finished submissions from the id `first` on that match the query, in order and up to its limit."""

    def by_ids(self, ids: Sequence[int]) -> list[Submission]:
        """Those of the submissions that have finished and not expired, in no particular order."""

    def by_slurm_id(self, slurm_id: int) -> list[Submission]:
        """The one finished array, if there is any, whose first Slurm id is the last at or below this one."""

    def jobs(self, ids: Sequence[int], after: tuple[int, int], state: State | None, limit: int) -> list[ArchivedJob]:
        """The finished jobs of the submissions, in order, from the one that follows `after` (submission, index)."""

    def totals(self, ids: Sequence[int]) -> dict[int, tuple[int, int, int]]:
        """For the submissions that `by_ids` would return: how many jobs succeeded, failed and were cancelled."""

    def earlier_attempts(self, submission: int, position: int, numbers: range) -> list[AttemptRecord]:
        """The attempts with these numbers, which must all have left the job's record. The job need not have ended."""
