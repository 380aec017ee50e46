import asyncio
import time
from types import SimpleNamespace

import pytest

from refab_worker.domain.notices import Drain, Exit, LauncherReported
from refab_worker.node.lifetime import Lifetime, LifetimeLimits

HOUR = 3600


def first_look(limits, busy=False, leaving=False, has_worked=True):
    """What it tells its core, and whether it stops."""

    async def look():
        told, stop = [], asyncio.Event()
        core = SimpleNamespace(allocations={"a1": None} if busy else {}, loads={}, is_leaving=leaving)
        lifetime = Lifetime(limits, core, stop, told.append)
        if has_worked:
            lifetime.forward(LauncherReported(shift="a0", ended=True))
            told.clear()
        watching = asyncio.create_task(lifetime.watch())
        await asyncio.sleep(0)
        watching.cancel()
        return told, stop.is_set()

    return asyncio.run(look())


@pytest.mark.parametrize(("walltime", "drains_at", "ends_at"), [(100, 80, 90), (HOUR, HOUR - 120, HOUR - 60)])
def test_it_drains_and_then_stops_before_its_wall_time_is_over(walltime, drains_at, ends_at):
    assert LifetimeLimits.of(0, walltime, None) == (drains_at, ends_at, None)

    def ago(seconds):
        return LifetimeLimits(
            time.time() - seconds * HOUR + drains_at * HOUR, time.time() - seconds * HOUR + ends_at * HOUR
        )

    assert first_look(ago(drains_at - 1), busy=True) == ([], False)
    assert first_look(ago(drains_at + 1), busy=True) == ([Drain()], False)
    assert first_look(ago(drains_at + 1), busy=True, leaving=True) == ([], False)
    assert first_look(ago(drains_at + 1), leaving=True) == ([], True)
    assert first_look(ago(ends_at + 1), busy=True, leaving=True) == ([], True)


def test_an_idle_worker_drains_and_does_not_just_stop():
    assert first_look(LifetimeLimits(idle_timeout=1e-12)) == ([Drain()], False)
    assert first_look(LifetimeLimits(idle_timeout=1e-12), busy=True) == ([], False)
    assert first_look(LifetimeLimits(idle_timeout=1e-12), has_worked=False) == ([], False)
    assert first_look(LifetimeLimits(idle_timeout=HOUR)) == ([], False)


@pytest.mark.parametrize(("signalled", "outcome"), [(True, "interrupted"), (False, "exited")])
def test_a_job_that_fails_just_before_its_worker_is_signalled_was_interrupted(signalled, outcome):
    async def report():
        told, stop = asyncio.Queue(), asyncio.Event()
        lifetime = Lifetime(LifetimeLimits.of(time.time(), time.time() + HOUR, None), None, stop, told.put_nowait)
        lifetime.forward(LauncherReported(shift="a1", exited=[Exit(1, 0, "exited", 143)]))
        lifetime.forward(LauncherReported(shift="a1", exited=[Exit(2, 0, "exited", 0)]))
        if signalled:
            stop.set()
        return [(await told.get()).exited[0].outcome for _ in range(2)]

    assert asyncio.run(report()) == [outcome, "exited"]
