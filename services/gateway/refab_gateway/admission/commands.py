"""Sends the scheduler submissions, updates and rescues that the admission webhook has reviewed.

A client repeats a request whose reply it has missed. The webhook might now answer differently, and the user would then
hear of a refusal or an amendment that is not true of their job. So a known key gets the scheduler's earlier reply.
"""

from itertools import takewhile

from refab_common.contracts.jobs import Job
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.requests.admission import FindEarlierReplies
from refab_common.contracts.requests.job_filters import JobFilter
from refab_common.contracts.requests.scheduler import Changed, SubmitJob, Submitted, SubmittedBatch
from refab_common.contracts.requests.updates import Updated, UpdateJobs
from refab_common.errors import Refused
from refab_gateway.admission.reviews import NewJob, review_changes, review_new_jobs
from refab_gateway.auth.callers import Caller
from refab_gateway.backend import Backend
from refab_gateway.queries import job_changes
from refab_gateway.queries.job_updates import update_jobs
from refab_gateway.queries.jobs import get_job, is_workflow_or_node


async def review_and_submit(backend: Backend, caller: Caller, command: SubmitJob) -> Submitted:
    if backend.admission:
        if earlier := await _submitted_earlier(backend, caller, [command]):
            return earlier[0]
        (command,) = await _reviewed(backend, caller, [command])
    return await job_changes.submit_job(backend, command)


async def review_and_submit_batch(backend: Backend, caller: Caller, commands: list[SubmitJob]) -> SubmittedBatch:
    """If the webhook refuses one of the jobs, none is submitted that was not submitted before."""
    if not backend.admission:
        return await job_changes.submit_jobs(backend, commands)
    earlier = await _submitted_earlier(backend, caller, commands)
    try:
        reviewed = await _reviewed(backend, caller, commands[len(earlier) :])
    except Refused as refusal:
        if earlier:
            return SubmittedBatch.cut_short(earlier, refusal)
        raise
    batch = await job_changes.submit_jobs(backend, reviewed)
    return batch.model_copy(update={"accepted": (*earlier, *batch.accepted)})


async def review_and_update(backend: Backend, caller: Caller, target: Job | JobFilter, command: UpdateJobs) -> Updated:
    if backend.admission:
        # The update of a workflow has a second step, which an earlier try may not have reached.
        if command.key and (isinstance(target, JobFilter) or not is_workflow_or_node(target)):
            earlier = await backend.ask(
                FindEarlierReplies(user=caller.name, keys=(command.key,), update_of=command.job)
            )
            if command.key in earlier.updated:
                return earlier.updated[command.key]
        reviewed = await review_changes(backend, caller, "update", target, command.changes)
        command = command.model_copy(update=reviewed._asdict())
    return await (backend.ask(command) if isinstance(target, JobFilter) else update_jobs(backend, target, command))


async def review_and_rescue(backend: Backend, caller: Caller, id: str, changes: SpecChanges | None) -> Changed:
    if not backend.admission:
        return await job_changes.rescue_jobs(backend, id, changes, caller.name)
    reviewed = await review_changes(backend, caller, "rescue", await get_job(backend, id), changes)
    rescued = await job_changes.rescue_jobs(backend, id, reviewed.changes, caller.name, reviewed.reviewed_options)
    return rescued.model_copy(update={"warnings": reviewed.admission_notes + rescued.warnings})


async def _submitted_earlier(backend: Backend, caller: Caller, commands: list[SubmitJob]) -> list[Submitted]:
    """Returns the replies to as many of the first commands as the scheduler has accepted already."""
    keys = tuple(command.key for command in commands)
    known = (await backend.ask(FindEarlierReplies(user=caller.name, keys=keys))).submitted
    return [known[key] for key in takewhile(known.__contains__, keys)]


async def _reviewed(backend: Backend, caller: Caller, commands: list[SubmitJob]) -> list[SubmitJob]:
    specs = await review_new_jobs(backend, caller, [NewJob(one.spec, one.owner, one.namespace) for one in commands])
    return [command.model_copy(update={"spec": spec}) for command, spec in zip(commands, specs, strict=True)]
