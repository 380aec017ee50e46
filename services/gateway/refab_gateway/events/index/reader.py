"""Reads only those messages of the control stream that have certain keys. A *sequence* is a message's number there."""

import heapq
import sqlite3
from collections import deque
from contextlib import suppress

from nats.aio.msg import Msg

from refab_common.bus.streams import CONTROL_STREAM, Session
from refab_gateway.events.index.keys import WantedKeys
from refab_gateway.events.stream_reader import StreamReader
from refab_gateway.storage.event_index import EventIndex, Position


class IndexedReader(StreamReader):
    """A reader that picks messages from the part of the stream that the index covers, and reads all that follow it.

    It fetches one message at a time, because each can change which keys are wanted. For example, the events of a job's
    shape are wanted only from `job-submitted` to `job-started`.
    """

    def __init__(self, session: Session, index: EventIndex, keys: WantedKeys, since: float | None) -> None:
        super().__init__(session.jetstream, CONTROL_STREAM, since)
        self._session = session
        self._index = index
        self._keys = keys
        self._covered: Position | None = None
        """How far the index reaches. It is None if the index is of no use, or has been read to its end."""
        self._pages: dict[str, deque[int]] = {}
        """By key: its next sequences."""
        self._next: list[tuple[int, str]] = []
        """A heap that has the first sequence of each page."""
        self._ended_pages: set[str] = set()

    async def open(self) -> None:
        await super().open()  # This finds the first message after `since`.
        with suppress(sqlite3.Error, OSError):  # The indexer logs what is wrong with the file.
            self._covered = await self._index.position()
        if self._covered and self._covered.sequence > self.sequence and await self._covered.is_on_bus(self._session):
            await self.close()
        else:
            self._covered = None

    async def fetch(self) -> None:
        if not self._covered:
            await super().fetch()
        elif sequence := await self._next_sequence(self._covered.sequence):
            self.sequence = sequence
            await self._fetch_one(sequence)
        else:
            self.resume_after(self._covered.sequence, self._covered.last_numbers)
            self._covered = None
            await super().open()

    async def _next_sequence(self, last: int) -> int | None:
        while True:
            if keys := (self._keys.take_new() - self._pages.keys()) | self._ended_pages:
                self._ended_pages = set()
                firsts = {key: max(self.sequence + 1, self._keys.first_sequences.get(key, 0)) for key in keys}
                for key, page in (await self._index.find(firsts, last)).items():
                    if page:
                        self._pages[key] = deque(page)
                        heapq.heappush(self._next, (page[0], key))
            if not self._next:
                return None
            sequence, key = heapq.heappop(self._next)
            self._advance(key)
            if key in self._keys and sequence > self.sequence:
                return sequence

    def _advance(self, key: str) -> None:
        page = self._pages[key]
        page.popleft()
        if page and key in self._keys:
            heapq.heappush(self._next, (page[0], key))
            return
        del self._pages[key]
        if key in self._keys:
            self._ended_pages.add(key)

    async def _fetch_one(self, sequence: int) -> None:
        stored = await self._session.message(CONTROL_STREAM, seq=sequence)
        if stored and stored.subject and stored.time:  # Otherwise it has expired meanwhile.
            numbers = Msg.Metadata.SequencePair(consumer=0, stream=sequence)
            metadata = Msg.Metadata(numbers, 0, 1, stored.time, CONTROL_STREAM, consumer="")
            data = stored.data or b""
            self.fetched.append(Msg(self._session.client, stored.subject, "", data, stored.headers, metadata))
