"""Asks about the cluster's nodes and pools, and puts one question to many services."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.pools import ListPools, PoolView
from refab_common.contracts.requests.inventory import ListNodes, NodePage, NodeView
from refab_common.contracts.requests.scheduler import Explanation
from refab_common.errors import Unreachable
from refab_gateway.auth.callers import Caller
from refab_gateway.auth.privacy import visible_pools
from refab_gateway.backend import Backend
from refab_gateway.queries.jobs import get_job

SERVICES = ("scheduler", "inventory", "accelerator", "monitor", "workflow", "provisioner")
MOST_CONCURRENT_REQUESTS = 500

Answer = TypeVar("Answer")


def services_and_workers(nodes: Iterable[NodeView]) -> list[str]:
    """The names on the bus of the services, and of the workers that have not stopped."""
    return [*SERVICES, *(f"worker:{node.name}" for node in nodes if node.state != "stopped")]


async def ask_each(names: list[str], ask: Callable[[str], Awaitable[Answer]]) -> dict[str, Answer]:
    """Calls `ask` for each service or worker, a limited number at a time, and gives the answers by name."""
    limit = asyncio.Semaphore(MOST_CONCURRENT_REQUESTS)

    async def ask_within_limit(name: str) -> Answer:
        async with limit:
            return await ask(name)

    return dict(zip(names, await asyncio.gather(*map(ask_within_limit, names)), strict=True))


async def all_nodes(backend: Backend, retry_timeout: float = 2) -> NodePage:
    """Every node and device, as one page."""
    pages = [await backend.ask(ListNodes(), retry_timeout=retry_timeout)]
    while after := pages[-1].next:
        pages.append(await backend.ask(ListNodes(after=after), retry_timeout=retry_timeout))
    return NodePage(
        nodes=tuple(node for page in pages for node in page.nodes),
        devices=tuple(device for page in pages for device in page.devices),
    )


async def pools_if_known(backend: Backend, caller: Caller, suiting: Shape | None = None) -> tuple[PoolView, ...] | None:
    """Lists the pools, or with `suiting` those whose workers could run a job of that shape.

    It gives None if the provisioner does not answer, because the rest of the cluster works without it.
    """
    try:
        return visible_pools(caller, (await backend.ask(ListPools(suiting=suiting), retry_timeout=0)).pools)
    except Unreachable:
        return None


async def with_pools(backend: Backend, caller: Caller, why: Explanation) -> Explanation:
    """Adds the pools that could run a pending job. The scheduler knows only the workers that have already joined."""
    if why.state != "pending" or (not why.nodes and why.code != "node-not-ready"):
        return why
    with suppress(Unreachable):
        job = await get_job(backend, why.id)
        pools = await pools_if_known(backend, caller, Shape.of(job.spec, job.owner, job.namespace)) or ()
        if states := {pool.name: _describe(pool) for pool in pools if pool.state not in ("ended", "removing")}:
            advice = "`refab pools list` shows the pools that could run it"
            return why.model_copy(update={"pools": states, "advice": advice})
    return why


def _describe(pool: PoolView) -> Reason:
    if not pool.reason:
        counts = f"{pool.workers.active} active, {pool.workers.queued} queued, at most {pool.spec.cap}"
        return Reason(code="ready", message=f"workers: {counts}")
    if pool.state == "stopped":
        return Reason(code="stopped", message=f"stopped until `refab pools resume {pool.name}`: {pool.reason.message}")
    return pool.reason
