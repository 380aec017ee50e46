"""Reads the control stream in batches for a service that has no use, for now, for the events of ordinary jobs.

A consumer of NATS 2.9 has only one filter subject, so it cannot deliver just the types of event that a service handles.
A *session* is one connection to the bus, which ends instead of reconnecting.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any

from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import NotFoundError

from refab_common.bus.readers import Deliver, StreamReader
from refab_common.bus.streams import CONTROL_STREAM, Session
from refab_common.storage.store import Position
from refab_common.subjects import LIVE

PAUSE_SECONDS = 5.0
"""How long a routine event may wait."""
AWAKE_SECONDS = 0.5
"""How long the reader goes on reading after an urgent event, because others often follow."""
POLL_SECONDS = 0.1


class PausingReader(StreamReader):
    """A StreamReader that drops its consumer between batches, so that most events do not wake the process.

    During a pause, it subscribes only to the live copies of the urgent types of event. One of those ends the pause, but
    is not applied. The reader always goes on from its position in the stream, so it sees every event in order.
    """

    def __init__(
        self,
        position: Position,
        applied: dict[str, int],
        deliver: Deliver,
        urgent_types: Collection[str],
        may_pause: Callable[[], bool],
    ) -> None:
        """`may_pause` says whether the events of all other types can wait."""
        super().__init__(CONTROL_STREAM, position, applied, deliver)
        self._urgent_types = urgent_types
        self._may_pause = may_pause
        self._urgent_arrived = asyncio.Event()
        self._urgent_sequence = 0
        """The place in the stream of the last urgent event."""
        self._awake_until = 0.0
        self.is_paused = False

    async def run(self, session: Session, wait_for_room: Callable[[], Awaitable[Any]]) -> None:
        # Between several servers a live copy can be lost, and making a consumer can take seconds.
        if session.is_clustered:
            return await super().run(session, wait_for_room)
        self._urgent_sequence = 0
        self._awake_until = time.monotonic() + AWAKE_SECONDS
        for kind in self._urgent_types:
            await session.client.subscribe(f"{LIVE}.{kind}.>", cb=self._note_urgent)
        await self._check_position(session)
        first = info = await session.jetstream.stream_info(self._stream)
        try:
            while True:
                subscription = await self._subscribe(session, info, wait_for_room)
                await self._wait_for_pause(session, first)
                with suppress(NotFoundError):
                    consumer = await subscription.consumer_info()
                    await session.jetstream.delete_consumer(self._stream, consumer.name)
                await subscription.unsubscribe()
                info = await self._pause(session, first)
        finally:
            self.caught_up = self.is_paused = False

    async def _note_urgent(self, message: Msg) -> None:
        self._urgent_sequence = int((message.headers or {}).get("Nats-Sequence", 0))
        self._awake_until = time.monotonic() + AWAKE_SECONDS
        self._urgent_arrived.set()

    async def _wait_for_pause(self, session: Session, first: api.StreamInfo) -> None:
        check_at = time.monotonic() + PAUSE_SECONDS
        while True:
            await asyncio.sleep(POLL_SECONDS if self._may_pause() else PAUSE_SECONDS)
            has_read_urgent = self.position.sequence >= self._urgent_sequence and time.monotonic() > self._awake_until
            if self.caught_up and has_read_urgent and self._may_pause():
                self._urgent_arrived.clear()
                return
            if time.monotonic() > check_at:
                check_at = time.monotonic() + PAUSE_SECONDS
                await self._check_stream(session, first)

    async def _pause(self, session: Session, first: api.StreamInfo) -> api.StreamInfo:
        """Returns the state of the stream once there is something to read."""
        self.is_paused = True
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(PAUSE_SECONDS):
                    await self._urgent_arrived.wait()
            self._urgent_arrived.clear()
            info = await self._check_stream(session, first)
            if (info.state.messages and info.state.last_seq > self.position.sequence) or not self._may_pause():
                self.is_paused = False
                return info
