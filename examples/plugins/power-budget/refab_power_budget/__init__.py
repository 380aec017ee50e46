"""A plugin at several extension points: it keeps each rack within a power budget, and prefers the least loaded rack.

`reserve` and `unreserve` track what each node draws. `filter` leaves its sums in the cycle for `score` and `explain`.
"""

from collections import Counter

import numpy as np
from pydantic import Field

from refab.plugins import (
    Column,
    Cycle,
    Host,
    Mask,
    Placed,
    Plugin,
    PluginOptions,
    Rejection,
    Rows,
    Scores,
    Shape,
    Submission,
)

LEFT = "power-budget/left"
"""The key in `cycle.data` of the watts that are left in each node's rack."""


class Watts(PluginOptions):
    """The budget of one rack, and what one CPU and one GPU draw."""

    rack: int = Field(default=10_000, gt=0)
    cpu: int = Field(default=10, gt=0)
    gpu: int = Field(default=400, ge=0)


class PowerBudget(Plugin):
    """Lets a job start only in a rack that has enough power left. A node's label `rack` names its rack."""

    weight = 10
    options: Watts

    def setup(self) -> None:
        self._draw: Counter[str] = Counter()
        """The watts that each node draws. They are not kept by rack, because a node's label can change while jobs run.
        """
        for host in self.cluster.hosts:
            self._draw[host.node.name] = sum(self._watts(placed.shape) for placed in self.cluster.placed(host))

    def _watts(self, shape: Shape) -> int:
        return max(1, round(shape.cpus * self.options.cpu + shape.gpus * self.options.gpu))

    def _by_rack(self) -> Counter[str]:
        racks: Counter[str] = Counter()
        for host in self.cluster.hosts:
            racks[_rack(host)] += self._draw[host.node.name]
        return racks

    def admit(self, submission: Submission) -> Rejection | None:
        if (watts := self._watts(submission.shape)) > self.options.rack:
            return Rejection(f"the job would draw {watts} W, and a whole rack has {self.options.rack} W")
        return None

    def filter(self, cycle: Cycle, among: Mask) -> Column:
        racks = self._by_rack()
        left = cycle.data[LEFT] = self.cluster.each(among, lambda host: self.options.rack - racks[_rack(host)])
        cycle.watch()  # A job that ends on one node makes room on its neighbours.
        return left // self._watts(cycle.shape)

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        most = cycle.data[LEFT][among].max()
        return Rejection(f"it draws {self._watts(cycle.shape)} W, and no rack has over {most} W left")

    def score(self, cycle: Cycle, rows: Rows) -> Scores:
        return np.asarray(cycle.data[LEFT][rows] / self.options.rack)

    def reserve(self, cycle: Cycle, placed: Placed) -> Rejection | None:
        # One cycle can place jobs on several nodes of a rack after one call of `filter`, so the budget is checked
        # again.
        rack, watts = _rack(self.cluster.host(placed.allocation.node)), self._watts(placed.shape)
        if self._by_rack()[rack] + watts > self.options.rack:
            return Rejection(f"the rack {rack} has no power left")
        self._draw[placed.allocation.node] += watts
        return None

    def unreserve(self, placed: Placed) -> None:
        self._draw[placed.allocation.node] -= self._watts(placed.shape)


def _rack(host: Host) -> str:
    return host.node.labels.get("rack", host.node.name)
