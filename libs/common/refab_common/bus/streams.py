"""The JetStream streams, and connections that end rather than reconnect.

A bus that comes back may have lost messages. So all work on streams runs inside a session, which begins by checking
what the bus has, and the next connection gets a new session.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from nats.aio.client import Client
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from refab_common.bus.connection import BUS_ERRORS, connect
from refab_common.compat import StrictTaskGroup, cancellably
from refab_common.settings import RuntimeSettings
from refab_common.subjects import EVENTS, LIVE, OUTPUT, USAGE
from refab_common.system.retry import keep_trying
from refab_common.units import GIB

CONTROL_STREAM, USAGE_STREAM, OUTPUT_STREAM = "REFAB_EVENTS", "REFAB_USAGE", "REFAB_OUTPUT"
BUS_TIMEOUT, CLUSTER_TIMEOUT = 10.0, 3.0
"""While the servers of a cluster elect a leader they drop requests in silence, so there it pays to ask again soon."""


@dataclass
class Session:
    client: Client
    is_clustered: bool

    @property
    def timeout(self) -> float:
        return CLUSTER_TIMEOUT if self.is_clustered else BUS_TIMEOUT

    @cached_property
    def jetstream(self) -> JetStreamContext:
        return self.client.jetstream(timeout=self.timeout)

    async def message(self, stream: str, **which: Any) -> api.RawStreamMsg | None:
        try:
            # A search through a long stream can be slow on any bus.
            return await self.client.jetstream(timeout=BUS_TIMEOUT).get_msg(stream, **which)
        except NotFoundError:
            return None


def _streams(settings: RuntimeSettings) -> list[api.StreamConfig]:
    live = api.RePublish(src=f"{EVENTS}.>", dest=f"{LIVE}.>")
    queue = api.RetentionPolicy.WORK_QUEUE
    return [
        api.StreamConfig(
            name=CONTROL_STREAM, subjects=[f"{EVENTS}.>"], max_age=settings.event_retention, republish=live
        ),
        api.StreamConfig(name=USAGE_STREAM, subjects=[f"{USAGE}.>"], max_age=86400, max_bytes=GIB // 4),
        # Workers keep output until the monitor has synced it, so the stream need not.
        api.StreamConfig(
            name=OUTPUT_STREAM, subjects=[f"{OUTPUT}.>"], max_age=120, max_bytes=GIB // 4, retention=queue
        ),
    ]


async def _declare(jetstream: JetStreamContext, settings: RuntimeSettings) -> None:
    for config in _streams(settings):
        try:
            await jetstream.stream_info(config.name or "")
        except NotFoundError:
            # A worker could have the server's own replies sent to the subjects that purge.
            await jetstream.add_stream(config, num_replicas=settings.stream_replicas, deny_purge=True, deny_delete=True)


async def _await_streams(jetstream: JetStreamContext) -> None:
    """A worker may not make them. The services do, in this order."""
    async with asyncio.timeout(BUS_TIMEOUT):
        while True:
            with suppress(NotFoundError):
                await jetstream.stream_info(OUTPUT_STREAM)
                return
            await asyncio.sleep(0.05)


@asynccontextmanager
async def open_session(settings: RuntimeSettings, name: str) -> AsyncIterator[Session]:
    """The body is cancelled when the connection ends, and a bus error is raised in an exception group."""
    closed = asyncio.Event()

    async def on_close() -> None:
        closed.set()

    async def fail_once_closed() -> NoReturn:
        await closed.wait()
        raise ConnectionError("the connection was closed")

    client = await connect(settings, name, ping_interval=10, closed_cb=on_close)
    try:
        async with StrictTaskGroup() as tasks:
            watcher = tasks.create_task(fail_once_closed())
            session = Session(client, is_clustered=len(settings.nats_urls) > 1)
            is_limited = name.startswith("worker:") and settings.nats_credentials
            await (_await_streams(session.jetstream) if is_limited else _declare(session.jetstream, settings))
            yield session
            watcher.cancel()
    finally:
        with suppress(*BUS_ERRORS, OSError):
            await asyncio.wait_for(client.close(), 1)


async def keep_sessions(
    settings: RuntimeSettings, name: str, *session_tasks: Callable[[Session], Coroutine[Any, Any, None]]
) -> None:
    """Run the duties side by side, and all of them afresh whenever the bus fails one."""

    async def one_session() -> None:
        async with open_session(settings, name) as session, StrictTaskGroup() as tasks:
            for duty in session_tasks:
                tasks.create_task(duty(session))

    async for attempt in keep_trying("the bus", BUS_ERRORS):
        with attempt:
            await cancellably(one_session())
