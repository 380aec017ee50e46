"""With the index, a job's story and its wait are what they are without it, and few other messages are read."""

import asyncio
import json
import sqlite3
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
from compatibility import record_exports

from refab import Workflow
from refab_common.bus.streams import CONTROL_STREAM, open_session
from refab_common.bus.wire import Numbering, type_in
from refab_common.contracts import events
from refab_common.contracts.catalogue import is_sample
from refab_common.errors import Refused
from refab_common.storage.outbox import Packet
from refab_common.subjects import EVENTS, token
from refab_gateway.events.index import indexer
from refab_gateway.events.index.keys import WantedKeys
from refab_gateway.events.index.reader import IndexedReader
from refab_gateway.events.job_filter import JobFilter
from refab_gateway.events.jobs_ahead import JobsAhead
from refab_gateway.events.reader import read_events
from refab_gateway.events.stream_reader import Sink
from refab_gateway.events.wait_breakdown import read_wait
from refab_gateway.storage import event_index
from refab_gateway.storage.event_index import EventIndex
from support.in_memory.recording import RecordedCluster


class Story(Sink):
    def __init__(self, id, name=None):
        self.keys = WantedKeys()
        self._filter = JobFilter(id, name, self.keys)
        self.events = []
        self.messages_read = 0

    def add(self, message):
        self.messages_read += 1
        if type_in(message.subject) != "state-recorded":
            self.take(json.loads(message.data))

    def take(self, batch):
        self.events += [event["id"] for event in batch if self._filter.includes(event)]
        return self.events


class Gateway:
    """The part of a gateway that reads events, on a real bus."""

    def __init__(self, server, folder):
        self.runtime, self.event_index = server.settings(), EventIndex(folder)
        self.check_bus = lambda: None

    async def publish(self, source, *packets):
        async with open_session(self.runtime, "test") as session:
            for packet in packets:
                await session.jetstream.publish(packet.subject, packet.data, headers=packet.headers(source, 0))

    async def publish_history(self, history):
        async with open_session(self.runtime, "test") as session:
            for event in history:
                source, number = event["source"], int(event["id"].rpartition("/")[2])
                subject = f"{EVENTS}.{event['type']}.{token(source.partition('/')[0])}.-"
                packet = Packet(subject, number, number, 0, json.dumps([event]).encode())
                await session.jetstream.publish(subject, packet.data, headers=packet.headers(source, number - 1))

    @asynccontextmanager
    async def indexing(self):
        task = asyncio.create_task(indexer.keep_index_current(self.event_index, self.runtime))
        yield
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def await_index(self):
        async with open_session(self.runtime, "test") as session, asyncio.timeout(60):
            last = (await session.jetstream.stream_info(CONTROL_STREAM)).state.last_seq
            while True:
                with suppress(sqlite3.DatabaseError):
                    position = await self.event_index.position()
                    if position.sequence == last and await position.is_on_bus(session):
                        return
                await asyncio.sleep(0.02)

    async def update_index(self):
        async with self.indexing():
            await self.await_index()

    async def story(self, id, name=None):
        await read_events(self, None, None, story := Story(id, name), usage=False, keys=story.keys)
        return story


@pytest.fixture
def gateway(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr(indexer, "INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(indexer, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(event_index, "PAGE_MESSAGES", 3)
    monkeypatch.setattr(event_index, "BLOCK_MESSAGES", 100)
    return Gateway(nats_server, tmp_path)


def history_of(cluster):
    return [event for event in cluster.stream if event["type"] != "step-recorded" and not is_sample(event["type"])]


def some_ids(history):
    """Submissions, the members of arrays that started, and workflows with their nodes. Each comes with a name."""
    named = {(event["data"]["job"], None) for event in history if event["type"] in ("job-submitted", "job-started")}
    for workflow in {event["data"]["workflow"] for event in history if event["type"] == "workflow-started"}:
        nodes = enumerate(("top", "left", "right", "bottom"))
        named |= {(workflow, None), *((f"{workflow}.{number}", name) for number, name in nodes)}
    return sorted(named, key=str)[:: 1 + len(named) // 20]


async def wait_of(backend, job):
    with suppress(Refused):
        return await read_wait(backend, job, None, None)


@pytest.mark.parametrize(
    "scenario",
    ["workflows", *(pytest.param(name, marks=pytest.mark.heavy) for name in ("evictions", "storm-0", "storm-3"))],
)
def test_the_index_changes_no_story_and_no_wait(gateway, scenario, tmp_path):
    cluster = record_exports.SCENARIOS[scenario]()
    history = history_of(cluster)
    (empty := tmp_path / "empty").mkdir()
    without_index = SimpleNamespace(**vars(gateway) | {"event_index": EventIndex(empty)})

    async def compare():
        # The last tenth is not indexed, like the latest events on a live cluster.
        await gateway.publish_history(history[: (cut := len(history) * 9 // 10)])
        await gateway.update_index()
        await gateway.publish_history(history[cut:])
        for id, name in some_ids(history):
            story = await gateway.story(id, name)
            assert story.events == Story(id, name).take(history) != [], id
            assert story.messages_read < len(history)
            if any(event["type"] == "job-started" and event["data"]["job"] == id for event in history):
                assert await wait_of(gateway, job := cluster.job(id)) == await wait_of(without_index, job), id

    asyncio.run(compare())


def test_a_story_reads_no_message_of_the_jobs_that_ran_meanwhile(gateway):
    cluster = RecordedCluster()
    cluster.add_node("n1", cpus=1)
    held, waiting = cluster.submit(1, hold=True), cluster.submit(1, require=["large"])
    for _ in range(30):
        cluster.submit(1)
        cluster.advance(2)
    cluster.add_node("n2", traits=["large"])
    cluster.change("release", held)
    cluster.advance(10)

    async def read():
        await gateway.publish_history(history_of(cluster))
        await gateway.update_index()
        return [await gateway.story(id) for id in (held, waiting)]

    for story in asyncio.run(read()):
        assert 8 <= len(story.events) <= story.messages_read <= len(story.events) + 2


def released(source, *jobs):
    return [source.pack(1e9, [(events.JobReleased(job=job), "")])[0] for job in jobs]


def test_a_repeated_message_is_told_once_wherever_the_index_ends(gateway):
    first, second = released(source := Numbering("scheduler/a"), "1", "1")

    async def read():
        await gateway.publish(source.source, first, first, second)
        await gateway.update_index()
        await gateway.publish(source.source, second, *released(source, "1"))
        return (await gateway.story("1")).events

    assert asyncio.run(read()) == ["scheduler/a/1", "scheduler/a/2", "scheduler/a/3"]


@pytest.mark.parametrize("fault", ["wiped bus", "damaged file"])
def test_an_index_that_is_wrong_is_not_used_and_is_built_again(gateway, nats_server, fault):
    async def read():
        await gateway.publish("scheduler/a", *released(Numbering("scheduler/a"), "2", "1"))
        await gateway.update_index()
        if fault == "wiped bus":
            await asyncio.to_thread(nats_server.wipe)
        else:
            await gateway.event_index.close()
            gateway.event_index.path.write_bytes(b"damaged" * 1000)
        await gateway.publish("scheduler/b", *released(Numbering("scheduler/b"), "3", "4", "4"))
        before = await gateway.story("3")
        await gateway.update_index()
        return before, await gateway.story("3")

    before, after = asyncio.run(read())
    assert (before.events, after.events, after.messages_read) == (["scheduler/b/1"], ["scheduler/b/1"], 1)


def test_two_gateways_share_an_index(gateway, nats_server, tmp_path):
    other, source = Gateway(nats_server, tmp_path), Numbering("scheduler/a")

    async def read():
        async with gateway.indexing(), other.indexing():
            for _ in range(20):
                await gateway.publish(source.source, *released(source, "1", "2"))
            await gateway.await_index()
        return [await one.story("1") for one in (gateway, other)]

    assert [(len(story.events), story.messages_read) for story in asyncio.run(read())] == [(20, 20)] * 2


def test_the_entries_of_expired_messages_are_deleted(gateway):
    async def found_after_expiry():
        index = gateway.event_index
        await index.add(0, [("job 1", 99), ("job 1", 150)], event_index.Position(150, 1))
        await index.drop_before(120)
        return await index.find({"job 1": 1}, 150)

    assert asyncio.run(found_after_expiry()) == {"job 1": [150]}


def waits_and_messages_read(gateway, cluster, ids, monkeypatch):
    """Returns each job's wait, together with the number of messages that were fetched through the index for it."""
    fetched, fetch_one = [], IndexedReader._fetch_one
    monkeypatch.setattr(IndexedReader, "_fetch_one", lambda self, at: fetched.append(at) or fetch_one(self, at))

    async def read():
        await gateway.publish_history(history_of(cluster))
        await gateway.update_index()
        results = []
        for id in ids:
            fetched.clear()
            results.append((await read_wait(gateway, cluster.job(id), None, None), len(fetched)))
        return results

    return asyncio.run(read())


def test_a_wait_costs_the_same_however_many_jobs_share_the_allocation(gateway, monkeypatch):
    cluster = RecordedCluster()
    cluster.add_node("n1", cpus=1)
    jobs = [cluster.submit(0.3) for _ in range(100)]
    cluster.advance(50)
    assignments = [event["data"] for event in cluster.stream if event["type"] == "jobs-assigned"]
    assert len({data["allocation"]["id"] for data in assignments}) == 1

    (_, early_cost), (wait, late_cost) = waits_and_messages_read(gateway, cluster, [jobs[9], jobs[99]], monkeypatch)

    # The early job waited while most of the others were submitted, and the late one while they ran.
    assert max(early_cost, late_cost) <= 2 * min(early_cost, late_cost)
    assert [(part.cause, round(part.seconds, 1)) for part in wait.parts] == [("jobs-ahead", 29.7)]


def test_the_index_does_not_change_the_wait_of_a_workflows_node(gateway):
    cluster = RecordedCluster()
    cluster.add_node("n1", cpus=1)
    flow = Workflow("one")
    flow.add("only", ["only"])
    cluster.parts["worker:n1"].paused = True
    workflow = cluster.workflows.submit(flow.describe())
    cluster.advance(1)
    cluster.parts["worker:n1"].paused = False
    cluster.settle()
    node = cluster.job(cluster.running()[0]).model_copy(update={"id": f"{workflow}.0"})

    async def read():
        await gateway.publish_history(history_of(cluster))
        await gateway.update_index()
        return await read_wait(gateway, node, None, None)

    assert [(part.cause, part.seconds) for part in asyncio.run(read()).parts] == [("dispatch", 1)]


def test_only_the_exit_of_a_job_that_stayed_on_the_allocation_frees_it():
    def last_exit(limit):
        ahead = JobsAhead(WantedKeys(), {5}, limit)
        runs = [{"job": str(ticket), "ticket": ticket} for ticket in range(1, 7)]
        ahead.note_assignment({"allocation": {"id": "a1"}, "batches": [{"runs": runs}]})
        ahead.note_exit(1, at=10)
        ahead.note_exit(7, at=20)  # Jobs 2 to 4 were taken back, and this is one of them on another allocation.
        return ahead.last_exit_before(5), ahead.needs_higher_limit

    assert (last_exit(limit=3), last_exit(limit=4)) == ((None, True), (10, False))
