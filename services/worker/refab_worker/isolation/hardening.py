"""What keeps jobs from the worker's own process, and from its launchers."""

import asyncio
import ctypes
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from refab_worker.execution.orphans import LOCAL_CLUSTER_MARK

PR_SET_DUMPABLE = 4

log = logging.getLogger(__name__)


def hide_own_process() -> None:
    """Jobs of the worker's own user can then neither trace it, nor read its memory or its environment.

    Not in a local cluster: `refab down` has to see its mark, and such jobs can read the home's secrets anyway.
    """
    if os.getuid() and LOCAL_CLUSTER_MARK not in os.environ:
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)


async def watch_launchers(launchers: Callable[[], Iterable[int]], interval: float) -> None:
    """A user can signal a launcher in the moment in which it starts their job. A stopped one would enforce no limit."""
    while True:
        await asyncio.sleep(interval)
        kill_stopped(launchers())


def kill_stopped(launchers: Iterable[int]) -> None:
    for pid in launchers:
        with suppress(psutil.Error):
            launcher = psutil.Process(pid)
            is_stopped = launcher.status() == psutil.STATUS_STOPPED
            if is_stopped and any(one.uids().real != os.getuid() for one in (launcher, *launcher.children())):
                log.warning("launcher %d of another user's job has been stopped; ending it and the job", pid)
                launcher.kill()
