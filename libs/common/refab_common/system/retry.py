"""The retry policy for infrastructure: quickly, for ever, and without flooding the log."""

import asyncio
import logging
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_random

log = logging.getLogger(__name__)


def leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


@contextmanager
def keeping_cancels() -> Iterator[None]:
    """`wait_for` in Python 3.11, and so nats-py, drops a cancel that comes just as its answer has."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > before and not isinstance(sys.exception(), asyncio.CancelledError):
            raise asyncio.CancelledError


async def cancellably(work: Coroutine[Any, Any, None]) -> None:
    """Work that fails just as it is cancelled can lose the cancel, and would then be retried for ever."""
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task])
    finally:
        while task.cancel():
            await asyncio.wait([task], timeout=2)
        if not task.cancelled():
            task.exception()  # Or it would be logged as never seen.
    task.result()


def keep_trying(what: str, errors: tuple[type[BaseException], ...]) -> AsyncRetrying:
    last_logged = float("-inf")

    def report(state: RetryCallState) -> None:
        nonlocal last_logged
        elapsed = state.seconds_since_start or 0
        if elapsed > last_logged + 10 and state.outcome and (error := state.outcome.exception()):
            last_logged, cause = elapsed, leaves(error)[0]
            log.warning("waiting for %s: %s", what, str(cause) or type(cause).__name__)

    retry = retry_if_exception(lambda error: all(isinstance(leaf, errors) for leaf in leaves(error)))
    return AsyncRetrying(retry=retry, wait=wait_random(0.1, 0.4), before_sleep=report)
