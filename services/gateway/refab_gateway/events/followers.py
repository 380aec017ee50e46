"""Reads new events from the bus once, for all the clients that follow only some of them.

With a consumer for each client, every event would cost the gateway a fetch for each client, even for those that wait
for a job that is not running. A *sequence* is a message's number in its stream.
"""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from nats.aio.client import Client
from nats.aio.msg import Msg

from refab_common.bus.streams import CONTROL_STREAM, USAGE_STREAM, open_session
from refab_common.bus.wire import type_in
from refab_common.compat import StrictTaskGroup, cancellably
from refab_common.errors import Unreachable
from refab_common.settings import RuntimeSettings
from refab_common.units import MIB
from refab_gateway.events.index.keys import WantedKeys, keys_of_message
from refab_gateway.events.stream_reader import Sink, StreamReader

EVERY_MESSAGE_KEY = "every message"
BATCH_SECONDS = 0.05
"""The pause between fetches, which lets one fetch take several messages."""
MOST_UNSENT_BYTES = 16 * MIB
"""A client that falls behind by more than this is cut off. It can resume, and then reads at its own pace."""


def type_key(kind: str) -> str:
    return f"type {kind}"


@dataclass(eq=False)
class Follower:
    """One client's place among the followers."""

    sink: Sink
    keys: WantedKeys
    sequences: dict[str, int]
    """By stream: how far it has read by itself."""
    registered_keys: set[str] = field(default_factory=set)
    unsent_bytes: int = 0
    woken: asyncio.Event = field(default_factory=asyncio.Event)


class SharedReader:
    """A reader of the new messages of the control and usage streams, which hands each to the followers of its keys.

    It lasts for one connection to the bus. If that ends, all its followers fail, and their clients resume.
    """

    def __init__(self, runtime: RuntimeSettings) -> None:
        self._readers: dict[str, StreamReader] = {}
        self._followers: set[Follower] = set()
        self._by_key: dict[str, set[Follower]] = {}
        self._is_open = asyncio.Event()
        self.task = asyncio.create_task(cancellably(self._read(runtime)))
        self.task.add_done_callback(self._wake_everyone)
        self.users = 0

    async def catch_up(self, own_readers: Sequence[StreamReader], sink: Sink, until: float) -> None:
        """Reads a client's own readers until they are as far as this one. Call `following` at once afterwards."""
        await self._is_open.wait()
        while time.time() < until:
            self._raise_if_failed()
            for reader in own_readers:
                reader.add_fetched(sink)
            behind = [reader for reader in own_readers if reader.sequence < self._readers[reader.stream].sequence]
            if not behind:
                return
            await sink.flush()
            for reader in behind:
                await reader.fetch()

    @contextmanager
    def following(self, own_readers: Sequence[StreamReader], sink: Sink, keys: WantedKeys) -> Iterator[Follower]:
        """During the block, adds to the sink the messages with these keys that follow those of its own readers."""
        follower = Follower(sink, keys, {reader.stream: reader.sequence for reader in own_readers})
        for reader in own_readers:
            self._readers[reader.stream].learn_sources_from(reader)
        self._followers.add(follower)
        self._register(follower, set(keys))
        try:
            yield follower
        finally:
            self._remove(follower)

    async def keep_flushing(self, follower: Follower, until: float) -> None:
        """Sends the client what has been added to its sink, up to that time."""
        while True:
            follower.woken.clear()
            follower.unsent_bytes = 0
            await follower.sink.flush()
            self._raise_if_failed()
            if follower not in self._followers:
                raise Unreachable("the events were cut off, because they were read too slowly; ask again")
            if time.time() >= until:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(None if math.isinf(until) else until - time.time()):
                    await follower.woken.wait()

    def _raise_if_failed(self) -> None:
        if self.task.done():
            self.task.result()

    def _wake_everyone(self, task: asyncio.Task[None]) -> None:
        self._is_open.set()
        for follower in self._followers:
            follower.woken.set()

    def _register(self, follower: Follower, keys: set[str]) -> None:
        follower.registered_keys |= keys
        for key in keys:
            self._by_key.setdefault(key, set()).add(follower)

    def _remove(self, follower: Follower) -> None:
        self._followers.discard(follower)
        while follower.registered_keys:
            key = follower.registered_keys.pop()
            self._by_key[key].remove(follower)
            if not self._by_key[key]:
                del self._by_key[key]

    async def _read(self, runtime: RuntimeSettings) -> None:
        async def read_stream(reader: StreamReader) -> None:
            while True:
                await reader.fetch()
                while reader.fetched:
                    self._hand_out(reader.fetched.popleft())
                if not reader.is_behind:
                    await asyncio.sleep(BATCH_SECONDS)

        async with open_session(runtime, "gateway event followers") as session, AsyncExitStack() as opened:
            for stream in (CONTROL_STREAM, USAGE_STREAM):
                reader = self._readers[stream] = StreamReader(session.jetstream, stream, since=time.time())
                await reader.open()
                opened.push_async_callback(reader.close)
            self._is_open.set()
            async with StrictTaskGroup() as tasks:
                for reader in self._readers.values():
                    tasks.create_task(read_stream(reader))

    def _hand_out(self, message: Msg) -> None:
        keys = {*keys_of_message(message), type_key(type_in(message.subject)), EVERY_MESSAGE_KEY}
        stream, sequence = message.metadata.stream, message.metadata.sequence.stream
        for follower in {one for key in keys for one in self._by_key.get(key, ()) if key in one.keys}:
            if sequence > follower.sequences.get(stream, math.inf):
                follower.sink.add(message)
                self._register(follower, follower.keys.take_new())
                follower.unsent_bytes += len(message.data)
                follower.woken.set()
                if follower.unsent_bytes > MOST_UNSENT_BYTES:
                    self._remove(follower)


_shared_readers = WeakKeyDictionary[Client, SharedReader]()


@contextmanager
def shared_reader(bus: Client, runtime: RuntimeSettings) -> Iterator[SharedReader]:
    """Yields the shared reader of the gateway that has this connection. It runs only while some client uses it."""
    reader = _shared_readers.get(bus)
    if not reader or not reader.users or reader.task.done():
        reader = _shared_readers[bus] = SharedReader(runtime)
    reader.users += 1
    try:
        yield reader
    finally:
        reader.users -= 1
        if not reader.users:
            reader.task.cancel()
