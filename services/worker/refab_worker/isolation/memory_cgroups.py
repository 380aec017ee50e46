"""Finds where launchers can have cgroups that measure memory, and clears away those of launchers that died."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from refab_worker.isolation import cgroups
from refab_worker.launcher.cgroup_membership import PREFIX

log = logging.getLogger(__name__)


class Place(NamedTuple):
    parent: str = ""
    way_out: str = ""
    """The worker's own cgroup. Both are empty if jobs are measured through /proc."""


def find_place() -> Place:
    if own := cgroups.own_cgroup("memory"):
        if os.access(own, os.W_OK):
            return Place(own, own)
    elif parent := cgroups.parent_for(cgroups.UNIFIED):
        with suppress(OSError):
            _delegate_memory(Path(parent))
            return Place(parent, cgroups.own_cgroup(cgroups.UNIFIED) or parent)
    log.info("this worker may not make memory cgroups, so its jobs' peaks are lower bounds")
    return Place()


def _delegate_memory(parent: Path) -> None:
    if not os.access(parent, os.W_OK) or "memory" not in (parent / "cgroup.controllers").read_text().split():
        raise PermissionError
    if "memory" not in (handed_down := parent / "cgroup.subtree_control").read_text().split():
        # Only a cgroup without processes can hand a controller down, and the worker moves none but its own.
        if (parent / "cgroup.procs").read_text().split() == [str(os.getpid())]:
            (parent / cgroups.WORKERS_LEAF).mkdir(exist_ok=True)
            cgroups.join(str(parent / cgroups.WORKERS_LEAF))
        handed_down.write_text("+memory")


def sweep(place: Place) -> None:
    """The kernel refuses to remove a cgroup that has processes."""
    for cgroup in Path(place.parent).glob(f"{PREFIX}*") if place.parent else ():
        with suppress(OSError, ValueError):
            if not psutil.pid_exists(int(cgroup.name.removeprefix(PREFIX).partition("-")[0])):
                cgroups.remove_if_empty(str(cgroup))
