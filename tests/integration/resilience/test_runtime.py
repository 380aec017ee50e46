"""The service runtime's promises, with a toy core on real NATS, SQLite and PostgreSQL."""

import asyncio
import threading
from contextlib import AsyncExitStack
from operator import itemgetter
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select, text, update

from refab_common.bus.rpc import ask
from refab_common.bus.wire import Numbering
from refab_common.contracts.base import Query
from refab_common.contracts.requests.runtime import ListSetAside, ResolveSetAside
from refab_common.errors import DatabaseAway, LeadershipLost, RefabError
from refab_common.runtime.service import Service, handles_unlocked
from refab_common.storage import schema
from refab_common.storage.database import open_database
from refab_common.storage.store import Commit, Store
from refab_monitor.app import Monitor
from refab_scheduler.app import Scheduler
from support.sample_services import Listener, Listening, ListeningWorker, Said, Speaker, Words, database
from support.sample_services import scenario_fixture as scenario_fixture

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("listening", [Listening, ListeningWorker])
def test_events_arrive_once_and_in_order_across_restarts(scenario, listening):
    node = "n.1" if listening is ListeningWorker else None

    @scenario
    async def steps(harness):
        async with harness.running(Speaker), harness.running(Listener, listening):
            await harness.say("a", "b", node=node)
            await harness.await_heard("a", "b")
        async with harness.running(Speaker):
            await harness.say("c", node=node)
            async with harness.running(Listener, listening):
                await harness.await_heard("a", "b", "c")
                await harness.say("d", node=node)
                await harness.await_heard("a", "b", "c", "d")


def test_a_step_record_names_inputs_and_outputs(scenario):
    @scenario
    async def steps(harness):
        async with harness.running(Speaker), harness.running(Listener, Listening):
            await harness.say("a", "b")
            records = await harness.await_stream("step-recorded", 4)
            events = await harness.stream()

        # Each service begins with a snapshot and its first step.
        a, b, again_a, again_b = (event for event in events if int(event["id"].rpartition("/")[2]) > 2)
        listened, spoke = sorted((record for record in records if record["id"].endswith("/2")), key=itemgetter("id"))
        assert (spoke["source"], spoke["data"]["last_event"]) == (a["source"] + "-steps", 4)
        (command,) = spoke["data"]["inputs"]
        assert (command["type"], command["data"]["words"], a["cause"]) == ("say", ["a", "b"], command["id"])
        assert spoke["data"]["outputs"] == listened["data"]["inputs"] == [a["id"], b["id"]]
        assert [again_a["cause"], again_b["cause"]] == [a["id"], b["id"]]
        assert (a["specversion"], a["type"], a["time"][-1], a["data"]) == ("1.0", "said", "Z", {"word": "a"})


@pytest.mark.parametrize("loss", ["tail", "store"])
def test_what_the_bus_loses_is_published_again_causes_first(scenario, nats_server, loss):
    @scenario
    async def steps(harness):
        async with harness.running(Speaker), harness.running(Listener, Listening):
            await harness.say("a")
            await harness.await_stream("repeated", 1)
            saved = nats_server.save_store()
            await harness.say("b")
            await harness.await_stream("repeated", 2)
        async with harness.running(Speaker):
            await harness.say("unread")
        nats_server.wipe() if loss == "store" else nats_server.restore_store(saved)

        async with harness.running(Listener, Listening):
            await harness.await_heard("a", "b")
            async with harness.running(Speaker):
                await harness.say("c")
                await harness.await_heard("a", "b", "unread", "c")
                events = await harness.await_stream("repeated", 4)

        ids = [event["id"] for event in events]
        repeated = [event for event in events if event["type"] == "repeated"]
        assert [event["data"]["word"] for event in repeated] == ["a", "b", "unread", "c"]
        assert all(ids.index(event["cause"]) < ids.index(event["id"]) for event in repeated)


def test_a_message_stored_after_its_predecessor_failed_is_void(scenario):
    numbering = Numbering("other/1")
    one, two, three = (numbering.pack(0, [(Said(word=word), "")])[0] for word in "123")

    @scenario
    async def steps(harness):
        async with harness.running(Listener, Listening):
            for packet in (two, one, one, two, three):
                await harness.publish(packet, "other/1", confirmed=0)
            await harness.await_heard("1", "2", "3")


def test_a_worker_fetches_a_message_that_never_reached_it(scenario):
    @scenario
    async def steps(harness):
        async with harness.running(Speaker), harness.running(Listener, ListeningWorker):
            await harness.say("a", node="n.1")
            await harness.await_heard("a")
            reader = harness.latest[Listener]._reader
            reader._take = lambda *message: delattr(reader, "_take")  # Drops one.
            await harness.say("missed", node="n.1")
            await harness.say("not mine", node="n2")
            await harness.say("c", node="n.1")
            await harness.await_heard("a", "missed", "c")


def test_an_input_that_raises_is_set_aside_and_can_be_retried(scenario, monkeypatch):
    monkeypatch.setattr(Listener, "fails_on", "bad")

    @scenario
    async def steps(harness):
        async with harness.running(Speaker), harness.running(Listener, Listening):
            with pytest.raises(RefabError, match="nothing was changed"):
                await harness.say("never", "crash")
            await harness.say("a", "bad", "c")
            await harness.await_heard("a", "c")
            (packet,) = Numbering("other/1").pack(0, [(Said(word="x"), "")])
            await harness.publish(packet, "other/1", confirmed=0, data=b"""[{"type": "said", "data": 5}]""")
            await harness.await_stream("input-set-aside", 2)
            bad, malformed = (await ask(harness.client, ListSetAside(), service="listener")).events
            assert (bad.error, malformed.error[:9]) == ("KeyError('bad')", "malformed")

            monkeypatch.setattr(Listener, "fails_on", None)
            await ask(harness.client, ResolveSetAside(input=bad.id, action="retry"), service="listener")
            await ask(harness.client, ResolveSetAside(input=malformed.id, action="discard"), service="listener")
            await harness.await_heard("a", "c", "bad")
            assert (await ask(harness.client, ListSetAside(), service="listener")).events == ()


@pytest.mark.parametrize("committed", [False, True])
def test_after_an_uncertain_commit_the_state_is_reloaded(scenario, monkeypatch, committed):
    commit, failures = Store.commit, []

    async def fail_once(store, what):
        failing = not failures and ("words", "0") in what.records
        if committed or not failing:
            await commit(store, what)
        if failing:
            failures.append(what)
            raise DatabaseAway("the connection broke")

    monkeypatch.setattr(Store, "commit", fail_once)

    @scenario
    async def steps(harness):
        async with harness.running(Speaker), harness.running(Listener, Listening):
            await harness.say("a")
            await harness.await_stream("repeated", 1)
            await harness.say("b")
            await harness.await_heard("a", "b")
            events = await harness.await_stream("repeated", 2)
        assert (len(failures), [e["data"]["word"] for e in events if e["type"] == "repeated"]) == (1, ["a", "b"])


class CountRecords(Query[Words]):
    service = "speaker"


def test_a_slow_query_of_the_archive_delays_no_command(scenario):
    began, may_end, counts = threading.Event(), threading.Event(), []

    def count_slowly(connection):
        count = select(func.count()).where(schema.records.c.kind == "taken")
        counts.append(connection.scalar(count))
        began.set()
        while not may_end.is_set():
            connection.execute(text("SELECT 1" if connection.dialect.name == "sqlite" else "SELECT pg_sleep(0.01)"))
        counts.append(connection.scalar(count))

    class SlowToCount(Service):
        @handles_unlocked
        async def count(self, query: CountRecords) -> Words:
            await self.database.read(count_slowly)
            return Words()

    @scenario
    async def steps(harness):
        async with harness.running(Speaker, SlowToCount):
            await harness.say("before")
            query = asyncio.create_task(ask(harness.client, CountRecords()))
            try:
                assert await asyncio.to_thread(began.wait, 60)
                await harness.say("meanwhile")
                assert not query.done()
            finally:
                may_end.set()
            await query
        assert counts[:2] == [1, 1]  # The query did not see the commit that was made while it ran.


def test_one_leader_at_a_time_and_a_deposed_one_cannot_commit(database_url, tmp_path, monkeypatch):
    monkeypatch.setattr("refab_common.storage.store.LEASE_SECONDS", 3600)

    async def steps():
        async with AsyncExitStack() as stack:
            databases = [await stack.enter_async_context(database(database_url, tmp_path)) for _ in range(2)]
            first, second = (Store(opened, "test", {}) for opened in databases)
            term = await first.take_lease()
            await first.renew_lease()
            assert await second.take_lease() is None

            await databases[0].run(lambda connection: connection.execute(update(schema.source).values(lease_until=1)))
            assert (await second.take_lease()).source == term.source
            with pytest.raises(LeadershipLost):
                await first.commit(Commit(at=0, records={("kind", "key"): "late"}))
            assert await second.load() == {}

    asyncio.run(steps())


@pytest.mark.parametrize("service", [Service, Scheduler, Monitor])
def test_migrations_make_the_declared_schema(database_url, tmp_path, service):
    def differences(connection):
        return compare_metadata(MigrationContext.configure(connection), [schema.metadata, service.archive_tables])

    async def steps():
        async with database(database_url, tmp_path, service.migrations) as opened:
            assert await opened.run(differences) == []

    asyncio.run(steps())


def test_a_damaged_database_is_named_and_not_waited_for(tmp_path):
    (tmp_path / "state.sqlite").write_bytes(b"junk" * 1000)
    with pytest.raises(RefabError, match=r"state\.sqlite is unusable") as raised:
        asyncio.run(open_database(None, "test", tmp_path).migrate(()))
    assert not isinstance(raised.value, DatabaseAway)


def test_a_database_from_a_newer_release_is_refused(tmp_path: Path):
    async def steps():
        async with database(None, tmp_path) as opened:
            await opened.run(
                lambda connection: connection.execute(text("UPDATE alembic_version SET version_num = 'x'"))
            )
            with pytest.raises(RefabError, match="newer Refab"):
                await opened.migrate(())

    asyncio.run(steps())
