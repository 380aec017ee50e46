"""Reads the control stream and the usage stream from the bus as one sequence, in which each event comes once.

The usage stream has the samples of jobs' memory and CPU use, and the control stream has all other events. An event's
*source* is the service or worker that published it.
"""

import asyncio
import math
import time
from collections import deque
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from typing import Any, Protocol

from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from pydantic_core import from_json

from refab_common.bus.connection import BUS_ERRORS
from refab_common.bus.streams import CONTROL_STREAM, USAGE_STREAM, open_session
from refab_common.bus.wire import Span, type_in
from refab_common.compat import cancellably
from refab_common.contracts.jobs import Job
from refab_common.errors import Unreachable
from refab_common.subjects import EVENTS, USAGE
from refab_common.system.retry import leaves
from refab_gateway.backend import Backend

FETCHED_MESSAGES = 64
QUIET_SECONDS = 5.0
"""How long a fetch waits for a message. A client that follows the events gets a blank line at this interval."""
STALLED_READER_SECONDS = 600.0
"""NATS removes a consumer that has fetched nothing for this long."""
CLOCK_SKEW_SECONDS = 60.0
"""How far the bus's clock may be from a service's."""

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What code may raise when it is given an event that lacks the expected form."""


class Sink(Protocol):
    """Takes the messages that `read_events` reads. Each is a batch of events of one type."""

    is_complete: bool = False
    """Once this is true, no more stored messages are read."""

    def add(self, message: Msg) -> None: ...

    async def flush(self, always: bool = False) -> None:
        """Called before the reader waits for the bus, and at the end."""
        return


def shortly_before(job: Job) -> float | None:
    """The time on the bus's clock from which to read, so that none of the job's events is missed."""
    return max(0, job.submitted_at - CLOCK_SKEW_SECONDS) or None


async def read_events(
    backend: Backend, since: float | None, until: float | None, sink: Sink, follow: bool = False, usage: bool = True
) -> None:
    """Gives the sink the stored messages and then, with `follow`, new ones. `usage` includes the usage stream."""
    backend.check_bus()
    streams = (CONTROL_STREAM, USAGE_STREAM) if usage else (CONTROL_STREAM,)
    try:
        async with open_session(backend.runtime, "gateway events") as session, AsyncExitStack() as opened:
            readers = [_StreamReader(session.jetstream, stream, since) for stream in streams]
            for reader in readers:
                await reader.open()
                opened.push_async_callback(reader.close)
            await _read_stored(readers, sink, until or math.inf)
            if follow and (until or math.inf) > time.time():
                await sink.flush(always=True)
                async with asyncio.TaskGroup() as tasks:
                    followers = [tasks.create_task(cancellably(_read_new(reader, sink))) for reader in readers]
                    if until:
                        await asyncio.sleep(until - time.time())
                        for follower in followers:
                            follower.cancel()
    except Exception as error:
        if all(isinstance(leaf, BUS_ERRORS) for leaf in leaves(error)):
            raise Unreachable("the events were cut off, because the bus (NATS) went away; ask again") from error
        raise


class _StreamReader:
    """A temporary consumer of one stream, which reads no faster than the client takes the events.

    A publisher that retries can store a message twice, or out of order. Each source numbers its events, and this class
    passes on only the message that follows the last one of its source.
    """

    def __init__(self, jetstream: JetStreamContext, stream: str, since: float | None) -> None:
        self._jetstream = jetstream
        self._stream = stream
        self._since = since
        self._last_numbers: dict[str, int] = {}
        """By source: the number of the last event that was passed on."""
        self._delivered = 0
        """How many messages have been fetched, by which a lost one is noticed."""
        self._pending = 0
        """How many messages the stream has beyond those that were fetched."""
        self.fetched: deque[Msg] = deque()
        self.stored = 0
        """How many of the messages that were there at the start are still to be fetched."""

    async def open(self) -> None:
        config = api.ConsumerConfig(
            ack_policy=api.AckPolicy.NONE, inactive_threshold=STALLED_READER_SECONDS, mem_storage=True
        )
        if self._since:
            config.deliver_policy = api.DeliverPolicy.BY_START_TIME
            config.opt_start_time = datetime.fromtimestamp(self._since, UTC)
        subject = f"{USAGE if self._stream == USAGE_STREAM else EVENTS}.>"
        self._subscription = await self._jetstream.pull_subscribe(subject, stream=self._stream, config=config)
        info = await self._subscription.consumer_info()
        self._consumer = info.name
        self.stored = self._pending = info.num_pending or 0

    async def close(self) -> None:
        with suppress(*BUS_ERRORS):
            await asyncio.wait_for(self._jetstream.delete_consumer(self._stream, self._consumer), 1)

    async def fetch(self) -> None:
        try:
            # Asking for more than there is would wait out the timeout.
            messages = await self._subscription.fetch(min(self._pending, FETCHED_MESSAGES) or 1, QUIET_SECONDS)
        except TimeoutError:
            info = await self._subscription.consumer_info()
            self._pending = info.num_pending or 0
            if not self._pending and info.delivered and info.delivered.consumer_seq == self._delivered:
                self.stored = 0  # The rest has expired.
            elif not self._pending and self.stored:
                raise ConnectionError("the last messages were lost on the way") from None
            return
        for message in messages:
            self._delivered += 1
            if message.metadata.sequence.consumer != self._delivered:
                raise ConnectionError("a message was lost on the way")
            self._pending = message.metadata.num_pending
            self.stored = min(max(0, self.stored - 1), self._pending)
            span = Span.read(message.headers)
            # A message with a bad header is passed on too, so that the sink can report it.
            if span is None or not span.is_on(message.subject) or self._is_new(span):
                self.fetched.append(message)

    def _is_new(self, span: Span) -> bool:
        """A span is the header that gives a message's source and the numbers of its first and last event."""
        # A reader that starts in the middle has to trust the first message that it sees of each source.
        if not span.follows(self._last_numbers.get(span.source, span.first - 1 if self._since else 0)):
            return False
        self._last_numbers[span.source] = span.last
        return True


def events_in(message: Msg) -> list[dict[str, Any]]:
    """Gives a message's events, and raises one of MALFORMED if the envelope of one is wrong.

    Their data is not checked, because people export events to find bad data.
    """
    span = Span.read(message.headers)
    batch = from_json(message.data)
    if span is None or not span.is_on(message.subject) or not isinstance(batch, list):
        raise ValueError
    for number, event in enumerate(batch, span.first):
        datetime.fromisoformat(event["time"])
        found = event["id"], event["source"], event["type"], type(event["data"])
        if "error" in event or found != (f"{span.source}/{number}", span.source, type_in(message.subject), dict):
            raise ValueError
    return batch


async def _read_stored(readers: list[_StreamReader], sink: Sink, until: float) -> None:
    """Merges the messages that the streams held at the start, by the time at which the bus stored them."""
    while True:
        for reader in readers:
            while reader.stored and not reader.fetched:
                await sink.flush()
                await reader.fetch()
        queues = [reader.fetched for reader in readers if reader.fetched]
        first = min(queues, key=lambda queue: queue[0].metadata.timestamp, default=None)
        if not first or sink.is_complete or first[0].metadata.timestamp.timestamp() > until:
            await sink.flush()
            return
        sink.add(first.popleft())


async def _read_new(reader: _StreamReader, sink: Sink) -> None:
    while True:
        await reader.fetch()
        while reader.fetched:
            sink.add(reader.fetched.popleft())
        await sink.flush()
