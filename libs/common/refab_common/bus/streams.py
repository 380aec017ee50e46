"""Declares the JetStream streams, and opens the sessions in which a process works with them.

A *session* is one connection that ends instead of reconnecting. A bus that comes back may have lost messages, so all
work on streams starts afresh in a new session, and begins by checking what the bus has.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from nats.aio.client import Client
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from refab_common.bus.connection import BUS_ERRORS, CLOSE_ERRORS, connect
from refab_common.bus.credentials import Credential
from refab_common.bus.relay import RelayClient
from refab_common.compat import StrictTaskGroup, cancellably
from refab_common.settings import RuntimeSettings
from refab_common.subjects import EVENTS, LIVE, MARKS, OUTPUT, STEPS, USAGE
from refab_common.system.retry import keep_trying
from refab_common.units import GIB

CONTROL_STREAM = "REFAB_EVENTS"
"""Holds all events but usage samples and step records. The server repeats each on a `LIVE` subject, for workers."""
USAGE_STREAM = "REFAB_USAGE"
STEP_STREAM = "REFAB_STEPS"
OUTPUT_STREAM = "REFAB_OUTPUT"
MARKS_STREAM = "REFAB_MARKS"
ALL_STREAMS = (CONTROL_STREAM, USAGE_STREAM, STEP_STREAM, OUTPUT_STREAM, MARKS_STREAM)
REPLAYED = "Filled by `refab events replay --into`"
"""The description by which a stream is known to hold only replayed events."""

BUS_TIMEOUT = 10.0
CLUSTER_TIMEOUT = 3.0
"""It is shorter because the servers of a cluster silently drop requests while they elect a leader."""


@dataclass
class Session:
    client: Client
    is_clustered: bool
    relay: RelayClient | None = None
    """Set for a worker whose credential is restricted, which must ask a service for stored messages."""

    @property
    def timeout(self) -> float:
        return CLUSTER_TIMEOUT if self.is_clustered else BUS_TIMEOUT

    @cached_property
    def jetstream(self) -> JetStreamContext:
        return self.client.jetstream(timeout=self.timeout)

    async def message(self, stream: str, **which: Any) -> api.RawStreamMsg | None:
        """Fetches one stored message, or returns None. `which` holds the options of nats-py's `get_msg`."""
        if self.relay:
            return await self.relay.message(stream, **which)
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
        api.StreamConfig(name=STEP_STREAM, subjects=[f"{STEPS}.>"], max_age=settings.event_retention),
        api.StreamConfig(name=MARKS_STREAM, subjects=[f"{MARKS}.*"], max_msgs_per_subject=1),
        # Workers keep output until the monitor has synced it, so the stream need not.
        api.StreamConfig(
            name=OUTPUT_STREAM, subjects=[f"{OUTPUT}.>"], max_age=120, max_bytes=GIB // 4, retention=queue
        ),
    ]


async def _declare(jetstream: JetStreamContext, settings: RuntimeSettings, streams: Collection[str]) -> None:
    for config in (one for one in _streams(settings) if one.name in streams):
        try:
            await jetstream.stream_info(config.name or "")
        except NotFoundError:
            # Purging is denied because a worker could name the subject that purges as the reply subject of a request.
            await jetstream.add_stream(config, num_replicas=settings.stream_replicas, deny_purge=True, deny_delete=True)


async def _await_streams(jetstream: JetStreamContext) -> None:
    """Waits for the services to create the streams, which a worker may not do. The output stream comes last."""
    async with asyncio.timeout(BUS_TIMEOUT):
        while True:
            with suppress(NotFoundError):
                await jetstream.stream_info(OUTPUT_STREAM)
                return
            await asyncio.sleep(0.05)


def _relay_for(client: Client, settings: RuntimeSettings) -> RelayClient | None:
    """The file is read after connecting. The worker may just be replacing it, and either kind may use the relay."""
    if settings.nats_credentials and (credential := Credential.read(settings.nats_credentials)).is_restricted:
        return RelayClient(client, credential.name.removeprefix("worker:"))
    return None


@asynccontextmanager
async def open_session(
    settings: RuntimeSettings, name: str, streams: Collection[str] = ALL_STREAMS
) -> AsyncIterator[Session]:
    """Connects, and makes sure that the streams exist.

    When the connection ends, the block is cancelled, and a bus error is raised within an exception group.
    """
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
            session = Session(client, is_clustered=len(settings.nats_urls) > 1, relay=_relay_for(client, settings))
            may_not_declare = name.startswith("worker:") and settings.nats_credentials
            if may_not_declare:
                await _await_streams(session.jetstream)
            else:
                await _declare(session.jetstream, settings, streams)
            yield session
            watcher.cancel()
    finally:
        with suppress(*CLOSE_ERRORS):
            await asyncio.wait_for(client.close(), 1)


async def keep_sessions(
    settings: RuntimeSettings,
    name: str,
    *session_tasks: Callable[[Session], Coroutine[Any, Any, None]],
    streams: Collection[str] = ALL_STREAMS,
) -> None:
    """Runs the tasks side by side in a session. When one fails with a bus error, all start again in a new one."""

    async def one_session() -> None:
        async with open_session(settings, name, streams) as session, StrictTaskGroup() as tasks:
            for session_task in session_tasks:
                tasks.create_task(session_task(session))

    async for attempt in keep_trying("the bus", BUS_ERRORS):
        with attempt:
            await cancellably(one_session())
