"""A filter for workers that have a wall time, which is a fixed time at which they must leave.

`refab.plugins.Plugin` documents the methods, and class attributes such as `lasting`. Arrays have one row for each node,
and `among` marks the nodes that earlier filters have left. A shape's `longest` is its time limit, or else its estimated
run time.
"""

from math import inf

import numpy as np

from refab.plugins import Change, Cycle, Mask, Plugin, Rejection, Scores, format_duration
from refab_scheduler.plugins.caching import cached_until_nodes_change


class TimeLeft(Plugin):
    """Rules out the nodes whose worker would have to leave before the job ends."""

    code = "no-time-left"
    stage = 17
    lasting = True

    @cached_until_nodes_change
    def _node_ends(self) -> Scores | None:
        """The time at which each node's worker leaves, or None if all of them stay."""
        ends = [host.node.ends_at or inf for host in self.cluster.hosts]
        return np.array(ends) if min(ends, default=inf) < inf else None

    def filter(self, cycle: Cycle, among: Mask) -> Mask | None:
        if (ends := self._node_ends()) is None:
            return None
        done_at = self.cluster.now + cycle.shape.longest
        enough = ends >= done_at
        # A job that goes on waiting for a node must stop doing so once that node has too little left.
        if (first := ends[enough & among].min(initial=inf)) < inf:
            cycle.retry_in(first - done_at + 0.01)
        return enough

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        ends = self._node_ends()
        shape = cycle.shape
        left = max(0, int(0 if ends is None else min(ends[among].max() - self.cluster.now, shape.longest)))
        message = f"may run for {format_duration(shape.longest)}, and no worker that it could use stays that long"
        change = Change(f"--time {format_duration(left)}", {"time_limit": left}) if left and shape.time_limit else None
        return Rejection(message, "it starts on a worker with more time left; see `refab pools list`", change=change)
