"""Ends the processes of a job whose launcher has died."""

import time
from contextlib import suppress

import psutil

from refab_common.system.processes import read_process_stat
from refab_worker.isolation.cgroups import members

CLOCK_SLACK = 2.0
"""The seconds by which the start time that the kernel gives for a process may be off."""

RUNNER_MARK = "REFAB_SHIFT"
"""The environment variable that names a job's runner, by which the job's processes are recognised.

A *runner* is one launcher at work for one allocation. "Shift" is its older name, which running jobs still carry.
"""


def end_orphans(mark: str, known_pids: dict[int, float], cgroup: str | None) -> None:
    """Kills every process of the job, and returns when none remains.

    A process is the job's if it has the `mark` in its environment, is in the launcher's cgroup, or is in `known_pids`.
    That maps each pid to a time at which it was the job's, so that a later process with the same pid is spared.
    """
    killed: set[psutil.Process] = set()
    # A killed process loses its environment, and so its mark, before it has freed its memory.
    while (found := _find(mark, known_pids, cgroup)) or any(map(_lives, killed)):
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
    stat = read_process_stat(process.pid)
    return stat is not None and not stat.has_ended and process.is_running()


def _find(mark: str, known_pids: dict[int, float], cgroup: str | None) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    in_cgroup = set(members(cgroup) if cgroup else ())
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_known = process.pid in known_pids and process.create_time() < known_pids[process.pid] + CLOCK_SLACK
            belongs_to_job = is_known or process.pid in in_cgroup or process.environ().get(RUNNER_MARK) == mark
            if belongs_to_job and _lives(process):
                found |= {process, *process.children(recursive=True)}
    return found
