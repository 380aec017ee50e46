"""Launchers, emulators and jobs outlive a killed worker. A mark in their environment says whose they are."""

import contextlib
import os
from collections import defaultdict

import psutil

from refab_common.errors import RefabError
from refab_ops.local_cluster.pids import Pid, end

MARK = "REFAB_LOCAL_CLUSTER"


def end_marked(mark: str) -> bool:
    """End every other process that carries the mark or descends from one that does. False if there was none."""
    strays = _find_marked(mark)
    if not strays:
        return False
    for grace in (2, 0, 0, 0, 0):  # They may fork while they are being ended.
        end(strays, grace)
        if not (strays := _find_marked(mark)):
            return True
    raise RefabError(f"could not end the processes {sorted(pid.number for pid in strays)}; end them by hand")


def _find_marked(mark: str) -> set[Pid]:
    pending: list[Pid] = []
    children: defaultdict[int, list[Pid]] = defaultdict(list)
    for number in set(psutil.pids()) - {os.getpid()}:
        pid = Pid.of(number)
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(number)
            children[process.ppid()].append(pid)
            if process.environ().get(MARK) == mark:
                pending.append(pid)
    found = set()
    while pending:
        found.add(pid := pending.pop())
        pending += children.pop(pid.number, [])
    return {pid for pid in found if pid.is_alive()}
