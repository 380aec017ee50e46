"""Ends the processes of a job whose launcher has died."""

import time
from contextlib import suppress

import psutil

LOCAL_CLUSTER_MARK = "REFAB_LOCAL_CLUSTER"
"""`refab down` finds what a local cluster left behind by this mark."""

SHIFT_MARK = "REFAB_SHIFT"
"""In every job's environment, so that its processes can be told from anyone else's."""


def end_orphans(mark: str, pid: int | None, started_at: float) -> None:
    """Returns when none remains. `pid` finds a job that has cleared its environment."""
    while found := _find(mark, pid, started_at):
        # All are stopped first: a child whose parent is killed could no longer be traced.
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in found:
                with suppress(psutil.Error):
                    end(process)
        time.sleep(0.01)


def _find(mark: str, pid: int | None, started_at: float) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_the_job = process.pid == pid and abs(process.create_time() - started_at) < 2
            if process.status() != psutil.STATUS_ZOMBIE and (is_the_job or process.environ().get(SHIFT_MARK) == mark):
                found |= {process, *process.children(recursive=True)}
    return found
