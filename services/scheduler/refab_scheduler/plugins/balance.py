"""Packing, spreading, and limits on how much of a kind a node carries."""

from collections import Counter, defaultdict

import numpy as np
from pydantic import Field

from refab.plugins import Column, Cycle, Mask, Placed, Plugin, PluginOptions, Rejection, Rows, Scores, Shape
from refab_common.tree import WHOLE
from refab_common.units import plural
from refab_scheduler.plugins.resources import WAIT


class Pack(Plugin):
    """Fill nodes that are in use, so that others stay whole for large jobs."""

    fills = True

    def score(self, cycle: Cycle, rows: Rows) -> Scores:
        cluster = self.cluster
        if not cycle.shape.gpus:
            return 1 - cluster.free_millicpus[rows] / cluster.millicpus[rows]
        gpus: Scores = np.maximum(cluster.free_gpus()[rows], 0).sum(axis=1) / (cluster.gpus.max() * WHOLE)
        return 1 - (gpus + cluster.free_millicpus[rows] / int(cluster.millicpus.max())) / 2


class Spread(Plugin):
    """The least busy node first."""

    weight = 10

    def score(self, cycle: Cycle, rows: Rows) -> Scores:
        return self.cluster.free_millicpus[rows] / self.cluster.millicpus[rows]


class SpareAccelerators(Plugin):
    """Keep plain jobs off the CPUs that accelerator jobs will need."""

    weight, fills = 4, True

    def score(self, cycle: Cycle, rows: Rows) -> Scores | None:
        shape, cluster = cycle.shape, self.cluster
        if shape.gpus or shape.functions or shape.wants_whole_region:
            return None
        return np.where(cluster.gpus[rows] + cluster.regions[rows] == 0, 1.0, 0.0)


class Balance(Plugin):
    """Like counts on all nodes of each attachment, and of the jobs of a shape that asks to be spread."""

    weight = 40

    def setup(self) -> None:
        self._counts: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for host in self.cluster.hosts:
            for placed in self.cluster.placed(host):
                self._count(placed, 1)

    def _things(self, shape: Shape) -> dict[str, int]:
        return shape.attach | {f" {shape.id}": 1} if shape.spread else shape.attach

    def _count(self, placed: Placed, sign: int) -> None:
        for thing, count in self._things(placed.shape).items():
            counts, row = self._counts[thing], self.cluster.host(placed.allocation.node).row
            counts[row] += sign * count
            if not counts[row]:
                del counts[row]
            if not counts:
                del self._counts[thing]

    def reserve(self, cycle: Cycle, placed: Placed) -> None:
        self._count(placed, 1)

    def unreserve(self, placed: Placed) -> None:
        self._count(placed, -1)

    def score(self, cycle: Cycle, rows: Rows) -> Scores | None:
        if not (things := self._things(cycle.shape)):
            return None
        total = np.zeros(len(self.cluster.hosts))
        for counts in filter(None, map(self._counts.get, things)):
            total[list(counts)] += list(counts.values())
        scores: Scores = 1 / (1 + total[rows] - total[rows].min())
        return scores


class CapOptions(PluginOptions):
    jobs: int | None = Field(default=None, ge=1)
    label: str = "max-jobs"
    """A node that has this label takes its number instead."""


class NodeCap(Plugin):
    code, stage, crowding = "node-cap", 59, True
    options: CapOptions

    def setup(self) -> None:
        self._layout = -1
        self._caps: Column | None = None

    def _current_caps(self) -> Column | None:
        if self._layout != self.cluster.layout:
            labels = [host.node.labels.get(self.options.label, "") for host in self.cluster.hosts]
            own = [int(label) if label.isdecimal() and len(label) < 10 else None for label in labels]
            capped = self.options.jobs or any(cap is not None for cap in own)
            caps = [(self.options.jobs or 2**31) if cap is None else cap for cap in own]
            for host, cap in zip(self.cluster.hosts, caps, strict=True):
                self.scheduler.cap(host, cap)
            self._layout, self._caps = self.cluster.layout, np.array(caps, np.int64) if capped else None
        return self._caps

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        return None if (caps := self._current_caps()) is None else caps - self.cluster.allocations

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        caps = self._current_caps()
        assert caps is not None
        full = among & (self.cluster.allocations >= caps)
        most = plural(int(caps[full if full.any() else among].max()), "job")
        possible = cycle.suitable is not None and caps[cycle.suitable].sum() >= (cycle.shape.gang or 1)
        advice = WAIT if possible else "the caps leave no room for it even on empty nodes; an operator can raise them"
        return Rejection(f"the nodes that suit it are at their cap of {most}", advice)
