"""The routes that ask about jobs and change them."""

from functools import partial
from typing import Annotated, Any, Literal, get_args

from fastapi import Body, Path, Query, Request, Response
from pydantic import BeforeValidator, Field

from refab_common.contracts import watching
from refab_common.contracts.api.replies import Wait
from refab_common.contracts.catalogue import event_types, is_sample
from refab_common.contracts.jobs import Job
from refab_common.contracts.requests.queue import ListQueue, QueuePage
from refab_common.contracts.requests.scheduler import (
    AttemptPage,
    AwaitJobs,
    Changed,
    ChangeJob,
    CompactJobPage,
    Explanation,
    JobPage,
    ListAttempts,
    ListJobs,
    Progress,
)
from refab_common.errors import BadInput, NotFound
from refab_gateway.admission.commands import review_and_rescue
from refab_gateway.auth.callers import Caller
from refab_gateway.auth.privacy import visible_explanation, visible_jobs, visible_queue
from refab_gateway.backend import Backend
from refab_gateway.events.export import EventQuery, send_events
from refab_gateway.events.wait_breakdown import break_down_wait, with_conditions_as_held
from refab_gateway.http.disconnects import ending_on_disconnect
from refab_gateway.http.first_release import readable_by_client
from refab_gateway.http.inputs import QueryTime, RouteInput, fields_of
from refab_gateway.http.io import BYTES, JSON_LINES, StreamedResponse, read_json_object
from refab_gateway.http.routing import RouteGroup
from refab_gateway.queries import job_changes, jobs
from refab_gateway.queries.attempts import MOST_ATTEMPTS, page_with_attempts, with_attempts
from refab_gateway.queries.cluster import with_pools
from refab_gateway.queries.failures import with_failures
from refab_gateway.queries.job_ids import normal_job_id
from refab_gateway.queries.logs import LogQuery, SeveralLogsQuery, send_logs
from refab_gateway.routes.parameters import (
    CurrentBackend,
    CurrentCaller,
    FromQuery,
    JobId,
)
from refab_gateway.routes.updates import ChangesInput

group = RouteGroup("Jobs")


class MaxAttemptsInput(RouteInput):
    """How many of a job's latest attempts to include. The job's `earlier_attempts` says how many are left out."""

    max_attempts: int = Field(default=MOST_ATTEMPTS, ge=1, le=MOST_ATTEMPTS)
    """How many of each job's latest attempts to include."""


# `among` is only for the gateway, which uses it to list a workflow's jobs by their ids.
@fields_of(ListJobs, without=("among",))
class ListJobsInput(MaxAttemptsInput):
    """Which jobs to list. With `fold`, an array is one entry."""

    ignored_keys = ()

    since: QueryTime | None = None
    """Leaves out the jobs that were submitted before this time, in RFC 3339 or in seconds since 1970."""
    active_since: QueryTime | None = None


@group.get("/jobs", role="viewer", response_model=JobPage)
async def list_jobs(
    query: FromQuery[ListJobsInput], backend: CurrentBackend, caller: CurrentCaller, request: Request
) -> Response:
    """List jobs, the oldest first.

    Pass the reply's `next` as `after` until it is null. With `compact`, only the first job of each array on a page has
    `spec.array`, which keeps the page small if that is a long list of indexes. `active_since` leaves out the jobs and
    whole arrays that had ended before that time.
    """
    wanted = ListJobs(**dict(query))
    if wanted.job:
        wanted = wanted.model_copy(update={"job": await normal_job_id(backend, wanted.job)})
    page = await jobs.list_jobs(backend, wanted)
    page = await _as_shown(backend, caller, request, page, query.max_attempts)
    kind = CompactJobPage if dict(query)["compact"] else JobPage
    return Response(kind(jobs=page.jobs, next=page.next).model_dump_json(), media_type="application/json")


@fields_of(ListQueue)
class ListQueueInput(RouteInput):
    """Which unfinished jobs to list."""


@group.get("/queue", role="viewer")
async def list_queue(query: FromQuery[ListQueueInput], backend: CurrentBackend, caller: CurrentCaller) -> QueuePage:
    """List unfinished jobs in the order in which they will start.

    Running jobs come first, and deferred and held ones last. The jobs of an array that are in the same situation are
    one entry. Pass the reply's `next` as `after` until it is null.
    """
    return visible_queue(caller, await backend.ask(ListQueue(**dict(query))))


@fields_of(watching.SearchJobs)
class SearchJobs(MaxAttemptsInput):
    """Which jobs and arrays to find."""


@group.get("/search", role="viewer")
async def search(
    query: FromQuery[SearchJobs], backend: CurrentBackend, caller: CurrentCaller, request: Request
) -> JobPage:
    """Search for jobs, the newest first.

    Pass the reply's `next` as `before` for more.
    """
    page = await jobs.search_jobs(backend, watching.SearchJobs(**dict(query)))
    return await _as_shown(backend, caller, request, page, query.max_attempts)


async def _as_shown(backend: Backend, caller: Caller, request: Request, page: JobPage, max_attempts: int) -> JobPage:
    page = await page_with_attempts(backend, page, max_attempts)
    visible = visible_jobs(caller, await jobs.with_usage(backend, page.jobs))
    return JobPage(jobs=readable_by_client(request, visible), next=page.next)


@group.post("/jobs/wait", role="viewer")
async def wait(query: AwaitJobs, backend: CurrentBackend, request: Request) -> Progress:
    """Wait until jobs have ended or are held.

    The reply comes after at most `patience` seconds, which may be up to 50. Ask again until `settled` is true.
    With `until_change`, it also comes as soon as one of the jobs changes.
    """
    ids = tuple([await normal_job_id(backend, id) for id in query.jobs])
    async with ending_on_disconnect(request):
        return await jobs.await_jobs(backend, query.model_copy(update={"jobs": ids}))


@group.get("/jobs/{id}", role="viewer")
async def get_job(
    id: JobId,
    backend: CurrentBackend,
    caller: CurrentCaller,
    request: Request,
    max_attempts: Annotated[
        int, Query(ge=1, le=MOST_ATTEMPTS, description="How many of its latest attempts to include.")
    ] = MOST_ATTEMPTS,
) -> Job:
    """Describe one job, array or workflow.

    It has its latest `max_attempts` attempts, at most 5,000, and `earlier_attempts` counts those that are left out.
    """
    job = await with_attempts(backend, await jobs.get_job(backend, id), max_attempts)
    return readable_by_client(request, visible_jobs(caller, await jobs.with_usage(backend, [job])))[0]


@fields_of(ListAttempts, without=("job",))
class ListAttemptsInput(RouteInput):
    """Which of a job's attempts to list."""


@group.get("/jobs/{id}/attempts", role="viewer")
async def list_attempts(
    id: JobId, query: FromQuery[ListAttemptsInput], backend: CurrentBackend, caller: CurrentCaller
) -> AttemptPage:
    """List a job's attempts, the oldest first.

    The page begins after the attempt with the number `after`. Pass the reply's `next` as `after` until it is null.
    """
    job = await jobs.get_job(backend, id)
    if not job.attempt_count:
        return AttemptPage(attempts=())
    page = await backend.ask(ListAttempts(**dict(query), job=job.current_job or job.id))
    job = job.model_copy(update={"id": job.current_job or job.id, "attempts": page.attempts})
    (shown,) = visible_jobs(caller, await jobs.with_usage(backend, [job]))
    return AttemptPage(attempts=shown.attempts, next=page.next)


@group.get("/jobs/{id}/why", role="viewer")
async def why(
    id: JobId,
    backend: CurrentBackend,
    caller: CurrentCaller,
    failures: Annotated[bool, Query(description="Whether to group the failed jobs by their cause.")] = True,
) -> Explanation:
    """Explain why a job waits, is held or has failed.

    The reply's `failures` groups the first 5,000 failed jobs by their cause and their last line of stderr. With
    `failures=false` that work is left out.
    """
    explanation = await with_pools(backend, caller, await jobs.explain_job(backend, id))
    if caller.is_operator and not failures:
        return explanation
    job = await jobs.get_job(backend, explanation.id)
    explanation = visible_explanation(caller, job, explanation)
    return await with_failures(backend, caller, job, explanation) if failures else explanation


@group.get("/jobs/{id}/waited", role="viewer")
async def waited(
    id: JobId,
    backend: CurrentBackend,
    caller: CurrentCaller,
    conditions: Annotated[bool, Query(description="Gives each start condition a cause of its own.")] = False,
) -> Wait:
    """Break a job's wait down by cause.

    Each part is `{cause, seconds, detail}`. The status is 409 for an array or for a job that has not started, and 500
    if its events take over 10 seconds to read. With `conditions=true`, each start condition has a cause of its own,
    such as `dependency` or `throttle`. Otherwise they count as `held`.
    """
    wait = await break_down_wait(backend, caller, id)
    return wait if conditions else with_conditions_as_held(wait)


@fields_of(EventQuery, without=("job", "type", "told", "mark_live"))
class EventQueryInput(RouteInput):
    """Which of a job's events to send."""


@group.get("/jobs/{id}/story", role="viewer", media_types=(JSON_LINES,))
async def story(
    id: JobId, query: FromQuery[EventQueryInput], backend: CurrentBackend, caller: CurrentCaller
) -> Response:
    """Stream a job's events, each with a `text` that says it in words.

    The samples of its usage are left out.
    """
    types = frozenset(kind for kind in event_types() if not is_sample(kind))
    # `told` asks for each event's `text`.
    of_job = EventQuery(**dict(query), job=id, type=types, told=True)
    return StreamedResponse(partial(send_events, backend, caller, of_job), JSON_LINES)


@group.get("/jobs/{id}/logs", role="viewer", media_types=(BYTES, JSON_LINES))
async def logs(id: JobId, query: FromQuery[LogQuery], backend: CurrentBackend, caller: CurrentCaller) -> Response:
    """Stream a job's output.

    `stream` is `stdout` or `stderr`. The reply is the bare bytes, and breaks off where some are missing.
    With `pieces=true` it is JSON Lines of
    `{job, attempt, data, missing, cause, path, cursor}`, where `data` is URL-safe base64 and `cursor` resumes after the
    piece. A `cause` with no `missing` stands for a workflow's job whose record has expired.
    `state`, which can be repeated, keeps only the jobs in those states. With `label=true`, each line of the bare bytes
    begins with its job and attempt.
    """
    return StreamedResponse(partial(send_logs, backend, caller, [id], query), JSON_LINES if query.pieces else BYTES)


@group.get("/logs", role="viewer", media_types=(BYTES, JSON_LINES))
async def several_logs(query: FromQuery[SeveralLogsQuery], backend: CurrentBackend, caller: CurrentCaller) -> Response:
    """Stream the output of several jobs, one after another.

    Repeat `job` for each id. The other parameters are those of `/jobs/{id}/logs`, and `cursor` applies to the first id.
    """
    ids = list(dict.fromkeys([await normal_job_id(backend, id) for id in query.job]))
    return StreamedResponse(partial(send_logs, backend, caller, ids, query), JSON_LINES if query.pieces else BYTES)


JobAction = Literal["cancel", "hold", "release", "rescue"]


def _check_action(action: str) -> str:
    if action not in get_args(JobAction):
        raise NotFound(f"{action!r} is not an action; use cancel, hold, release, rescue, requeue or signal")
    return action


@fields_of(ChangeJob, without=("job", "action", "user"))
class ChangeJobInput(RouteInput):
    """The optional body of a change to a job. Only a rescue takes `changes`."""

    changes: ChangesInput | None = None
    """For a rescue, new options for the jobs that run again."""


async def _read_change(request: Request) -> dict[str, Any]:
    """A rescue once ignored its body, so programs may send it anything. Only its `changes` count."""
    if request.path_params["action"] != "rescue":
        return await read_json_object(request)
    try:
        return {"changes": (await read_json_object(request)).get("changes")}
    except BadInput:
        return {}


@group.post("/jobs/{id}/{action}", role="user", read_body=_read_change)
async def change(
    id: JobId,
    action: Annotated[JobAction, BeforeValidator(_check_action), Path(description="What to do with the job.")],
    body: Annotated[ChangeJobInput, Body(default_factory=ChangeJobInput)],
    backend: CurrentBackend,
    caller: CurrentCaller,
) -> Changed:
    """Cancel, hold, release or rescue a job.

    The action is `cancel`, `hold`, `release` or `rescue`, and only the job's owner or an operator may ask for it.
    The body can be left out. A `key` makes a cancel, a hold or a release safe to send again. A rescue reads only
    `changes`, which gives the jobs that run again new options, as an update does.
    With `stop`, a hold also stops running jobs and holds them, which uses up no retry.
    """
    if action == "rescue":
        if not caller.is_operator:
            caller.check_may_rescue(await jobs.get_job(backend, id))
        return await review_and_rescue(backend, caller, id, body.changes)
    if body.changes is not None:
        raise BadInput(f"a {action} takes no changes; send them to /jobs/{id}/update")
    if not caller.is_operator:
        caller.check_may_change(await jobs.get_job(backend, id))
    command = ChangeJob(**dict(body), job=id, action=action, user=caller.name)
    return await job_changes.change_job(backend, command)
