"""Sends a service's committed events to the bus, and sends again whatever the bus turns out to lack.

A *source* is a service or a worker with one database, its *incarnation*, and numbers its events without a gap. A
*packet* is one message with one or more events, and its *span* is the header that gives their source and numbers. A
*session* is one connection to the bus, which ends instead of reconnecting. A *term* is the time for which one process
leads a service without an interruption.
"""

import asyncio
import logging
import time

from nats.aio.msg import Msg

from refab_common.batching import PUBLISH_DELAY_SECONDS
from refab_common.bus.streams import CONTROL_STREAM, Session
from refab_common.bus.wire import Numbering, Span, name_of
from refab_common.errors import RefabError
from refab_common.storage.outbox import Packet
from refab_common.storage.store import Store
from refab_common.subjects import EVENTS, token

PIPELINE_DEPTH = 1000
"""How many messages are sent before waiting for the stream to confirm them."""
LOST_AFTER_SECONDS = 10.0
"""How long to wait for another service to republish the events that caused ours."""

log = logging.getLogger(__name__)


class Publisher:
    """The publisher of the outbox for one term. The Service offers it each commit's messages, which it sends in order.

    Each session begins by comparing the stream with the outbox, so nothing is lost while there is no connection.
    """

    def __init__(self, store: Store, numbering: Numbering) -> None:
        self._store = store
        self._numbering = numbering
        self._source = numbering.source
        self._unsent: list[Packet] | None = None
        self._has_republished = False
        self._should_send = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._progressed = asyncio.Event()
        self.confirmed = 0
        """The stream has stored all of this service's events up to this number."""

    def offer(self, packets: list[Packet], is_burst: bool) -> None:
        """Queues committed messages. Without a session they are dropped, and the next one finds them in the outbox.

        Each publish wakes every service. So a commit that is part of a burst of commands is held back for a few
        milliseconds and sent together with the next ones.
        """
        if self._unsent is None or not packets:
            return
        self._unsent += packets
        if not is_burst:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(PUBLISH_DELAY_SECONDS, self.flush)

    def flush(self) -> None:
        """Sends the queued messages without further delay."""
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._should_send.set()

    async def wait_until_confirmed(self, number: int) -> None:
        """Returns once the current session has found or put this service's events up to that number in the stream."""
        while not self._has_republished or self.confirmed < number:
            self._progressed.clear()
            await self._progressed.wait()

    async def run(self, session: Session) -> None:
        self._unsent = []
        self._acknowledgements: list[bytes] = []
        self._acknowledged = asyncio.Event()
        self._inbox = session.client.new_inbox()
        try:
            await session.client.subscribe(self._inbox, cb=self._on_acknowledgement)
            await self._republish(session)
            self._has_republished = True
            while True:
                self._progressed.set()
                await self._should_send.wait()
                self._should_send.clear()
                packets, self._unsent = self._unsent, []
                await self._send(session, packets)
        finally:
            self._unsent = None
            self._has_republished = False

    async def _on_acknowledgement(self, answer: Msg) -> None:
        self._acknowledgements.append(answer.data)
        self._acknowledged.set()

    async def _send(self, session: Session, packets: list[Packet]) -> None:
        packets = [packet for packet in packets if packet.last > self.confirmed]
        for start in range(0, len(packets), PIPELINE_DEPTH):
            batch = packets[start : start + PIPELINE_DEPTH]
            self.confirmed = batch[0].first - 1
            self._acknowledgements.clear()
            for packet in batch:
                headers = packet.headers(self._source, self.confirmed)
                await session.client.publish(packet.subject, packet.data, self._inbox, headers)
            while len(self._acknowledgements) < len(batch):
                self._acknowledged.clear()
                async with asyncio.timeout(session.timeout):
                    await self._acknowledged.wait()
            if failures := [answer for answer in self._acknowledgements if not answer or b'"error"' in answer]:
                raise ConnectionError(f"the stream did not store an event: {failures[0].decode() or 'it is missing'}")
            self.confirmed = batch[-1].last

    async def _republish(self, session: Session) -> None:
        """Sends the part of the outbox that the stream does not have."""
        span = await last_span(session, self._source)
        if span and span.source != self._source:
            span = None  # It is from an earlier incarnation, whose numbers mean nothing to this one.
        if span and span.last > self._numbering.last:
            await self._store.renew_lease()  # If a new leader published them, which is likelier, this raises.
            raise RefabError(f"the bus has later events of {self._source} than its database: that is an old copy")
        self.confirmed = 0
        if span:
            # A message before this one may have failed, unless everything before it was confirmed when it was sent.
            self.confirmed = span.last if span.first == span.confirmed + 1 else span.confirmed
        on_the_bus: dict[str, float] = {}
        while rows := await self._store.outbox_after(self.confirmed):
            for causes, packets in rows:
                for source, number in causes.items():
                    if source != self._source and on_the_bus.get(source, 0) < number:
                        on_the_bus[source] = await _await_cause(session, source, number)
                await self._send(session, packets)


async def last_span(session: Session, source: str) -> Span | None:
    """Returns the header of the last message that the service has on the stream, from any of its incarnations."""
    message = await session.message(CONTROL_STREAM, subject=f"{EVENTS}.*.{token(name_of(source))}.*")
    return Span.read(message.headers) if message else None


async def _await_cause(session: Session, source: str, number: int) -> float:
    """Waits until the stream has that event of another source, and returns the highest number that it has.

    After the bus has lost messages, all sources republish at once, and an event must not be stored before its cause.
    """
    deadline = time.monotonic() + LOST_AFTER_SECONDS
    while time.monotonic() < deadline:
        if (span := await last_span(session, source)) and span.source != source:
            return float("inf")  # A new incarnation has replaced it, as happens after a restore.
        if span and span.last >= number:
            return span.last
        await asyncio.sleep(0.02)
    log.warning("%s has not republished its events, and is taken as lost", source)
    return float("inf")
