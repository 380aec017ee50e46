"""Step records on real NATS: how services publish them on their own stream, and how an export merges them again."""

import asyncio
import time
from itertools import count

import pytest

from refab_common.bus import step_publisher
from refab_common.bus.rpc import ask
from refab_common.bus.streams import STEP_STREAM, open_session
from refab_common.bus.wire import Numbering, source_of, source_of_steps
from refab_common.contracts.events import JobReleased, StepRecorded
from refab_common.contracts.requests.runtime import PublishStepRecords
from refab_common.storage.store import Commit, Store
from refab_common.subjects import STEPS
from support.gateway import running_gateway
from support.sample_services import Listener, Listening, Speaker, database
from support.sample_services import scenario_fixture as scenario_fixture

on_sqlite = pytest.mark.parametrize("database_url", [None])


@pytest.fixture
def only_on_request(monkeypatch):
    monkeypatch.setattr(step_publisher, "BATCH_SECONDS", 3600)


def numbers(events):
    return [source_of(event["id"])[1] for event in events]


@on_sqlite
def test_step_records_share_a_message_and_leave_no_gap_among_the_events(scenario, only_on_request):
    @scenario
    async def steps(harness):
        async with harness.running(Speaker):
            await harness.await_stream("step-recorded", 1)
            for word in "abcde":
                await harness.say(word)
            events = await harness.await_stream("said", 5)
            await ask(harness.client, PublishStepRecords(), service="speaker")
            records = await harness.stream(STEP_STREAM)
            stream = await harness.client.jetstream().stream_info(STEP_STREAM)

        assert [event["type"] for event in events] == ["core-restored", "state-recorded", *["said"] * 5]
        assert numbers(events) == [1, 2, 3, 4, 5, 6, 7]
        assert [record["data"]["last_event"] for record in records] == [2, 3, 4, 5, 6, 7]
        assert stream.state.messages == 2


@on_sqlite
def test_a_service_that_stops_publishes_its_last_step_records(scenario, only_on_request):
    @scenario
    async def steps(harness):
        async with harness.running(Speaker):
            await harness.await_stream("step-recorded", 1)
            await harness.say("last")
        assert (await harness.stream(STEP_STREAM))[-1]["data"]["inputs"][0]["data"]["words"] == ["last"]


def test_step_records_that_the_bus_loses_are_published_again(scenario, nats_server):
    @scenario
    async def steps(harness):
        async with harness.running(Speaker):
            await harness.say("a")
            before = await harness.await_stream("step-recorded", 2)
        nats_server.wipe()
        async with harness.running(Speaker):
            await harness.say("b")
            after = await harness.await_stream("step-recorded", 4)
        assert (after[:2], numbers(after)) == (before, [1, 2, 3, 4])


@on_sqlite
def test_events_go_on_while_the_stream_of_step_records_refuses_messages(scenario):
    async def limit_messages(harness, size):
        async with open_session(harness.settings, "test") as session:
            info = await session.jetstream.stream_info(STEP_STREAM)
            await session.jetstream.update_stream(info.config, max_msg_size=size)

    @scenario
    async def steps(harness):
        await limit_messages(harness, 1)
        async with harness.running(Speaker), harness.running(Listener, Listening):
            await harness.say("a")
            await harness.await_heard("a")
            assert await harness.stream(STEP_STREAM) == []
            await limit_messages(harness, -1)
            await harness.await_stream("step-recorded", 4)


def test_the_next_term_goes_on_with_the_numbers_and_causes_after_pruning(database_url, tmp_path):
    async def steps():
        async with database(database_url, tmp_path) as opened:
            store, numbering = Store(opened, "test", {}), Numbering("test/1-steps", prefix=STEPS)
            await store.take_lease()
            for at in (1, 2, 3):
                packets = numbering.pack(at, [(record(0), "")])
                await store.commit(Commit(at=at, packets=packets, causes={"other/1": at}))
            await store.prune_step_outbox(confirmed=1, before=10)
            assert [packet.last for packet in await store.step_records(0, 3)] == [2, 3]
            await store.prune_step_outbox(confirmed=3, before=10)
            await store.give_up_lease()
            term = await store.take_lease()
            assert (term.last_step, term.last_at, term.causes) == (3, 3, {"other/1": 3})

    asyncio.run(steps())


def record(last_event, *inputs):
    return StepRecorded(settings="", inputs=inputs, outputs=None, last_event=last_event)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with running_gateway(tmp_path_factory) as running:
        yield running


class Service:
    """A service that the test plays. Its name and a number, such as `a1` or `a-steps1`, stand for an event's id."""

    incarnations = count()

    def __init__(self, gateway, name):
        self.gateway = gateway
        self.events = Numbering(f"{name}/{next(self.incarnations)}")
        self.steps = Numbering(source_of_steps(self.events.source), prefix=STEPS)

    def emit(self):
        """Publishes an event, and returns its id."""
        self.gateway.publish(self.events, *self.events.pack(time.time(), [(JobReleased(job="1"), "")]))
        return f"{self.events.source}/{self.events.last}"

    def publish_records(self, at, *records, after=None):
        self.steps.last = self.steps.last if after is None else after
        self.gateway.publish(self.steps, *self.steps.pack(at, [(one, "") for one in records]))


def exported(gateway, since, **options):
    def short(event):
        kind = "-steps" if event["type"] == "step-recorded" else ""
        return f"{event['source'].partition('/')[0]}{kind}{source_of(event['id'])[1]}"

    return " ".join(map(short, gateway.client.events(since=since, **options)))


def test_an_export_puts_each_late_record_after_its_inputs_and_before_the_next_event(gateway):
    a, b, began = Service(gateway, "a"), Service(gateway, "b"), time.time()
    first = a.emit()
    b.emit()
    second = a.emit()
    a.emit()
    b.publish_records(began, record(1, first), record(1, second))
    a.publish_records(began, record(1), record(2))
    a.publish_records(began + 3600, record(2), record(3), after=1)  # It overlaps, and the clock is far ahead.

    assert exported(gateway, began) == "a1 a-steps1 b1 b-steps1 a2 a-steps2 b-steps2 a3 a-steps3"
    assert exported(gateway, began, types="step-recorded") == "a-steps1 b-steps1 a-steps2 b-steps2 a-steps3"


def test_an_export_up_to_a_time_has_the_records_of_the_steps_before_it(gateway):
    a, began = Service(gateway, "a"), time.time()
    a.emit()
    until = time.time()
    a.emit()
    a.publish_records(began, record(1), record(2))

    assert exported(gateway, began, until=until) == "a1 a-steps1"


def test_an_export_has_a_record_whose_input_is_gone_and_reports_a_malformed_one(gateway):
    a, began, notices = Service(gateway, "a"), time.time(), []
    a.publish_records(began, record(0, "expired/1/7"))
    (packet,) = a.steps.pack(began, [(record(0), "")])
    packet.data = packet.data[:-5]
    gateway.publish(a.steps, packet)

    assert exported(gateway, began, on_skip=notices.append) == "a-steps1"
    assert ["REFAB_STEPS" in notice for notice in notices] == [True]


def test_a_follower_gets_new_records(gateway):
    a, began = Service(gateway, "a"), time.time()
    a.publish_records(began, record(0))
    following = gateway.client.events(since=began, types="step-recorded", follow=True)
    assert numbers([next(following)]) == [1]
    a.publish_records(began, record(0), record(0), after=0)
    assert numbers([next(following)]) == [2]
    following.close()
