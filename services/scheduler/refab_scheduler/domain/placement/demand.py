"""Tells the accelerator and the provisioner which jobs found no place, and why."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from refab.plugins import Cycle, Mask, Rejection
from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.core import Core
from refab_scheduler.domain.cluster.advance_reservations import AdvanceReservations
from refab_scheduler.domain.cluster.image_catalogue import ImageCatalogue
from refab_scheduler.domain.cluster.node_cache import NodeCache
from refab_scheduler.domain.framework import FAULTS, Plugins
from refab_scheduler.domain.model.queues import Queue
from refab_scheduler.domain.placement.cycle import UNLIMITED, Blocker, CycleRunner
from refab_scheduler.domain.queues.table import QueueTable

NODE_CAP = "node-cap"
"""The plugin that limits the allocations on each node. The accelerator needs those limits to plan its loads."""


@dataclass(eq=False, repr=False)
class DemandReporter:
    """The publisher of `allocation-failed` and `demand-changed`, which it sends only when they would say something new.

    What was last published for a queue is kept in the queue's record.

    A queue's *demand* is the number of its jobs that found no place. A *cycle* is one run of the plugins for the queue,
    and its `loadable` marks the nodes on which loading an image could help. A *cap* is the most allocations that a node
    may have.
    """

    _core: Core
    _queues: QueueTable
    _nodes: NodeCache
    _cycles: CycleRunner
    _catalogue: ImageCatalogue
    _plugins: Plugins
    _reservations: AdvanceReservations
    _failures: dict[str, tuple[Cycle, Rejection | None]] = field(default_factory=dict)
    _announced_caps: tuple[events.NodeCap, ...] | None = None

    def note_failure(self, queue: Queue, cycle: Cycle, failure: Blocker | Rejection) -> None:
        """A new kind of failure is explained at once, because later cycles change what the filter would say."""
        rejection = None
        if _failure_kind(queue) != queue.record.failure:
            rejection = self._cycles.explain(cycle, failure) if isinstance(failure, Blocker) else failure
        self._failures[queue.id] = (cycle, rejection)
        if cycle.loadable is not None and cycle.shape.functions:
            self._update_caps(cycle, cycle.loadable)

    def _update_caps(self, cycle: Cycle, among: Mask) -> None:
        """The plugin sets the caps when its filter runs, and a job whose function is not loaded never gets that far."""
        for entry in self._plugins.at["filter"]:
            if entry.code == NODE_CAP:
                with suppress(*FAULTS):  # The cycle that does reach the filter reports its fault.
                    entry.plugin.filter(cycle, among)

    def announce(self, queue: Queue) -> bool:
        """Returns False if the queue needs another cycle first, to explain its failure."""
        cycle, rejection = self._failures.pop(queue.id, (None, None))
        record = queue.record
        waiting = queue.unplaced
        if not (waiting or record.failure or record.demand or record.excluded or record.deferred):
            return True  # Nothing has been announced that would now have to be withdrawn.
        kind = _failure_kind(queue)
        before = (record.failure, record.demand, record.excluded, record.deferred)
        needs = self._catalogue.alternatives(queue.shape)[-1]
        needs_regions = needs.functions or needs.wants_whole_region
        excluded = self._excluded_nodes(cycle) if cycle and needs_regions else record.excluded
        caps = self._caps() if needs_regions and waiting else ()
        has_new_caps = bool(cycle and needs_regions and waiting) and self._are_new(caps, queue)
        if not waiting:
            record.failure = record.deferred = None
            record.excluded = excluded = ()
        is_new_failure = waiting and queue.unschedulable and kind != record.failure
        if is_new_failure and not rejection:
            return False
        # The accelerator plans loads by the exact count. For other shapes, only a doubling or a halving matters.
        changed = waiting != record.demand if needs_regions else waiting.bit_length() != record.demand.bit_length()
        is_new_demand = (changed or has_new_caps or excluded != record.excluded) and (record.failure or not waiting)
        if is_new_failure or is_new_demand:
            record.demand, record.excluded = waiting, excluded
            job, since = queue.head() if waiting else (None, None)
            demand: dict[str, Any] = {"job": job, "since": since, "needs": needs, "excluded": excluded, "caps": caps}
            if is_new_failure and rejection:
                record.failure = kind
                reason = Reason(code=rejection.code or queue.obstacle.code, message=rejection.message)
                failed = events.AllocationFailed(shape=queue.id, waiting=waiting, reason=reason, **demand)
                self._core.emit(failed, record.cause)
            else:
                self._core.emit(events.DemandChanged(shape=queue.id, waiting=waiting, **demand))
            if needs_regions and waiting:
                self._announced_caps = caps
        if (record.failure, record.demand, record.excluded, record.deferred) != before:
            self._queues.save(queue)
        return True

    def _caps(self) -> tuple[events.NodeCap, ...]:
        with_regions = (self._nodes.node_infos[row] for row in self._nodes.regions.nonzero()[0].tolist())
        capped = (node_info for node_info in with_regions if node_info.most_allocations < UNLIMITED)
        return tuple(events.NodeCap(node=node_info.node.name, jobs=node_info.most_allocations) for node_info in capped)

    def _are_new(self, caps: tuple[events.NodeCap, ...], queue: Queue) -> bool:
        if self._announced_caps is not None:
            return caps != self._announced_caps
        # The policy may have changed with the restart. The accelerator's reason shows if it still goes by an old cap.
        deferred = queue.record.deferred
        return bool(caps or (deferred and deferred.code == NODE_CAP))

    def _excluded_nodes(self, cycle: Cycle) -> tuple[str, ...]:
        """The ready nodes with regions on which a load would not help, because of a filter or a reservation."""
        excluded = (self._nodes.ready * self._nodes.regions).astype(bool)
        if cycle.loadable is not None:
            excluded &= ~cycle.loadable
        # The accelerator counts a node's free CPUs and memory, but not which of them a reservation sets aside.
        for node in self._reservations.index.by_node.keys() & self._nodes.row.keys():
            row = self._nodes.row[node]
            if self._nodes.regions[row] and self._reservations.withholds_room(self._nodes[node], cycle.shape):
                excluded[row] = True
        return tuple(host.node.name for host in compress(self._nodes.hosts, excluded.tolist()))


def _failure_kind(queue: Queue) -> str:
    """Which resource is short changes with every job that ends, and matters only to the accelerator."""
    shape, obstacle = queue.shape, queue.obstacle
    return "crowded" if obstacle.crowding and not (shape.functions or shape.wants_whole_region) else obstacle.code
