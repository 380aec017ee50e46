"""The scheduler's view of the nodes: a `NodeInfo` for each, and the same numbers as arrays for filters and scorers."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from refab.plugins import Column, Host, Mask
from refab.plugins.cluster import Capacity
from refab_common.contracts.matching import Selector
from refab_common.contracts.resources import Allocation, Node
from refab_common.tree import WHOLE, NodeInfo
from refab_scheduler.domain.cluster.region_reservations import RegionReservations

COLUMNS = ("changed", "ready", "millicpus", "free_millicpus", "memory", "free_memory", "gpus", "regions", "allocations")
MOST_CACHED = 256

AnyArray = TypeVar("AnyArray", Column, Mask)


class NodeCache:
    """The nodes and what is allocated on them. Each node has a row, which is its position in every array.

    Proposed allocations count as used, so the scheduler never waits for the inventory's answer. Only the core updates
    nodes, and only the `AllocationTable` adds and removes allocations. The arrays follow when `refresh` is called.
    `refab.plugins.Cluster` documents the members that plugins use.

    A `Column` has a number for each node, a `Mask` has a boolean for each, and a `Host` is one node as plugins see it.
    `version` rises with every change. `changed` has the version at which each row was last refreshed, and `layout` is
    the version at which a node last changed in a way that affects which jobs suit it.
    """

    changed: Column
    ready: Column
    millicpus: Column
    free_millicpus: Column
    memory: Column
    free_memory: Column
    gpus: Column
    regions: Column
    allocations: Column

    def __init__(self, reservations: RegionReservations) -> None:
        self.node_infos: list[NodeInfo] = []
        self.hosts: Sequence[Host] = ()
        self.row: dict[str, int] = {}
        self.version = self.layout = 0
        self.capacity = Capacity(0, 0, 0, 0)
        self.reservations = reservations
        self.removed: set[str] = set()
        """The nodes that have left the cluster. They keep their rows until the cache is built again."""
        self._stale: set[int] = set()
        self._tainted: set[int] = set()
        self._table: Column = np.zeros((len(COLUMNS), 0), np.int64)
        self.matching = lru_cache(MOST_CACHED)(self._find_matching)
        self._free_gpus: dict[str | None, tuple[int, Column]] = {}
        self._name_columns()

    def __getitem__(self, name: str) -> NodeInfo:
        return self.node_infos[self.row[name]]

    def host(self, name: str) -> Host:
        return self.hosts[self.row[name]]

    def removed_rows(self) -> list[int]:
        return sorted(self.row[name] for name in self.removed if name in self.row)

    def update(self, node: Node) -> bool:
        """Returns whether the node is new, or has changed in a way that affects which jobs suit it."""
        self.removed.discard(node.name)
        if node.name in self.row:
            layout_changed = _layout(self[node.name].node) != _layout(node)
            self._count(self[node.name], -1)
        else:
            layout_changed = True
            self.row[node.name] = len(self.node_infos)
            self.node_infos.append(NodeInfo(node))
        self._change(node.name).describe(node)
        self._count(self[node.name], 1)
        if node.taints:
            self._tainted.add(self.row[node.name])
        else:
            self._tainted.discard(self.row[node.name])
        if layout_changed:
            self.layout = self.version
            self.matching.cache_clear()
            self._free_gpus.clear()
        return layout_changed

    def _count(self, node_info: NodeInfo, sign: int) -> None:
        """Add a ready node to the cluster's capacity (sign 1), or take it out (sign -1)."""
        node = node_info.node
        if node.state == "ready":
            devices = (len(node.gpus) * WHOLE, len(node_info.regions) * WHOLE)
            amounts = (node_info.total_millicpus, node.memory_bytes, *devices)
            self.capacity = Capacity(*(old + sign * new for old, new in zip(self.capacity, amounts, strict=True)))

    def add(self, allocation: Allocation) -> None:
        self._change(allocation.node).add(allocation)

    def remove(self, allocation: Allocation) -> None:
        self._change(allocation.node).remove(allocation)

    def mark_changed(self, name: str) -> None:
        """Makes plugins drop what they have cached about the node's allocations."""
        self._change(name)

    def _change(self, name: str) -> NodeInfo:
        self.version += 1
        self._stale.add(self.row[name])
        return self[name]

    def refresh(self) -> None:
        """Bring the arrays up to date with the nodes that have changed."""
        if not self._stale:
            return
        if joined := range(len(self.hosts), len(self.node_infos)):
            closed_to = self.reservations.closed_to
            self.hosts = (*self.hosts, *(Host(row, self.node_infos[row], closed_to) for row in joined))
            self._table = np.pad(self._table, ((0, 0), (0, len(joined))))
            self._name_columns()
        for row in self._stale:
            node_info = self.node_infos[row]
            node = node_info.node
            sizes = (node_info.total_millicpus, node_info.free_millicpus, node.memory_bytes, node_info.free_memory)
            counts = (len(node.gpus), len(node_info.regions), len(node_info.allocations))
            self._table[:, row] = (self.version, node.state == "ready", *sizes, *counts)
        self._stale.clear()

    def _name_columns(self) -> None:
        for name, column in zip(COLUMNS, self._table, strict=True):
            setattr(self, name, _read_only(column))

    def each(self, among: Mask, measure: Callable[[Host], int]) -> Column:
        column = np.zeros(len(self.hosts), np.int64)
        rows = among.nonzero()[0]
        column[rows] = [measure(self.hosts[row]) for row in rows.tolist()]
        return column

    def _find_matching(self, selector: str) -> Mask:
        selects = Selector.parse(selector).selects
        mask: Mask = np.array([selects(one.node.name, one.node.labels) for one in self.node_infos], bool)
        return _read_only(mask)

    def tainted(self) -> Iterable[Host]:
        return [self.hosts[row] for row in sorted(self._tainted)]

    def free_gpus(self, model: str | None = None) -> Column:
        """The free thousandths of each node's GPUs, with -1 for one that is missing, faulty or of another model."""
        if model not in self._free_gpus:
            if len(self._free_gpus) >= MOST_CACHED:
                self._free_gpus.clear()
            self._free_gpus[model] = (0, np.full((len(self.hosts), self.gpus.max(initial=1)), -1))
        version, table = self._free_gpus[model]
        if version < self.version:
            for row in ((self.changed > version) & (self.gpus > 0)).nonzero()[0].tolist():
                free = self.node_infos[row].free_gpus(model)
                gpus = self.node_infos[row].node.gpus
                table[row, : len(gpus)] = [free.get(gpu.name, -1) for gpu in gpus]
            self._free_gpus[model] = (int(self.changed.max(initial=0)), table)
        return _read_only(table)


def _layout(node: Node) -> tuple[object, ...]:
    """Everything that decides which jobs suit the node, except for the images in its regions."""
    return node.state, node.cpus, node.memory_bytes, node.labels, node.taints, node.gpus, node.ends_at, node.features


def _read_only(array: AnyArray) -> AnyArray:
    view = array.view()
    view.flags.writeable = False
    return view
