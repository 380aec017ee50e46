"""Finds room for the queues that want more, in their order."""

import heapq
from math import inf

from refab.plugins import Cycle, Rejection, Wait
from refab_common.contracts import events
from refab_common.contracts.jobs import Shape
from refab_common.core import Core
from refab_common.tree import NodeInfo
from refab_scheduler.domain.allocations.table import Lanes
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.queues import NO_OBSTACLE, Lane, Obstacle, Queue
from refab_scheduler.domain.placement.cycle import Blocker, Placement, Vetoed
from refab_scheduler.domain.placement.demand import Demands
from refab_scheduler.domain.queues.order import Order
from refab_scheduler.domain.timers import Timers

CLAIM_SIZE = 200
"""A claim is refused whole, so this bounds what one stale node costs."""

FEW_NODES = 8
EVERYONE = "*"


class Claims:
    def __init__(self, core: Core, store: JobStore, lanes: Lanes, order: Order, plugins: Plugins) -> None:
        self._core, self._book, self._lanes, self._order, self._plugins = core, store, lanes, order, plugins
        self.placement = Placement(plugins, lanes)
        self._demands = Demands(core, store, lanes, self.placement)
        self.reconsider_all = False
        """A node came or went, or a rule changed, which can change why a queue waits even if it does not help."""
        self.stirred = False
        """A blocked job has gone, so whatever was kept for it is free."""
        self.clearing = {queue.id: queue for queue in store.queues.values() if queue.line.clearing}
        self._placing = False
        self._retries, self._gates = Timers(), Timers()
        self._proposed: dict[Queue, list[Lane]] = {}
        for lane in lanes.by_id.values():
            if lane.slot.gate:
                self._gates.set(lane.queue.id, 0)

    def deadlines(self) -> tuple[float | None, ...]:
        return self._retries.next(), self._gates.next()

    def tick(self) -> None:
        for key in self._retries.due(self._core.now):
            if queue := self._book.queues.get(key):
                self.retry(queue)
            self.reconsider_all |= key == EVERYONE
        for queue in filter(None, map(self._book.queues.get, list(self._gates.due(self._core.now)))):
            if gated := [lane for lane in queue.spare.values() if lane.slot.gate]:
                self._ask_again(queue, gated)

    def retry(self, queue: Queue) -> None:
        queue.full = False
        self._book.touch(queue)

    def wake_all(self) -> None:
        if not self._placing:
            self.reconsider_all = True
        elif EVERYONE not in self._retries:
            self._retries.set(EVERYONE, self._core.now + 1)  # At once, the pass might never end.

    def place(self) -> None:
        for queue in self._book.touched.values():
            self.stirred |= queue.id in self._order.blocked and self._order.note(queue)
        freed, self._lanes.freed = list(self._lanes.freed.values()), {}
        woke_watchers = bool(freed) or self.stirred or self.reconsider_all
        hopeful = self._wake(freed) if woke_watchers else []
        queues = hopeful + [queue for queue in self._book.touched.values() if not queue.full]
        turns = [(self._order.next_rank(queue), queue.id, 0) for queue in queues if self._wanted(queue)]
        heapq.heapify(turns)
        self._placing = True
        while turns:
            _, key, placed = heapq.heappop(turns)
            queue = self._book.queues[key]
            if queue.full and not _has_room(freed, queue):
                continue  # Those before it have taken what came free.
            self._book.touch(queue)
            wanted = self._wanted(queue)
            if queue.unplaced and (turns or len(self._order.blocked) > (key in self._order.blocked)):
                # Another's turn may come after each submission. Long runs of them are taken in growing strides.
                wanted = min(wanted, max(self._book.first_unplaced(queue)[1], placed // 4))
            wanted = queue.shape.gang or wanted
            self._claim(queue, wanted)
            if self._wanted(queue) and not queue.full:
                heapq.heappush(turns, (self._order.next_rank(queue), key, placed + wanted))
            self.stirred |= self._order.note(queue) and not woke_watchers
        self._placing = False
        for queue in self._book.touched.values():
            self._order.note(queue)
            self._drop_used_keeps(queue)

    def _wanted(self, queue: Queue) -> int:
        if queue.shape.gang and len(queue.spare) % queue.shape.gang:
            return 0
        # Jobs queued on a worker count too: if a slot is free, they are better off there.
        return max(0, queue.waiting + queue.ahead - len(queue.spare))

    def _wake(self, freed: list[NodeInfo]) -> list[Queue]:
        """Returns the queues that are worth a look only while the freed nodes have room for them."""
        everyone, devices = self.reconsider_all or len(freed) > FEW_NODES, any(node_info.regions for node_info in freed)
        self.reconsider_all = self.stirred = False
        hopeful = []
        for queue in [queue for queue in self._book.queues.values() if queue.full]:
            shape, obstacle = queue.line.shape, queue.obstacle
            # A load changes what stands in a job's way, even if it cannot start yet.
            reloaded = devices and (shape.functions or shape.wants_whole_region)
            if everyone or reloaded or obstacle.watches or queue.line.clearing:
                self.retry(queue)
            elif not obstacle.lasting and _has_room(freed, queue):
                hopeful.append(queue)
        return hopeful

    def cycle(self, queue: Queue, shape: Shape, wanted: int) -> Cycle:
        turn = queue.turn if queue.id in self._order.blocked else self._order.next_rank(queue)
        job, since = self._book.head(queue) if queue.waiting else (None, self._core.now)
        return Cycle(shape, wanted, max(0, self._core.now - since), job, inf not in turn)

    def _claim(self, queue: Queue, wanted: int) -> None:
        queue.full, retry = False, []
        for way in self._lanes.catalogue.ways(queue.shape):
            cycle = self.cycle(queue, way, wanted)
            if (failure := self._run(queue, cycle)) is None:
                self._retries.set(queue.id, None)
                self._stop_clearing(queue)
                return
            wanted = way.gang or cycle.wanted
            retry.append(cycle)
            self._demands.note_failure(queue, cycle, failure)
        queue.full = True
        self._stop_clearing(queue, once_empty=True)
        if queue.unplaced:
            self._order.note(queue)
            self._lanes.nodes.refresh()
            self._plugins.tell(self._plugins.at["after-failure"], "after_failure", cycle, queue.obstacle.code)
        if any(cycle.watches for cycle in retry):
            queue.obstacle = queue.obstacle._replace(watches=True)
        waits = [cycle.retry_after for cycle in retry if cycle.retry_after is not None]
        self._retries.set(queue.id, self._core.now + min(waits) if waits else None)

    def _run(self, queue: Queue, cycle: Cycle) -> Blocker | Rejection | None:
        lanes: list[Lane] = []
        failure: Blocker | Rejection | None
        try:
            if failure := self.placement.place(queue, cycle, lanes):
                plugin = failure.member.plugin
                queue.obstacle = Obstacle(failure.member.code, plugin.crowding, cycle.suitable, plugin.lasting)
        except Vetoed as veto:
            failure = self._note_veto(queue, cycle, veto)
        if failure and cycle.shape.gang:
            self.placement.undo(lanes)
        if lanes:
            try:
                self._gate(queue, lanes, self.placement.permit(cycle, lanes))
                self._proposed.setdefault(queue, []).extend(lanes)
            except Vetoed as veto:
                cycle.wanted += len(lanes)
                self.placement.undo(lanes)
                failure = self._note_veto(queue, cycle, veto)
        return failure

    def _note_veto(self, queue: Queue, cycle: Cycle, veto: Vetoed) -> Rejection:
        queue.obstacle, cycle.suitable = Obstacle(veto.code, veto=veto.rejection), None
        if cycle.retry_after is None:
            cycle.retry_in(min(60, max(1, cycle.waited)))
        return veto.rejection

    def _gate(self, queue: Queue, lanes: list[Lane], wait: Wait | None) -> None:
        for lane in lanes:
            if wait or lane.slot.gate:
                lane.slot.gate = wait.message if wait else None
                self._lanes.save(lane)
        if wait:
            self._gates.set(queue.id, self._core.now + wait.seconds)

    def _ask_again(self, queue: Queue, lanes: list[Lane]) -> None:
        try:
            self._gate(queue, lanes, self.placement.permit(self.cycle(queue, queue.shape, 0), lanes))
        except Vetoed:
            for lane in lanes:
                self._lanes.retire(lane)

    def _stop_clearing(self, queue: Queue, once_empty: bool = False) -> None:
        nodes = queue.line.clearing
        if nodes and not (once_empty and any(lane.slot.evicted for node in nodes for lane in self._lanes.on(node))):
            for node in nodes:
                self._lanes.free(node)
            queue.line.clearing = []
            self._book.save_line(queue)
            del self.clearing[queue.id]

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

    def announce(self) -> None:
        """Demand goes out before the claims that met it. The other way round, it would look like a need for loads."""
        touched, self._book.touched = self._book.touched, {}
        for queue in touched.values():
            self.stirred |= self._order.note(queue)
            if not self._demands.announce(queue):
                self.retry(queue)
            if not self._wanted(queue):
                queue.full, queue.obstacle = False, NO_OBSTACLE
                self._retries.set(queue.id, None)
                self._stop_clearing(queue)
            elif not queue.full:
                self._book.touch(queue)  # Its spare lanes closed after it was placed.
            self._book.forget_if_unused(queue)
        for queue, lanes in self._proposed.items():
            size = queue.shape.gang or CLAIM_SIZE
            for start in range(0, len(lanes), size):
                allocations = tuple(lane.slot.allocation for lane in lanes[start : start + size])
                self._core.emit(events.AllocationRequested(allocations=allocations), queue.line.cause)
        self._proposed = {}


def _has_room(node_infos: list[NodeInfo], queue: Queue) -> bool:
    return any(node_info.lump_room(queue.line.shape) for node_info in node_infos)
