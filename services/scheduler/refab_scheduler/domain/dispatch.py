"""Keeps allocations fed. Short jobs are queued ahead on a worker, but never past a job with a better claim."""

import heapq
from itertools import islice, takewhile

from refab_scheduler.domain.book import Book
from refab_scheduler.domain.lanes import Lanes
from refab_scheduler.domain.queues import LAST, Lane, Queue, Rank
from refab_scheduler.domain.records import Submission, Tried
from refab_scheduler.domain.settings import SchedulerSettings

MAX_JOBS_PER_LANE = 10_000
"""A launcher's journal lasts as long as its allocation, and this bounds it."""

MAX_JOBS_ON_WORKERS = 80_000
"""Their reports are what the scheduler can fall behind by."""

GROWTH = 8


class Dispatch:
    def __init__(self, book: Book, lanes: Lanes, settings: SchedulerSettings) -> None:
        self._book, self._lanes, self._settings = book, lanes, settings
        self._lingering: dict[Lane, float] = {}
        """Idle lanes that stay open for their shape's next job, each until when. The earliest is first."""

    def next_deadline(self) -> float | None:
        return next(iter(self._lingering.values()), None)

    def close_lingering(self, due: float) -> None:
        for lane in list(takewhile(lambda lane: self._lingering[lane] <= due, self._lingering)):
            del self._lingering[lane]
            if lane.id in self._lanes.by_id:
                self._lanes.close(lane)

    def run(self, now: float, blocked: dict[str, Queue]) -> None:
        self._now, self._rivals = now, sorted(blocked.values(), key=lambda queue: queue.rank)
        self._recall_for_higher_priorities()
        touched: dict[str, dict[str, Lane]] = {queue: {} for queue in self._book.touched}
        for lane in self._lanes.touched.values():
            if lane.slot.state == "open":
                touched.setdefault(lane.queue.id, {})[lane.id] = lane
        self._lanes.touched = {}
        for queue_id, lanes in touched.items():
            self._serve(self._book.queues[queue_id], lanes)
        if any(rival.unplaced for rival in self._rivals):
            self.close_lingering(float("inf"))

    def _serve(self, queue: Queue, touched: dict[str, Lane]) -> None:
        for lane in touched.values():
            if not self._usable(lane):
                self._lanes.recall(lane.recallable())
            elif lane.jobs:
                queue.shallow[lane.id] = lane
        idle = [lane for lane in queue.spare.values() if lane.slot.state == "open" and not self._is_loading(lane)]
        for at, lane in enumerate(idle):
            # What is left after one job for each of the other spare lanes is shared out.
            share = 1 + max(0, queue.waiting - len(queue.spare)) // max(len(queue.lanes), len(idle) - at)
            if not self._usable(lane) or (queue.waiting and not self._feed(lane, min(share, self._depth(lane)))):
                self._lanes.close(lane)
            elif lane.jobs:
                queue.shallow[lane.id] = lane
        self._top_up(queue)
        self._rebalance(queue)

    def _top_up(self, queue: Queue) -> None:
        while queue.shallow and queue.unplaced:
            lane = queue.shallow.pop(next(iter(queue.shallow)))
            depth = self._depth(lane)
            # Waiting until it is half empty makes for fewer and fuller messages.
            if 0 < len(lane.jobs) <= depth // 2 and lane.slot.state == "open" and self._usable(lane):
                share = -(-queue.unplaced // len(queue.lanes))
                if self._feed(lane, min(share, depth - len(lane.jobs))) and len(lane.jobs) <= depth // 2:
                    queue.shallow[lane.id] = lane

    def _rebalance(self, queue: Queue) -> None:
        """Take queued jobs back for the lanes that have none, and close those for which there are none."""
        wanted = len(queue.spare) - queue.waiting - queue.recalling
        if wanted <= 0:
            return
        for lane in heapq.nlargest(wanted, queue.deep.values(), key=lambda lane: len(lane.jobs)):
            if wanted > 0 and (queued := lane.recallable()):
                taken = queued[-max(wanted, len(lane.jobs) // 2) :]
                self._lanes.recall(taken)
                wanted -= len(taken)
        idle = (lane for lane in queue.spare.values() if lane.slot.state == "open")
        for lane in list(islice(idle, max(0, wanted))):
            # A region that looks busy cannot be planned with, so lanes with functions never linger.
            if lane.slot.served and not lane.slot.allocation.regions:
                self._lingering.setdefault(lane, self._now + self._settings.linger)
            else:
                self._lanes.close(lane)

    def _is_loading(self, lane: Lane) -> bool:
        if not (whole := lane.slot.allocation.whole) or not self._usable(lane):
            return False
        regions = self._lanes.nodes[lane.slot.allocation.node].regions
        return not whole.is_prepared(regions[whole.device, whole.region])

    def _depth(self, lane: Lane) -> int:
        line = lane.queue.line
        if lane.slow or lane.slot.allocation.whole or line.runtime is None or not line.shape.rerun:
            return 1
        worthwhile = int(self._settings.queue_horizon / max(line.runtime, 1e-6))
        # A lane's depth grows with what it has run, so that no one step fills thousands of lanes to the brim.
        affordable = min(GROWTH * max(1, lane.slot.served), max(2, MAX_JOBS_ON_WORKERS // len(self._lanes.by_id)))
        return max(1, min(self._settings.queue_depth, worthwhile, affordable))

    def _usable(self, lane: Lane) -> bool:
        allocation = lane.slot.allocation
        ledger = self._lanes.nodes[allocation.node]
        if ledger.node.state != "ready" or lane.spent or lane.slot.served >= MAX_JOBS_PER_LANE:
            return False
        if any(gpu.fault for gpu in ledger.node.gpus for part in allocation.gpus if part.gpu == gpu.name):
            return False
        if whole := allocation.whole:
            # The job may change what the region holds, so no other follows it.
            region = ledger.regions.get((whole.device, whole.region))
            return not lane.slot.served and region is not None and not (region.barred or region.fault)
        regions = ((ledger.regions.get((held.device, held.region)), held) for held in allocation.instances)
        # A lane that was granted just before a drain still runs the job that it was claimed for.
        states = ("ready",) if lane.slot.served else ("ready", "draining")
        return all(
            region
            and region.state in states
            and region.generation == held.generation
            and not (region.barred or region.fault)
            for region, held in regions
        )

    def _feed(self, lane: Lane, count: int) -> bool:
        queue, limit = lane.queue, self._limit(lane)
        taken: list[tuple[Submission, list[Tried]]] = []
        if not lane.slot.served and queue.rank >= limit:
            # A new lane always runs one job, or two shapes could go on making way for each other.
            count, limit = 1, LAST
        while count and queue.submissions and queue.rank < limit:
            taken.append(self._book.take(queue, count))
            count -= len(taken[-1][1])
        if taken:
            self._lingering.pop(lane, None)
            self._lanes.assign(lane, taken)
        return bool(taken)

    def _limit(self, lane: Lane) -> Rank:
        """The rank of the first waiting job of another shape that could start if the lane closed."""
        queue = lane.queue
        newest = self._book.rank(queue, -1)
        for rival in self._rivals:
            if rival is not queue and rival.unplaced:
                if rival.rank > newest:
                    break
                if self._could_use(rival, lane):
                    return rival.rank
        return LAST

    def _could_use(self, rival: Queue, lane: Lane) -> bool:
        allocation = lane.slot.allocation
        if rival.earmark == allocation.node and rival.shape.priority > lane.queue.shape.priority:
            return True
        ledger = self._lanes.nodes[allocation.node]
        return any(ledger.fits_without(way, [allocation]) for way in self._lanes.catalogue.ways(rival.shape))

    def _recall_for_higher_priorities(self) -> None:
        for rival in self._rivals:
            if rival.id in self._book.touched:
                for queue in self._book.queues.values():
                    if queue.ahead > queue.recalling and queue.shape.priority < rival.shape.priority:
                        wanted = [lane for lane in queue.deep.values() if self._could_use(rival, lane)]
                        self._lanes.recall(job for lane in wanted for job in lane.recallable())
