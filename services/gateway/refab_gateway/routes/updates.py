"""The route that changes the options of submitted jobs."""

from typing import Annotated

from pydantic import BeforeValidator

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.requests.job_filters import JobFilter
from refab_common.contracts.requests.updates import Updated, UpdateJobs
from refab_common.errors import BadInput
from refab_common.job_options.updatable import UPDATABLE_FIELDS, why_not_updatable
from refab_gateway.admission.commands import review_and_update
from refab_gateway.http.inputs import RouteInput, fields_of
from refab_gateway.http.routing import RouteGroup
from refab_gateway.queries.jobs import get_job
from refab_gateway.queries.matching_jobs import narrow_filter
from refab_gateway.routes.parameters import CurrentBackend, CurrentCaller, JobId

group = RouteGroup("Jobs")


def _check_updatable(changes: object) -> object:
    for name in changes if isinstance(changes, dict) else ():
        if name in JobSpec.model_fields and name not in UPDATABLE_FIELDS:
            raise BadInput(why_not_updatable(name))
    return changes


ChangesInput = Annotated[SpecChanges, BeforeValidator(_check_updatable)]
_FILLED_IN = ("job", "user", "by_operator", "workflow_jobs", "filter", "namespaces")


@fields_of(UpdateJobs, without=(*_FILLED_IN, "admission_notes", "reviewed_options"))
class UpdateJobsInput(RouteInput):
    """The new values of fields of the job's spec."""

    ignored_keys = ()

    changes: ChangesInput
    """The fields of the job's spec to change, with their new values."""


@group.post("/jobs/{id}/update", role="user")
async def update(id: JobId, body: UpdateJobsInput, backend: CurrentBackend, caller: CurrentCaller) -> Updated:
    """Change the options of a job, an array or a workflow's jobs.

    `changes` has new values for fields of the spec, such as `{"time_limit": 7200}`. A running job can get only a new
    `time_limit` or `name`. The reply's `groups` say what has changed for which jobs, and a refused update changes
    nothing. Only the job's owner or an operator may ask. A `key` makes the request safe to send again.
    """
    job = await get_job(backend, id)
    caller.check_may_change(job)
    caller.check_may_submit(job.namespace)
    command = UpdateJobs(**dict(body), job=job.id, user=caller.name, by_operator=caller.is_operator)
    return await review_and_update(backend, caller, job, command)


class UpdateMatchingInput(JobFilter, UpdateJobsInput):
    """Which jobs to update, and their new values. `name` is the name that they have now."""


@group.post("/jobs/update", role="user")
async def update_matching(body: UpdateMatchingInput, backend: CurrentBackend, caller: CurrentCaller) -> Updated:
    """Change the options of the jobs that match a filter.

    The filter is that of `/jobs/cancel`. If any of the jobs cannot be updated, none is.
    """
    fields = dict(body)
    given = JobFilter(**{name: fields.pop(name) for name in JobFilter.model_fields})
    if (filter := await narrow_filter(backend, caller, given)) is None:
        return Updated(id=given.job or "", jobs=0)
    command = UpdateJobs(
        **fields,
        job=given.job or "",
        filter=filter,
        namespaces=None if caller.is_operator else caller.user.namespaces,
        user=caller.name,
        by_operator=caller.is_operator,
    )
    return await review_and_update(backend, caller, filter, command)
