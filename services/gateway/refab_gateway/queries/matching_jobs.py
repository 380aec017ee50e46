"""Changes all the jobs that a filter selects, within what the caller may change."""

from contextlib import suppress

from refab_common.contracts.requests.job_filters import ChangeMatchingJobs, JobFilter
from refab_common.contracts.workflows import ChangeWorkflow, Describe, ListWorkflows
from refab_common.errors import Forbidden, Refused
from refab_gateway.auth.callers import Caller
from refab_gateway.backend import Backend
from refab_gateway.queries.jobs import get_job, is_workflow_or_node


async def narrow_filter(backend: Backend, caller: Caller, filter: JobFilter) -> JobFilter | None:
    """Returns the filter for the scheduler, which selects only jobs that the caller may change.

    It is None if the filter names a workflow's node that has no job.
    """
    if not caller.is_operator:
        if filter.user not in (None, caller.name):
            raise Forbidden(f"only {filter.user} or an operator may change the jobs of {filter.user}")
        filter = filter.model_copy(update={"user": caller.name})
    if caller.job:
        filter = filter.model_copy(update={"namespace": caller.choose_namespace(filter.namespace)})
    if filter.job is None:
        return filter
    job = await get_job(backend, filter.job)
    caller.check_may_change(job)
    is_node = is_workflow_or_node(job) and job.id != job.workflow
    id = (await backend.ask(Describe(id=job.id))).current if is_node else job.id
    return filter.model_copy(update={"job": id}) if id else None


async def change_matching_jobs(backend: Backend, caller: Caller, command: ChangeMatchingJobs) -> int:
    """Returns how many jobs were changed."""
    if (filter := await narrow_filter(backend, caller, command.filter)) is None:
        return 0
    command = command.model_copy(update={"filter": filter})
    workflows = await _change_workflows(backend, command)
    command = command.model_copy(update={"except_workflows": tuple(workflows)})
    count = sum(workflows.values())
    while True:
        part = await backend.ask(command)
        count += part.jobs
        if part.next is None:
            return count
        command = command.model_copy(update={"after": part.next})


async def _change_workflows(backend: Backend, command: ChangeMatchingJobs) -> dict[str, int]:
    """Cancels, holds or releases the workflows that match as a whole, which would otherwise go on submitting jobs.

    It returns the number of unfinished nodes by the id of each. A state or an id selects only jobs that exist.
    """
    filter, action = command.filter, command.action
    changed: dict[str, int] = {}
    if filter.job or filter.state or action == "requeue" or action == "signal":
        return changed
    after: str | None = "0"
    while after:
        page = await backend.ask(ListWorkflows(after=int(after)))
        for one in page.workflows:
            if one.ended_at is None and filter.matches(one.owner, one.namespace, one.name):
                change = ChangeWorkflow(id=one.id, action=action, user=command.user, key=command.key, stop=command.stop)
                with suppress(Refused):  # It has just ended, or is not held.
                    changed[one.id] = (await backend.ask(change)).jobs
        after = page.next
    return changed
