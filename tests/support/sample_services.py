"""Two minimal services, with which tests exercise the service runtime on real NATS and a real database.

The speaker publishes an event for each word that it is asked to say, and the listener stores each word it receives.
"""

import asyncio
import json
import secrets
from contextlib import asynccontextmanager

import nats
import pytest

from refab_common.bus.connection import options_for
from refab_common.bus.readers import WorkerReader
from refab_common.bus.rpc import ask
from refab_common.bus.streams import CONTROL_STREAM, STEP_STREAM, open_session
from refab_common.bus.wire import Span
from refab_common.contracts.base import Command, Event, Model, Query, WorkerEvent
from refab_common.core import Core, Records, handles
from refab_common.runtime.process import serve_terms
from refab_common.runtime.service import Service
from refab_common.storage.database import open_database


class Words(Model):
    words: tuple[str, ...] = ()


class Say(Command[Words]):
    service = "speaker"
    words: tuple[str, ...]
    node: str | None
    key: str


class Said(Event):
    word: str


class Whispered(WorkerEvent):
    word: str


class Repeated(Event):
    word: str


class Heard(Query[Words]):
    service = "listener"


class Speaker(Core):
    name = "speaker"

    def __init__(self, settings):
        super().__init__(settings)
        self.taken = Records(self, "taken", bool)

    @handles
    def say(self, command: Say) -> Words:
        if command.key in self.taken:  # A request whose answer is late is sent again.
            return Words(words=command.words)
        self.taken.put(command.key, True)
        for word in command.words:
            self.emit(Whispered(node=command.node, worker="w", word=word) if command.node else Said(word=word))
            if word == "crash":
                raise KeyError(word)
        return Words(words=command.words)


class Listener(Core):
    name = "listener"
    fails_on = None

    def __init__(self, settings):
        super().__init__(settings)
        self.words = Records(self, "words", str)

    @handles
    def said(self, event: Said):
        self.words.put(str(len(self.words)), event.word)
        self.emit(Repeated(word=event.word))
        if event.word == self.fails_on:
            raise KeyError(event.word)

    @handles
    def whispered(self, event: Whispered):
        self.said(event)


class Listening(Service):
    @handles
    async def heard(self, query: Heard) -> Words:
        return Words(words=tuple(self.core.words.values()))


class PausingListening(Listening):
    """What is said is routine, and what is whispered is urgent."""

    routine_events = (Said,)
    has_work = False

    def is_unused(self):
        return not self.has_work


class ListeningWorker(Listening):
    def make_reader(self, position, applied):
        return WorkerReader("n.1", position, applied, self.deliver)


class ServiceHarness:
    """The test's handle on the sample services: it runs them, sends them commands and waits for their events."""

    def __init__(self, settings, client):
        self.settings, self.client, self.latest = settings, client, {}

    @asynccontextmanager
    async def running(self, core, service=Service):
        def make():
            self.latest[core] = service(core(Model()), self.settings)
            return self.latest[core]

        stop = asyncio.Event()
        task = asyncio.create_task(serve_terms(make, stop))
        try:
            yield
        finally:
            stop.set()
            await task

    async def say(self, *words, node=None):
        await ask(self.client, Say(words=words, node=node, key=secrets.token_hex(8)))

    async def await_listener(self):
        """Until it answers, whatever it has heard by then."""
        await ask(self.client, Heard())

    async def await_heard(self, *words):
        async with asyncio.timeout(60):
            while len(heard := (await ask(self.client, Heard())).words) < len(words):
                await asyncio.sleep(0.01)
        assert heard == words

    async def stream(self, name=CONTROL_STREAM):
        """The events that a reader takes, in order."""
        applied, events = {}, []
        async with open_session(self.settings, "test") as session:
            for sequence in range((await session.jetstream.stream_info(name)).state.last_seq):
                message = await session.message(name, seq=sequence + 1)
                if (span := Span.read(message.headers)).follows(applied.get(span.source, 0)):
                    applied[span.source] = span.last
                    events += json.loads(message.data)
        return events

    async def await_stream(self, kind, count, by=""):
        async with asyncio.timeout(60):
            while True:
                events = await self.stream(STEP_STREAM if kind == "step-recorded" else CONTROL_STREAM)
                if sum(event["type"] == kind and event["source"].startswith(by) for event in events) >= count:
                    return events
                await asyncio.sleep(0.01)

    async def publish(self, packet, source, confirmed, data=None):
        async with open_session(self.settings, "test") as session:
            headers = packet.headers(source, confirmed)
            await session.jetstream.publish(packet.subject, data or packet.data, headers=headers)


@pytest.fixture(name="scenario")
def scenario_fixture(nats_server, database_url, tmp_path):
    """Gives a decorator that at once runs an async function, and passes it a `ServiceHarness`."""

    def run(steps):
        async def main():
            settings = nats_server.settings(data_dir=tmp_path, database_url=database_url)
            options = {"reconnect_time_wait": 0.05, "max_reconnect_attempts": -1} | options_for(settings, "test")
            async with await nats.connect(nats_server.url, **options) as client:
                await steps(ServiceHarness(settings, client))

        asyncio.run(main())

    return run


@asynccontextmanager
async def database(url, folder, migrations=()):
    opened = open_database(url, "test", folder)
    try:
        await opened.migrate(migrations)
        yield opened
    finally:
        await opened.close()
