"""Answers questions about an id, whether it is that of a job, an array, a workflow or a workflow's node.

Jobs and workflows take their ids from one counter, so an id does not show which it is. The scheduler is asked first,
which keeps the workflow service off the path of plain jobs. It raises NoRecord for an id that it gave out but has no
job for. That id belongs to a workflow or to a job that has expired, and only then is the workflow service asked.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress

from refab_common.contracts.jobs import Job, parse_job_id
from refab_common.contracts.requests.monitor import GetPeaks, Peak
from refab_common.contracts.requests.scheduler import (
    AwaitJobs,
    ExplainJob,
    Explanation,
    GetJob,
    JobPage,
    ListJobs,
    Progress,
)
from refab_common.contracts.watching import SearchJobs
from refab_common.contracts.workflows import AwaitWorkflows, Describe, Described, ListMembers
from refab_common.errors import NoRecord, NotFound, RefabError
from refab_common.limits import LONGEST_WAIT_SECONDS
from refab_gateway.backend import Backend
from refab_gateway.queries.usage import lacks_its_peak, with_peaks

MONITOR_TIMEOUT = 1.0
_FIELDS_FROM_NODES_JOB = ("attempts", "earlier_attempts", "exit_code", "peak_memory_bytes", "spec", "namespace")
"""A workflow's node shows these fields of its `current` job, which is that of its present or last step."""


def is_workflow_or_node(job: Job) -> bool:
    """Workflow 42 and its node 42.7 are shown as jobs. The real jobs of its nodes have other numbers."""
    return job.workflow == job.id.partition(".")[0]


async def get_job(backend: Backend, id: str, retry_timeout: float = 2) -> Job:
    try:
        return await backend.ask(GetJob(job=id), retry_timeout=retry_timeout)
    except NoRecord as no_record:
        described = await _describe(backend, id, no_record)
    if not described.current:
        return described.job
    try:
        (latest,) = await with_usage(backend, [await backend.ask(GetJob(job=described.current))])
    except NotFound:  # A workflow can outlast the records of its jobs.
        return described.job
    fields = {name: getattr(latest, name) for name in _FIELDS_FROM_NODES_JOB}
    return described.job.model_copy(update=fields | {"current_job": latest.id})


async def explain_job(backend: Backend, id: str) -> Explanation:
    try:
        return await backend.ask(ExplainJob(job=id))
    except NoRecord as no_record:
        described = await _describe(backend, id, no_record)
    if described.queued_job:
        of_job = await backend.ask(ExplainJob(job=described.queued_job))
        message = f"{described.why.message}: {of_job.message}"
        return described.why.model_copy(update={"message": message, "advice": of_job.advice})
    if not described.current or described.why.code not in ("queued", "job-held", "running"):
        return described.why
    of_job = await backend.ask(ExplainJob(job=described.current))
    return of_job.model_copy(update={"id": described.why.id, "message": f"job {of_job.id}: {of_job.message}"})


async def await_jobs(backend: Backend, query: AwaitJobs) -> Progress:
    deadline = time.monotonic() + query.patience

    def seconds_left() -> float:
        return max(0, deadline - time.monotonic())

    try:
        return await backend.ask(query)
    except NoRecord:
        of_workflows = AwaitWorkflows(ids=query.jobs, patience=seconds_left(), until_change=query.until_change)
        workflows = await backend.ask(of_workflows)
        if len(workflows.others) == len(query.jobs):
            raise
    if not workflows.others:
        return Progress(jobs=workflows.jobs, settled=workflows.settled)
    patience = seconds_left() if workflows.settled else 0
    others = await backend.ask(query.model_copy(update={"jobs": workflows.others, "patience": patience}))
    counts = {state: count + others.jobs[state] for state, count in workflows.jobs.items()}
    return Progress(jobs=counts, settled=workflows.settled and others.settled)


async def list_jobs(backend: Backend, query: ListJobs) -> JobPage:
    try:
        return await backend.ask(query)
    except NoRecord as no_record:
        if not query.job:
            raise
        if not query.after:
            await _describe(backend, query.job, no_record)  # This raises unless there is such a workflow.
        return await _list_workflow_jobs(backend, query.job, query)


async def search_jobs(backend: Backend, query: SearchJobs) -> JobPage:
    """Fills one page. The scheduler searches only a part of its history for each request, so it may take several."""
    jobs: list[Job] = []
    before = query.before
    while True:
        page = await backend.ask(query.model_copy(update={"before": before, "limit": query.limit - len(jobs)}))
        jobs += page.jobs
        if page.next is None or len(jobs) == query.limit:
            return JobPage(jobs=tuple(jobs), next=page.next)
        before = int(page.next)


async def with_usage(backend: Backend, jobs: Sequence[Job]) -> tuple[Job, ...]:
    """Adds peak memory and usage to the attempts that lack them, unless the monitor is down or slow."""
    unknown = tuple((job.id, one.number) for job in jobs for one in job.attempts if lacks_its_peak(one))
    peaks: Sequence[Peak] = ()
    if unknown:
        with suppress(RefabError, TimeoutError):
            async with asyncio.timeout(MONITOR_TIMEOUT):
                peaks = (await backend.ask(GetPeaks(attempts=unknown), retry_timeout=0)).peaks
    return with_peaks(jobs, peaks)


async def submissions_of(
    backend: Backend, id: str, first: str, before_waiting: Callable[[], Awaitable[None]] | None
) -> AsyncIterator[str]:
    """The id of every job or array that a workflow or node has had, beginning with the one that holds job `first`.

    The workflow service calls them its *members*. Given `before_waiting`, this waits for more until the workflow is
    settled, and calls that function before each wait.
    """
    after = str(parse_job_id(first)[0] - 1) if first else None
    patience = 0
    while True:
        members = await backend.ask(ListMembers(id=id, after=after, earlier=True, patience=patience))
        for submission in members.jobs:
            yield submission
        if members.jobs:
            after = members.jobs[-1]
            patience = 0
        elif members.settled or not before_waiting:
            return
        else:
            await before_waiting()
            patience = LONGEST_WAIT_SECONDS


async def _describe(backend: Backend, id: str, no_record: NoRecord) -> Described:
    """If there is no such workflow either, the scheduler's error says best what became of the id."""
    try:
        return await backend.ask(Describe(id=id))
    except NotFound as error:
        if "has no node" in str(error):
            raise
        raise no_record from None


async def _list_workflow_jobs(backend: Backend, id: str, query: ListJobs) -> JobPage:
    """Lists the jobs of each node's latest try, and after them the nodes that have no job yet."""
    number, index = parse_job_id(query.after or "0")
    if number == parse_job_id(id)[0]:  # The last page ended with a node.
        after = query.after
    elif index is None:
        after = str(number)
    else:  # The last page ended within an array, which may have more jobs.
        after = str(number - 1)
    members = await backend.ask(ListMembers(id=id, after=after, limit=query.limit))
    if members.jobs:
        page = await backend.ask(query.model_copy(update={"job": None, "among": tuple(map(int, members.jobs))}))
        return JobPage(jobs=page.jobs, next=page.next or members.jobs[-1])
    nodes = tuple(node for node in members.unstarted if _matches(node, query))
    return JobPage(jobs=nodes, next=members.unstarted[-1].id if members.more else None)


def _matches(node: Job, query: ListJobs) -> bool:
    """Applies the query's filters to a node that has no job, as the scheduler applies them to jobs."""
    wanted = {"owner": query.user, "namespace": query.namespace, "name": query.name}
    has_wanted_fields = all(value in (None, getattr(node, field)) for field, value in wanted.items())
    has_wanted_state = not query.states or node.state in query.states
    # `tried` asks only for jobs that have been given to a worker.
    return has_wanted_fields and has_wanted_state and not query.tried and node.submitted_at >= (query.since or 0)
