"""Keeps allocations fed. Short jobs are queued ahead on a worker, but never past a job with a better claim."""

import heapq
from itertools import islice, takewhile

from refab_scheduler.domain.allocations.table import Lanes
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Submission, Tried
from refab_scheduler.domain.model.queues import Lane, Queue
from refab_scheduler.domain.queues.order import Order
from refab_scheduler.domain.settings import SchedulerSettings

MAX_JOBS_PER_LANE = 10_000
"""A launcher's journal lasts as long as its allocation, and this bounds it."""

MAX_JOBS_ON_WORKERS = 80_000
"""Their reports are what the scheduler can fall behind by."""

GROWTH = 8

SLICE_SECONDS = 1
"""How long a lane may go on without a thought for the jobs ahead that need more than it has."""

LEASE_SECONDS = 60
"""After this a lane takes no more jobs, so that the plugins get to decide again."""

QUEUED_SECONDS = 120
"""More than a job can spend queued on a worker, which returns those behind a slow one."""


class Dispatch:
    def __init__(self, store: JobStore, lanes: Lanes, order: Order, settings: SchedulerSettings) -> None:
        self._book, self._lanes, self._order, self._settings = store, lanes, order, settings
        self._lingering: dict[Lane, float] = {}
        """Idle lanes that stay open for their shape's next job, each until when. The earliest is first."""

    def next_deadline(self) -> float | None:
        return next(iter(self._lingering.values()), None)

    def close_lingering(self, due: float) -> None:
        for lane in list(takewhile(lambda lane: self._lingering[lane] <= due, self._lingering)):
            del self._lingering[lane]
            if lane.id in self._lanes.by_id:
                self._lanes.close(lane)

    def close_spent(self, now: float) -> None:
        """Before placing, so that no job counts as placed on a lane that will not take it."""
        self._now = now
        for lane in self._lanes.touched.values():
            if not lane.jobs and lane.slot.served and lane.slot.state == "open":
                wanted = lane.queue.waiting and self._order.rivals and not self._may_take(lane, self._rival(lane))
                if wanted or not self._usable(lane):
                    self._lanes.close(lane)

    def run(self) -> None:
        if self._order.blocked:
            self._recall_for_higher_priorities()
        touched: dict[str, dict[str, Lane]] = {queue: {} for queue in self._book.touched}
        for lane in self._lanes.touched.values():
            if lane.slot.state == "open":
                touched.setdefault(lane.queue.id, {})[lane.id] = lane
        self._lanes.touched = {}
        for queue_id, lanes in touched.items():
            self._serve(self._book.queues[queue_id], lanes)
        if any(rival.unplaced for rival in self._order.rivals):
            self.close_lingering(float("inf"))

    def _serve(self, queue: Queue, touched: dict[str, Lane]) -> None:
        for lane in touched.values():
            if not self._usable(lane):
                self._lanes.recall(lane.recallable())
            elif lane.jobs:
                queue.shallow[lane.id] = lane
        idle = [lane for lane in queue.spare.values() if lane.slot.state == "open" and not self._is_held_up(lane)]
        if size := queue.shape.gang:
            self._start_gangs(queue, size, idle)
            return
        for at, lane in enumerate(idle):
            # What is left after one job for each of the other spare lanes is shared out.
            share = 1 + max(0, queue.waiting - len(queue.spare)) // max(len(queue.lanes), len(idle) - at)
            if not self._usable(lane) or (queue.waiting and not self._feed(lane, min(share, self._depth(lane)))):
                self._lanes.close(lane)
            elif lane.jobs:
                queue.shallow[lane.id] = lane
        self._top_up(queue)
        self._rebalance(queue)

    def _start_gangs(self, queue: Queue, size: int, idle: list[Lane]) -> None:
        if len(queue.spare) % size or len(queue.spare) > queue.waiting or not all(map(self._usable, idle)):
            # A gang has lost a lane or been cancelled. All are given back, to be claimed whole again.
            for lane in list(queue.spare.values()):
                (self._lanes.close if lane.slot.state == "open" else self._lanes.retire)(lane)
            return
        for start in range(0, len(idle) - size + 1, size):
            lanes = sorted(idle[start : start + size], key=lambda lane: lane.slot.allocation.node)
            nodes = (self._lanes.nodes[lane.slot.allocation.node].node for lane in lanes)
            peers = ",".join(node.address or node.name for node in nodes)
            submission, members = self._book.take(queue, size)
            for lane, job in zip(lanes, members, strict=True):
                variables = {"RANK": str(job.index), "SIZE": str(size), "PEERS": peers}
                self._lanes.assign(lane, [(submission, [job])], {f"REFAB_GANG_{k}": v for k, v in variables.items()})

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

    def _is_held_up(self, lane: Lane) -> bool:
        whole = lane.slot.allocation.whole
        if not (whole or lane.slot.gate) or not self._usable(lane):
            return False
        if lane.slot.gate or not whole:
            return True
        regions = self._lanes.nodes[lane.slot.allocation.node].regions
        return not whole.is_prepared(regions[whole.device, whole.region])

    def _depth(self, lane: Lane) -> int:
        line = lane.queue.line
        if lane.slow or lane.slot.allocation.whole or line.runtime is None or not line.shape.rerun:
            return 1
        if line.shape.is_staged:  # Each queued job would have its inputs on the node's disk.
            return 1
        if not self._has_time(lane, QUEUED_SECONDS):
            return 1
        worthwhile = int(self._settings.queue_horizon / max(line.runtime, 1e-6))
        # A lane's depth grows with what it has run, so that no one step fills thousands of lanes to the brim.
        affordable = min(GROWTH * max(1, lane.slot.served), max(2, MAX_JOBS_ON_WORKERS // len(self._lanes.by_id)))
        return max(1, min(self._settings.queue_depth, worthwhile, affordable))

    def _has_time(self, lane: Lane, wait: float = 0) -> bool:
        ends_at = self._lanes.nodes[lane.slot.allocation.node].node.ends_at
        return ends_at is None or ends_at >= self._now + wait + lane.queue.shape.longest

    def _usable(self, lane: Lane) -> bool:
        allocation = lane.slot.allocation
        node_info = self._lanes.nodes[allocation.node]
        if node_info.node.state != "ready" or lane.slot.retired or lane.slot.served >= MAX_JOBS_PER_LANE:
            return False
        if lane.slot.served and self._now - lane.slot.proposed_at >= LEASE_SECONDS:
            return False
        if node_info.node.ends_at and not self._has_time(lane):
            return False
        if any(gpu.fault for gpu in node_info.node.gpus for part in allocation.gpus if part.gpu == gpu.name):
            return False
        if whole := allocation.whole:
            # The job may change what the region holds, so no other follows it.
            region = node_info.regions.get((whole.device, whole.region))
            return not lane.slot.served and region is not None and not (region.barred or region.fault)
        regions = ((node_info.regions.get((held.device, held.region)), held) for held in allocation.instances)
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
        queue, rival = lane.queue, self._rival(lane)
        taken: list[tuple[Submission, list[Tried]]] = []
        if not lane.slot.served and not self._may_take(lane, rival):
            # A new lane always runs one job, or two shapes could go on making way for each other.
            count, rival = 1, None
        while count and queue.submissions and self._may_take(lane, rival):
            taken.append(self._book.take(queue, count))
            count -= len(taken[-1][1])
        if taken:
            self._lingering.pop(lane, None)
            self._lanes.assign(lane, taken)
        return bool(taken)

    def _may_take(self, lane: Lane, rival: Queue | None) -> bool:
        queue = lane.queue
        if rival is None or self._order.rank(queue) < rival.turn:
            return True
        # Arrays take turns by the slice. By the job, each would pay a trip through the control plane.
        same = lane.submission == queue.submissions[0] and rival.shape.priority <= queue.shape.priority
        return same and self._now - lane.slot.proposed_at < SLICE_SECONDS

    def _rival(self, lane: Lane) -> Queue | None:
        """The first blocked queue that would gain if the lane closed."""
        queue, old = lane.queue, self._now - lane.slot.proposed_at >= SLICE_SECONDS
        for rival in self._order.rivals:
            if rival is not queue and rival.unplaced:
                if rival.turn > self._order.rank(queue, -1):
                    break
                if self._may_need(rival, lane) if old else self._could_start(rival, lane):
                    return rival
        return None

    def _may_need(self, rival: Queue, lane: Lane) -> bool:
        suitable, row = rival.obstacle.suitable, self._lanes.nodes.row[lane.slot.allocation.node]
        return rival.obstacle.watches if suitable is None else row < len(suitable) and bool(suitable[row])

    def _could_start(self, rival: Queue, lane: Lane) -> bool:
        allocation = lane.slot.allocation
        node_info = self._lanes.nodes[allocation.node]
        ways = self._lanes.catalogue.ways(rival.shape)
        return self._may_need(rival, lane) and any(node_info.fits_without(way, [allocation]) for way in ways)

    def _recall_for_higher_priorities(self) -> None:
        for queue in [queue for queue in self._lanes.active.values() if queue.ahead > queue.recalling]:
            for rival in self._book.touched.values():
                if rival.id in self._order.blocked and queue.shape.priority < rival.shape.priority:
                    wanted = [lane for lane in queue.deep.values() if self._could_start(rival, lane)]
                    self._lanes.recall(job for lane in wanted for job in lane.recallable())
