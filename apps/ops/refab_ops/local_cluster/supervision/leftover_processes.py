"""Ends the launchers, emulators and jobs that a killed worker has left behind.

Every process of a local cluster inherits an environment variable whose value, the mark, says which cluster it is of.
"""

import contextlib
import os
from collections import defaultdict

import psutil

from refab_common.errors import RefabError
from refab_ops.local_cluster.supervision.pids import Pid, end_processes

MARK_VARIABLE = "REFAB_LOCAL_CLUSTER"


def end_marked(mark: str) -> bool:
    """Ends every other process that has the mark or descends from one that has. Returns whether there was any."""
    leftovers = _find_marked(mark)
    if not leftovers:
        return False
    for grace in (2, 0, 0, 0, 0):  # They may fork while they are being ended.
        end_processes(leftovers, grace)
        if not (leftovers := _find_marked(mark)):
            return True
    raise RefabError(f"could not end the processes {sorted(pid.number for pid in leftovers)}; end them by hand")


def _find_marked(mark: str) -> set[Pid]:
    found: list[Pid] = []
    children: defaultdict[int, list[Pid]] = defaultdict(list)
    for number in set(psutil.pids()) - {os.getpid()}:
        pid = Pid.of(number)
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(number)
            children[process.ppid()].append(pid)
            if process.environ().get(MARK_VARIABLE) == mark:
                found.append(pid)
    for pid in found:  # The list grows meanwhile, so the loop reaches every descendant.
        found += children.pop(pid.number, [])
    return {pid for pid in found if pid.is_alive()}
