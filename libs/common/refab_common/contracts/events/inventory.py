"""The events that the inventory publishes."""

from refab_common.contracts.base import Event, Reason, WorkerEvent
from refab_common.contracts.resources import Allocation, Node, RegionId


class NodeChanged(Event, wire_type="node-changed"):
    """A node's whole tree, after any change to it."""

    node: Node


class NodeRemoved(Event, wire_type="node-removed"):
    """It has stopped, and its allocations are released."""

    node: str


class NodeReportRequested(WorkerEvent, wire_type="node-report-requested"):
    """An unreachable node was heard again, and offers nothing until it has reported."""


class AllocationGranted(Event, wire_type="allocation-granted"):
    allocations: tuple[Allocation, ...]


class AllocationRefused(Event, wire_type="allocation-refused"):
    allocations: tuple[str, ...]
    reason: Reason


class AllocationReleased(Event, wire_type="allocation-released"):
    allocation: str


class RegionLocked(Event, wire_type="region-locked"):
    """None of the region's functions is allocated, and none will be until it is unlocked."""

    region: RegionId
    worker: str
    generation: int


class RegionLockRefused(Event, wire_type="region-lock-refused"):
    region: RegionId
    reason: Reason
