"""Repeats work that failed because the file store was full, so that a short lack of room loses no job's result."""

import logging
from collections.abc import Callable

from tenacity import AsyncRetrying, before_sleep_log, retry_if_exception, stop_after_delay, wait_exponential

from refab_common.errors import FileStoreFull

ROOM_TIMEOUT_SECONDS = 600.0
"""The wait has an end, because a file may be larger than the store will ever have room for."""

log = logging.getLogger(__name__)


def waiting_for_room(keep_waiting: Callable[[], bool] = lambda: True) -> AsyncRetrying:
    """Returns a tenacity policy. It raises FileStoreFull after the timeout, or once `keep_waiting` returns False."""
    return AsyncRetrying(
        retry=retry_if_exception(lambda error: isinstance(error, FileStoreFull) and keep_waiting()),
        wait=wait_exponential(0.25, max=5),
        stop=stop_after_delay(ROOM_TIMEOUT_SECONDS),
        before_sleep=before_sleep_log(log, logging.WARNING),
        reraise=True,
    )
