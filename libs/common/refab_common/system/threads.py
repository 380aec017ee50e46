"""Runs blocking calls that may take minutes, or never return, without holding up the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

from refab_common.system.unix_users import UnixUser, acting_as

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_thread(
    call: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> asyncio.Future[Result]:
    """Like `asyncio.to_thread`, but the call starts at once in a daemon thread of its own.

    Slow loads would fill a thread pool, and a pool's hung thread would keep the process from exiting.
    """
    future = Future[Result]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


def in_thread_as(user: UnixUser | None, call: Callable[..., Result], *args: object) -> asyncio.Future[Result]:
    """Like `in_thread`, with the file permissions of `user`. None stands for the worker's own user."""
    return in_thread(acting_as(user)(call), *args)
