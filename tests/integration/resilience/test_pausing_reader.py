"""A service that reads routine events in batches, on real NATS."""

import asyncio

import pytest

from refab_common.bus import pausing_reader
from refab_common.bus.streams import CONTROL_STREAM, open_session
from refab_common.bus.wire import Numbering
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import bus_settings
from support.cluster import LocalCluster
from support.sample_services import Listener, PausingListening, Said, Speaker, Whispered
from support.sample_services import scenario_fixture as scenario_fixture
from support.waiting import wait_until

on_sqlite = pytest.mark.parametrize("database_url", [None])


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(pausing_reader, "PAUSE_SECONDS", 0.02)
    monkeypatch.setattr(pausing_reader, "AWAKE_SECONDS", 0.02)


@pytest.fixture
def pause_for_ever(monkeypatch):
    """Gives a function that returns once the listener is in a pause that only an urgent event can end."""
    pause, began = pausing_reader.PausingReader._pause, asyncio.Event()

    async def endless_pause(reader, *arguments):
        monkeypatch.setattr(pausing_reader, "PAUSE_SECONDS", 3600)
        began.set()
        return await pause(reader, *arguments)

    monkeypatch.setattr(pausing_reader.PausingReader, "_pause", endless_pause)
    return lambda: asyncio.wait_for(began.wait(), 60)


async def await_pause(harness, is_paused=True):
    await harness.await_listener()
    async with asyncio.timeout(60):
        while harness.latest[Listener]._reader.is_paused != is_paused:
            await asyncio.sleep(0.005)


@on_sqlite
def test_a_pause_delivers_nothing_until_an_urgent_event_brings_all_in_order(scenario, pause_for_ever):
    numbering = Numbering("other/1")
    one, two = (numbering.pack(0, [(Said(word=word), "")])[0] for word in "12")
    (urgent,) = numbering.pack(0, [(Whispered(node="n", worker="w", word="3"), "")])

    @scenario
    async def steps(harness):
        async with harness.running(Listener, PausingListening):
            await pause_for_ever()
            for packet in (two, one, one, two):  # The first is void, because its predecessor is missing.
                await harness.publish(packet, "other/1", confirmed=0)
            assert (await harness.client.jetstream().stream_info(CONTROL_STREAM)).state.consumer_count == 0
            await harness.await_heard()
            await harness.publish(urgent, "other/1", confirmed=0)
            await harness.await_heard("1", "2", "3")


@on_sqlite
def test_routine_events_arrive_once_after_each_pause_and_leave_no_task_behind(scenario):
    @scenario
    async def steps(harness):
        words, tasks = [], []
        async with harness.running(Speaker), harness.running(Listener, PausingListening):
            for word in "abcdefghij":
                await await_pause(harness)
                words.append(word)
                await harness.say(word)
                await harness.await_heard(*words)
                tasks.append(len(asyncio.all_tasks()))
        assert min(tasks[-3:]) < min(tasks[:3]) + 5


@on_sqlite
def test_the_reader_stays_awake_once_its_service_has_work(scenario):
    @scenario
    async def steps(harness):
        async with harness.running(Speaker), harness.running(Listener, PausingListening):
            await await_pause(harness)
            harness.latest[Listener].has_work = True
            await await_pause(harness, is_paused=False)
            await harness.say("a")
            await harness.await_heard("a")
            assert (
                await harness.client.jetstream().stream_info(CONTROL_STREAM)
            ).state.consumer_count == 2  # One is the speaker's.


@on_sqlite
def test_a_paused_reader_notices_a_new_stream(scenario):
    @scenario
    async def steps(harness):
        async with harness.running(Speaker), harness.running(Listener, PausingListening):
            await harness.say("a", "b")
            await harness.await_heard("a", "b")
            await await_pause(harness)
            await harness.client.jetstream().delete_stream(CONTROL_STREAM)
            (packet,) = Numbering("other/1").pack(0, [(Said(word="c"), "")])
            await harness.publish(packet, "other/1", confirmed=0)
            await harness.await_heard("a", "b", "c")


def test_without_devices_and_pools_only_the_scheduler_and_the_inventory_read_all_the_time(tmp_path):
    async def count_readers(home):
        async with open_session(bus_settings(HomePaths(home)), "test") as session:
            consumers = await session.jetstream.consumers_info(CONTROL_STREAM)
        return sum(consumer.config.filter_subject == "refab.events.>" for consumer in consumers)

    with LocalCluster(tmp_path / "home", "nodes: [{name: n1, cpus: 1}]") as cluster:
        assert cluster.client.run(["true"]).state == "succeeded"
        wait_until(lambda: asyncio.run(count_readers(cluster.home)) == 2, "two readers to pause")
        waiting = cluster.client.submit(["true"], function="missing").id
        wait_until(lambda: cluster.client.why(waiting).code == "no-image", "the accelerator's verdict")
