"""Lets a request start work that takes longer than a sender waits for a reply."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, TypeVar

from refab_common.contracts.transfers import OperationStatus
from refab_common.errors import FileStoreFull, Unreachable

REPLY_SECONDS = 2.0
"""How long a request waits for its work before the sender is told to ask again."""
REMEMBERED_SECONDS = 60.0
"""How long the result of finished work is kept for a sender that asks again."""

Result = TypeVar("Result")


class LongOperations:
    """The work that requests have started, by key.

    A request with a known key starts nothing. It waits for the work that is under way, or gets its result.
    """

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[Any]] = {}

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, str | None]]) -> OperationStatus:
        """Replies with the digest of the listing that `work` returns, or says that the work is not done yet.

        A *listing* is a stored file that names a tree of other stored files.
        """
        task = await self.join(key, work)
        return OperationStatus(listing=task.result()) if task.done() else OperationStatus(done=False)

    async def join(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, Result]]) -> asyncio.Task[Result]:
        """Starts the work unless it is known. Returns its task when it is done, or when it is time to reply."""
        if not (task := self._tasks.get(key)):
            task = self._tasks[key] = asyncio.create_task(work())
            task.add_done_callback(lambda _: self._forget_later(key))
        await asyncio.wait([task], timeout=REPLY_SECONDS)
        return task

    def _forget_later(self, key: Hashable) -> None:
        if (task := self._tasks[key]).cancelled() or isinstance(task.exception(), Unreachable | FileStoreFull):
            del self._tasks[key]
        else:
            asyncio.get_running_loop().call_later(REMEMBERED_SECONDS, self._tasks.pop, key)

    def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()
