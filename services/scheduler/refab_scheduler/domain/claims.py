"""Finds room for the queues that want more, and says what is left without."""

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.resources import Allocation
from refab_common.core import Core
from refab_scheduler.domain.book import Book
from refab_scheduler.domain.lanes import Lanes
from refab_scheduler.domain.placement import Placement
from refab_scheduler.domain.queues import Queue

CLAIM_SIZE = 200
"""A claim is refused whole, so this bounds what one stale node costs."""

FEW_NODES = 8


class Claims:
    def __init__(self, core: Core, book: Book, lanes: Lanes, placement: Placement) -> None:
        self._core, self._book, self._lanes, self._placement = core, book, lanes, placement
        self.blocked: dict[str, Queue] = {}
        """Queues with jobs that found no place."""
        self.reconsider_all = False
        """A node came or went, which can change why a queue waits even if it does not help."""
        self._proposed: list[tuple[Queue, list[Allocation]]] = []
        self._looked_at: set[str] = set()

    def place(self) -> None:
        self._wake()
        for queue in sorted(self._book.touched.values(), key=lambda queue: queue.rank):
            # Jobs queued on a worker count too: if a slot is free, they are better off there.
            wanted = queue.waiting + queue.ahead - len(queue.spare)
            if wanted > 0 and not queue.full:
                self._claim(queue, wanted)
            self._note_blocked(queue)
            self._drop_used_keeps(queue)

    def _wake(self) -> None:
        """Look again only at the queues that the freed nodes could help."""
        freed, self._lanes.freed = list(self._lanes.freed.values()), {}
        everyone, self.reconsider_all = self.reconsider_all or len(freed) > FEW_NODES, False
        for queue in self._book.queues.values() if freed else ():
            if queue.full and (everyone or queue.earmark or any(ledger.lump_room(queue.shape) for ledger in freed)):
                queue.full = False
                self._book.touch(queue)

    def _claim(self, queue: Queue, wanted: int) -> None:
        allocations: list[Allocation] = []
        for way in self._lanes.catalogue.ways(queue.shape):
            while len(allocations) < wanted:
                count = 1 if way.functions else wanted - len(allocations)
                chosen = self._placement.choose(way, self._lanes.nodes, count)
                allocations += [self._lanes.propose(queue, way, ledger) for ledger in chosen]
                if len(chosen) < count:
                    break
        if allocations:
            self._proposed.append((queue, allocations))
        queue.full = len(allocations) < wanted
        self._looked_at.add(queue.id)
        self._earmark(queue)

    def _note_blocked(self, queue: Queue) -> None:
        if queue.unplaced:
            self.blocked[queue.id] = queue
        else:
            self.blocked.pop(queue.id, None)
            self._set_earmark(queue, None)

    def _drop_used_keeps(self, queue: Queue) -> None:
        for key, keep in list(self._lanes.keeps.items()):
            region = keep.region
            if (
                keep.shape == queue.id
                and not keep.avoided
                and not (queue.unplaced and self._lanes.nodes[region.node].is_idle((region.device, region.index)))
            ):
                self._lanes.keeps.drop(key)
                self._lanes.free(region.node)

    def _earmark(self, queue: Queue) -> None:
        """Small jobs would take every CPU as it comes free, so a higher priority has one node cleared for it."""
        lower: dict[str, list[Allocation]] = {queue.earmark: []} if queue.earmark else {}
        for other in self._book.queues.values() if queue.unplaced else ():
            if other.shape.priority < queue.shape.priority:
                for lane in other.lanes.values():
                    lower.setdefault(lane.slot.allocation.node, []).append(lane.slot.allocation)
        nodes = self._lanes.nodes
        by_promise = sorted(lower, key=lambda name: (name != queue.earmark, len(lower[name])))
        ready = (name for name in by_promise if nodes[name].node.state == "ready" and lower[name])
        self._set_earmark(queue, next((n for n in ready if nodes[n].fits_without(queue.shape, lower[n])), None))

    def _set_earmark(self, queue: Queue, node: str | None) -> None:
        if node != queue.earmark:
            if queue.earmark:
                del self._lanes.nodes.earmarks[queue.id]
                self._lanes.free(queue.earmark)
            if node:
                self._lanes.nodes.earmarks[queue.id] = (queue.shape.priority, node)
            queue.earmark = node

    def announce(self) -> None:
        """Demand goes out before the claims that met it. The other way round, it would look like a need for loads."""
        touched, self._book.touched = self._book.touched, {}
        for queue in touched.values():
            self._note_blocked(queue)
            self._announce_demand(queue)
            if queue.waiting + queue.ahead <= len(queue.spare):
                queue.full = False
            elif not queue.full:
                self._book.touch(queue)  # Its spare lanes closed after it was placed.
            self._book.forget_if_unused(queue)
        for queue, allocations in self._proposed:
            for start in range(0, len(allocations), CLAIM_SIZE):
                claim = events.AllocationRequested(allocations=tuple(allocations[start : start + CLAIM_SIZE]))
                self._core.emit(claim, queue.line.cause)
        self._proposed, self._looked_at = [], set()

    def _announce_demand(self, queue: Queue) -> None:
        line, waiting = queue.line, queue.unplaced
        before, needs = (line.failure, line.demand, line.deferred), self._lanes.catalogue.ways(queue.shape)[-1]
        if not waiting:
            line.failure = line.deferred = None
        elif queue.full and (line.failure is None or queue.id in self._looked_at):
            verdict = self._placement.verdict(needs, self._lanes.nodes)
            if verdict and verdict.code != line.failure:
                line.failure, line.demand = verdict.code, waiting
                reason = Reason(code=verdict.code, message=verdict.message)
                job, since = self._book.head(queue)
                failed = events.AllocationFailed(
                    shape=queue.id, job=job, needs=needs, waiting=waiting, since=since, reason=reason
                )
                self._core.emit(failed, line.cause)
        # Loads are planned by the job. For other shapes, a doubling or halving is news enough.
        changed = (
            waiting != line.demand
            if needs.functions or needs.wants_whole_region
            else waiting.bit_length() != line.demand.bit_length()
        )
        if changed and (line.failure or not waiting):
            line.demand = waiting
            head, oldest = self._book.head(queue) if waiting else (None, None)
            self._core.emit(events.DemandChanged(shape=queue.id, job=head, needs=needs, waiting=waiting, since=oldest))
        if (line.failure, line.demand, line.deferred) != before:
            self._book.save_line(queue)
