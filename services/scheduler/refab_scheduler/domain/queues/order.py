"""The order in which queues are served. Ranks depend on the time, so they are computed on demand and cached briefly."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

from refab.plugins import Waiting
from refab_common.core import Core
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.model.jobs import Submission
from refab_scheduler.domain.model.pending import PendingWork
from refab_scheduler.domain.model.queues import Queue, Rank
from refab_scheduler.domain.queues.blocked import BlockedQueues
from refab_scheduler.domain.queues.table import QueueTable

FEW_QUEUES = 64
"""Up to this many queues are ranked anew at every step. More are ranked only once a second."""

LARGE_BACKLOG = 1000
"""With more blocked queues than this, the scheduler bounds its work even where that can delay a job.

It then ranks only this many queues for each second that passes, so 20,000 are ranked anew every 20 seconds.
"""

LAST: Rank = (inf,) * 64
"""A rank that sorts after every other."""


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
        self.index = BlockedQueues()
        self.blocked = self.index.all
        """The queues with jobs that found no place, best rank first."""
        self._ranked: dict[str, Queue] = {}
        """The queues that may have ranks in their caches."""
        self._ranked_at = -inf
        self._last_submission = 0
        self._resubmitted: Queue | None = None
        self._others_stay = False
        self._is_steady = all(plugins.profile.classes[name].steady for name in plugins.profile.points["order"])
        """If so, the plugins promise that a queue's rank changes only when the queue does."""

    @property
    def has_large_backlog(self) -> bool:
        return len(self.blocked) > LARGE_BACKLOG

    def refresh(self, last_submission: int) -> None:
        """Forget the ranks that the passing of time, or a new submission, may have changed."""
        now = self._core.now
        if now == self._ranked_at and last_submission == self._last_submission:
            return
        interval = 1 if self._is_steady else max(1, len(self.blocked) / LARGE_BACKLOG)
        if len(self._queues.by_id) > FEW_QUEUES and abs(now - self._ranked_at) < interval:
            return
        self._ranked_at = now
        self._last_submission = last_submission
        stale = self._pending.queues if self._is_steady else self._ranked
        self._ranked = {}
        for queue in stale.values():
            queue.ranks.clear()
        changed = {}
        for queue in stale.values() if self._is_steady else self.blocked:
            if queue.blocked_rank and queue.unplaced and (rank := self.next_rank(queue)) != queue.blocked_rank:
                changed[queue] = rank
        if self._is_steady:
            for queue, rank in changed.items():
                self.index.update(queue, rank)
        elif changed:
            self.index.reorder(changed)

    def rank(self, queue: Queue, position: int = 0) -> Rank:
        """The rank of the submission at that position in the queue."""
        if not queue.submissions:
            return LAST
        submission = queue.submissions[position]
        if submission.id not in queue.ranks:
            queue.ranks[submission.id] = self._plugins.rank(_as_waiting(queue, submission))
            if not self._is_steady:
                self._ranked[queue.id] = queue
        return queue.ranks[submission.id]

    def next_rank(self, queue: Queue) -> Rank:
        """The rank of the queue's first job that has no idle allocation to go to."""
        return self.rank(queue, queue.first_unplaced()[0] if queue.idle else 0)

    def current_rank(self, queue: Queue, submission: Submission) -> Rank:
        """The rank as it would be computed now. It changes no cache, so a query may call it."""
        return self._plugins.rank(_as_waiting(queue, submission), report=False)

    def is_due(self, queue: Queue) -> bool:
        """False if a plugin ranks the first job at infinity, so that it can wait. A query may call this."""
        return inf not in self.current_rank(queue, queue.submissions[0])

    def update(self, queue: Queue) -> bool:
        """Bring the queue's place in `blocked` up to date. Returns whether a job that was blocked no longer is."""
        before = queue.blocked_rank
        after = self.next_rank(queue) if queue.unplaced else ()
        self.index.update(queue, after)
        return bool(before) and after[-1:] != before[-1:]  # A rank ends with the id of its submission.

    @contextmanager
    def as_if_resubmitted(self, queue: Queue, others_stay: bool) -> Iterator[None]:
        """Within this block, `ahead_of` treats the queue as the last of its priority, as a new submission would be.

        With `others_stay`, only some of its jobs are meant, so the queue itself counts as being ahead too.
        """
        self._others_stay = others_stay
        self._resubmitted = queue
        try:
            yield
        finally:
            self._resubmitted = None

    def ahead_of(self, queue: Queue | None, among: list[Queue]) -> Iterator[Queue]:
        """The queues that come before this one, in order. `among` is one of the lists of `index`."""
        if queue and queue is self._resubmitted:
            others = (one for one in among if one is not queue or self._others_stay)
            yield from (one for one in others if one.shape.priority >= queue.shape.priority)
            return
        rank = LAST if queue is None else queue.blocked_rank or self.next_rank(queue)
        for other in among:
            if other.blocked_rank >= rank:
                return
            if other.unplaced:
                yield other


def _as_waiting(queue: Queue, submission: Submission) -> Waiting:
    """The submission as the `order` plugins see it. It `continues` if some of its jobs have left the queue."""
    continues = submission.size > 1 and len(submission.waiting) < submission.size
    served_at = queue.record.served_at
    return Waiting(submission.id, queue.shape, submission.waits_since, served_at, continues, queue.waiting)
