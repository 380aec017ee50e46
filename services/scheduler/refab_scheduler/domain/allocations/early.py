"""Decides which allocations get jobs without waiting for the inventory's grant."""

from refab_common.contracts.base import Notice
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Node
from refab_scheduler.domain.jobs.store import JobStore


class BusDisconnected(Notice, wire_type="bus-disconnected"):
    """The scheduler has lost the connection on which it reads events, so it may be missing changes of nodes."""


class EarlyAssignment:
    """The rule by which an allocation is *early*: requested and given its first jobs in the same commit.

    Only the scheduler gives out CPUs and memory, so the inventory could refuse them only for a change of the node that
    the scheduler has not read yet. The inventory's events arrive in order, so a grant proves that the scheduler has
    read every change from before its request. Whenever there is a reason for doubt, `pause` therefore makes
    allocations wait for their grants again, until one that was requested after the pause has been granted.

    Nothing here is stored, so a scheduler that has just started or taken over begins with a pause.
    """

    def __init__(self, store: JobStore) -> None:
        self._store = store

    def pause(self) -> None:
        self._paused_after: int | None = self._store.counters.allocation
        """While paused, the number of the last allocation that was proposed before the pause."""

    def note_grant(self, allocation_number: int) -> None:
        if self._paused_after is not None and allocation_number > self._paused_after:
            self._paused_after = None

    def generation_for(self, shape: Shape, node: Node) -> int | None:
        """The node's generation if a new allocation may be early, and None if it must wait for its grant."""
        return node.generation if self._paused_after is None and allows_fast_start(shape) else None


def allows_fast_start(shape: Shape) -> bool:
    """Whether the shape's jobs may be assigned early, and without a synced commit on their worker.

    Either can cost a job a lost attempt that never ran. That would hold a job that may not be rerun, and break a gang.
    Devices need the inventory, because their state changes without the scheduler.
    """
    has_devices = shape.gpus or shape.functions or shape.wants_whole_region
    return shape.rerun and not (has_devices or shape.gang)
