"""Requests about jobs whose id turns out to be that of a workflow, or of a node.

The scheduler is always asked first, so plain jobs never wait for the workflow service.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from refab_common.contracts.base import Model, Request
from refab_common.contracts.jobs import Job, State, job_id, parse_job_id
from refab_common.contracts.requests.scheduler import (
    AwaitJobs,
    Changed,
    ChangeJob,
    ExplainJob,
    Explanation,
    FindRescuable,
    GetJob,
    JobPage,
    ListJobs,
    Progress,
    SubmitJob,
    Submitted,
)
from refab_common.contracts.workflows import AwaitWorkflows, ChangeWorkflow, Describe, Described, ListMembers
from refab_common.errors import NoRecord, NotFound, Refused
from refab_gateway.queries.usage import with_usage

if TYPE_CHECKING:
    from refab_gateway.backend import Backend

ENDED = ("succeeded", "failed", "cancelled")
SUBMIT_TRIES = 5


async def answer(backend: "Backend", request: Request[Any], refusal: NoRecord) -> Model:
    unknown = NotFound(str(refusal))
    if isinstance(request, AwaitJobs):
        return await _wait(backend, request, unknown)
    if not (isinstance(request, GetJob | ExplainJob | ListJobs) and request.job):
        raise unknown
    if isinstance(request, ListJobs):
        return await _list(backend, request, request.job, unknown)
    described = await describe(backend, request.job, unknown)
    return await (_job if isinstance(request, GetJob) else _why)(backend, described)


async def describe(backend: "Backend", id: str, unknown: NotFound) -> Described:
    try:
        return await backend.ask(Describe(id=id))
    except NotFound as error:
        raise (error if "has no node" in str(error) else unknown) from None


async def _job(backend: "Backend", described: Described) -> Job:
    if not described.current:
        return described.job
    try:
        (latest,) = await with_usage(backend, [await backend.ask(GetJob(job=described.current))])
    except NotFound:  # A workflow can outlast the records of its jobs.
        return described.job
    kept = {"attempts", "exit_code", "peak_memory_bytes", "spec", "namespace"}
    return described.job.model_copy(update={name: getattr(latest, name) for name in kept})


async def _why(backend: "Backend", described: Described) -> Explanation:
    why = described.why
    if not described.current or why.code not in ("queued", "job-held", "running"):
        return why
    own = await backend.ask(ExplainJob(job=described.current))
    return own.model_copy(update={"id": why.id, "message": f"job {own.id}: {own.message}"})


async def _wait(backend: "Backend", query: AwaitJobs, unknown: NotFound) -> Progress:
    found = await backend.ask(AwaitWorkflows(ids=query.jobs, patience=query.patience))
    if len(found.others) == len(query.jobs):
        raise unknown
    if not found.others:
        return Progress(jobs=found.jobs, settled=found.settled)
    rest = await backend.ask(AwaitJobs(jobs=found.others))
    jobs = {state: count + rest.jobs[state] for state, count in found.jobs.items()}
    return Progress(jobs=jobs, settled=found.settled and rest.settled)


async def _list(backend: "Backend", query: ListJobs, id: str, unknown: NotFound) -> JobPage:
    """The jobs of each node's latest try, and then the nodes that have none."""
    number, index = parse_job_id(query.after or "0")
    is_node = number == parse_job_id(id)[0]
    after = query.after if is_node else str(number - (index is not None))
    if not query.after:
        await describe(backend, id, unknown)
    members = await backend.ask(ListMembers(id=id, after=after, limit=query.limit))
    if members.jobs:
        among = {"job": None, "among": tuple(map(int, members.jobs)), "limit": query.limit}
        page = await backend.ask(query.model_copy(update=among))
        return JobPage(jobs=page.jobs, next=page.next or members.jobs[-1])
    wanted = {"state": query.state, "owner": query.user, "namespace": query.namespace, "name": query.name}
    jobs = tuple(
        job
        for job in members.unstarted
        if all(value in (None, getattr(job, field)) for field, value in wanted.items())
        and job.submitted_at >= (query.since or 0)
    )
    return JobPage(jobs=() if query.tried else jobs, next=members.unstarted[-1].id if members.more else None)


def stands_for_nodes(job: Job) -> bool:
    return job.workflow == job.id.partition(".")[0]


async def submissions_of(backend: "Backend", id: str, first: str, follow: bool) -> AsyncIterator[str]:
    """Every job or array that the workflow or node has had, from the one that `first` is in."""
    after = str(parse_job_id(first)[0] - 1) if first else None
    while True:
        members = await backend.ask(ListMembers(id=id, after=after, earlier=True, patience=2 * follow))
        for after in members.jobs:
            yield after
        if not (members.jobs or (follow and not members.settled)):
            return


async def change(backend: "Backend", command: ChangeJob) -> Changed:
    try:
        return await backend.ask(command)
    except Refused:
        if not stands_for_nodes(job := await backend.ask(GetJob(job=command.job))):
            raise
    if job.id == job.workflow:
        return await backend.ask(ChangeWorkflow(id=job.id, action=command.action, user=command.user, key=command.key))
    if current := (await backend.ask(Describe(id=job.id))).current:
        try:  # Also for a node that has ended, which a cancel that is now repeated may have done.
            return Changed(id=job.id, jobs=(await backend.ask(command.model_copy(update={"job": current}))).jobs)
        except Refused:
            if job.state not in ENDED:
                raise
    raise Refused(f"the node {job.id} has no job under way; `refab {command.action} {job.workflow}` is for them all")


async def _endings(backend: "Backend", conditions: tuple[str, ...], known: dict[str, State]) -> dict[str, State]:
    """`known` answers for the jobs whose records have expired."""
    ended: dict[str, State] = {}
    for target in (condition.partition(":")[2] for condition in conditions):
        try:
            job = await backend.ask(GetJob(job=target))
        except NotFound as error:
            if target not in known:
                raise NotFound(f"cannot wait for job {target}: {error}") from None
            ended[target] = known[target]
            continue
        if stands_for_nodes(job) and job.id != job.workflow:
            raise Refused(f"a job cannot wait for the node {job.id}; wait for its job, or for workflow {job.workflow}")
        if job.state in ENDED:
            ended[job.id] = job.state
    return ended


async def submit_dependent(backend: "Backend", command: SubmitJob) -> Submitted:
    """Between the look and the command, a job may end. A new workflow may also not be known to the scheduler yet."""
    tries = 0
    while True:
        ended = await _endings(backend, command.spec.after, {})
        try:
            return await backend.ask(command.model_copy(update={"ended": ended}))
        except Refused:
            if (tries := tries + 1) == SUBMIT_TRIES:
                raise
        await asyncio.sleep(0.02 * tries)


async def rescue_jobs(backend: "Backend", id: str) -> Changed:
    count, after = 0, -1
    while True:
        command = await backend.ask(FindRescuable(job=id, after=after))
        ended = await _endings(backend, command.after, command.ended)
        rescued = await backend.ask(command.model_copy(update={"ended": ended}))
        count += rescued.jobs
        if not rescued.is_stale and command.last is None:
            break
        after = after if rescued.is_stale or command.last is None else command.last
    if not count:
        raise Refused(f"job {id} has nothing that failed or was cancelled; `refab release` lets a held job run")
    return Changed(id=job_id(*parse_job_id(id)), jobs=count)
