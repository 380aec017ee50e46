"""Gives waiting jobs to open allocations, and closes the allocations that are no longer needed."""

import heapq
from dataclasses import dataclass
from itertools import islice, takewhile
from math import ceil, inf

from refab_common.core import Core
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.cluster.image_catalogue import ImageCatalogue
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import JobRecord, Submission
from refab_scheduler.domain.model.pending import PendingWork
from refab_scheduler.domain.model.queues import LiveAllocation, Queue
from refab_scheduler.domain.queues.order import LARGE_BACKLOG, QueueOrder
from refab_scheduler.domain.settings import SchedulerSettings

MAX_JOBS_PER_ALLOCATION = 10_000
"""A launcher keeps a file about its jobs for as long as its allocation lasts, and this bounds the file's size."""

MAX_JOBS_ON_WORKERS = 80_000
"""This bounds the reports by which the scheduler can fall behind."""

PREFETCH_GROWTH = 8
"""An allocation may hold this many jobs for each that it has been given so far."""

SLICE_SECONDS = 1
"""For this long, an allocation need not give way to a better-ranked job that needs more than it would free."""

REUSE_SECONDS = 60
"""After this an allocation takes no more jobs, so that the plugins get to decide again."""

PREFETCHED_SECONDS = 120
"""More than a prefetched job can wait on a worker, which returns the jobs that are behind a slow one."""


@dataclass(eq=False, repr=False)
class Dispatcher:
    """The part that decides which jobs each allocation runs next, and when an allocation is closed.

    An allocation is reused for the next jobs of its shape, and short jobs are prefetched: sent to the worker while
    another still runs. Neither may get a job past a rival, which is a blocked queue of a better rank that could use
    the allocation's resources.

    A queue is *blocked* while it has *unplaced* jobs, which have no idle allocation to go to. Its *rank* is its place
    in the order of waiting jobs, and lower is better. An allocation's `served` counts the jobs that it has been given,
    and `whole` is set if it holds a whole FPGA region. A *retired* allocation takes no more jobs.
    """

    _core: Core
    _store: JobStore
    _allocations: AllocationTable
    _order: QueueOrder
    _catalogue: ImageCatalogue
    _pending: PendingWork
    _settings: SchedulerSettings

    def __post_init__(self) -> None:
        self._nodes = self._allocations.nodes
        self._lingering: dict[LiveAllocation, float] = {}
        """Idle allocations that stay open for their shape's next job, each with its deadline. The earliest is first."""

    def next_deadline(self) -> float | None:
        return next(iter(self._lingering.values()), None)

    def close_lingering(self, due: float) -> None:
        for allocation in list(takewhile(lambda one: self._lingering[one] <= due, self._lingering)):
            del self._lingering[allocation]
            if allocation.id in self._allocations.by_id:
                self._allocations.close(allocation)

    def close_unusable(self) -> None:
        """Runs before the scheduling pass, so that no job counts as placed on an allocation that will not take it."""
        for allocation in self._pending.allocations.values():
            if not allocation.jobs and allocation.record.served and allocation.record.state == "open":
                may_have_rival = allocation.queue.waiting and self._order.blocked
                must_give_way = may_have_rival and not self._may_take(allocation, self._rival(allocation))
                if must_give_way or not self._is_usable(allocation):
                    self._allocations.close(allocation)

    def run(self) -> None:
        if self._order.blocked:
            self._recall_for_higher_priorities()
        changed: dict[Queue, list[LiveAllocation]] = {queue: [] for queue in self._pending.queues.values()}
        for allocation in self._pending.allocations.values():
            if allocation.record.state == "open":
                changed.setdefault(allocation.queue, []).append(allocation)
        self._pending.allocations = {}
        for queue, allocations in changed.items():
            self._serve(queue, allocations)
        if self._lingering and any(queue.unplaced for queue in self._order.blocked):
            self.close_lingering(inf)

    def _serve(self, queue: Queue, changed: list[LiveAllocation]) -> None:
        """Gives the queue's jobs to its idle allocations first, and then prefetches jobs on the busy ones."""
        if not (changed or queue.allocations):
            return
        for allocation in changed:
            if not self._is_usable(allocation):
                self._allocations.recall(allocation.recallable())
            elif allocation.jobs:
                queue.underfilled[allocation.id] = allocation
        ready = [one for one in queue.idle.values() if one.record.state == "open" and not self._must_wait(one)]
        if queue.shape.gang:
            self._start_gangs(queue, queue.shape.gang, ready)
            return
        for position, allocation in enumerate(ready):
            # Each idle allocation gets one job, and the jobs beyond those are shared out evenly.
            share = 1 + queue.unplaced // max(len(queue.allocations), len(ready) - position)
            count = min(share, self._capacity(allocation)) if queue.waiting else 0
            if not self._is_usable(allocation) or (count and not self._fill(allocation, count)):
                self._allocations.close(allocation)
            elif allocation.jobs:
                queue.underfilled[allocation.id] = allocation
        self._prefetch(queue)
        self._rebalance(queue)

    def _start_gangs(self, queue: Queue, size: int, ready: list[LiveAllocation]) -> None:
        gangs = [ready[start : start + size] for start in range(0, len(ready) - size + 1, size)]
        # If two gangs have each lost allocations, what is left of them may add up to one with two on a node.
        node_counts = (len({allocation.resources.node for allocation in gang}) for gang in gangs)
        shares_a_node = queue.shape.one_per_node and min(node_counts, default=size) < size
        is_incomplete = len(queue.idle) % size or len(queue.idle) > queue.waiting or shares_a_node
        if is_incomplete or not all(map(self._is_usable, ready)):
            # A gang has lost an allocation or been cancelled. All are given back, to be requested together again.
            for allocation in list(queue.idle.values()):
                if allocation.record.state == "open":
                    self._allocations.close(allocation)
                else:
                    self._allocations.retire(allocation)
            return
        for gang in gangs:
            allocations = sorted(gang, key=lambda one: one.resources.node)
            nodes = (self._nodes[allocation.resources.node].node for allocation in allocations)
            peers = ",".join(node.address or node.name for node in nodes)
            submission, members = self._store.take(queue, size)
            for allocation, job in zip(allocations, members, strict=True):
                variables = {"REFAB_GANG_RANK": str(job.index), "REFAB_GANG_SIZE": str(size), "REFAB_GANG_PEERS": peers}
                self._allocations.assign(allocation, [(submission, [job])], variables)

    def _prefetch(self, queue: Queue) -> None:
        while queue.underfilled and queue.unplaced:
            allocation = queue.underfilled.pop(next(iter(queue.underfilled)))
            capacity = self._capacity(allocation)
            jobs = allocation.jobs
            # Waiting until it is half empty makes for fewer and fuller messages.
            if 0 < len(jobs) <= capacity // 2 and allocation.record.state == "open" and self._is_usable(allocation):
                share = ceil(queue.unplaced / len(queue.allocations))
                if self._fill(allocation, min(share, capacity - len(jobs))) and len(jobs) <= capacity // 2:
                    queue.underfilled[allocation.id] = allocation

    def _rebalance(self, queue: Queue) -> None:
        """Recall prefetched jobs for the idle allocations, and close the idle allocations that still get none."""
        wanted = len(queue.idle) - queue.waiting - queue.recalling
        if wanted <= 0:
            return
        for allocation in heapq.nlargest(wanted, queue.prefetching.values(), key=lambda one: len(one.jobs)):
            if wanted > 0 and (prefetched := allocation.recallable()):
                taken = prefetched[-max(wanted, len(allocation.jobs) // 2) :]
                self._allocations.recall(taken)
                wanted -= len(taken)
        idle = (allocation for allocation in queue.idle.values() if allocation.record.state == "open")
        for allocation in list(islice(idle, max(0, wanted))):
            # The accelerator cannot reload a region that looks busy, so an allocation with regions never lingers.
            if allocation.record.served and not allocation.resources.regions:
                self._lingering.setdefault(allocation, self._core.now + self._settings.linger)
            else:
                self._allocations.close(allocation)

    def _must_wait(self, allocation: LiveAllocation) -> bool:
        """Whether a usable allocation still waits for a plugin's permit, or for its region to be loaded or reset."""
        whole, needs_permit = allocation.resources.whole, allocation.record.permit_message
        if not (whole or needs_permit) or not self._is_usable(allocation):
            return False
        if needs_permit or not whole:
            return True
        return not whole.is_prepared(self._nodes[allocation.resources.node].regions[whole.device, whole.region])

    def _capacity(self, allocation: LiveAllocation) -> int:
        """How many jobs the allocation may hold at once, the running one included."""
        shape, runtime = allocation.queue.shape, allocation.queue.record.runtime
        if allocation.slow or allocation.resources.whole or runtime is None or not shape.rerun:
            return 1
        # Each prefetched job that is staged would have its inputs on the node's disk.
        if shape.is_staged or not self._has_time(allocation, PREFETCHED_SECONDS):
            return 1
        if not self._respects_reservations(allocation, PREFETCHED_SECONDS):
            return 1
        worthwhile = int(self._settings.queue_horizon / max(runtime, 1e-6))
        # The capacity grows with use, so that no single step fills thousands of allocations completely.
        grown = PREFETCH_GROWTH * max(1, allocation.record.served)
        fair_part = max(2, MAX_JOBS_ON_WORKERS // len(self._allocations.by_id))
        return max(1, min(self._settings.queue_depth, worthwhile, grown, fair_part))

    def _has_time(self, allocation: LiveAllocation, wait: float = 0) -> bool:
        """Whether a job that starts after `wait` seconds would end before its node does."""
        ends_at = self._nodes[allocation.resources.node].node.ends_at
        return ends_at is None or ends_at >= self._core.now + wait + allocation.queue.shape.longest

    def _respects_reservations(self, allocation: LiveAllocation, wait: float = 0) -> bool:
        """Whether a job that starts after `wait` seconds would be in no advance reservation's way."""
        reservations, resources = self._allocations.advance_reservations, allocation.resources
        if not reservations.index.by_name:
            return True
        return reservations.allows(self._nodes[resources.node], resources, allocation.queue.shape, wait)

    def _is_usable(self, allocation: LiveAllocation) -> bool:
        """Whether the allocation may be given another job."""
        record, resources = allocation.record, allocation.resources
        node_info = self._nodes[resources.node]
        if node_info.node.state != "ready" or record.retired or record.served >= MAX_JOBS_PER_ALLOCATION:
            return False
        if record.served and self._core.now - record.proposed_at >= REUSE_SECONDS:
            return False
        if node_info.node.ends_at and not self._has_time(allocation):
            return False
        if not self._respects_reservations(allocation):
            return False
        gpus = node_info.node.gpus
        if resources.gpus and any(gpu.fault for gpu in gpus for part in resources.gpus if part.gpu == gpu.name):
            return False
        if whole := resources.whole:
            # The job may change what the region holds, so no other job follows it.
            region = node_info.regions.get((whole.device, whole.region))
            return not record.served and region is not None and not (region.barred or region.fault)
        # An allocation that was granted just before a drain still runs the job that it was requested for.
        states = ("ready",) if record.served else ("ready", "draining")
        for instance in resources.instances:
            region = node_info.regions.get((instance.device, instance.region))
            if not region or region.barred or region.fault:
                return False
            if region.state not in states or region.generation != instance.generation:
                return False
        return True

    def _fill(self, allocation: LiveAllocation, count: int) -> bool:
        """Give the allocation up to `count` jobs. Returns whether it got any."""
        queue = allocation.queue
        rival = self._rival(allocation)
        taken: list[tuple[Submission, list[JobRecord]]] = []
        if not allocation.record.served and not self._may_take(allocation, rival):
            # A new allocation always runs one job, or two shapes could go on giving way to each other.
            count, rival = 1, None
        while count and queue.submissions and self._may_take(allocation, rival):
            taken.append(self._store.take(queue, count))
            count -= len(taken[-1][1])
        if taken:
            self._lingering.pop(allocation, None)
            self._allocations.assign(allocation, taken, {})
        return bool(taken)

    def _may_take(self, allocation: LiveAllocation, rival: Queue | None) -> bool:
        queue = allocation.queue
        if rival is None or self._order.rank(queue) < rival.blocked_rank:
            return True
        # Arrays take turns by slices of time. If they took turns by the job, each job would need a new allocation.
        continues_array = allocation.last_submission == queue.submissions[0].id
        return continues_array and rival.shape.priority <= queue.shape.priority and self._is_in_slice(allocation)

    def _is_in_slice(self, allocation: LiveAllocation) -> bool:
        """Whether the allocation is younger than `SLICE_SECONDS`."""
        return self._core.now - allocation.record.proposed_at < SLICE_SECONDS

    def _rival(self, allocation: LiveAllocation) -> Queue | None:
        """The first blocked queue that would gain if the allocation closed."""
        for rival in islice(self._order.index.competing, LARGE_BACKLOG):
            if rival is not allocation.queue and rival.unplaced:
                if rival.blocked_rank > self._order.rank(allocation.queue, -1):
                    break
                would_gain = self._could_start if self._is_in_slice(allocation) else self._could_use_node
                if would_gain(rival, allocation):
                    return rival
        return None

    def _could_use_node(self, rival: Queue, allocation: LiveAllocation) -> bool:
        """Whether the rival's jobs would fit on the allocation's node if others made room.

        If that is unknown, they count as fitting when a plugin wants them retried on any freed room (`watches`).
        """
        suitable, row = rival.obstacle.suitable, self._nodes.row[allocation.resources.node]
        return rival.obstacle.watches if suitable is None else row < len(suitable) and bool(suitable[row])

    def _could_start(self, rival: Queue, allocation: LiveAllocation) -> bool:
        """Whether the end of this allocation alone would make enough room for the rival."""
        if not self._could_use_node(rival, allocation):
            return False
        node_info = self._nodes[allocation.resources.node]
        shapes = self._catalogue.alternatives(rival.shape)
        return any(node_info.fits_without(shape, [allocation.resources]) for shape in shapes)

    def _recall_for_higher_priorities(self) -> None:
        for queue in [one for one in self._allocations.served_queues.values() if one.prefetched > one.recalling]:
            for rival in self._pending.queues.values():
                if rival.blocked_rank and queue.shape.priority < rival.shape.priority:
                    in_the_way = [one for one in queue.prefetching.values() if self._could_start(rival, one)]
                    self._allocations.recall(job for allocation in in_the_way for job in allocation.recallable())
