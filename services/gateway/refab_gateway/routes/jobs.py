"""Submitting jobs, asking about them and changing them."""

import os
from functools import partial

from fastapi import APIRouter, Request, Response

from refab_common.contracts.jobs import job_id, parse_job_id
from refab_common.contracts.requests.scheduler import AwaitJobs, ChangeJob, ExplainJob, GetJob, ListJobs, SubmitJob
from refab_common.errors import NotFound
from refab_gateway.auth.callers import caller_of
from refab_gateway.auth.privacy import shown_explanation, shown_jobs
from refab_gateway.backend import backend_of
from refab_gateway.filestore.environments import store_environment
from refab_gateway.http.io import BYTES, JSON_LINES, Streamed, parse, query_of, read_object, reply
from refab_gateway.images.choice import check_image_path, with_image
from refab_gateway.queries import workflows
from refab_gateway.queries.logs import LogQuery, send_logs
from refab_gateway.queries.usage import with_usage
from refab_gateway.routes.pools import with_pools

router = APIRouter()


@router.post("/jobs")
async def submit(request: Request) -> Response:
    backend, caller, fields = backend_of(request), caller_of(request), await read_object(request)
    own = caller.stamp(fields)
    digest = await store_environment(backend.files, fields.get("environment"))
    key = fields.get("key") or os.urandom(16).hex()
    image = fields["spec"].pop("image", None) if isinstance(fields.get("spec"), dict) else None
    command = parse(SubmitJob, fields | own | {"environment": digest, "key": key})
    await backend.holdings.check_inputs(caller, command.spec)
    check_image_path(backend, command.spec, image)
    if image is not None:
        spec = await with_image(backend, caller, command.spec, image, waits=bool(command.spec.after))
        command = command.model_copy(update={"spec": spec})
    return reply(await (workflows.submit_dependent(backend, command) if command.spec.after else backend.ask(command)))


@router.post("/jobs/wait")
async def wait(request: Request) -> Response:
    query = parse(AwaitJobs, await read_object(request))
    return reply(await backend_of(request).ask(query))


@router.get("/jobs")
async def list_jobs(request: Request) -> Response:
    backend = backend_of(request)
    page = await backend.ask(parse(ListJobs, query_of(request)))
    return reply(page.model_copy(update={"jobs": shown_jobs(caller_of(request), await with_usage(backend, page.jobs))}))


@router.get("/jobs/{id}")
async def get_job(request: Request, id: str) -> Response:
    backend = backend_of(request)
    found = await with_usage(backend, [await backend.ask(GetJob(job=_checked(id)))])
    return reply(*shown_jobs(caller_of(request), found))


@router.get("/jobs/{id}/why")
async def why(request: Request, id: str) -> Response:
    backend, caller = backend_of(request), caller_of(request)
    why = await with_pools(backend, caller, await backend.ask(ExplainJob(job=_checked(id))))
    return reply(why if caller.is_operator else shown_explanation(caller, await backend.ask(GetJob(job=why.id)), why))


@router.get("/jobs/{id}/logs")
async def logs(request: Request, id: str) -> Response:
    query = parse(LogQuery, query_of(request))
    send = partial(send_logs, backend_of(request), caller_of(request), _checked(id), query)
    return Streamed(send, JSON_LINES if query.pieces else BYTES)


@router.post("/jobs/{id}/{action}")
async def change(request: Request, id: str, action: str) -> Response:
    backend, caller = backend_of(request), caller_of(request)
    if action not in ("cancel", "hold", "release", "rescue"):
        raise NotFound(f"{action!r} is not an action; use cancel, hold, release or rescue")
    if not caller.is_operator:
        check = caller.check_rescuing if action == "rescue" else caller.check_changing
        check(await backend.ask(GetJob(job=_checked(id))))
    if action == "rescue":
        return reply(await workflows.rescue_jobs(backend, _checked(id)))
    given = await read_object(request) if request.headers.get("content-length", "0") != "0" else {}
    command = parse(ChangeJob, given | {"job": _checked(id), "action": action, "user": caller.name})
    return reply(await workflows.change(backend, command))


def _checked(id: str) -> str:
    return job_id(*parse_job_id(id))
