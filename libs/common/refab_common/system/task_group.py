"""A task group that is sure to end."""

import asyncio

REPEAT_SECONDS = 2.0


class StrictTaskGroup(asyncio.TaskGroup):
    """Cancels its tasks and its body again until they are gone, where a plain group does so once.

    nats-py, and `wait_for` in Python 3.11, drop a cancel that comes just as what they waited for has happened. The task
    then runs on, and a deposed leader would never stand by, nor a failed session start afresh.
    """

    _tasks: set[asyncio.Task[object]]
    _parent_task: asyncio.Task[object]
    _exiting: bool

    def _abort(self) -> None:
        super()._abort()  # type: ignore[misc]
        asyncio.get_running_loop().call_later(REPEAT_SECONDS, self._cancel_again)

    def _cancel_again(self) -> None:
        for task in self._tasks:
            task.cancel()
        if not self._exiting:
            self._parent_task.uncancel()  # The group takes back only one cancel as its own.
            self._parent_task.cancel()
        if self._tasks or not self._exiting:
            asyncio.get_running_loop().call_later(REPEAT_SECONDS, self._cancel_again)
