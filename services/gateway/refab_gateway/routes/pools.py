"""Pools of pilots."""

import secrets
from contextlib import suppress

from fastapi import APIRouter, Request, Response

from refab_common.contracts.api.pools import NewPool
from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.pools import (
    AddPool,
    ChangePool,
    CheckPool,
    ListPools,
    PoolView,
)
from refab_common.contracts.requests.scheduler import Explanation, GetJob
from refab_common.errors import Unreachable
from refab_gateway.auth.callers import Caller, caller_of
from refab_gateway.auth.privacy import shown_pools
from refab_gateway.backend import Backend, backend_of
from refab_gateway.http.io import parse, read_object, reply

router = APIRouter()


async def pools_if_known(backend: Backend) -> tuple[PoolView, ...] | None:
    """The rest of the cluster works without the provisioner."""
    with suppress(Unreachable):
        return (await backend.ask(ListPools(), retry_timeout=0)).pools
    return None


async def with_pools(backend: Backend, caller: Caller, why: Explanation) -> Explanation:
    """The scheduler knows only of the workers that are there, not of those that a pool is trying to get."""
    if why.state != "pending" or (not why.nodes and why.code != "node-not-ready"):
        return why
    with suppress(Unreachable):
        job = await backend.ask(GetJob(job=why.id))
        query = ListPools(suiting=Shape.of(job.spec, job.owner, job.namespace))
        found = shown_pools(caller, (await backend.ask(query, retry_timeout=0)).pools) or ()
        if notes := {pool.name: _note(pool) for pool in found if pool.state not in ("ended", "removing")}:
            advice = "`refab pools list` shows the pools that could run it"
            return why.model_copy(update={"pools": notes, "advice": advice})
    return why


def _note(pool: PoolView) -> Reason:
    if not pool.reason:
        counts = f"{pool.workers.active} active, {pool.workers.queued} queued, at most {pool.spec.cap}"
        return Reason(code="ready", message=f"workers: {counts}")
    if pool.state == "stopped":
        return Reason(code="stopped", message=f"stopped until `refab pools resume {pool.name}`: {pool.reason.message}")
    return pool.reason


@router.get("/pools")
async def pools(request: Request) -> Response:
    found = await backend_of(request).ask(ListPools())
    return reply(found.model_copy(update={"pools": shown_pools(caller_of(request), found.pools)}))


@router.post("/pools")
async def add_pool(request: Request) -> Response:
    backend, new = backend_of(request), parse(NewPool, await read_object(request))
    await backend.ask(CheckPool(pool=new.pool))
    return reply(await backend.ask(AddPool(pool=new.pool, key=new.key or secrets.token_hex(8))))


@router.post("/pools/{name:path}/{action}")
async def change_pool(request: Request, name: str, action: str) -> Response:
    command = parse(ChangePool, {"name": name, "action": action})
    return reply(await backend_of(request).ask(command))
