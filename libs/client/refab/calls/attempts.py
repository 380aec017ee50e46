"""Adds the client's method that lists a job's attempts, with which other methods complete the jobs that they return."""

from collections.abc import Iterator

from refab.connection import Connection, checked_id, with_query
from refab_common.contracts.jobs import Attempt, Job
from refab_common.contracts.requests.scheduler import AttemptPage
from refab_common.job_options.value_types import JobOrId

LATEST_ATTEMPTS = 10
"""How many attempts the client asks for together with a job. It fetches earlier ones in pages."""


class AttemptCalls(Connection):
    """The part of `Client` that fetches attempts in pages."""

    def attempts(self, id: JobOrId, after: int = 0) -> Iterator[Attempt]:
        """Yields the job's attempts whose numbers are above `after`, the oldest first."""
        position: int | None = after
        while position is not None:
            page = self._call(AttemptPage, with_query(f"/jobs/{checked_id(id)}/attempts", after=position, limit=1000))
            yield from page.attempts
            position = page.next

    def _get_job(self, id: JobOrId, all_attempts: bool = True) -> Job:
        job = self._call(Job, with_query(f"/jobs/{checked_id(id)}", max_attempts=LATEST_ATTEMPTS))
        return self._with_all_attempts(job) if all_attempts else job

    def _with_all_attempts(self, job: Job) -> Job:
        return job.with_earlier(self.attempts(job.current_job or job.id)) if job.earlier_attempts else job
