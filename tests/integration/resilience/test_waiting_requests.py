"""Requests that wait for a change: what they cost on the bus, and how they notice that the leader is gone."""

import asyncio
import time

import pytest

from refab_common.bus import failover, rpc
from refab_common.bus.rpc import ask
from refab_common.contracts.base import Query
from refab_common.core import handles
from refab_common.errors import Unreachable
from refab_common.subjects import REQUESTS
from support.sample_services import Listener, Listening, Speaker, Words
from support.sample_services import scenario_fixture as scenario_fixture

pytestmark = pytest.mark.parametrize("database_url", [None])

MANY = 300


class AwaitWord(Query[Words]):
    service = "listener"
    patience: float = 3600


class AwaitedListening(Listening):
    @handles
    async def await_word(self, query: AwaitWord) -> Words:
        await self.until(lambda: len(self.core.words), query.patience, keys=["0"])
        return Words(words=tuple(self.core.words.values()))


@pytest.fixture(autouse=True)
def _early_checks(monkeypatch):
    monkeypatch.setattr(failover, "FIRST_CHECK_SECONDS", 0)
    monkeypatch.setattr(failover, "CHECK_INTERVAL_SECONDS", 0.05)


async def await_waiters(harness, count):
    async with asyncio.timeout(60):
        while harness.latest[Listener].waiters.count != count:
            await asyncio.sleep(0.01)


async def start_waits(harness, count):
    await harness.await_listener()
    waits = [asyncio.create_task(ask(harness.client, AwaitWord(), retry_timeout=60)) for _ in range(count)]
    await await_waiters(harness, count)
    return waits


def test_one_check_of_the_leader_serves_all_waits_and_a_new_leader_is_asked_again(scenario):
    @scenario
    async def steps(harness):
        async with harness.running(Listener, AwaitedListening):
            waits = await start_waits(harness, MANY)
            began_at = time.monotonic()
            requests = await harness.client.subscribe(f"{REQUESTS}.listener.*")
            seen = [(await requests.next_msg(60)).subject for _ in range(5)]
            await requests.unsubscribe()

            assert set(seen) == {f"{REQUESTS}.listener.get-tenure"}
            assert time.monotonic() - began_at >= 3 * failover.CHECK_INTERVAL_SECONDS  # They did not come together.

        async with harness.running(Listener, AwaitedListening), harness.running(Speaker):
            await await_waiters(harness, MANY)
            await harness.say("at last")

            assert await asyncio.wait_for(asyncio.gather(*waits), 60) == [Words(words=["at last"])] * MANY


def test_the_leader_drops_the_waits_whose_callers_have_gone(scenario):
    @scenario
    async def steps(harness):
        async with harness.running(Listener, AwaitedListening), harness.running(Speaker):
            kept, *abandoned = await start_waits(harness, MANY)

            for wait in abandoned:
                wait.cancel()
            await await_waiters(harness, 1)
            await harness.say("at last")

            assert (await asyncio.wait_for(kept, 60)).words == ("at last",)


def test_a_long_wait_fails_early_if_the_leader_answers_nothing(scenario, monkeypatch):
    monkeypatch.setattr(rpc, "ANSWER_SECONDS", 0.1)

    @scenario
    async def steps(harness):
        await harness.client.subscribe(f"{REQUESTS}.listener.*")  # This is how a frozen process looks on the bus.

        with pytest.raises(Unreachable):
            await asyncio.wait_for(ask(harness.client, AwaitWord(), retry_timeout=0), 60)
