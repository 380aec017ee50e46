"""Blocking calls that may take minutes, or never return."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from refab_common.system.unix_users import UnixUser, acting_as

Result = TypeVar("Result")


def in_thread(call: Callable[[], Result]) -> asyncio.Future[Result]:
    """In a thread of its own: slow loads would fill a pool, and a hung one would keep the process from exiting."""
    future = Future[Result]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


def in_thread_as(user: UnixUser | None, call: Callable[[], Result]) -> asyncio.Future[Result]:
    return in_thread(acting_as(user)(call))
