"""Reads events from a stream in order, each exactly once. A service reads them all, and a worker only its own.

This uses nats-py directly, because a reader must resume at the position that was committed with the core's state.

A *source* is a service or a worker with one database, its *incarnation*, and numbers its events without a gap. A
message's *span* is the header that gives the source and the numbers of the events in it. A *session* is one connection
to the bus, which ends instead of reconnecting.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from nats.aio.msg import Msg
from nats.js import JetStreamContext, api

from refab_common.bus.streams import BUS_TIMEOUT, CONTROL_STREAM, Session
from refab_common.bus.wire import Span, name_of
from refab_common.compat import StrictTaskGroup
from refab_common.storage.store import Position
from refab_common.subjects import EVENTS, LIVE, token

Deliver = Callable[[str, Span, bytes], None]
"""Takes a message's subject, span and data."""

CHECK_SECONDS = 10.0
"""How often a reader checks that the stream is still the same one, and a worker that it has its last message."""
AUDIT_SECONDS = 60.0
"""How often a worker on a bus of several servers checks that it has not skipped an earlier message."""
FETCHED_AT_ONCE = 1000
SENDERS = ("scheduler", "inventory", "accelerator")
"""The services that address workers. A worker looks for their messages even before it has had the first."""

log = logging.getLogger(__name__)


class Reader:
    """The base of both readers. It owns the position in the stream and the last applied number of each source.

    It drops a message that is a duplicate, is out of order, or claims another sender than its subject does.
    """

    as_target = False
    """Whether it gets only the events that are addressed to it, and so sees gaps in a source's numbers."""

    def __init__(self, stream: str, position: Position, applied: dict[str, int], deliver: Deliver) -> None:
        self._stream = stream
        self._deliver = deliver
        self.position = position
        self._applied = applied
        self._unstored_progress: dict[str, int] = {}
        self.caught_up = False

    async def run(self, session: Session, wait_for_room: Callable[[], Awaitable[Any]]) -> None:
        """Reads until the session ends. `wait_for_room` returns once the service can take more events."""
        raise NotImplementedError

    def take_progress(self) -> dict[str, int]:
        """Returns the applied number of each source for which it has risen since the last call."""
        progress, self._unstored_progress = self._unstored_progress, {}
        return progress

    def keep_progress(self, unstored: dict[str, int]) -> None:
        """Takes back what `take_progress` returned, if there was no commit to store it in."""
        self._unstored_progress = unstored | self._unstored_progress

    def _take(self, sequence: int, subject: str, span: Span | None, data: bytes) -> None:
        """Moves the position past a message, and delivers the message if it is the next one of its source."""
        self.position = Position(sequence, span.id if span else "")
        if span is None:
            log.warning("skipped message %d on %s, which has no Refab-Span header", sequence, subject)
        elif not span.is_on(subject):
            log.warning("skipped message %d on %s, which claims to be from %s", sequence, subject, span.source)
        elif span.follows(self._applied.get(span.source, 0), as_target=self.as_target):
            self._applied[span.source] = self._unstored_progress[span.source] = span.last
            self._deliver(subject, span, data)

    async def _check_position(self, session: Session) -> None:
        """Goes back to the start if the stream no longer has the last message that was read."""
        sequence, expected = self.position
        if sequence:
            message = await session.message(self._stream, seq=sequence)
            span = Span.read(message.headers) if message else None
            if not message or (span.id if span else "") != expected:
                log.warning("the bus no longer has message %d as it was read; reading the stream again", sequence)
                self.position = Position()


class StreamReader(Reader):
    """Reads a whole stream through an ordered consumer of JetStream."""

    async def run(self, session: Session, wait_for_room: Callable[[], Awaitable[Any]]) -> None:
        await self._check_position(session)
        info = await session.jetstream.stream_info(self._stream)
        await self._subscribe(session, info, wait_for_room)
        try:
            while True:
                await self._check_stream(session, info)
                await asyncio.sleep(CHECK_SECONDS)
        finally:
            self.caught_up = False

    async def _subscribe(
        self, session: Session, info: api.StreamInfo, wait_for_room: Callable[[], Awaitable[Any]]
    ) -> JetStreamContext.PushSubscription:
        """Starts to read after the position. The reader has caught up once it has all messages that `info` counts."""
        end = info.state.last_seq if info.state.messages else 0
        self.caught_up = self.position.sequence >= end

        async def receive(message: Msg) -> None:
            await wait_for_room()
            sequence = message.metadata.sequence.stream
            self.caught_up = sequence >= end
            self._take(sequence, message.subject, Span.read(message.headers), message.data)

        start = api.ConsumerConfig(
            deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE, opt_start_seq=self.position.sequence + 1
        )
        return await session.jetstream.subscribe(
            (info.config.subjects or [])[0],
            stream=self._stream,
            cb=receive,
            ordered_consumer=True,
            config=start,
            idle_heartbeat=session.timeout / 2,  # Without heartbeats, nats-py replaces the consumer.
        )

    async def _check_stream(self, session: Session, earlier: api.StreamInfo) -> api.StreamInfo:
        """Returns the state of the stream, or raises if it is no longer the same stream."""
        if (info := await session.jetstream.stream_info(self._stream)).created != earlier.created:
            raise ConnectionError("the stream was made anew")
        return info


class WorkerReader(Reader):
    """The reader of the events that are addressed to one worker.

    Thousands of filtered consumers would slow the bus. So a worker has a plain subscription to the live copies of its
    events, and fetches from the stream whatever it finds that it has missed.
    """

    as_target = True

    def __init__(
        self, node: str, position: Position, applied: dict[str, int], deliver: Deliver, max_silence: float = math.inf
    ) -> None:
        """If the bus has not answered for `max_silence` seconds, a live message is not trusted.

        It may have waited in a buffer while a later message overruled it, so the reader fetches from the stream
        instead.
        """
        super().__init__(CONTROL_STREAM, position, applied, deliver)
        self._node = token(node)
        self._own_subjects = f"*.*.{token(node)}"
        self._searched_up_to = 0
        self._max_silence = max_silence
        self._trusted_until = 0.0

    async def run(self, session: Session, wait_for_room: Callable[[], Awaitable[Any]]) -> None:
        await self._check_position(session)
        self._searched_up_to = 0
        self._created = (await session.jetstream.stream_info(self._stream)).created
        subscription = await session.client.subscribe(f"{LIVE}.{self._own_subjects}")
        messages = aiter(subscription.messages)
        await self._fetch_missed(session)
        self.caught_up = True
        fetching = asyncio.Lock()

        async def check_for_a_missed_last_message() -> None:
            while True:
                await asyncio.sleep(CHECK_SECONDS)
                async with fetching:
                    await self._fetch_missed(session)

        async def check_for_a_skipped_message() -> None:
            """A message can be lost on a working connection only while it passes between a cluster's servers."""
            checked = Position()
            while session.is_clustered:
                await asyncio.sleep(AUDIT_SECONDS)
                if (position := self.position) != checked and await self._has_skipped_a_message(session):
                    async with fetching:
                        await self._fetch_from_the_start(session)
                checked = position

        async with StrictTaskGroup() as tasks:
            tasks.create_task(check_for_a_missed_last_message())
            tasks.create_task(check_for_a_skipped_message())
            tasks.create_task(self._keep_pinging(session))
            async for message in messages:
                await wait_for_room()
                span = Span.read(message.headers)
                sequence = int((message.headers or {}).get("Nats-Sequence", 0))
                async with fetching:
                    if span and span.previous > self._applied.get(span.source, 0):
                        await self._fetch_from_the_start(session)
                    elif sequence > self.position.sequence and time.monotonic() > self._trusted_until:
                        await self._fetch_missed(session)
                    elif sequence > self.position.sequence:
                        self._take(sequence, message.subject, span, message.data)

    async def _keep_pinging(self, session: Session) -> None:
        while self._max_silence < math.inf:
            asked_at = time.monotonic()
            await session.client.flush(int(BUS_TIMEOUT))
            self._trusted_until = asked_at + self._max_silence
            await asyncio.sleep(self._max_silence / 2)

    async def _has_skipped_a_message(self, session: Session) -> bool:
        """Says whether a source's last message was lost, and another source's has since moved the position past it."""
        for name in {*SENDERS, *map(name_of, self._applied)}:
            last = await session.message(self._stream, subject=f"{EVENTS}.*.{token(name)}.{self._node}")
            if not (last and (span := Span.read(last.headers)) and span.is_on(last.subject or "")):
                continue
            if (last.seq or 0) < self.position.sequence and span.last > self._applied.get(span.source, 0):
                return True
        return False

    async def _fetch_from_the_start(self, session: Session) -> None:
        """For a gap in one source's events, since another source's message may have moved the position past it."""
        self.position = Position()
        self._searched_up_to = 0
        await self._fetch_missed(session)

    async def _fetch_missed(self, session: Session) -> None:
        """Fetches all missed messages, and delivers them together so that the core applies them in one step.

        Otherwise the worker could start a job and only then see that the job was cancelled.
        """
        missed: list[api.RawStreamMsg] = []
        while True:
            asked_at = time.monotonic()
            count = len(missed)
            await self._fetch(session, missed)
            if len(missed) == count or time.monotonic() < asked_at + self._max_silence:
                break
        self._trusted_until = asked_at + self._max_silence
        self._take_all(missed)

    def _take_all(self, messages: list[api.RawStreamMsg]) -> None:
        for message in messages:
            self._take(message.seq or 0, message.subject or "", Span.read(message.headers), message.data or b"")
        messages.clear()

    async def _fetch(self, session: Session, missed: list[api.RawStreamMsg]) -> None:
        if (info := await session.jetstream.stream_info(self._stream)).created != self._created:
            raise ConnectionError("the stream was made anew")  # A restore does that, and workers stay connected.
        end = info.state.last_seq
        after = max(self._searched_up_to, self.position.sequence)
        subject = f"{EVENTS}.{self._own_subjects}"
        while after < end and (
            message := await session.message(self._stream, seq=after + 1, subject=subject, next=True)
        ):
            after = message.seq or end
            missed.append(message)
            if len(missed) >= FETCHED_AT_ONCE:
                self._take_all(missed)
        self._searched_up_to = max(after, end)
