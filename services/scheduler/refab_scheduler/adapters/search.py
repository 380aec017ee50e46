"""The search for jobs, from the newest backwards. No step can run meanwhile, so one query covers a bounded stretch."""

import heapq

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.jobs import Job
from refab_common.contracts.requests.scheduler import JobPage, ListJobs
from refab_common.contracts.watching import SearchJobs
from refab_scheduler.adapters.archive import SqlArchive
from refab_scheduler.domain.core import SchedulerCore
from refab_scheduler.domain.queries.views import Views, matches

STRETCH = 50_000


def search(core: SchedulerCore, archive: SqlArchive, query: SearchJobs) -> JobPage:
    views, text = Views(core, archive), query.text.lower()
    filters = ListJobs(state=query.state, user=query.user, namespace=query.namespace, limit=query.limit + 1)
    end = min(query.before or 2**62, core.store.counters.submission + 1)
    end = core.store.last_id_up_to(end - 1) + 1
    stretch = range(max(1, end - STRETCH), end)
    live = (
        submission
        for submission in core.store.submissions.values()
        if submission.id in stretch
        and text in submission.name.lower()
        and matches(submission, filters)
        and (query.state is None or views.counts(submission)[query.state])
    )
    found = heapq.nlargest(filters.limit, (*live, *archive.newest(filters, query.text, stretch)), lambda one: one.id)
    jobs: list[Job] = []
    size = 0
    for submission in found:
        job = views.job_of(submission)
        size += len(job.model_dump_json())
        if jobs and (len(jobs) == query.limit or size > PACKED_BYTES):
            return JobPage(jobs=tuple(jobs), next=jobs[-1].id)
        jobs.append(job)
    return JobPage(jobs=tuple(jobs), next=str(stretch.start) if stretch.start > 1 else None)
