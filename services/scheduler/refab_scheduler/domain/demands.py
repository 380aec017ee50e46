"""Tells the other services which jobs found no place, and why."""

from itertools import compress

from refab.plugins import Cycle, Rejection
from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.core import Core
from refab_scheduler.domain.book import Book
from refab_scheduler.domain.lanes import Lanes
from refab_scheduler.domain.placement import Blocker, Placement
from refab_scheduler.domain.queues import Queue


class Demands:
    def __init__(self, core: Core, book: Book, lanes: Lanes, placement: Placement) -> None:
        self._core, self._book, self._lanes, self._placement = core, book, lanes, placement
        self._failures: dict[str, tuple[Cycle, Rejection | None]] = {}

    def note_failure(self, queue: Queue, cycle: Cycle, failure: Blocker | Rejection) -> None:
        """News is put into words at once, while the filter's verdict still holds."""
        rejection = None
        if _kind(queue) != queue.line.failure:
            rejection = self._placement.explain(cycle, failure) if isinstance(failure, Blocker) else failure
        self._failures[queue.id] = (cycle, rejection)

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
                    shape=queue.id, job=job, needs=needs, waiting=waiting, since=since, reason=reason, excluded=excluded
                ),
                line.cause,
            )
        # Loads are planned by the job. For other shapes, a doubling or halving is news enough.
        changed = waiting != line.demand if for_planner else waiting.bit_length() != line.demand.bit_length()
        if (changed or excluded != line.excluded) and (line.failure or not waiting):
            line.demand, line.excluded = waiting, excluded
            head, oldest = self._book.head(queue) if waiting else (None, None)
            self._core.emit(
                events.DemandChanged(
                    shape=queue.id, job=head, needs=needs, waiting=waiting, since=oldest, excluded=excluded
                )
            )
        if (line.failure, line.demand, line.excluded, line.deferred) != before:
            self._book.save_line(queue)
        return True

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
