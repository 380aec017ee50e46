"""What a plugin sees of the cluster, and the few things that it may ask the scheduler to do."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.policy import Namespace
from refab_common.contracts.resources import Allocation, Image, Node
from refab_common.tree import NodeInfo, RegionKey

Column = NDArray[np.int64]
"""A number for each node."""
Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]
Scores = NDArray[np.float64]


class Placed(NamedTuple):
    """An allocation, which runs jobs of one shape one after another."""

    allocation: Allocation
    shape: Shape
    since: float
    """When its latest job started."""
    leaving: bool
    """It is being evicted or closed, so its resources are about to be free."""
    number: int
    """Allocations are numbered in the order of their making."""


class Waiting(NamedTuple):
    """The next job in a shape's queue."""

    submission: int
    shape: Shape
    submitted_at: float
    served_at: float
    """When a job of the shape was last handed to a worker, or 0."""
    continues: bool
    """Other jobs of its array have had their turn."""
    jobs: int
    """How many wait in the queue."""


class Blocked(NamedTuple):
    """A shape that found no place."""

    job: str
    shape: Shape
    code: str
    suitable: Mask | None
    """The nodes where it would fit if others made room. None if that would not help."""
    due: bool
    """No plugin has ordered it at infinity, which means that it can wait."""


class Capacity(NamedTuple):
    """Of the nodes that are ready."""

    millicpus: int
    memory: int
    milligpus: int
    milliregions: int


class Host:
    """One node, with what is allocated on it. Regions that are kept for other shapes never count as free."""

    __slots__ = ("_kept", "_ledger", "row")

    def __init__(self, row: int, ledger: NodeInfo, kept: Callable[[str, Shape], Container[RegionKey]]) -> None:
        self.row, self._ledger, self._kept = row, ledger, kept

    @property
    def node(self) -> Node:
        return self._ledger.node

    def free_gpus(self, model: str | None = None) -> dict[str, int]:
        """Thousandths, by the name of each GPU that works."""
        return self._ledger.free_gpus(model)

    def offers(self, function: str) -> int:
        """Loaded instances, busy ones too."""
        return self._ledger.offers(function)

    def free_instances(self, shape: Shape, function: str) -> list[RegionKey]:
        """The region of each."""
        return [key for key, _ in self._ledger.free_instances(function, self._kept(self.node.name, shape))]

    def whole_regions(self, shape: Shape) -> list[RegionKey]:
        """Those that the shape could have to itself, busy ones too."""
        return self._ledger.whole_regions(shape)

    def free_regions(self, shape: Shape) -> list[RegionKey]:
        return self._ledger.free_regions(shape, self._kept(self.node.name, shape))

    def kept(self, shape: Shape) -> Container[RegionKey]:
        """The regions that the shape may not have for now."""
        return self._kept(self.node.name, shape)

    def draft(self) -> NodeInfo:
        """A copy on which to try `add` and `remove`, and then ask for `room`."""
        return self._ledger.copy()


class Cluster(Protocol):
    """The scheduler's cache. Proposed allocations count as used. The arrays have a row for each of `hosts`."""

    @property
    def now(self) -> float:
        """The time of this step. A plugin that reads no other clock can be simulated and replayed."""

    version: int
    """Rises whenever a node or an allocation changes."""
    layout: int
    """The version at which a node last joined or changed, allocations apart."""
    hosts: Sequence[Host]
    capacity: Capacity

    changed: Column
    """The version of each node's last change."""
    ready: Column
    millicpus: Column
    free_millicpus: Column
    memory: Column
    free_memory: Column
    gpus: Column
    regions: Column
    allocations: Column

    @property
    def last_number(self) -> int:
        """Of the newest allocation."""

    def host(self, name: str) -> Host: ...

    def each(self, among: Mask, measure: Callable[[Host], int]) -> Column:
        """A column of what only a node's own `Host` can tell. It is 0 for the nodes left out."""

    def matching(self, selector: str) -> Mask: ...

    def tainted(self) -> Iterable[Host]: ...

    def free_gpus(self, model: str | None = None) -> Column:
        """Free thousandths, with a column for each GPU. It is -1 where there is no working one of that model."""

    def placed(self, host: Host) -> list[Placed]:
        """Oldest first."""

    def allocated(self) -> Iterator[tuple[Shape, int]]:
        """Every shape that has allocations, with their number."""

    def ahead_of(self, shape: Shape) -> Iterator[Blocked]:
        """Those that come before it, in order."""

    def waiting_owners(self) -> Collection[str]: ...

    def usual_runtime(self, shape: Shape) -> float | None:
        """Seconds, by its submitter's estimate, else by the last jobs of the shape, else by those of its owner."""

    def room(self, shape: Shape) -> Column:
        """How many allocations of the shape each node could take now. It runs the filters, so none may call it."""

    def namespace(self, name: str) -> Namespace | None: ...

    def images(self) -> Iterable[Image]:
        """Those of the catalogue that may be loaded."""

    def image_fault(self, image: Image) -> Reason | None: ...


class Scheduler(Protocol):
    def evict(
        self, victims: Iterable[Placed], reason: Reason, grace: float, *, making_way_for: Shape, on: Iterable[Host] = ()
    ) -> None:
        """End their jobs, which wait again at no cost in retries. Until then their nodes, and `on`, are kept."""

    def cap(self, host: Host, allocations: int) -> None:
        """Have the node count as full at that many, for reservations and evictions too."""

    def clearing(self) -> Iterator[tuple[Host, Shape]]:
        """Nodes on which evictions are making way, each with the shape that it is for."""

    def retire(self, placed: Placed) -> None:
        """Let it finish its job and give it no other, so that the next goes through the filters."""

    def wake(self) -> None:
        """Have every waiting shape tried again. Called from within a cycle, it does so a second later."""
