"""Waits until a local cluster can take jobs, and says which process is at fault if it cannot."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import nats.errors

from refab import Client
from refab_common.bus.connection import connect
from refab_common.contracts.base import Request
from refab_common.contracts.pools import ListPools
from refab_common.contracts.requests.accelerator import ListImages
from refab_common.contracts.requests.inventory import ListNodes
from refab_common.contracts.requests.monitor import GetPeaks
from refab_common.contracts.requests.scheduler import CountJobs
from refab_common.errors import RefabError, Unreachable
from refab_common.settings import RuntimeSettings
from refab_common.subjects import REQUESTS
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.supervision.control import describe
from refab_ops.local_cluster.supervision.process_records import WORKERS, ProcessSpec, log_tail

Probe = Callable[[], object]
"""Returns a truthy value once its process is ready. Until then it may also raise a RefabError."""


def probes_for(plan: list[ProcessSpec], bus: RuntimeSettings, client: Client) -> dict[str, Probe]:
    """Services are asked over the bus, because a failure seen through the gateway would not show whose it is."""

    def node_is_ready(name: str) -> bool:
        return any(f"worker:{node.name}" == name and node.state == "ready" for node in client.nodes())

    return {
        "nats": partial(_answers, bus, None),
        "scheduler": partial(_answers, bus, CountJobs()),
        "inventory": partial(_answers, bus, ListNodes()),
        "monitor": partial(_answers, bus, GetPeaks()),
        "accelerator": lambda: _answers(bus, ListImages()) and _answers(bus, ListPools()),
        "gateway": client.status,
        **{spec.name: partial(node_is_ready, spec.name) for spec in plan if spec.stage == WORKERS},
    }


def wait_until_ready(home: HomePaths, probes: dict[str, Probe], timeout: float) -> None:
    """Waits for each probe in turn. Each is named after its process. A crash loop ends the wait early."""
    deadline = time.monotonic() + timeout
    restarts_before = {process.name: process.restarts for process in describe(home)}
    for name, probe in probes.items():
        while problem := _problem(probe):
            for process in describe(home):
                # On a busy machine each failure can be so slow that the supervisor never backs off, so count them.
                looping = process.restarts - restarts_before.get(process.name, 0) >= 2
                if looping or (process.name, process.state) == ("supervisor", "dead"):
                    cause = f"{process.name} {process.last_error}"
                    raise RefabError(f"the cluster is not ready: {cause}\nIts log is {process.log}")
            if time.monotonic() > deadline:
                cause = f"{name} {problem}\n{log_tail(home.log(name))}"
                raise RefabError(f"the cluster is not ready after {timeout:g} s: {cause}\nIts log is {home.log(name)}")
            time.sleep(0.1)


def _problem(probe: Probe) -> str | None:
    try:
        return None if probe() else "has not reported"
    except RefabError as error:
        return f"does not answer: {error}"


def _answers(settings: RuntimeSettings, query: Request[Any] | None) -> bool:
    """Without a query, it only connects. The shared `ask` is not used, because importing it would slow `refab up`."""

    async def ask() -> bool:
        bus = await connect(settings, "refab up")
        try:
            if query is None:
                return True
            reply = await bus.request(f"{REQUESTS}.{query.service}.{query.type}", query.model_dump_json().encode(), 2)
            return not reply.data.startswith(b'{"error":')
        finally:
            await bus.close()

    try:
        return asyncio.run(ask())
    except (nats.errors.Error, OSError) as error:
        raise Unreachable(str(error)) from None
