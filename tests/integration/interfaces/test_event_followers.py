"""Clients that follow some of the events, and the reader that they share in the gateway."""

import asyncio
import json
import time
from collections import Counter
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from itertools import islice
from math import inf

import pytest

from refab_common.bus.streams import CONTROL_STREAM, open_session
from refab_common.bus.wire import Numbering
from refab_common.contracts import events
from refab_common.errors import Unreachable
from refab_gateway.events import followers
from refab_gateway.events.index.keys import WantedKeys
from refab_gateway.events.stream_reader import Sink, StreamReader
from support.gateway import TOKEN, running_gateway
from support.waiting import wait_until


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with running_gateway(tmp_path_factory) as harness:
        yield harness


def released(source, job):
    return source.pack(time.time(), [(events.JobReleased(job=job), "")])[0]


@pytest.fixture
def follow(harness):
    """Gives a function that opens a stream, and returns an iterator of its events. The client never resumes it."""

    def open_stream(query):
        connection = opened.enter_context(closing(HTTPConnection("127.0.0.1", harness.port, timeout=60)))
        connection.request("GET", f"/api/v1/events?follow=true&{query}", headers={"Authorization": f"Bearer {TOKEN}"})
        return (json.loads(line) for line in connection.getresponse() if line.strip())

    with ExitStack() as opened:
        yield open_stream


def await_consumers(harness, *, of_shared_reader):
    """Waits until no follower has a consumer of its own. Of the others, only the shared reader's has a start time."""

    async def have_start_times():
        async with open_session(harness.bus.settings(), "test") as session:
            return [bool(one.config.opt_start_time) for one in await session.jetstream.consumers_info(CONTROL_STREAM)]

    expected = [False] + [True] * of_shared_reader  # The first is the event index's.
    wait_until(lambda: sorted(harness.run(have_start_times())) == expected, "the followers' consumers to be gone")


def test_followers_of_jobs_share_one_consumer(harness, follow):
    source = Numbering("scheduler/shared")
    jobs = [str(number) for number in range(100, 120)]
    for job in jobs:
        harness.set_job(job, "running", None)
    streams = [follow(f"job={job}") for job in jobs]
    await_consumers(harness, of_shared_reader=1)

    harness.publish(source, *(released(source, job) for job in jobs))

    assert [next(stream)["data"]["job"] for stream in streams] == jobs


def test_a_follower_gets_each_event_once_and_in_order_across_its_move_to_the_shared_reader(harness, follow):
    await_consumers(harness, of_shared_reader=0)
    source = Numbering("scheduler/moved")
    first, second, third = (released(source, job) for job in "123")
    harness.publish(source, first)
    stream = (event["data"]["job"] for event in follow("type=job-released") if event["source"] == source.source)
    assert next(stream) == "1"
    await_consumers(harness, of_shared_reader=1)

    harness.publish(source, third, first, second, third)

    assert list(islice(stream, 2)) == ["2", "3"]


def test_a_followed_stream_ends_at_its_time(harness, follow):
    assert list(follow(f"type=job-held&until={time.time() + 0.5}")) == []


class CountingSink(Sink):
    def __init__(self):
        self.jobs = []

    def add(self, message):
        self.jobs += [event["data"]["job"] for event in json.loads(message.data)]


async def publish(session, source, *jobs):
    for job in jobs:
        packet = released(source, job)
        await session.jetstream.publish(packet.subject, packet.data, headers=packet.headers(source.source, 0))


def with_shared_reader(nats_server):
    """Runs the decorated function with a session, a shared reader, and the readers of a client that begins now."""

    async def run(steps):
        async with open_session(nats_server.settings(), "test") as session, asyncio.timeout(60):
            await (own := StreamReader(session.jetstream, CONTROL_STREAM, time.time())).open()
            with followers.shared_reader(session.client, nats_server.settings()) as shared:
                await shared.catch_up([own], CountingSink(), inf)
                await steps(session, shared, [own])
            await asyncio.wait([shared.task])

    return lambda steps: asyncio.run(run(steps))


def test_an_event_is_handed_only_to_the_followers_of_its_job(nats_server):
    @with_shared_reader(nats_server)
    async def steps(session, shared, own):
        with ExitStack() as stack:
            keys = (WantedKeys([f"job {job}"]) for job in range(2000))
            everyone = [stack.enter_context(shared.following(own, CountingSink(), wanted)) for wanted in keys]

            await publish(session, Numbering("scheduler/handed"), "5000", "7", "7", "42")
            await everyone[42].woken.wait()

            assert Counter(job for one in everyone for job in one.sink.jobs) == {"7": 2, "42": 1}
            assert sum(one.woken.is_set() for one in everyone) == 2


def test_a_follower_that_joins_late_first_reads_what_the_shared_reader_has_passed(nats_server):
    @with_shared_reader(nats_server)
    async def steps(session, shared, own):
        source = Numbering("scheduler/late")
        with shared.following(own, CountingSink(), WantedKeys(["job 2"])) as early:
            await publish(session, source, "1", "2")
            await early.woken.wait()

        await shared.catch_up(own, sink := CountingSink(), inf)
        with shared.following(own, sink, WantedKeys([followers.EVERY_MESSAGE_KEY])) as late:
            await publish(session, source, "3")
            await late.woken.wait()

        assert sink.jobs == ["1", "2", "3"]


def test_a_follower_that_falls_far_behind_is_cut_off(nats_server, monkeypatch):
    monkeypatch.setattr(followers, "MOST_UNSENT_BYTES", 1)

    @with_shared_reader(nats_server)
    async def steps(session, shared, own):
        with shared.following(own, CountingSink(), WantedKeys(["job 1"])) as slow:
            await publish(session, Numbering("scheduler/slow"), "1", "1")

            with pytest.raises(Unreachable, match="read too slowly"):
                await shared.keep_flushing(slow, inf)
            assert slow.sink.jobs == ["1"]


def test_followers_are_told_when_the_bus_goes_away_and_can_follow_again(harness, follow):
    await_consumers(harness, of_shared_reader=0)
    stream = follow("type=job-held")
    await_consumers(harness, of_shared_reader=1)

    harness.bus.kill()
    assert "the bus (NATS) went away" in next(stream)["error"]["message"]
    harness.bus.start()

    source = Numbering("scheduler/again")
    events_again = harness.client.events(types=["job-released"], since=time.time(), follow=True)
    harness.publish(source, released(source, "9"))
    assert next(events_again)["data"]["job"] == "9"
