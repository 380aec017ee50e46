"""Read a stream in order, each event once: whole for a service, its own subject for a worker."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from nats.aio.msg import Msg
from nats.js import api

from refab_common.bus.streams import BUS_TIMEOUT, CONTROL_STREAM, Session
from refab_common.bus.wire import Span, name_of
from refab_common.compat import StrictTaskGroup
from refab_common.storage.store import Position
from refab_common.subjects import EVENTS, LIVE, token

Deliver = Callable[[str, Span, bytes], None]
"""Takes a message's subject, span and data."""

CHECK_SECONDS, AUDIT_SECONDS = 10.0, 60.0
FETCHED_AT_ONCE = 1000
SENDERS = ("scheduler", "inventory", "accelerator")
"""They address workers, and are looked for even before their first message has come."""

log = logging.getLogger(__name__)


class Reader:
    as_target = False

    def __init__(self, stream: str, position: Position, applied: dict[str, int], deliver: Deliver) -> None:
        self._stream, self._deliver = stream, deliver
        self.position, self._applied = position, applied
        self._moved: dict[str, int] = {}
        self.caught_up = False

    async def run(self, session: Session, room: Callable[[], Awaitable[Any]]) -> None:
        """`room` returns once the service can take more."""
        raise NotImplementedError

    def take_progress(self) -> dict[str, int]:
        """The sources whose applied number has risen since the last call."""
        moved, self._moved = self._moved, {}
        return moved

    def keep_progress(self, unstored: dict[str, int]) -> None:
        self._moved = unstored | self._moved

    def _take(self, sequence: int, subject: str, span: Span | None, data: bytes) -> None:
        self.position = Position(sequence, span.id if span else "")
        if span is None:
            log.warning("skipped message %d on %s, which has no Refab-Span header", sequence, subject)
        elif not span.is_on(subject):
            log.warning("skipped message %d on %s, which claims to be from %s", sequence, subject, span.source)
        elif span.follows(self._applied.get(span.source, 0), as_target=self.as_target):
            self._applied[span.source] = self._moved[span.source] = span.last
            self._deliver(subject, span, data)

    async def _check_position(self, session: Session) -> None:
        sequence, expected = self.position
        if sequence:
            message = await session.message(self._stream, seq=sequence)
            span = Span.read(message.headers) if message else None
            if not message or (span.id if span else "") != expected:
                log.warning("the bus no longer has message %d as it was read; reading the stream again", sequence)
                self.position = Position()


class StreamReader(Reader):
    async def run(self, session: Session, room: Callable[[], Awaitable[Any]]) -> None:
        await self._check_position(session)
        info = await session.jetstream.stream_info(self._stream)
        end = info.state.last_seq if info.state.messages else 0
        self.caught_up = self.position.sequence >= end

        async def receive(message: Msg) -> None:
            await room()
            sequence = message.metadata.sequence.stream
            self.caught_up = sequence >= end
            self._take(sequence, message.subject, Span.read(message.headers), message.data)

        start = api.ConsumerConfig(
            deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE, opt_start_seq=self.position.sequence + 1
        )
        subject = (info.config.subjects or [])[0]
        await session.jetstream.subscribe(
            subject,
            stream=self._stream,
            cb=receive,
            ordered_consumer=True,
            config=start,
            idle_heartbeat=session.timeout / 2,  # By its absence, a consumer whose server was lost is made anew.
        )
        try:
            while (await session.jetstream.stream_info(self._stream)).created == info.created:
                await asyncio.sleep(CHECK_SECONDS)
            raise ConnectionError("the stream was made anew")
        finally:
            self.caught_up = False


class WorkerReader(Reader):
    """Listens plainly and fetches what it missed, since thousands of filtered consumers would slow the bus."""

    as_target = True

    def __init__(
        self, node: str, position: Position, applied: dict[str, int], deliver: Deliver, touch_seconds: float = math.inf
    ) -> None:
        """If the bus has not been heard for `touch_seconds`, a message may be old, and overruled by a later one."""
        super().__init__(CONTROL_STREAM, position, applied, deliver)
        self._node, self._mine = token(node), f"*.*.{token(node)}"
        self._searched = 0
        self._touch_seconds, self._in_touch_until = touch_seconds, 0.0

    async def run(self, session: Session, room: Callable[[], Awaitable[Any]]) -> None:
        await self._check_position(session)
        self._searched = 0
        self._created = (await session.jetstream.stream_info(self._stream)).created
        subscription = await session.client.subscribe(f"{LIVE}.{self._mine}")
        messages = aiter(subscription.messages)
        await self._fetch_missed(session)
        self.caught_up = True
        fetching = asyncio.Lock()

        async def check_for_a_missed_last_message() -> None:
            while True:
                await asyncio.sleep(CHECK_SECONDS)
                async with fetching:
                    await self._fetch_missed(session)

        async def check_for_a_passed_message() -> None:
            """Only between the servers of a cluster can one be lost while the connection stays."""
            checked = Position()
            while session.is_clustered:
                await asyncio.sleep(AUDIT_SECONDS)
                if (position := self.position) != checked and await self._has_passed_a_message(session):
                    async with fetching:
                        self.position, self._searched = Position(), 0
                        await self._fetch_missed(session)
                checked = position

        async with StrictTaskGroup() as tasks:
            tasks.create_task(check_for_a_missed_last_message())
            tasks.create_task(check_for_a_passed_message())
            tasks.create_task(self._keep_in_touch(session))
            async for message in messages:
                await room()
                span, sequence = Span.read(message.headers), int((message.headers or {}).get("Nats-Sequence", 0))
                async with fetching:
                    if span and span.previous > self._applied.get(span.source, 0):
                        # From the start: another source's message may have moved the position past the gap.
                        self.position, self._searched = Position(), 0
                        await self._fetch_missed(session)
                    elif sequence > self.position.sequence and time.monotonic() > self._in_touch_until:
                        await self._fetch_missed(session)
                    elif sequence > self.position.sequence:
                        self._take(sequence, message.subject, span, message.data)

    async def _keep_in_touch(self, session: Session) -> None:
        while self._touch_seconds < math.inf:
            asked_at = time.monotonic()
            await session.client.flush(int(BUS_TIMEOUT))
            self._in_touch_until = asked_at + self._touch_seconds
            await asyncio.sleep(self._touch_seconds / 2)

    async def _has_passed_a_message(self, session: Session) -> bool:
        """One source's last may have been lost on the way, and another's have moved the position past it."""
        for name in {*SENDERS, *map(name_of, self._applied)}:
            last = await session.message(self._stream, subject=f"{EVENTS}.*.{token(name)}.{self._node}")
            if not (last and (span := Span.read(last.headers)) and span.is_on(last.subject or "")):
                continue
            if (last.seq or 0) < self.position.sequence and span.last > self._applied.get(span.source, 0):
                return True
        return False

    async def _fetch_missed(self, session: Session) -> None:
        """They are delivered together, so that a job does not start just ahead of the word that it was given up."""
        missed: list[api.RawStreamMsg] = []
        while True:
            asked_at, count = time.monotonic(), len(missed)
            await self._fetch(session, missed)
            if len(missed) == count or time.monotonic() < asked_at + self._touch_seconds:
                break
        self._in_touch_until = asked_at + self._touch_seconds
        self._take_all(missed)

    def _take_all(self, messages: list[api.RawStreamMsg]) -> None:
        for message in messages:
            self._take(message.seq or 0, message.subject or "", Span.read(message.headers), message.data or b"")
        messages.clear()

    async def _fetch(self, session: Session, missed: list[api.RawStreamMsg]) -> None:
        if (info := await session.jetstream.stream_info(self._stream)).created != self._created:
            raise ConnectionError("the stream was made anew")  # As a restore does, while workers stay connected.
        end = info.state.last_seq
        after, subject = max(self._searched, self.position.sequence), f"{EVENTS}.{self._mine}"
        while after < end and (
            message := await session.message(self._stream, seq=after + 1, subject=subject, next=True)
        ):
            after = message.seq or end
            missed.append(message)
            if len(missed) >= FETCHED_AT_ONCE:
                self._take_all(missed)
        self._searched = max(after, end)
