"""Plugins that match a job's selectors against the labels of nodes, and its tolerations against their taints.

`refab.plugins.Plugin` documents the methods, and class attributes such as `lasting`. Arrays have one row for each node,
and `among` marks the nodes that earlier filters have left. `cycle.fitting` is the number of a gang's members that found
room, if not all did.
"""

import shlex
from collections.abc import Sequence

import numpy as np

from refab.plugins import (
    CORDONED,
    DRAINING,
    Change,
    Cluster,
    Cycle,
    Host,
    Mask,
    Plugin,
    Rejection,
    Rows,
    Scores,
    Shape,
    Taint,
    plural,
    tolerated_for,
)


def matching_all(cluster: Cluster, selectors: Sequence[str]) -> Mask | None:
    return np.logical_and.reduce([cluster.matching(selector) for selector in selectors]) if selectors else None


def nearest_match(cluster: Cluster, selectors: Sequence[str], among: Mask) -> tuple[str, list[str]]:
    """The node that misses the fewest of the selectors, and which those are."""
    rows = among.nonzero()[0]
    row = rows[np.sum([cluster.matching(selector)[rows] for selector in selectors], axis=0).argmax()]
    return cluster.hosts[row].node.name, [selector for selector in selectors if not cluster.matching(selector)[row]]


class Labels(Plugin):
    """Rules out the nodes that fail a `--require` selector, and prefers those that match more `--prefer` selectors."""

    code = "labels"
    stage = 12
    lasting = True
    weight = 100
    fills = True

    def filter(self, cycle: Cycle, among: Mask) -> Mask | None:
        return matching_all(self.cluster, cycle.shape.require)

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        required = cycle.shape.require
        node, missed = nearest_match(self.cluster, required, among)
        lack = "too few ready nodes have" if cycle.fitting else "no ready node has"
        message = f"requires {' and '.join(required)}, which {lack}"
        if not missed:
            return Rejection(message)
        words = " ".join(f"--require {shlex.quote(selector)}" for selector in missed)
        change = Change(f"no {words}", {"require": tuple(one for one in required if one not in missed)})
        advice = "`refab nodes` shows each node's labels"
        return Rejection(message, advice, nearest_miss=f"{node} fails only {' and '.join(missed)}", change=change)

    def score(self, cycle: Cycle, rows: Rows) -> Scores | None:
        preferred = cycle.shape.prefer
        return np.mean([self.cluster.matching(one)[rows] for one in preferred], axis=0) if preferred else None


class Taints(Plugin):
    """A plugin that keeps jobs off nodes with taints they do not tolerate. `prefer-no-schedule` only lowers scores."""

    code = "tainted"
    stage = 14
    lasting = True
    weight = 200
    fills = True

    def _untolerated(self, shape: Shape, host: Host, soft: bool) -> list[Taint]:
        """The node's taints that the shape does not tolerate: the `prefer-no-schedule` ones if `soft`, else the others.

        A toleration with a time limit does not count, because it only lets a job stay that is already there.
        """
        namespace = self.cluster.namespace(shape.namespace)
        return [
            taint
            for taint in host.node.taints
            if (taint.effect == "prefer-no-schedule") == soft
            if tolerated_for(taint, shape.tolerate) != float("inf") or (namespace and not namespace.allows(taint.key))
        ]

    def _tolerated_nodes(self, shape: Shape, soft: bool) -> Mask | None:
        if not (rows := [host.row for host in self.cluster.tainted() if self._untolerated(shape, host, soft)]):
            return None
        tolerated = np.ones(len(self.cluster.hosts), bool)
        tolerated[rows] = False
        return tolerated

    def filter(self, cycle: Cycle, among: Mask) -> Mask | None:
        return self._tolerated_nodes(cycle.shape, soft=False)

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        shape = cycle.shape
        hosts = (host for host in self.cluster.tainted() if among[host.row])
        found = {host.node.name: taints for host in hosts if (taints := self._untolerated(shape, host, soft=False))}
        node = min(found, key=lambda node: len(found[node]))
        every = sorted({str(taint) for taints in found.values() for taint in taints})
        message = f"does not tolerate the taints on {plural(len(found), 'node')}: {', '.join(every[:8])}"
        keys = [taint.key for taint in found[node]]
        miss = f"{node} has {', '.join(map(str, found[node]))}"
        if {CORDONED, DRAINING} & set(keys):  # The scheduler adds the advice, since that depends on the other filters.
            return Rejection(message, nearest_miss=miss)
        change = Change(" ".join(f"--tolerate {key}" for key in keys), {"tolerate": (*shape.tolerate, *keys)})
        return Rejection(message, nearest_miss=miss, change=change)

    def score(self, cycle: Cycle, rows: Rows) -> Scores | None:
        tolerated = self._tolerated_nodes(cycle.shape, soft=True)
        return None if tolerated is None else tolerated[rows].astype(float)
