"""The scheduler's view of the nodes: a ledger for each, and the same numbers as arrays for filters and scorers."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Allocation, Node
from refab_common.tree import Ledger, RegionKey
from refab_scheduler.domain.records import Keep

Column = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Nodes:
    """Proposed allocations count as used, so the scheduler never waits for the inventory's answer."""

    def __init__(self, keeps: dict[str, Keep], unusable: dict[str, Reason]) -> None:
        self.unusable_images = unusable
        self.busy: Callable[[Ledger], dict[RegionKey, list[float]]] = lambda ledger: {}
        self.ledgers: list[Ledger] = []
        self.row: dict[str, int] = {}
        self.earmarks: dict[str, tuple[int, str]] = {}
        """By shape: its priority, and the node on which lower priorities make way for it."""
        self._keeps = keeps
        self._stale: set[int] = set()
        self._table: Column = np.zeros((7, 0), np.int64)
        self._name_columns()

    def __getitem__(self, name: str) -> Ledger:
        return self.ledgers[self.row[name]]

    def describe(self, node: Node) -> None:
        if node.name not in self.row:
            self.row[node.name] = len(self.ledgers)
            self.ledgers.append(Ledger(node))
        self._change(node.name).describe(node)

    def add(self, allocation: Allocation) -> None:
        self._change(allocation.node).add(allocation)

    def remove(self, allocation: Allocation) -> None:
        self._change(allocation.node).remove(allocation)

    def _change(self, name: str) -> Ledger:
        self._stale.add(row := self.row[name])
        return self.ledgers[row]

    def refresh(self) -> None:
        """Bring the arrays up to date with the ledgers."""
        if joined := len(self.ledgers) - self._table.shape[1]:
            self._table = np.pad(self._table, ((0, 0), (0, joined)))
            self._name_columns()
        if rows := list(self._stale):
            self._table[:, rows] = np.array([_numbers(self.ledgers[row]) for row in rows]).T
            self._stale.clear()

    def _name_columns(self) -> None:
        self.ready: Column = self._table[0]
        self.millicpus: Column = self._table[1]
        self.free_millicpus: Column = self._table[2]
        self.memory: Column = self._table[3]
        self.free_memory: Column = self._table[4]
        self.gpus: Column = self._table[5]
        self.regions: Column = self._table[6]

    def each(self, among: Mask, measure: Callable[[Ledger], int]) -> Column:
        """A column of what only a node's own ledger can tell. It is 0 for the nodes left out."""
        column = np.zeros(len(self.ledgers), np.int64)
        rows = np.flatnonzero(among)
        column[rows] = [measure(self.ledgers[row]) for row in rows.tolist()]
        return column

    def barred(self, node: str, shape: Shape) -> set[RegionKey]:
        """The node's regions that are kept for other shapes."""
        kept = (keep.region for keep in self._keeps.values() if (keep.shape == shape.id) == keep.avoided)
        return {(region.device, region.index) for region in kept if region.node == node}


def _numbers(ledger: Ledger) -> tuple[int, ...]:
    node = ledger.node
    sizes = (ledger.total_millicpus, ledger.free_millicpus, node.memory_bytes, ledger.free_memory)
    return (node.state == "ready", *sizes, len(node.gpus), len(ledger.regions))
