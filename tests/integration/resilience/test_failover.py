"""Faults that `make chaos` meets only by chance, each staged on the runtime."""

import asyncio
import errno
import os
import time

import asyncpg
import pytest
from sqlalchemy import insert, update

from refab_common.bus import readers, rpc
from refab_common.bus.rpc import ask
from refab_common.bus.wire import Numbering, Span
from refab_common.contracts.output import Piece
from refab_common.contracts.workflows import WORKFLOW_TARGET
from refab_common.errors import NotFound, Unreachable
from refab_common.runtime.clock import Clock
from refab_common.storage import schema
from refab_common.storage.store import Commit, Store
from refab_common.subjects import REQUESTS, SPAN_HEADER
from refab_monitor import output
from refab_worker.launcher import segments
from support.sample_services import Heard, Listener, Listening, ListeningWorker, Said, Speaker, Whispered, database
from support.sample_services import scenario_fixture as scenario_fixture

pytestmark = pytest.mark.heavy

on_sqlite = pytest.mark.parametrize("database_url", [None])


@on_sqlite
def test_a_stopped_leader_holds_up_no_request(scenario, monkeypatch):
    monkeypatch.setattr(rpc, "ANSWER_SECONDS", 3600)

    @scenario
    async def steps(harness):
        stopped = await harness.client.subscribe(f"{REQUESTS}.listener.*", queue="listener")
        early = asyncio.create_task(ask(harness.client, Heard()))
        await stopped.next_msg(60)
        async with harness.running(Listener, Listening), asyncio.timeout(60):
            replies = [await early] + [await ask(harness.client, Heard()) for _ in range(20)]
        assert {reply.words for reply in replies} == {()}


def test_a_standby_takes_the_lease_from_a_leader_that_stopped_in_a_transaction(postgres_server, tmp_path):
    url = postgres_server.fresh_url()

    async def steps():
        async with database(url, tmp_path) as opened, asyncio.timeout(60):
            await (leader := Store(opened, "test", {})).take_lease()
            await leader.give_up_lease()
            stopped = await asyncpg.connect(url.replace("+asyncpg", "").format(service="test"))
            await stopped.execute("BEGIN; UPDATE source SET last_number = 7")
            try:
                while not (term := await Store(opened, "test", {}).take_lease()):
                    await asyncio.sleep(0.05)
            finally:
                stopped.terminate()
        assert term.last_number == 0

    asyncio.run(steps())


@on_sqlite
def test_a_deposed_leader_that_wakes_does_not_answer_from_its_old_state(scenario):
    def take_over(connection):
        connection.execute(update(schema.source).values(epoch=schema.source.c.epoch + 1, lease_until=1))
        connection.execute(insert(schema.records).values(kind="words", key="0", body='"new"'))

    @scenario
    async def steps(harness):
        async with harness.running(Listener, Listening):
            await harness.await_listener()
            await harness.latest[Listener].database.run(take_over)
            harness.latest[Listener]._store._leads_until = 0  # As it is after a pause.
            assert (await ask(harness.client, Heard(), retry_timeout=60)).words == ("new",)


@on_sqlite
def test_no_refusal_comes_from_state_whose_commit_failed(scenario):
    async def refuse(query):
        raise NotFound("there is no such job")

    @scenario
    async def steps(harness):
        async with harness.running(Listener, Listening):
            await harness.await_listener()
            harness.latest[Listener]._uncommitted = True
            with pytest.raises(Unreachable):
                await harness.latest[Listener]._answerer_for_query(refuse)(Heard())


@on_sqlite
@pytest.mark.parametrize("absence", ["down", "out of touch"])
def test_a_worker_that_returns_takes_all_that_it_missed_in_one_step(scenario, monkeypatch, absence):
    woken, fetch = asyncio.Event(), readers.WorkerReader._fetch

    async def fetch_once_woken(*arguments):
        await woken.wait()
        await fetch(*arguments)

    async def whisper(harness):
        for word in ("start", "never mind"):
            await harness.say(word, node="n.1")
        await harness.await_stream("whispered", 2)

    @scenario
    async def steps(harness):
        async with harness.running(Speaker):
            if absence == "down":
                await whisper(harness)
            async with harness.running(Listener, ListeningWorker):
                await harness.await_listener()
                while not (reader := harness.latest[Listener]._reader).caught_up:
                    await asyncio.sleep(0.01)
                if absence == "out of touch":
                    reader._trusted_until = 0
                    monkeypatch.setattr(readers.WorkerReader, "_fetch", fetch_once_woken)
                    await whisper(harness)
                    woken.set()
                events = await harness.await_stream("step-recorded", 2, by="listener")  # The first is of its start.
                events += await harness.stream()
        whispers = [event["id"] for event in events if event["type"] == "whispered"]
        assert whispers in [event["data"]["inputs"] for event in events if event["type"] == "step-recorded"]


@on_sqlite
def test_a_worker_finds_a_lost_message_that_another_sources_has_overtaken(scenario, monkeypatch):
    monkeypatch.setattr(readers, "AUDIT_SECONDS", 0.05)
    take, lost = readers.WorkerReader._take, []

    def lose_the_first(reader, *message):
        take(reader, *message) if lost else lost.append(message)

    monkeypatch.setattr(readers.WorkerReader, "_take", lose_the_first)

    @scenario
    async def steps(harness):
        for source in ("scheduler/1", "inventory/1"):
            (packet,) = Numbering(source).pack(0, [(Whispered(node="n.1", worker="w", word=source), "")])
            await harness.publish(packet, source, confirmed=0)
        harness.settings = harness.settings.model_copy(update={"nats_url": ",".join([harness.settings.nats_url] * 2)})
        async with harness.running(Listener, ListeningWorker):
            await harness.await_heard("inventory/1", "scheduler/1")


@on_sqlite
def test_a_full_disk_is_waited_out_whichever_file_it_hits(scenario, monkeypatch):
    failures = [OSError(errno.ENOSPC, "No space left on device")]

    async def prepare(service):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(Listening, "prepare", prepare)

    @scenario
    async def steps(harness):
        async with harness.running(Listener, Listening):
            await harness.await_listener()
        assert not failures


@pytest.mark.parametrize(("patience", "kept"), [(3600, b"last words"), (0, b"")])
def test_the_output_of_a_job_that_ends_on_a_full_disk_waits_for_room(tmp_path, monkeypatch, patience, kept):
    (spool := tmp_path / "spool").mkdir()
    (tmp_path / f"spool{segments.LIMITS_SUFFIX}").write_text(f"[1000000, {patience}]")
    write, refusals = os.write, [OSError(errno.ENOSPC, "No space left on device")] * 3

    def write_at_last(file, data):
        if data == b"last words" and refusals:
            raise refusals.pop()
        return write(file, data)

    monkeypatch.setattr(os, "write", write_at_last)
    stream = segments.SpooledStream(f"{spool}/1-1.stdout")
    stream.write(b"last words")
    stream.close()
    assert b"".join(file.read_bytes() for file in spool.iterdir()) == kept


def test_time_runs_on_when_the_clock_is_set_back(monkeypatch):
    def read(wall, elapsed):
        monkeypatch.setattr(time, "time", lambda: wall)
        monkeypatch.setattr(time, "monotonic", lambda: elapsed)
        return clock.now()

    clock = Clock()
    assert [read(1e6, time.monotonic()) for _ in range(2)] == [1e6, 1e6]
    began = time.monotonic()
    assert read(1e6 - 90, began + 10) == pytest.approx(1e6 + 5, abs=0.01)
    assert read(1e6 + 200, began + 300) == 1e6 + 200, "the wall clock has caught up"
    assert read(5, began + 301) == 5, "it had been wrong by days"


def test_a_successor_knows_the_time_of_the_last_step(tmp_path):
    async def steps():
        async with database(None, tmp_path) as opened:
            await (store := Store(opened, "test", {})).take_lease()
            await store.commit(Commit(at=12.5, last_number=1, packets=Numbering("t/1").pack(0, [(Said(word=""), "")])))
            await store.give_up_lease()
            assert (await store.take_lease()).last_at == 12.5

    asyncio.run(steps())


@pytest.mark.parametrize(
    "header", ["a\0/1 1 1 0 0", 'a"/1 1 1 0 0', "a/1 1 -1 0 0", f"a/1 1 {'9' * 5000} 0 0", "a/1 1"]
)
def test_a_header_that_could_not_be_stored_or_quoted_is_not_read(header):
    assert Span.read({SPAN_HEADER: header}) is None
    assert Span.read({SPAN_HEADER: "worker:n-1.a+b/3f 1 2 0 0"}) == ("worker:n-1.a+b/3f", 1, 2, 0, 0)


def test_the_workflow_services_subjects_pass_between_servers():
    assert "@" not in WORKFLOW_TARGET


def test_a_deposed_monitor_that_wakes_in_a_write_repeats_no_output(tmp_path, monkeypatch):
    files, piece = output.OutputFiles(tmp_path, 1 << 20), Piece(job="1", attempt=1, stream="stdout", offset=0, size=3)
    as_it_was = output.StreamFiles(path := files.path("1", 1, "stdout"))
    files.store([(piece, b"one"), (piece.model_copy(update={"offset": 3}), b"two")])
    monkeypatch.setattr(output, "StreamFiles", lambda path: as_it_was)
    files.store([(piece, b"one")])
    assert path.read_bytes() == b"onetwo"
