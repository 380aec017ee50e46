"""Chooses the unschedulable queues that are tried again when room is freed, without looking at each of them."""

from collections import deque
from collections.abc import Callable, Iterator

from refab.plugins import Cycle
from refab_common.contracts.jobs import Shape
from refab_common.core import Core
from refab_common.tree import NodeInfo
from refab_scheduler.domain.model.pending import PendingWork
from refab_scheduler.domain.model.queues import Queue, Rank
from refab_scheduler.domain.queues.blocked import SimilarQueues
from refab_scheduler.domain.queues.order import LARGE_BACKLOG, QueueOrder

SEARCH_DEPTH = 32
"""With a large backlog, once this many retries in a pass have failed, each group is left at its next failure."""

SWEEP_QUEUES = 50
SWEEP_SECONDS = 0.25
"""A sweep retries `SWEEP_QUEUES` queues at this interval."""


def has_room(node_infos: list[NodeInfo], shape: Shape) -> bool:
    """Whether one of the nodes has the free CPUs, memory and GPUs for a job of the shape. FPGAs are not checked."""
    return any(node_info.lump_room(shape) for node_info in node_infos)


def needs_regions(shape: Shape) -> bool:
    return bool(shape.functions) or shape.wants_whole_region


class Sweep:
    """Retries all blocked queues in order, a few at a time, to make up for the retries that were left out."""

    def __init__(self, core: Core, order: QueueOrder, pending: PendingWork) -> None:
        self._core = core
        self._order = order
        self._pending = pending
        self._remaining: deque[Queue] = deque()
        self._is_requested = False
        self.deadline: float | None = None

    def request(self) -> None:
        """Have a new sweep begin, after the present one if there is one."""
        self._is_requested = True
        if self.deadline is None:
            self.deadline = self._core.now + SWEEP_SECONDS

    def tick(self) -> None:
        if self.deadline is None or self._core.now < self.deadline:
            return
        if not self._remaining:
            self._remaining.extend(self._order.blocked)
            self._is_requested = False
        for _ in range(min(SWEEP_QUEUES, len(self._remaining))):
            if (queue := self._remaining.popleft()).unschedulable:
                self._pending.retry(queue)
        self.deadline = self._core.now + SWEEP_SECONDS if self._remaining or self._is_requested else None


class GroupSearch:
    """One pass's search through the groups of similar blocked queues, for those that are worth another cycle.

    It offers the pass one queue of each group at a time, in the order of their ranks. It leaves a group as soon as the
    group's smallest shape has no room on the freed nodes, or is ruled out by a plugin's `Cycle.also_blocks`. For
    example, when a job ends under a quota of one job, the first queue gets the quota, the second finds it used up, and
    the others are not looked at.

    Other failures say nothing about the rest of a group. With a large backlog the search therefore gives up after
    `SEARCH_DEPTH` of them, and leaves the rest to a `Sweep`.
    """

    def __init__(self, order: QueueOrder, pending: PendingWork, sweep: Sweep, freed: list[NodeInfo]) -> None:
        self._order = order
        self._pending = pending
        self._sweep = sweep
        self._freed = freed
        self._regions_changed = any(node_info.regions for node_info in freed)
        self._offered: dict[Queue, tuple[SimilarQueues, tuple[Rank, int]]] = {}
        """The queues that wait for their turn in the pass, each with its group and its place in that."""
        self._blocked_by: dict[tuple[str, str], Callable[[Shape], bool]] = {}
        """The latest `also_blocks` of this pass, by namespace and by the code of the plugin that gave it."""
        self._failures = 0

    def is_retried_anyway(self, queue: Queue) -> bool:
        """Whether the queue gets a cycle even if the freed nodes have no room for it."""
        # A load changes what stands in a job's way, even if the job cannot start yet.
        return queue.obstacle.watches or (self._regions_changed and needs_regions(queue.shape))

    def could_start(self, queue: Queue, shape: Shape) -> bool:
        """False if a cycle is sure to fail for this shape, which waits for the same reason as the queue does."""
        if not self.is_retried_anyway(queue):
            return not queue.obstacle.lasting and has_room(self._freed, shape)
        blocks = self._blocked_by.get((shape.namespace, queue.obstacle.code))
        return not (blocks and blocks(shape))

    def first_queues(self) -> Iterator[Queue]:
        for group in self._order.index.groups.values():
            if queue := self._offer(group, 0):
                yield queue

    def has_offered(self, queue: Queue) -> bool:
        return queue in self._offered

    def note_failure(self, queue: Queue, cycle: Cycle) -> None:
        if cycle.also_blocks:
            self._blocked_by[queue.shape.namespace, queue.obstacle.code] = cycle.also_blocks

    def next_queue(self, previous: Queue, has_failed: bool) -> Queue | None:
        """The queue to try next from the group of one that was offered and has had its turn."""
        group, sort_key = self._offered.pop(previous)
        queue = self._offer(group, group.position_after(sort_key))
        self._failures += has_failed
        if queue and has_failed and self._failures >= SEARCH_DEPTH and self._order.has_large_backlog:
            del self._offered[queue]
            self._sweep.request()
            return None
        return queue

    def _offer(self, group: SimilarQueues, start: int) -> Queue | None:
        may_hold_one = False
        for position in range(start, len(group)):
            if position - start == LARGE_BACKLOG:
                self._sweep.request()
                return None
            queue = group[position]
            if queue.id in self._pending.queues:  # The pass has dealt with it, or knows of it already.
                continue
            if not (may_hold_one := may_hold_one or self.could_start(queue, group.smallest)):
                return None
            if self.could_start(queue, queue.shape):
                self._offered[queue] = (group, queue.sort_key)
                return queue
        return None
