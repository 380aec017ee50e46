"""Protects the worker's process and its launchers from the jobs that they run."""

import asyncio
import ctypes
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from refab_common.system.processes import LOCAL_CLUSTER_MARK

PR_SET_DUMPABLE = 4

log = logging.getLogger(__name__)


def hide_own_process() -> None:
    """Keeps jobs that run as the worker's own user from tracing it, and from reading its memory or its environment.

    A local cluster's worker stays visible. `refab down` finds it by its environment, and its jobs can read the
    cluster's secrets from the disk anyway.
    """
    if os.getuid() and LOCAL_CLUSTER_MARK not in os.environ:
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)


async def watch_launchers(launchers: Callable[[], Iterable[int]], interval: float) -> None:
    """Kills launchers that a job's user has stopped, since a stopped launcher enforces no limit.

    A launcher briefly takes on the user's id to start a job, and in that moment the user can send it SIGSTOP.
    """
    while True:
        await asyncio.sleep(interval)
        for pid in launchers():
            with suppress(psutil.Error):
                launcher = psutil.Process(pid)
                is_stopped = launcher.status() == psutil.STATUS_STOPPED
                if is_stopped and any(one.uids().real != os.getuid() for one in (launcher, *launcher.children())):
                    log.warning("launcher %d of another user's job has been stopped; ending it and the job", pid)
                    launcher.kill()
