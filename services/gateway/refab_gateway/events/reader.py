"""Reads the streams of events from the bus as one sequence, in which each event comes once.

The usage stream has the samples of jobs' memory and CPU use, the step stream has the records of steps for replay, and
the control stream has all other events. An event's *source* is the service or worker that published it.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from typing import Protocol

from nats.aio.msg import Msg
from nats.js import JetStreamContext, api

from refab_common.bus.connection import BUS_ERRORS
from refab_common.bus.streams import CONTROL_STREAM, STEP_STREAM, USAGE_STREAM, open_session
from refab_common.bus.wire import Span
from refab_common.compat import cancellably
from refab_common.contracts.jobs import Job
from refab_common.errors import Unreachable
from refab_common.subjects import EVENTS, STEPS, USAGE
from refab_common.system.retry import leaves
from refab_gateway.backend import Backend
from refab_gateway.events.messages import CLOCK_SKEW_SECONDS, stored_at
from refab_gateway.events.step_records import StepRecordMerger, request_step_records

_PREFIXES = {CONTROL_STREAM: EVENTS, USAGE_STREAM: USAGE, STEP_STREAM: STEPS}
FETCHED_MESSAGES = 64
QUIET_SECONDS = 5.0
"""How long a fetch waits for a message. A client that follows the events gets a blank line at this interval."""
STALLED_READER_SECONDS = 600.0
"""NATS removes a consumer that has fetched nothing for this long."""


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
    backend: Backend,
    since: float | None,
    until: float | None,
    sink: Sink,
    follow: bool = False,
    usage: bool = True,
    steps: bool = False,
) -> None:
    """Gives the sink the stored messages and then, with `follow`, new ones.

    `usage` includes the usage stream, and `steps` the step stream.
    """
    backend.check_bus()
    if steps and not follow:
        await request_step_records(backend)
    streams = (CONTROL_STREAM, USAGE_STREAM) if usage else (CONTROL_STREAM,)
    try:
        async with open_session(backend.runtime, "gateway events") as session, AsyncExitStack() as opened:
            readers = [_StreamReader(session.jetstream, stream, since) for stream in streams]
            step_reader = _StepReader(session.jetstream, since) if steps else None
            # The step stream is opened first, so that the others hold all that its records refer to.
            all_readers = [step_reader, *readers] if step_reader else readers
            for reader in all_readers:
                await reader.open()
                opened.push_async_callback(reader.close)
            await _read_stored(readers, sink, until or math.inf, step_reader)
            if follow and (until or math.inf) > time.time():
                await sink.flush(always=True)
                async with asyncio.TaskGroup() as tasks:
                    followers = [tasks.create_task(cancellably(_read_new(reader, sink))) for reader in all_readers]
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
        subject = f"{_PREFIXES[self._stream]}.>"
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

    def add_fetched(self, sink: Sink) -> None:
        while self.fetched:
            sink.add(self.fetched.popleft())

    def _is_new(self, span: Span) -> bool:
        """A span is the header that gives a message's source and the numbers of its first and last event."""
        # A reader that starts in the middle has to trust the first message that it sees of each source.
        if not span.follows(self._last_numbers.get(span.source, span.first - 1 if self._since else 0)):
            return False
        self._last_numbers[span.source] = span.last
        return True


async def _read_stored(readers: list[_StreamReader], sink: Sink, until: float, steps: "_StepReader | None") -> None:
    """Merges the messages that the streams held at the start, by the time at which the bus stored them."""
    while True:
        for reader in readers:
            while reader.stored and not reader.fetched:
                await sink.flush()
                await reader.fetch()
        queues = [reader.fetched for reader in readers if reader.fetched]
        first = min(queues, key=lambda queue: stored_at(queue[0]), default=None)
        if not first or sink.is_complete or stored_at(first[0]) > until:
            break
        if steps:
            await steps.add_records_before(first[0], sink)
        sink.add(first.popleft())
    if steps:
        await steps.add_last_records(sink, until)
    await sink.flush()


class _StepReader(_StreamReader):
    """The reader of the step records. It reads ahead of the other streams, and gives each record in its place."""

    def __init__(self, jetstream: JetStreamContext, since: float | None) -> None:
        super().__init__(jetstream, STEP_STREAM, since)
        self._merger = StepRecordMerger()

    def _is_new(self, span: Span) -> bool:
        return True  # These messages can overlap, so the merger skips repeated records one by one.

    async def add_records_before(self, message: Msg, sink: Sink) -> None:
        await self._read_ahead(sink)
        # A long run of steps without events can hold more records than are read ahead.
        while _add_all(self._merger.ready_records(stored_at(message)), sink) and self.stored:
            await self._read_ahead(sink)
        _add_all(self._merger.records_before(message), sink)

    async def add_last_records(self, sink: Sink, until: float) -> None:
        """Adds the records of the steps after the last event, and those that found no place."""
        while True:
            await self._read_ahead(sink)
            if _add_all(self._merger.ready_records(min(until, time.time())), sink):
                continue
            in_time = (record for record in self._merger.remaining_records() if stored_at(record) <= until)
            if not (_add_all(in_time, sink) and self.stored):
                return

    async def _read_ahead(self, sink: Sink) -> None:
        while self.stored and self._merger.has_room:
            await sink.flush()
            await self.fetch()
            self._take_fetched(sink)

    def _take_fetched(self, sink: Sink) -> None:
        while self.fetched:
            if not self._merger.add(message := self.fetched.popleft()):
                sink.add(message)  # The sink reports that it is malformed.

    def add_fetched(self, sink: Sink) -> None:
        self._take_fetched(sink)
        _add_all(self._merger.remaining_records(), sink)


def _add_all(messages: Iterable[Msg], sink: Sink) -> int:
    """Returns how many messages there were."""
    count = 0
    for message in messages:
        sink.add(message)
        count += 1
    return count


async def _read_new(reader: _StreamReader, sink: Sink) -> None:
    while True:
        await reader.fetch()
        reader.add_fetched(sink)
        await sink.flush()
