"""Keeps the queries that wait for a change, and wakes each only when something that it waits for has changed."""

import asyncio
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from refab_common.bus.responder import sender_left
from refab_common.storage.store import Commit

EVERY_COMMIT = (None,)
"""The keys of a waiter whose condition is checked after each commit. That suits only a service with few waiters."""


@dataclass(slots=True, eq=False)
class _Waiter:
    condition: Callable[[], object]
    deadline: asyncio.Timeout
    woken_by: Commit | None = None

    def wake(self, _: object = None) -> None:
        with suppress(RuntimeError):  # Its time has run out already.
            self.deadline.reschedule(0)


class Waiters:
    """The waiting queries of one service, by *key*, which is a name for something that can change.

    A commit changes the key of each record that it writes, up to the first dot. For example, the record of job 42.7
    changes the key "42". A waiter costs nothing until one of its keys changes.
    """

    def __init__(self, lock: asyncio.Lock) -> None:
        self._lock = lock
        self._by_key: dict[Hashable, set[_Waiter]] = {}
        self.count = 0

    async def wait(self, keys: Collection[Hashable], condition: Callable[[], object], seconds: float) -> Commit | None:
        """Waits until one of the keys changes and the condition then holds, for at most `seconds`.

        The caller must hold the lock, which is released meanwhile. Returns the commit that ended the wait, if one did.
        """
        waiter = _Waiter(condition, asyncio.timeout(seconds))
        if left := sender_left.get():
            left.add_done_callback(waiter.wake)
        for key in keys:
            self._by_key.setdefault(key, set()).add(waiter)
        self.count += 1
        try:
            with suppress(TimeoutError):
                async with waiter.deadline:
                    # Nobody notifies this condition: `wake` moves the deadline to the present instead. The condition
                    # only releases the lock, and takes it back even if the task is cancelled.
                    await asyncio.Condition(self._lock).wait()
        finally:
            self.count -= 1
            for key in set(keys):
                self._by_key[key].remove(waiter)
                if not self._by_key[key]:
                    del self._by_key[key]
        return waiter.woken_by

    def note_commit(self, commit: Commit) -> None:
        if self._by_key:
            self.note_change({None, *(key.partition(".")[0] for _, key in commit.records)}, commit)

    def note_change(self, keys: Iterable[Hashable], commit: Commit | None = None) -> None:
        """Wakes the waiters of these keys whose conditions hold."""
        for waiter in {waiter for key in keys for waiter in self._by_key.get(key, ())}:
            try:
                is_due = waiter.condition()
            except Exception:  # The query meets the error again by itself. It must not fail the commit.
                is_due = True
            if is_due:
                waiter.woken_by = waiter.woken_by or commit
                waiter.wake()
