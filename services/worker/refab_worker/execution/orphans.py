"""Ends the processes of a job whose launcher has died."""

import time
from contextlib import suppress

import psutil

from refab_worker.isolation.cgroups import members

CLOCK_SLACK = 2.0

LOCAL_CLUSTER_MARK = "REFAB_LOCAL_CLUSTER"
"""`refab down` finds what a local cluster left behind by this mark."""

RUNNER_MARK = "REFAB_SHIFT"
"""In every job's environment, so that its processes can be told from anyone else's."""


def end_orphans(mark: str, seen: dict[int, float], cgroup: str | None) -> None:
    """Returns when none remains. `seen` has the times by which pids were the job's.

    That and the launcher's cgroup find the processes that have cleared their environment.
    """
    killed: set[psutil.Process] = set()
    # One that is freeing its memory has already lost its environment, and so its mark.
    while (found := _find(mark, seen, cgroup)) or any(map(_lives, killed)):
        # All are stopped first: a child whose parent is killed could no longer be traced.
        for process in found:
            with suppress(psutil.Error):
                process.suspend()
        for process in found:
            with suppress(psutil.Error):
                process.kill()
                killed.add(process)
        time.sleep(0.01)


def _lives(process: psutil.Process) -> bool:
    """A zombie with several threads has lost only its main one."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def _find(mark: str, seen: dict[int, float], cgroup: str | None) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    enclosed = set(members(cgroup) if cgroup else ())
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            was_seen = process.pid in seen and process.create_time() < seen[process.pid] + CLOCK_SLACK
            is_the_jobs = was_seen or process.pid in enclosed or process.environ().get(RUNNER_MARK) == mark
            if is_the_jobs and _lives(process):
                found |= {process, *process.children(recursive=True)}
    return found
