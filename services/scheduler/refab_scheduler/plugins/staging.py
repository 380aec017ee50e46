"""Filters for what a job's files and software need: a submit side, a tool on the node, and room on its disk.

The submit side is a worker that sees the submitter's folder. Files are copied through it, and `local` jobs run on it.

`refab.plugins.Plugin` documents the methods, and class attributes such as `stage`. Arrays have one row for each node,
and `among` marks the nodes that earlier filters have left.
"""

import numpy as np

from refab.plugins import (
    CONDA,
    LOCAL_JOBS,
    SUBMIT_SIDE,
    Column,
    Cycle,
    Host,
    Mask,
    Plugin,
    Rejection,
    format_size,
)
from refab_scheduler.plugins.resources import WAIT_ADVICE, suggest_less


class SubmitSide(Plugin):
    """Runs a local job only on the submit side, and a job whose files go through it only while it is ready."""

    code = "no-submit-side"
    stage = 11

    def filter(self, cycle: Cycle, among: Mask) -> Mask | None:
        if not cycle.shape.uses_submit_side:
            return None
        sides = self.cluster.matching(SUBMIT_SIDE) & (self.cluster.ready > 0)
        return sides if cycle.shape.local else np.full(len(sides), sides.any())

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        what = "runs on" if cycle.shape.local else "has files that go through"
        advice = "start a worker that sees your folder with REFAB_SUBMIT_SIDE=true; "
        advice += "for outputs, --no-deliver needs none"
        return Rejection(f"it {what} the submit side, and no ready node is that", advice)


class Software(Plugin):
    """Rules out the nodes that lack the container runtime, or the conda, that the job needs."""

    code = "no-runtime"
    stage = 13

    def filter(self, cycle: Cycle, among: Mask) -> Mask | None:
        return self.cluster.matching(cycle.shape.tool) if cycle.shape.tool else None

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        tool = cycle.shape.tool or ""
        if tool == CONDA:
            wanted = "conda or micromamba"
            advice = "put it on a worker's PATH, and restart that worker"
        else:
            runtimes = (tool.partition("=")[2] or "apptainer,podman,docker").title().replace(",", " or ")
            wanted = f"a container runtime ({runtimes})"
            advice = "put it on a worker's PATH, or name it in REFAB_CONTAINER_RUNTIME, and restart that worker"
        return Rejection(f"needs {wanted}, which no node that it may use has", advice)


class DiskFree(Plugin):
    """Limits each node to the jobs whose `--disk` fits beside what its other jobs have asked for."""

    code = "no-disk"
    stage = 60

    def _free(self, host: Host) -> int:
        return max(0, host.node.disk_bytes - sum(one.shape.disk_bytes or 0 for one in self.cluster.placed(host)))

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        return self.cluster.each(among, self._free) // size if (size := cycle.shape.disk_bytes) else None

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        size = cycle.shape.disk_bytes or 0
        largest = int(self.cluster.each(among, lambda host: host.node.disk_bytes).max())
        needs = f"needs {format_size(size)} of disk"
        if size > largest:
            advice = "it needs a node with more disk space, or a smaller request"
            message = f"{needs}, but the largest node has {format_size(largest)}"
            return Rejection(message, advice, change=suggest_less(disk_bytes=largest))
        most = int(self.cluster.each(among, self._free).max())
        change = suggest_less(disk_bytes=most)
        return Rejection(f"{needs}, and the most free on one node is {format_size(most)}", WAIT_ADVICE, change=change)


class LocalRoom(Plugin):
    """Limits the number of local jobs that one user runs on a submit side at once.

    There is no limit for all users together, because one user could fill it and so stop the others' workflow scripts.
    """

    code = "local-busy"
    stage = 61

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        def room(host: Host) -> int:
            shapes = (one.shape for one in self.cluster.placed(host))
            return max(0, LOCAL_JOBS - sum(shape.local and shape.owner == cycle.shape.owner for shape in shapes))

        return self.cluster.each(among, room) if cycle.shape.local else None

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        return Rejection(f"the submit side runs at most {LOCAL_JOBS} local jobs of one user at once", WAIT_ADVICE)
