"""Cuts jobs and attempts into pages that fit one message, and joins pages of unfinished and of finished jobs."""

from collections.abc import Iterable

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.jobs import Attempt, Job, parse_job_id
from refab_common.contracts.requests.scheduler import AttemptPage, CompactJobPage, JobPage
from refab_common.indexes import MAX_INDEX
from refab_common.submission.job_size import fitted, json_bytes, with_short_reason

LEAST_ROOM_BYTES = 64 * 1024
"""The room for other jobs after a very large first one. Together they still fit in a message."""


def position(job_id: str) -> tuple[int, int]:
    """A key that sorts ids. The id of a whole submission comes after the ids of its jobs."""
    number, index = parse_job_id(job_id)
    return number, MAX_INDEX if index is None else index


def fill_page(jobs: Iterable[Job], limit: int, next: str | None, compact: bool = False) -> JobPage:
    """`next` is where the following page begins if all the jobs fit on this one. The first job always fits."""
    kind = CompactJobPage if compact else JobPage
    page: list[Job] = []
    room = 0
    for job in jobs:
        if not page:
            page.append(fitted(job))
            room = max(PACKED_BYTES - json_bytes(page[0]), LEAST_ROOM_BYTES)
            continue
        is_array_omitted = compact and job.repeats_spec_of(page[-1])
        room -= json_bytes(job, exclude={"spec": {"array"}} if is_array_omitted else None)
        if len(page) == limit or room < 0:
            return kind(jobs=tuple(page), next=page[-1].id)
        page.append(job)
    return kind(jobs=tuple(page), next=next)


def fill_attempt_page(attempts: Iterable[Attempt], total: int) -> AttemptPage:
    """`total` is how many attempts the job has had."""
    page: list[Attempt] = []
    size = 0
    for attempt in attempts:
        page.append(with_short_reason(attempt) if json_bytes(attempt) > PACKED_BYTES else attempt)
        size += json_bytes(page[-1])
        if size > PACKED_BYTES:
            break
    return AttemptPage(attempts=tuple(page), next=page[-1].number if page and page[-1].number < total else None)


def merge_pages(live: JobPage, finished: JobPage, limit: int, newest_first: bool = False) -> JobPage:
    """`live` has the unfinished jobs. A job that ended between the two reads is on both, and `live` wins."""
    if not (live.jobs or live.next):
        return finished
    if not (finished.jobs or finished.next):
        return live
    jobs = list({job.id: job for job in (*finished.jobs, *live.jobs)}.values())
    jobs.sort(key=lambda job: position(job.id), reverse=newest_first)
    # Each page is complete only up to its `next`, so the result ends where the first of them does.
    ends = sorted(filter(None, (live.next, finished.next)), key=position, reverse=newest_first)
    if ends:
        end = position(ends[0])
        jobs = [job for job in jobs if (position(job.id) >= end if newest_first else position(job.id) <= end)]
    return fill_page(jobs, limit, ends[0] if ends else None, compact=isinstance(live, CompactJobPage))
