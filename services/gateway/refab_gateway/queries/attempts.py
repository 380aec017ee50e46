"""Fetches the attempts that a job lacks. The scheduler describes a job with only its latest attempts."""

from collections.abc import AsyncIterator

from refab_common.contracts.jobs import Attempt, Job
from refab_common.contracts.requests.scheduler import JobPage, ListAttempts
from refab_common.errors import NotFound
from refab_gateway.backend import Backend

MOST_ATTEMPTS = 5000
"""The most attempts of one job in a reply. A list of jobs also ends its page once it has fetched this many."""


async def attempts_from(backend: Backend, job: Job, first: int = 1) -> AsyncIterator[Attempt]:
    """Yields the job's attempts from the number `first` on, and fetches each page only when it is needed."""
    after: int | None = first - 1
    while after is not None and after < job.earlier_attempts:
        limit = min(1000, job.earlier_attempts - after)
        page = await backend.ask(ListAttempts(job=job.current_job or job.id, after=after, limit=limit))
        for attempt in page.attempts:
            yield attempt
        after = page.next
    for attempt in job.attempts:
        if attempt.number >= first:
            yield attempt


async def with_attempts(backend: Backend, job: Job, most: int | None = None) -> Job:
    """Returns the job with all of its attempts, or with the latest `most` of them."""
    first = max(1, job.attempt_count - most + 1) if most else 1
    if first > job.earlier_attempts:
        return job.with_latest(most) if most else job
    return job.with_earlier([attempt async for attempt in attempts_from(backend, job, first)])


async def page_with_attempts(backend: Backend, page: JobPage, most: int) -> JobPage:
    """Applies `with_attempts` to the page's jobs. The page ends early if that makes it large."""
    jobs: list[Job] = []
    fetched = 0
    for job in page.jobs:
        if fetched >= MOST_ATTEMPTS:
            return JobPage(jobs=tuple(jobs), next=jobs[-1].id)
        try:
            jobs.append(await with_attempts(backend, job, most))
        except NotFound:  # The job has expired since the page was read.
            continue
        fetched += max(0, len(jobs[-1].attempts) - len(job.attempts))
    return JobPage(jobs=tuple(jobs), next=page.next)
