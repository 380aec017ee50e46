"""A stateful plugin: a user's jobs go where their files are most likely still cached."""

from collections.abc import Sequence

import numpy as np

from refab.plugins import Cycle, Plugin, Rows, Scores, Started

REMEMBERED_NODES = 8


class WarmCache(Plugin):
    """Prefers the nodes on which the job's owner has most recently started jobs. `state` lists them for each owner."""

    weight = 10
    fills = True

    def after_start(self, started: Sequence[Started]) -> None:
        for owner, node in dict.fromkeys((job.shape.owner, job.node) for job in started):
            others = [name for name in self.state.get(owner, []) if name != node]
            self.state[owner] = [node, *others][:REMEMBERED_NODES]

    def forget_node(self, name: str) -> None:
        for owner, nodes in list(self.state.items()):
            if name in nodes:
                self.state[owner] = [other for other in nodes if other != name]

    def score(self, cycle: Cycle, rows: Rows) -> Scores | None:
        if not (nodes := self.state.get(cycle.shape.owner)):
            return None
        warmth = np.zeros(len(self.cluster.hosts))
        for age, node in enumerate(nodes):
            warmth[self.cluster.host(node).row] = 1 - age / REMEMBERED_NODES
        return warmth[rows]
