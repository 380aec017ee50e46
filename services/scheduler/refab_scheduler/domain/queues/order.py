"""Whose turn it is. Ranks depend on the time, so they are worked out on demand and kept only briefly."""

from bisect import insort
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from operator import attrgetter

from refab.plugins import Waiting
from refab_common.core import Core
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Submission
from refab_scheduler.domain.model.queues import LAST, Queue, Rank

FEW_QUEUES = 64
"""Up to this many are ranked anew at every step, and more only once a second."""

BY_TURN = attrgetter("turn")


class Order:
    def __init__(self, core: Core, store: JobStore, plugins: Plugins) -> None:
        self._core, self._book, self._plugins = core, store, plugins
        self._since, self._submission = -inf, 0
        self.blocked: dict[str, Queue] = {}
        """Queues with jobs that found no place."""
        self.rivals: list[Queue] = []
        """The same, in order."""
        self._newcomer: Queue | None = None
        self._is_steady = all(plugins.profile.classes[name].steady for name in plugins.profile.points["order"])

    def refresh(self) -> None:
        now, latest = self._core.now, self._book.counters.submission
        news = now != self._since or latest != self._submission
        if news and (len(self._book.queues) <= FEW_QUEUES or abs(now - self._since) >= 1):
            self._since, self._submission = now, latest
            stale = self._book.touched if self._is_steady else self._book.queues
            for queue in stale.values():
                queue.ranks.clear()
            for queue in self.rivals:
                if queue.id in stale and queue.unplaced:
                    queue.turn = self.next_rank(queue)
            self.rivals.sort(key=BY_TURN)

    def rank(self, queue: Queue, position: int = 0) -> Rank:
        """Of the submission at that position among those that wait."""
        if not queue.submissions:
            return LAST
        number = queue.submissions[position]
        if number not in queue.ranks:
            queue.ranks[number] = self._plugins.rank(self._waiting(queue, self._book.submissions[str(number)]))
        return queue.ranks[number]

    def is_due(self, queue: Queue) -> bool:
        """As of now, and changing nothing, so a query may ask."""
        submission = self._book.submissions[str(queue.submissions[0])]
        return inf not in self._plugins.rank(self._waiting(queue, submission), report=False)

    def _waiting(self, queue: Queue, submission: Submission) -> Waiting:
        continues = submission.size > 1 and len(submission.waiting) < submission.size
        line = queue.line
        return Waiting(submission.id, line.shape, submission.submitted_at, line.served_at, continues, queue.waiting)

    def next_rank(self, queue: Queue) -> Rank:
        """Of its first job that no spare lane awaits."""
        return self.rank(queue, self._book.first_unplaced(queue)[0] if queue.spare else 0)

    def note(self, queue: Queue) -> bool:
        """Keep `blocked` true to the queue. Returns whether a job that was blocked no longer is."""
        turn = self.next_rank(queue) if queue.unplaced else None
        before = queue.turn if queue.id in self.blocked else None
        if turn == before:
            return False
        if before:
            del self.blocked[queue.id]
            self.rivals.remove(queue)
        if turn:
            queue.turn, self.blocked[queue.id] = turn, queue
            insort(self.rivals, queue, key=BY_TURN)
        return bool(before and (not turn or turn[-1] != before[-1]))

    @contextmanager
    def resubmitted(self, queue: Queue) -> Iterator[None]:
        """For asking what would happen if its job were cancelled and submitted anew, last of its priority."""
        self._newcomer = queue
        try:
            yield
        finally:
            self._newcomer = None

    def ahead_of(self, queue: Queue | None) -> Iterator[Queue]:
        if queue and queue is self._newcomer:
            yield from (one for one in self.rivals if one is not queue and one.shape.priority >= queue.shape.priority)
            return
        turn = LAST if queue is None else queue.turn if queue.id in self.blocked else self.next_rank(queue)
        for rival in self.rivals:
            if rival.turn >= turn:
                return
            if rival.unplaced:
                yield rival
