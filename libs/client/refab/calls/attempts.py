"""Adds the client's method that lists a job's attempts, with which other methods complete the jobs that they return."""

from collections.abc import Iterator

from refab.connection import Connection
from refab.operations.jobs import get_attempts, get_job, with_all_attempts
from refab_common.contracts.jobs import Attempt, Job
from refab_common.job_options.value_types import JobOrId


class AttemptCalls(Connection):
    """The part of `Client` that fetches attempts in pages."""

    def attempts(self, id: JobOrId, after: int = 0) -> Iterator[Attempt]:
        """Yields the job's attempts whose numbers are above `after`, the oldest first."""
        position: int | None = after
        while position is not None:
            page = self._perform(get_attempts(id, position))
            yield from page.attempts
            position = page.next

    def _get_job(self, id: JobOrId, all_attempts: bool = True) -> Job:
        return self._perform(get_job(id, all_attempts))

    def _with_all_attempts(self, job: Job) -> Job:
        return self._perform(with_all_attempts(job))
