"""Sends samples of running jobs' memory and CPU use to the monitor."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from refab_common.bus.streams import Session
from refab_common.bus.wire import Numbering
from refab_common.contracts.events import JobUsageSampled
from refab_common.contracts.usage import PACE
from refab_common.subjects import USAGE

BATCH_SECONDS = 0.25
MAX_UNSENT_SAMPLES = 50_000


class UsageSender:
    """A queue of usage samples, which are published in batches.

    They bypass the outbox. A lost sample costs nothing, because the next one carries the peak so far.
    """

    def __init__(self, service: str) -> None:
        self._service = service
        self._samples: deque[JobUsageSampled] = deque(maxlen=MAX_UNSENT_SAMPLES)
        self._added = asyncio.Event()

    def add(self, samples: list[JobUsageSampled]) -> None:
        if samples:
            self._samples += samples
            self._added.set()

    def is_empty(self) -> bool:
        return not self._samples

    async def send(self, session: Session) -> None:
        numbering = Numbering(f"{self._service}/{secrets.token_hex(4)}", prefix=USAGE)
        while True:
            await self._added.wait()
            await asyncio.sleep(BATCH_SECONDS)
            self._added.clear()
            # Samples are numbered and packed like events. The empty text is their cause, since no input led to them.
            packets = numbering.pack(time.time(), [(sample, "") for sample in self._samples])
            self._samples.clear()
            for packet in packets:
                headers = packet.headers(numbering.source, confirmed=packet.first - 1)
                await session.jetstream.publish(packet.subject, packet.data, headers=headers)


async def follow_pace(set_pace: Callable[[float], None], session: Session) -> None:
    """Passes on the *pace*: the least number of seconds between a job's samples, which a busy monitor announces."""
    subscription = await session.client.subscribe(PACE)
    async for message in subscription.messages:
        with suppress(ValueError):
            seconds = float(message.data)
            if 1 <= seconds <= 3600:
                set_pace(seconds)
