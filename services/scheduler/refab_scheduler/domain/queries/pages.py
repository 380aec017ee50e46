"""Cuts lists of jobs into pages that fit one message, and joins a page of unfinished jobs with one of finished jobs."""

from collections.abc import Iterable

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.jobs import Job, parse_job_id
from refab_common.contracts.requests.scheduler import JobPage
from refab_common.indexes import MAX_INDEX


def position(job_id: str) -> tuple[int, int]:
    """A key that sorts ids. The id of a whole submission comes after the ids of its jobs."""
    number, index = parse_job_id(job_id)
    return number, MAX_INDEX if index is None else index


def fill_page(jobs: Iterable[Job], limit: int, next: str | None) -> JobPage:
    """`next` is where the following page begins if all the jobs fit on this one."""
    page: list[Job] = []
    size = 0
    for job in jobs:
        size += len(job.model_dump_json())
        if page and (len(page) == limit or size > PACKED_BYTES):
            return JobPage(jobs=tuple(page), next=page[-1].id)
        page.append(job)
    return JobPage(jobs=tuple(page), next=next)


def merge_pages(live: JobPage, finished: JobPage, limit: int, newest_first: bool = False) -> JobPage:
    """`live` has the unfinished jobs. A submission that ended between the two reads is on both, and `live` wins."""
    if not (live.jobs or live.next):
        return finished
    numbers = {position(job.id)[0] for job in live.jobs}
    jobs = [*live.jobs, *(job for job in finished.jobs if position(job.id)[0] not in numbers)]
    jobs.sort(key=lambda job: position(job.id), reverse=newest_first)
    # Each page is complete only up to its `next`, so the result ends where the first of them does.
    ends = sorted(filter(None, (live.next, finished.next)), key=position, reverse=newest_first)
    if ends:
        end = position(ends[0])
        jobs = [job for job in jobs if (position(job.id) >= end if newest_first else position(job.id) <= end)]
    return fill_page(jobs, limit, ends[0] if ends else None)
