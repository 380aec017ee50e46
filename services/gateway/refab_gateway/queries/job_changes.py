"""The commands on jobs that take several requests, because they are large or may involve a workflow."""

import asyncio

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.jobs import JobSpec, State
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.jobs.start_conditions import STARTED, arrays_awaited_by_index
from refab_common.contracts.requests.scheduler import (
    Changed,
    ChangeJob,
    FindRescuable,
    FindUnsuccessful,
    SubmitBatch,
    SubmitJob,
    Submitted,
    SubmittedBatch,
    TrackArrayFailures,
)
from refab_common.contracts.workflows import ChangeWorkflow, Describe
from refab_common.errors import BadInput, NotFound, Refused
from refab_common.indexes import Indexes
from refab_gateway.backend import Backend, refusing_unsendable
from refab_gateway.queries.jobs import get_job, is_workflow_or_node

ENDED: tuple[State, ...] = ("succeeded", "failed", "cancelled")
SUBMIT_TRIES = 5
MOST_JOBS_IN_A_REQUEST = 100
"""The scheduler handles a request in one step, during which it answers nobody else."""


async def change_job(backend: Backend, command: ChangeJob) -> Changed:
    """Cancels, holds or releases a job, an array, a whole workflow, or the current job of a workflow's node."""
    try:
        return await backend.ask(command)
    except Refused:
        job = await get_job(backend, command.job)
        if not is_workflow_or_node(job):
            raise
    if job.id == job.workflow:
        return await backend.ask(ChangeWorkflow(**command.model_dump(exclude={"job"}), id=job.id))
    if current := (await backend.ask(Describe(id=job.id))).current:
        # This is tried even if the node has ended, since the request may repeat the cancel that ended it.
        try:
            changed = await backend.ask(command.model_copy(update={"job": current}))
            return Changed(id=job.id, jobs=changed.jobs)
        except Refused:
            if job.state not in ENDED:
                raise
    raise Refused(f"the node {job.id} has no job under way; `refab {command.action} {job.workflow}` is for them all")


async def submit_job(backend: Backend, command: SubmitJob) -> Submitted:
    return await (_submit_dependent_job(backend, command) if command.spec.after else backend.ask(command))


async def submit_jobs(backend: Backend, commands: list[SubmitJob]) -> SubmittedBatch:
    """Submits the jobs in order until one is refused."""
    accepted: list[Submitted] = []
    for part in _split_into_requests(commands):
        try:
            if len(part) == 1:
                reply = SubmittedBatch(accepted=(await submit_job(backend, part[0]),))
            else:
                reply = await backend.ask(SubmitBatch.model_construct(submissions=tuple(part)))
        except (Refused, BadInput) as refusal:
            return SubmittedBatch.cut_short(accepted, refusal)
        accepted += reply.accepted
        if reply.refusal:
            return SubmittedBatch(accepted=tuple(accepted), refusal=reply.refusal)
    return SubmittedBatch(accepted=tuple(accepted))


def _split_into_requests(commands: list[SubmitJob]) -> list[list[SubmitJob]]:
    """Groups the commands so that each group fits in a message. One that waits for other jobs goes alone."""
    parts: list[list[SubmitJob]] = []
    room = 0
    for command in commands:
        with refusing_unsendable():
            size = len(command.model_dump_json().encode())
        if size > room or command.spec.after or len(parts[-1]) == MOST_JOBS_IN_A_REQUEST:
            parts.append([])
            room = 0 if command.spec.after else PACKED_BYTES
        parts[-1].append(command)
        room -= size
    return parts


async def _submit_dependent_job(backend: Backend, command: SubmitJob) -> Submitted:
    """Submits a job that waits for others, and tells the scheduler how those that have ended did so.

    The scheduler refuses the job if one of them has ended since it was looked up, or is a workflow that the scheduler
    has not heard of yet. Both conditions are brief, so the submission is tried a few times.
    """
    await _check_same_indexes(backend, command.spec)
    tries = 0
    while True:
        endings = await _endings(backend, command.spec.after, {})
        try:
            return await backend.ask(command.model_copy(update=endings))
        except Refused:
            tries += 1
            if tries == SUBMIT_TRIES:
                raise
        await asyncio.sleep(0.02 * tries)


async def rescue_jobs(
    backend: Backend, id: str, changes: SpecChanges | None, user: str, reviewed_options: SpecChanges | None = None
) -> Changed:
    """Queues the failed and cancelled jobs of a submission again. A large array is rescued a part at a time."""
    count = 0
    last_index = -1
    warnings: list[str] = []
    options = {"changes": changes, "user": user, "reviewed_options": reviewed_options} if changes else {}
    while True:
        command = await backend.ask(FindRescuable(job=id, after=last_index))
        endings = await _endings(backend, command.after, command.ended)
        rescued = await backend.ask(command.model_copy(update={**endings, **options}))
        count += rescued.jobs
        warnings += rescued.warnings
        if rescued.is_stale:  # The submission changed between the two requests, so this part is looked up again.
            continue
        if command.last is None:
            break
        last_index = command.last
    if not count:
        raise Refused(f"job {id} has nothing that failed or was cancelled; `refab release {id}` lets a held job run")
    return Changed(id=id, jobs=count, warnings=tuple(dict.fromkeys(warnings)))


async def _check_same_indexes(backend: Backend, spec: JobSpec) -> None:
    """With the condition `each:42`, the array 42 must have every index of the new one."""
    for id in arrays_awaited_by_index(spec.after):
        parent = await get_job(backend, id)
        if is_workflow_or_node(parent) or not parent.spec.array:
            raise Refused(f"job {id} is not an array, so each:{id} cannot match indexes; write {id} to wait for it")
        if missing := Indexes.parse(spec.indexes or "0") - Indexes.parse(parent.spec.indexes or "0"):
            raise Refused(f"each:{id} needs the same indexes in the array {id}, which lacks {missing!s:.200}")


async def _endings(backend: Backend, conditions: tuple[str, ...], known: dict[str, State]) -> dict[str, object]:
    """The fields of a command that tell the scheduler how the awaited jobs have ended, which it does not remember."""
    ended = await _final_states(backend, conditions, known)
    unsuccessful = {}
    for id in arrays_awaited_by_index(conditions):
        if id not in ended:
            await backend.ask(TrackArrayFailures(job=id))
        if ended.get(id) != "succeeded":
            unsuccessful[id] = (await backend.ask(FindUnsuccessful(job=id))).indexes
    return {"ended": ended, "unsuccessful": unsuccessful}


async def _final_states(backend: Backend, conditions: tuple[str, ...], known: dict[str, State]) -> dict[str, State]:
    """The state of each job in the conditions, such as `ok:42`, that has ended. `known` has those of expired jobs."""
    ended: dict[str, State] = {}
    for condition in conditions:
        id = condition.partition(":")[2]
        try:
            job = await get_job(backend, id)
        except NotFound as error:
            if id not in known:
                raise NotFound(f"cannot wait for job {id}: {error}") from None
            ended[id] = known[id]
            continue
        if is_workflow_or_node(job) and job.id != job.workflow:
            raise Refused(f"a job cannot wait for the node {job.id}; wait for its job, or for workflow {job.workflow}")
        if is_workflow_or_node(job) and condition.startswith(STARTED):
            raise Refused(f"a job cannot wait for the start of workflow {job.id}; wait for one of its jobs")
        if job.state in ENDED:
            ended[job.id] = job.state
    return ended
