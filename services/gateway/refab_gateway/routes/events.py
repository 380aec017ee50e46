"""The event streams, and the events that services have set aside."""

import asyncio
import re
from functools import partial

from fastapi import APIRouter, Request, Response

from refab_common.contracts.api.replies import SetAside
from refab_common.contracts.catalogue import event_types, is_sample
from refab_common.contracts.jobs import job_id, parse_job_id
from refab_common.contracts.requests.runtime import BadEvents, ListSetAside, ResolveSetAside
from refab_common.errors import BadInput, Unreachable
from refab_gateway.auth.callers import caller_of
from refab_gateway.backend import backend_of
from refab_gateway.events.reader import EventQuery, send_events, split_wait
from refab_gateway.http.io import JSON_LINES, Streamed, parse, query_of, read_object, reply
from refab_gateway.routes.cluster import all_nodes

SERVICES = ("scheduler", "inventory", "accelerator", "monitor", "workflow", "provisioner")

router = APIRouter()


@router.get("/events")
async def events(request: Request) -> Response:
    query = parse(EventQuery, query_of(request) | {"type": request.query_params.getlist("type")})
    return Streamed(partial(send_events, backend_of(request), caller_of(request), query), JSON_LINES)


@router.get("/jobs/{id}/story")
async def story(request: Request, id: str) -> Response:
    types = [kind for kind in event_types() if not is_sample(kind)]
    query = parse(EventQuery, query_of(request) | {"job": job_id(*parse_job_id(id)), "type": types, "told": True})
    return Streamed(partial(send_events, backend_of(request), caller_of(request), query), JSON_LINES)


@router.get("/jobs/{id}/waited")
async def waited(request: Request, id: str) -> Response:
    return reply(await split_wait(backend_of(request), caller_of(request), job_id(*parse_job_id(id))))


@router.get("/set-aside")
async def list_set_aside(request: Request, service: str = "") -> Response:
    backend = backend_of(request)
    if service:
        found = await backend.ask(ListSetAside(), service=_checked(service))
        return reply(SetAside(events={service: found.events}))

    async def ask(name: str) -> BadEvents | None:
        try:
            return await backend.ask(ListSetAside(), service=name, retry_timeout=0)
        except Unreachable:
            return None

    nodes = (await all_nodes(backend)).nodes
    names = [*SERVICES, *(f"worker:{node.name}" for node in nodes if node.state != "stopped")]
    answers = dict(zip(names, await asyncio.gather(*map(ask, names)), strict=True))
    return reply(
        SetAside(
            events={name: answer.events for name, answer in answers.items() if answer},
            unreachable=tuple(name for name, answer in answers.items() if not answer),
        )
    )


@router.post("/set-aside")
async def resolve_set_aside(request: Request, service: str = "") -> Response:
    command = parse(ResolveSetAside, await read_object(request))
    return reply(await backend_of(request).ask(command, service=_checked(service)))


def _checked(service: str) -> str:
    if service not in SERVICES and not re.fullmatch(r"worker:[A-Za-z0-9_.+-]{1,128}", service):
        raise BadInput(f"{service!r} is not a service; use {', '.join(SERVICES)} or worker:NODE")
    return service
