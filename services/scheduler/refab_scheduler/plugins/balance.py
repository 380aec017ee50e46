"""Plugins that pack jobs onto few nodes, spread them over many, or cap the number of jobs on a node.

`refab.plugins.Plugin` documents the methods, and class attributes such as `fills`. Arrays have one row for each node,
and `among` marks the nodes that earlier filters have left.
"""

from collections import Counter, defaultdict

import numpy as np
from pydantic import Field

from refab.plugins import (
    WHOLE,
    Column,
    Cycle,
    Mask,
    Placed,
    Plugin,
    PluginOptions,
    Rejection,
    Rows,
    Scores,
    Shape,
    plural,
)
from refab_scheduler.plugins.caching import cached_until_nodes_change
from refab_scheduler.plugins.resources import WAIT_ADVICE


class Pack(Plugin):
    """Prefers nodes that are already in use, so that others stay empty for large jobs."""

    fills = True

    def score(self, cycle: Cycle, rows: Rows) -> Scores:
        cluster = self.cluster
        if not cycle.shape.gpus:
            return 1 - cluster.free_millicpus[rows] / cluster.millicpus[rows]
        gpus: Scores = np.maximum(cluster.free_gpus()[rows], 0).sum(axis=1) / (cluster.gpus.max() * WHOLE)
        return 1 - (gpus + cluster.free_millicpus[rows] / int(cluster.millicpus.max())) / 2


class Spread(Plugin):
    """Prefers the node with the largest share of free CPUs."""

    weight = 10

    def score(self, cycle: Cycle, rows: Rows) -> Scores:
        return self.cluster.free_millicpus[rows] / self.cluster.millicpus[rows]


class SpareAccelerators(Plugin):
    """Keeps jobs that need no GPU or FPGA off the nodes that have one, whose CPUs the other jobs will need."""

    weight = 4
    fills = True

    def score(self, cycle: Cycle, rows: Rows) -> Scores | None:
        shape, cluster = cycle.shape, self.cluster
        if shape.gpus or shape.functions or shape.wants_whole_region:
            return None
        return np.where(cluster.gpus[rows] + cluster.regions[rows] == 0, 1.0, 0.0)


class Balance(Plugin):
    """A plugin that prefers nodes with fewer of the job's attachments (`--attach`), such as volumes.

    A job with `--spread` counts its own shape as one more attachment, so such jobs avoid each other.
    """

    weight = 40

    def setup(self) -> None:
        self._counts: defaultdict[str, Counter[int]] = defaultdict(Counter)
        """For each attachment, its count on each node by row."""
        for host in self.cluster.hosts:
            for placed in self.cluster.placed(host):
                self._count(placed, 1)

    def _attachments(self, shape: Shape) -> dict[str, int]:
        # The space keeps a shape's id apart from the names that users give.
        return shape.attach | {f" {shape.id}": 1} if shape.spread else shape.attach

    def _count(self, placed: Placed, sign: int) -> None:
        for attachment, count in self._attachments(placed.shape).items():
            counts = self._counts[attachment]
            row = self.cluster.host(placed.allocation.node).row
            counts[row] += sign * count
            if not counts[row]:
                del counts[row]
            if not counts:
                del self._counts[attachment]

    def reserve(self, cycle: Cycle, placed: Placed) -> None:
        self._count(placed, 1)

    def unreserve(self, placed: Placed) -> None:
        self._count(placed, -1)

    def score(self, cycle: Cycle, rows: Rows) -> Scores | None:
        if not (attachments := self._attachments(cycle.shape)):
            return None
        total = np.zeros(len(self.cluster.hosts))
        for counts in filter(None, map(self._counts.get, attachments)):
            total[list(counts)] += list(counts.values())
        scores: Scores = 1 / (1 + total[rows] - total[rows].min())
        return scores


class CapOptions(PluginOptions):
    jobs: int | None = Field(default=None, ge=1)
    label: str = "max-jobs"
    """The label that gives a node a cap of its own, in place of `jobs`."""


class NodeCap(Plugin):
    """Limits the number of jobs on a node, whoever owns them."""

    code = "node-cap"
    stage = 59
    crowding = True
    options: CapOptions

    @cached_until_nodes_change
    def _current_caps(self) -> Column | None:
        """Each node's cap, or None if no node has one."""
        labels = [host.node.labels.get(self.options.label, "") for host in self.cluster.hosts]
        from_labels = [int(label) if label.isdecimal() and len(label) < 10 else None for label in labels]
        capped = self.options.jobs or any(cap is not None for cap in from_labels)
        caps = [(self.options.jobs or 2**31) if cap is None else cap for cap in from_labels]
        for host, cap in zip(self.cluster.hosts, caps, strict=True):
            self.scheduler.cap(host, cap)
        return np.array(caps, np.int64) if capped else None

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        return None if (caps := self._current_caps()) is None else caps - self.cluster.allocations

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        caps = self._current_caps()
        assert caps is not None
        full = among & (self.cluster.allocations >= caps)
        most = plural(int(caps[full if full.any() else among].max()), "job")
        possible = cycle.suitable is not None and caps[cycle.suitable].sum() >= (cycle.shape.gang or 1)
        never = "the caps leave no room for it even on empty nodes; an operator can raise them"
        return Rejection(f"the nodes that suit it are at their cap of {most}", WAIT_ADVICE if possible else never)
