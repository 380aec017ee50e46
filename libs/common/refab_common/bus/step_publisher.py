"""Sends a service's committed step records in batches to their own stream, which only exports read.

A *step record* is the event `step-recorded`, from which a replay can run one step again. A *packet* is one message with
one or more events, and its *span* is the header that gives their source and numbers. A *session* is one connection to
the bus. A *term* is the time for which one process leads a service without an interruption.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress

from refab_common.bus.connection import BUS_ERRORS
from refab_common.bus.publisher import Publisher
from refab_common.bus.streams import STEP_STREAM, Session
from refab_common.bus.wire import PACKED_BYTES, Span, name_of
from refab_common.storage.outbox import Packet
from refab_common.storage.store import Store
from refab_common.subjects import STEPS, token
from refab_common.system.retry import keep_trying

BATCH_SECONDS = 1.0
"""How long step records are collected before they are published. No job waits for them."""


class StepPublisher:
    """The publisher of the table `step_outbox` for one term. The Service tells it of each commit.

    It sends one message at a time, so the stream never has a gap. A message that is sent again may overlap an earlier
    one, and readers skip the records that they already have.
    """

    def __init__(self, store: Store, source: str, events: Publisher) -> None:
        self._store = store
        self._source = source
        self._events = events
        self._last_step = 0
        self._last_event = 0
        self._has_news = asyncio.Event()
        self._is_urgent = asyncio.Event()
        self._progressed = asyncio.Event()
        self.confirmed = 0
        """The stream has stored all of this service's step records up to this number."""

    def note_commit(self, last_step: int, last_event: int) -> None:
        self._last_step = last_step
        self._last_event = last_event
        self._has_news.set()

    async def flush(self) -> None:
        """Returns once the stream has all step records that are committed by now."""
        wanted = self._last_step
        while self.confirmed < wanted:
            self._progressed.clear()
            self._is_urgent.set()
            await self._progressed.wait()

    async def run(self, session: Session) -> None:
        # A failure here does not end the session, because jobs must go on even if this stream is unusable.
        async for attempt in keep_trying(f"the stream {STEP_STREAM}", BUS_ERRORS):
            with attempt:
                self.confirmed = await self._last_on_the_bus(session)
                while True:
                    await self._send_committed(session)
                    await self._has_news.wait()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(BATCH_SECONDS):
                            await self._is_urgent.wait()

    async def _last_on_the_bus(self, session: Session) -> int:
        message = await session.message(STEP_STREAM, subject=f"{STEPS}.*.{token(name_of(self._source))}.*")
        span = Span.read(message.headers) if message else None
        return span.last if span and span.source == self._source else 0

    async def _send_committed(self, session: Session) -> None:
        self._has_news.clear()
        self._is_urgent.clear()
        last_step = self._last_step
        # The events go first, so that an export that has a step's record also has the step's events.
        await self._events.wait_until_confirmed(self._last_event)
        while self.confirmed < last_step and (packets := await self._store.step_records(self.confirmed, last_step)):
            for packet in _joined(packets):
                headers = packet.headers(self._source, confirmed=packet.first - 1)
                await session.jetstream.publish(packet.subject, packet.data, headers=headers)
                self.confirmed = packet.last
        self._progressed.set()


def _joined(packets: Iterable[Packet]) -> Iterator[Packet]:
    """Joins consecutive packets into as few messages as their size allows."""
    groups: list[list[Packet]] = []
    size = 0
    for packet in packets:
        size += len(packet.data)
        if not groups or size > PACKED_BYTES:
            groups.append([])
            size = len(packet.data)
        groups[-1].append(packet)
    for group in groups:
        data = b"[%b]" % b",".join(packet.data[1:-1] for packet in group)
        yield Packet(group[0].subject, group[0].first, group[-1].last, 0, data)
