"""The scheduling pass, which visits the queues that need more allocations in the order of their ranks."""

import heapq
from dataclasses import dataclass
from math import inf
from operator import attrgetter

from refab.plugins import Cycle, Rejection, Wait
from refab_common.contracts import events
from refab_common.contracts.jobs import Shape
from refab_common.core import Core
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.cluster.image_catalogue import ImageCatalogue
from refab_scheduler.domain.cluster.region_reservations import RegionReservation
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.model.pending import PendingWork
from refab_scheduler.domain.model.queues import NO_OBSTACLE, LiveAllocation, Obstacle, Queue
from refab_scheduler.domain.placement.cycle import Blocker, CycleRunner, Vetoed
from refab_scheduler.domain.placement.demand import DemandReporter
from refab_scheduler.domain.placement.retries import SEARCH_DEPTH, GroupSearch, Sweep
from refab_scheduler.domain.queues.order import QueueOrder
from refab_scheduler.domain.queues.table import QueueTable
from refab_scheduler.domain.timers import Timers

ALLOCATIONS_PER_REQUEST = 200
"""The most allocations in one request to the inventory. A request is refused whole, so this bounds what that costs."""

FEW_NODES = 8
"""If more nodes than this gained room, every queue is retried, instead of checking each node for each queue."""

FEW_BLOCKED = 64
"""Up to this many blocked queues are looked at one by one when room is freed. More are searched group by group."""

BY_NUMBER = attrgetter("number")

ALL_QUEUES = "*"
"""The key of the timer that retries every queue."""


@dataclass(eq=False, repr=False)
class SchedulingPass:
    """The part that decides which queue gets a cycle next, and asks the inventory for what the cycles proposed.

    A queue whose cycle found no room is marked unschedulable, and is left alone until something could help it: a node
    gains room, a node or a rule changes, or a timer that a plugin asked for runs out.

    A *cycle* is one run of the plugins for one queue. A queue's *rank* is its place in the order, and lower goes first.
    A *watcher* is a queue that a plugin wants retried whenever room is freed or a blocked job goes. A *lasting*
    obstacle is one that freed room cannot remove. A *permit* is a plugin's consent that an allocation may start.
    """

    _core: Core
    _queues: QueueTable
    _allocations: AllocationTable
    _order: QueueOrder
    _cycles: CycleRunner
    _demand: DemandReporter
    _catalogue: ImageCatalogue
    _pending: PendingWork
    _plugins: Plugins

    def __post_init__(self) -> None:
        self.clearing = {queue.id: queue for queue in self._queues.by_id.values() if queue.record.clearing}
        """The queues for which evictions are making room."""
        self._prefetched_only: dict[str, Queue] = {}
        """The unschedulable queues that are not blocked, because all their jobs are prefetched."""
        self._sweep = Sweep(self._core, self._order, self._pending)
        self._is_placing = False
        self._proposed: dict[Queue, list[LiveAllocation]] = {}
        self._retry_timers = Timers()
        self._permit_timers = Timers()
        for allocation in self._allocations.by_id.values():
            if allocation.record.permit_message:
                self._permit_timers.set(allocation.queue.id, 0)

    def deadlines(self) -> tuple[float | None, ...]:
        return self._retry_timers.next(), self._permit_timers.next(), self._sweep.deadline

    def tick(self) -> None:
        for key in self._retry_timers.due(self._core.now):
            if key == ALL_QUEUES:
                self._pending.retry_all = True
            elif queue := self._queues.by_id.get(key):
                self._retry_on_timer(queue)
        self._sweep.tick()
        for key in list(self._permit_timers.due(self._core.now)):
            if queue := self._queues.by_id.get(key):
                self._ask_for_permits_again(queue)

    def _retry_on_timer(self, queue: Queue) -> None:
        """In a large backlog, the timers of the queues that are far from the front only bring about a sweep."""
        if self._order.has_large_backlog and queue.blocked_rank > self._order.blocked[SEARCH_DEPTH].blocked_rank:
            self._sweep.request()
        else:
            self._pending.retry(queue)

    def retry_all(self) -> None:
        if not self._is_placing:
            self._pending.retry_all = True
        elif ALL_QUEUES not in self._retry_timers:
            self._retry_timers.set(ALL_QUEUES, self._core.now + 1)  # If it were done at once, the pass might not end.

    def place(self) -> None:
        """Propose allocations for the queues that have changed, and for those that freed room could help."""
        pending = self._pending
        if self._has_nothing_to_place():
            pending.freed_nodes.clear()
            pending.retry_all = pending.retry_watchers = False
            return
        for queue in pending.queues.values():
            if queue.blocked_rank and self._order.update(queue):
                pending.retry_watchers = True
        freed = [self._allocations.nodes[name] for name in pending.freed_nodes]
        pending.freed_nodes.clear()
        search = GroupSearch(self._order, pending, self._sweep, freed)
        retries = bool(freed) or pending.retry_watchers or pending.retry_all
        changed = pending.queues.copy()
        pending.retry_all |= len(freed) > FEW_NODES and not self._order.has_large_backlog
        retried, candidates = self._retry_unschedulable(search) if retries else ([], [])
        candidates += [queue for queue in pending.queues.values() if not queue.unschedulable]
        heap = [
            (self._order.next_rank(queue), queue.tie_breaker, queue.id, 0) for queue in candidates if _wanted(queue)
        ]
        heapq.heapify(heap)
        self._is_placing = True
        while heap:
            _, _, key, placed = heapq.heappop(heap)
            queue = self._queues.by_id[key]
            # The queues before it may have taken what came free.
            if gets_cycle := not queue.unschedulable or search.could_start(queue, queue.shape):
                if queue.unschedulable and search.is_retried_anyway(queue):
                    retried.append(queue)
                pending.add_queue(queue)
                wanted = self._next_step(queue, placed, is_alone=not heap)
                self._place_queue(queue, wanted, search)
                if _wanted(queue) and not queue.unschedulable:
                    heapq.heappush(heap, (self._order.next_rank(queue), queue.tie_breaker, key, placed + wanted))
                if self._order.update(queue) and not retries:
                    pending.retry_watchers = True
            if search.has_offered(queue) and (after := search.next_queue(queue, gets_cycle and queue.unschedulable)):
                heapq.heappush(heap, (after.blocked_rank, after.tie_breaker, after.id, 0))
        self._is_placing = False
        if retried:  # Events are published in this order, which must not depend on how the queues were found.
            pending.queues = changed | {queue.id: queue for queue in sorted(retried, key=BY_NUMBER)} | pending.queues
        for queue in pending.queues.values():
            self._order.update(queue)
            self._end_used_reservations(queue)

    def _has_nothing_to_place(self) -> bool:
        """This is so in most steps of a cluster with room to spare, where only a submission needs a cycle."""
        if self._order.blocked or self._prefetched_only or self.clearing or self._allocations.nodes.reservations.by_key:
            return False
        return not any(
            queue.unschedulable or queue.unplaced or _wanted(queue) for queue in self._pending.queues.values()
        )

    def _next_step(self, queue: Queue, placed: int, is_alone: bool) -> int:
        """How many allocations the queue may ask for in its turn, after it has had `placed` in this pass."""
        wanted = _wanted(queue)
        if queue.unplaced and (not is_alone or any(other is not queue for other in self._order.blocked)):
            # Another queue may be next after any one submission. A queue that keeps winning takes larger steps.
            wanted = min(wanted, max(queue.first_unplaced()[1], placed // 4))
        return queue.shape.gang or wanted

    def _retry_unschedulable(self, search: GroupSearch) -> tuple[list[Queue], list[Queue]]:
        """Returns the queues that are now retried for certain, and others that get a cycle if they can still start."""
        pending = self._pending
        retry_all = pending.retry_all
        pending.retry_all = pending.retry_watchers = False
        uses_groups = not retry_all and len(self._order.blocked) > FEW_BLOCKED
        queues = {*pending.queues.values(), *self.clearing.values(), *self._prefetched_only.values()}
        if uses_groups:
            # The dispatcher serves these in the order of their retries, so the search must not leave them out.
            queues.update(filter(search.is_retried_anyway, (one.queue for one in pending.allocations.values())))
        else:
            queues.update(self._order.blocked)
        retried = []
        candidates = []
        for queue in sorted((queue for queue in queues if queue.unschedulable), key=BY_NUMBER):
            if retry_all or queue.record.clearing or search.is_retried_anyway(queue):
                pending.retry(queue)
                retried.append(queue)
            elif search.could_start(queue, queue.shape):
                candidates.append(queue)
        if uses_groups:
            candidates += search.first_queues()
        return retried, candidates

    def new_cycle(self, queue: Queue, shape: Shape, wanted: int) -> Cycle:
        rank = queue.blocked_rank or self._order.next_rank(queue)
        job, since = queue.head() if queue.waiting else (None, self._core.now)
        return Cycle(shape, wanted, max(0, self._core.now - since), job, inf not in rank)

    def _place_queue(self, queue: Queue, wanted: int, search: GroupSearch) -> None:
        """Run a cycle for each alternative of the queue's shape, until `wanted` allocations are proposed."""
        queue.unschedulable = False
        failed = []
        for shape in self._catalogue.alternatives(queue.shape):
            cycle = self.new_cycle(queue, shape, wanted)
            if (failure := self._run_cycle(queue, cycle)) is None:
                self._retry_timers.set(queue.id, None)
                self._stop_clearing(queue)
                return
            wanted = shape.gang or cycle.wanted
            failed.append(cycle)
            self._demand.note_failure(queue, cycle, failure)
        queue.unschedulable = True
        search.note_failure(queue, cycle)
        if not any(one.record.evicted for node in queue.record.clearing for one in self._allocations.on(node)):
            self._stop_clearing(queue)  # The evictions are over, and did not make enough room.
        if queue.unplaced:
            self._order.update(queue)
            self._allocations.nodes.refresh()
            self._plugins.notify(self._plugins.at["after-failure"], "after_failure", cycle, queue.obstacle.code)
        if any(cycle.watches for cycle in failed):
            queue.obstacle = queue.obstacle._replace(watches=True)
        waits = [cycle.retry_after for cycle in failed if cycle.retry_after is not None]
        self._retry_timers.set(queue.id, self._core.now + min(waits) if waits else None)

    def _run_cycle(self, queue: Queue, cycle: Cycle) -> Blocker | Rejection | None:
        """Returns what stopped the cycle short. What it proposed until then is kept, except for a gang."""
        proposed: list[LiveAllocation] = []
        failure: Blocker | Rejection | None
        try:
            if failure := self._cycles.place(queue, cycle, proposed):
                plugin = failure.entry.plugin
                queue.obstacle = Obstacle(failure.entry.code, plugin.crowding, cycle.suitable, plugin.lasting)
        except Vetoed as veto:
            failure = _note_veto(queue, cycle, veto)
        if failure and cycle.shape.gang:
            self._cycles.undo(proposed)
        if proposed:
            try:
                self._apply_permit(queue, proposed, self._cycles.permit(cycle, proposed))
                self._proposed.setdefault(queue, []).extend(proposed)
            except Vetoed as veto:
                cycle.wanted += len(proposed)
                self._cycles.undo(proposed)
                failure = _note_veto(queue, cycle, veto)
        return failure

    def _apply_permit(self, queue: Queue, allocations: list[LiveAllocation], wait: Wait | None) -> None:
        for allocation in allocations:
            self._allocations.set_permit_message(allocation, wait.message if wait else None)
        if wait:
            self._permit_timers.set(queue.id, self._core.now + wait.seconds)

    def _ask_for_permits_again(self, queue: Queue) -> None:
        if waiting := [allocation for allocation in queue.idle.values() if allocation.record.permit_message]:
            try:
                self._apply_permit(queue, waiting, self._cycles.permit(self.new_cycle(queue, queue.shape, 0), waiting))
            except Vetoed:
                for allocation in waiting:
                    self._allocations.retire(allocation)

    def start_clearing(self, shape: Shape, nodes: list[str]) -> None:
        """Note that evictions are making room on these nodes, so that plugins keep other jobs off them."""
        queue = self.clearing[shape.id] = self._queues.by_id[shape.id]
        queue.record.clearing = sorted({*queue.record.clearing, *nodes})
        self._queues.save(queue)
        self._allocations.nodes.version += 1  # Plugins cache their answers by version.

    def _stop_clearing(self, queue: Queue) -> None:
        if queue.record.clearing:
            self._pending.freed_nodes.update(queue.record.clearing)
            queue.record.clearing = []
            self._queues.save(queue)
            del self.clearing[queue.id]

    def _end_used_reservations(self, queue: Queue) -> None:
        """A reservation has done its job once the region is in use, or the queue no longer needs it."""
        nodes = self._allocations.nodes

        def is_used(reservation: RegionReservation) -> bool:
            if reservation.shape != queue.id or reservation.avoided:
                return False
            region = reservation.region
            return not (queue.unplaced and nodes[region.node].is_idle((region.device, region.index)))

        if nodes.reservations.by_key:
            nodes.reservations.end_where(is_used)

    def announce(self) -> None:
        """Publish each changed queue's demand, and then request the proposed allocations from the inventory.

        In the other order, the accelerator would see busy regions with the old demand, and would load more images.
        """
        changed = self._pending.queues
        self._pending.queues = {}
        for queue in changed.values():
            if self._order.update(queue):
                self._pending.retry_watchers = True
            if not self._demand.announce(queue):
                self._pending.retry(queue)
            if not _wanted(queue):
                queue.unschedulable = False
                queue.obstacle = NO_OBSTACLE
                self._retry_timers.set(queue.id, None)
                self._stop_clearing(queue)
            elif not queue.unschedulable:
                self._pending.add_queue(queue)  # Its idle allocations were closed after it was placed.
            if queue.unschedulable and not queue.blocked_rank:
                self._prefetched_only[queue.id] = queue
            else:
                self._prefetched_only.pop(queue.id, None)
            self._queues.forget_if_unused(queue)
        for queue, proposed in self._proposed.items():
            size = queue.shape.gang or ALLOCATIONS_PER_REQUEST
            for start in range(0, len(proposed), size):
                requested = tuple(allocation.resources for allocation in proposed[start : start + size])
                self._core.emit(events.AllocationRequested(allocations=requested), queue.record.cause)
        self._proposed = {}


def _wanted(queue: Queue) -> int:
    """How many more allocations the queue could use."""
    if queue.shape.gang and len(queue.idle) % queue.shape.gang:
        return 0
    # Prefetched jobs count too, because they would start sooner on an allocation of their own.
    return max(0, queue.waiting + queue.prefetched - len(queue.idle))


def _note_veto(queue: Queue, cycle: Cycle, veto: Vetoed) -> Rejection:
    """Record that a plugin has ended the cycle, and make sure that the queue is tried again within a minute."""
    queue.obstacle = Obstacle(veto.code, veto=veto.rejection)
    cycle.suitable = None
    if cycle.retry_after is None:
        cycle.retry_in(min(60, max(1, cycle.waited)))
    return veto.rejection
