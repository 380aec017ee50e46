"""Tells the other services which jobs found no place, and why."""

from contextlib import suppress
from itertools import compress
from typing import TYPE_CHECKING, cast

from refab.plugins import Cycle, Mask, Rejection
from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.core import Core
from refab_scheduler.domain.allocations.table import Lanes
from refab_scheduler.domain.framework import FAULTS
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.queues import Queue
from refab_scheduler.domain.placement.cycle import UNLIMITED, Blocker, Placement

if TYPE_CHECKING:
    from refab_scheduler.domain.core import SchedulerCore

NODE_CAP = "node-cap"


class Demands:
    """The publisher of `allocation-failed` and `demand-changed`, which it sends only when they have news."""

    def __init__(self, core: Core, store: JobStore, lanes: Lanes, placement: Placement) -> None:
        self._core, self._book, self._lanes, self._placement = core, store, lanes, placement
        self._failures: dict[str, tuple[Cycle, Rejection | None]] = {}
        self._announced_caps: tuple[events.NodeCap, ...] | None = None

    def note_failure(self, queue: Queue, cycle: Cycle, failure: Blocker | Rejection) -> None:
        """News is put into words at once, while the filter's verdict still holds."""
        rejection = None
        if _kind(queue) != queue.line.failure:
            rejection = self._placement.explain(cycle, failure) if isinstance(failure, Blocker) else failure
        self._failures[queue.id] = (cycle, rejection)
        if cycle.loadable is not None and cycle.shape.functions:
            self._update_caps(cycle, cycle.loadable)

    def _update_caps(self, cycle: Cycle, among: Mask) -> None:
        """The plugin sets the caps when its filter runs, and a job whose function is not loaded never gets that far."""
        for member in cast("SchedulerCore", self._core).plugins.at["filter"]:
            if member.code == NODE_CAP:
                with suppress(*FAULTS):  # The cycle that does reach the filter reports its fault.
                    member.plugin.filter(cycle, among)

    def announce(self, queue: Queue) -> bool:
        """Returns False if the queue needs a cycle first."""
        cycle, rejection = self._failures.pop(queue.id, (None, None))
        line, waiting, obstacle = queue.line, queue.unplaced, queue.obstacle
        before, needs = (
            (line.failure, line.demand, line.excluded, line.deferred),
            self._lanes.catalogue.ways(queue.shape)[-1],
        )
        for_planner, kind = needs.functions or needs.wants_whole_region, _kind(queue)
        excluded = self._excluded(cycle) if cycle and for_planner else line.excluded
        caps = self._caps() if for_planner and waiting else ()
        has_new_caps = bool(cycle and for_planner and waiting) and self._are_news(caps, queue)
        if not waiting:
            line.failure, line.deferred, line.excluded, excluded = None, None, (), ()
        elif queue.full and kind != line.failure:
            if not rejection:
                return False
            line.failure, line.demand, line.excluded = kind, waiting, excluded
            reason = Reason(code=rejection.code or obstacle.code, message=rejection.message)
            job, since = self._book.head(queue)
            self._core.emit(
                events.AllocationFailed(
                    shape=queue.id,
                    job=job,
                    needs=needs,
                    waiting=waiting,
                    since=since,
                    reason=reason,
                    excluded=excluded,
                    caps=caps,
                ),
                line.cause,
            )
            has_new_caps = False
            self._announced_caps = caps if for_planner else self._announced_caps
        # Loads are planned by the job. For other shapes, a doubling or halving is news enough.
        changed = waiting != line.demand if for_planner else waiting.bit_length() != line.demand.bit_length()
        if (changed or has_new_caps or excluded != line.excluded) and (line.failure or not waiting):
            line.demand, line.excluded = waiting, excluded
            head, oldest = self._book.head(queue) if waiting else (None, None)
            self._core.emit(
                events.DemandChanged(
                    shape=queue.id, job=head, needs=needs, waiting=waiting, since=oldest, excluded=excluded, caps=caps
                )
            )
            self._announced_caps = caps if for_planner and waiting else self._announced_caps
        if (line.failure, line.demand, line.excluded, line.deferred) != before:
            self._book.save_line(queue)
        return True

    def _caps(self) -> tuple[events.NodeCap, ...]:
        nodes = self._lanes.nodes
        node_infos = (nodes.node_infos[row] for row in nodes.regions.nonzero()[0].tolist())
        capped = (node_info for node_info in node_infos if node_info.most_allocations < UNLIMITED)
        return tuple(events.NodeCap(node=node_info.node.name, jobs=node_info.most_allocations) for node_info in capped)

    def _are_news(self, caps: tuple[events.NodeCap, ...], queue: Queue) -> bool:
        if self._announced_caps is not None:
            return caps != self._announced_caps
        # The policy may have changed with the restart. The accelerator's reason shows if it still goes by an old cap.
        deferred = queue.line.deferred
        return bool(caps or (deferred and deferred.code == NODE_CAP))

    def _excluded(self, cycle: Cycle) -> tuple[str, ...]:
        nodes = self._lanes.nodes
        excluded = (nodes.ready * nodes.regions).astype(bool)
        if cycle.loadable is not None:
            excluded &= ~cycle.loadable
        return tuple(host.node.name for host in compress(nodes.hosts, excluded.tolist()))


def _kind(queue: Queue) -> str:
    """Which resource is short changes with every job that ends, and is news only to the planner."""
    shape, obstacle = queue.shape, queue.obstacle
    return "crowded" if obstacle.crowding and not (shape.functions or shape.wants_whole_region) else obstacle.code
