"""Waiting until a local cluster can take jobs."""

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
from refab_ops.local_cluster.control import describe
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.process_records import Part, log_tail

Probe = Callable[[], object]
"""Returns a truthy value once its part is ready. Until then it may also raise a RefabError."""


def probes_for(parts: list[Part], bus: RuntimeSettings, client: Client) -> dict[str, Probe]:
    """Services are asked directly, since a failure seen through the gateway would not say whose it is."""
    queries: list[Request[Any]] = [CountJobs(), ListNodes(), GetPeaks()]

    def node_is_ready(name: str) -> bool:
        return any(node.name == name and node.state == "ready" for node in client.nodes())

    return {
        "nats": partial(_answers, bus, None),
        **{query.service: partial(_answers, bus, query) for query in queries},
        "accelerator": lambda: all(_answers(bus, query) for query in (ListImages(), ListPools())),
        "gateway": client.status,
        **{
            part.name: partial(node_is_ready, part.name.removeprefix("worker:"))
            for part in parts
            if part.name.startswith("worker:")
        },
    }


def wait_until_ready(home: HomePaths, probes: dict[str, Probe], timeout: float) -> None:
    """Pass the probes, named after their parts, in order. A crash loop ends the wait early."""
    deadline = time.monotonic() + timeout
    earlier = {process.name: process.restarts for process in describe(home)}
    for name, probe in probes.items():
        while problem := _problem(probe):
            for process in describe(home):
                # Counted here: on a busy machine, a part can take too long over each failure ever to back off.
                looping = process.restarts - earlier.get(process.name, 0) >= 2
                if looping or (process.name, process.state) == ("supervisor", "dead"):
                    raise RefabError(
                        f"the cluster is not ready: {process.name} {process.last_error}\nIts log is {process.log}"
                    )
            if time.monotonic() > deadline:
                log = home.log(name)
                raise RefabError(
                    f"the cluster is not ready after {timeout:g} s: {name} {problem}\n{log_tail(log)}\nIts log is {log}"
                )
            time.sleep(0.1)


def _problem(probe: Probe) -> str | None:
    try:
        return None if probe() else "has not reported"
    except RefabError as error:
        return f"does not answer: {error}"


def _answers(settings: RuntimeSettings, query: Request[Any] | None) -> bool:
    # The runtime's own `ask` would bring in FastStream and SQLAlchemy, which doubles this command's start-up.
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
