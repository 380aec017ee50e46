"""The order in which queues are served. Ranks depend on the time, so they are computed on demand and cached briefly."""

from bisect import insort
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from operator import attrgetter

from refab.plugins import Waiting
from refab_common.core import Core
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.model.jobs import Submission
from refab_scheduler.domain.model.pending import PendingWork
from refab_scheduler.domain.model.queues import Queue, Rank
from refab_scheduler.domain.queues.table import QueueTable

FEW_QUEUES = 64
"""Up to this many queues are ranked anew at every step. More are ranked only once a second."""

LAST: Rank = (inf,) * 64
"""A rank that sorts after every other."""
BY_RANK = attrgetter("blocked_rank")


class QueueOrder:
    """The ranking of waiting jobs by the `order` plugins, and the sorted list of the queues that are blocked.

    A *rank* is a tuple of the plugins' values, and lower goes first. A queue is *blocked* while it has *unplaced* jobs,
    which have no idle allocation to go to.
    """

    def __init__(self, core: Core, queues: QueueTable, pending: PendingWork, plugins: Plugins) -> None:
        self._core = core
        self._queues = queues
        self._pending = pending
        self._plugins = plugins
        self.blocked: list[Queue] = []
        """The queues with jobs that found no place, best rank first."""
        self._ranked_at = -inf
        self._last_submission = 0
        self._resubmitted: Queue | None = None
        self._is_steady = all(plugins.profile.classes[name].steady for name in plugins.profile.points["order"])
        """If so, the plugins promise that a queue's rank changes only when the queue does."""

    def refresh(self, last_submission: int) -> None:
        """Forget the ranks that the passing of time, or a new submission, may have changed."""
        now = self._core.now
        is_stale = now != self._ranked_at or last_submission != self._last_submission
        if is_stale and (len(self._queues.by_id) <= FEW_QUEUES or abs(now - self._ranked_at) >= 1):
            self._ranked_at = now
            self._last_submission = last_submission
            stale = self._pending.queues if self._is_steady else self._queues.by_id
            for queue in stale.values():
                queue.ranks.clear()
            for queue in self.blocked:
                if queue.id in stale and queue.unplaced:
                    queue.blocked_rank = self.next_rank(queue)
            self.blocked.sort(key=BY_RANK)

    def rank(self, queue: Queue, position: int = 0) -> Rank:
        """The rank of the submission at that position in the queue."""
        if not queue.submissions:
            return LAST
        submission = queue.submissions[position]
        if submission.id not in queue.ranks:
            queue.ranks[submission.id] = self._plugins.rank(_as_waiting(queue, submission))
        return queue.ranks[submission.id]

    def next_rank(self, queue: Queue) -> Rank:
        """The rank of the queue's first job that has no idle allocation to go to."""
        return self.rank(queue, queue.first_unplaced()[0] if queue.idle else 0)

    def is_due(self, queue: Queue) -> bool:
        """False if a plugin ranks the first job at infinity, so that it can wait. A query may call this."""
        return inf not in self._plugins.rank(_as_waiting(queue, queue.submissions[0]), report=False)

    def update(self, queue: Queue) -> bool:
        """Bring the queue's place in `blocked` up to date. Returns whether a job that was blocked no longer is."""
        before = queue.blocked_rank
        after = self.next_rank(queue) if queue.unplaced else ()
        if after == before:
            return False
        if before:
            self.blocked.remove(queue)
        queue.blocked_rank = after
        if after:
            insort(self.blocked, queue, key=BY_RANK)
        return bool(before) and after[-1:] != before[-1:]  # A rank ends with the id of its submission.

    @contextmanager
    def as_if_resubmitted(self, queue: Queue) -> Iterator[None]:
        """Within this block, `ahead_of` treats the queue as the last of its priority, as a new submission would be."""
        self._resubmitted = queue
        try:
            yield
        finally:
            self._resubmitted = None

    def ahead_of(self, queue: Queue | None) -> Iterator[Queue]:
        """The blocked queues that come before this one, in order."""
        if queue and queue is self._resubmitted:
            yield from (one for one in self.blocked if one is not queue and one.shape.priority >= queue.shape.priority)
            return
        rank = LAST if queue is None else queue.blocked_rank or self.next_rank(queue)
        for other in self.blocked:
            if other.blocked_rank >= rank:
                return
            if other.unplaced:
                yield other


def _as_waiting(queue: Queue, submission: Submission) -> Waiting:
    """The submission as the `order` plugins see it. It `continues` if some of its jobs have left the queue."""
    continues = submission.size > 1 and len(submission.waiting) < submission.size
    served_at = queue.record.served_at
    return Waiting(submission.id, queue.shape, submission.submitted_at, served_at, continues, queue.waiting)
