"""The events that the inventory publishes."""

from refab_common.contracts.base import Event, Reason, WorkerEvent
from refab_common.contracts.resources import Allocation, Node, RegionId


class NodeChanged(Event, wire_type="node-changed"):
    """A node has changed in some way. The event describes the whole node, with its devices and regions."""

    node: Node


class NodeRemoved(Event, wire_type="node-removed"):
    """A node has been removed, and its allocations are released."""

    node: str


class NodeReportRequested(WorkerEvent, wire_type="node-report-requested"):
    """A node that was unreachable has been heard again. It offers nothing until its worker has reported."""


class AllocationGranted(Event, wire_type="allocation-granted"):
    """The inventory has set these resources aside, so the scheduler may assign jobs to them."""

    allocations: tuple[Allocation, ...]


class AllocationRefused(Event, wire_type="allocation-refused"):
    """The inventory has granted none of the requested allocations."""

    allocations: tuple[str, ...]
    reason: Reason


class AllocationReleased(Event, wire_type="allocation-released"):
    """The resources of an allocation are free again."""

    allocation: str


class RegionLocked(Event, wire_type="region-locked"):
    """None of the region's functions is allocated, and none will be until the region is unlocked."""

    region: RegionId
    worker: str
    """The *incarnation* of the node's worker, which changes when the worker starts with a new database."""
    generation: int


class RegionLockRefused(Event, wire_type="region-lock-refused"):
    """The inventory will not lock the region."""

    region: RegionId
    reason: Reason
