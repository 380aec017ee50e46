"""Which waiting queries a commit checks and wakes."""

import asyncio
from collections import Counter

import pytest

from refab_common.runtime.waiters import Waiters
from refab_common.storage.store import Commit, Position


def commit_of(key):
    commit = Commit(at=0, position=Position())
    commit.records["jobs", key] = "{}"
    return commit


async def start_waiting(waiters, lock, keys, condition):
    async def wait():
        async with lock:
            return await waiters.wait(keys, condition, 3600)

    before = waiters.count
    task = asyncio.create_task(wait())
    while waiters.count == before:
        await asyncio.sleep(0)
    return task


def test_a_commit_checks_only_the_waiters_of_the_keys_that_it_changes():
    checks = Counter()

    def condition_of(key):
        return lambda: checks.update([key]) or checks[key] == 2

    async def steps():
        waiters = Waiters(lock := asyncio.Lock())
        tasks = [await start_waiting(waiters, lock, [str(key)], condition_of(key)) for key in range(2000)]

        for key in ("42.7", "5000", "all"):
            waiters.note_commit(commit_of(key))
        waiters.note_commit(last := commit_of("42"))

        assert await tasks[42] is last
        assert (checks, waiters.count) == ({42: 2}, 1999)

    asyncio.run(steps())


def test_a_condition_that_raises_wakes_its_waiter_and_does_not_fail_the_commit():
    async def steps():
        waiters = Waiters(lock := asyncio.Lock())
        task = await start_waiting(waiters, lock, ["1"], lambda: {}["gone"])

        waiters.note_commit(commit := commit_of("1"))

        assert await task is commit

    asyncio.run(steps())


def test_a_waiter_that_is_cancelled_during_a_commit_leaves_the_lock_to_its_holder():
    async def steps():
        waiters = Waiters(lock := asyncio.Lock())
        task = await start_waiting(waiters, lock, ["1", "1"], lambda: False)

        async with lock:
            for _ in range(3):
                task.cancel()
                await asyncio.sleep(0)
            assert lock.locked()

        with pytest.raises(asyncio.CancelledError):
            await task
        assert (waiters.count, lock.locked()) == (0, False)

    asyncio.run(steps())
