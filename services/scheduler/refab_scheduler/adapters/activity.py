"""The scheduler at a glance: how fast jobs end, and what keeps the others waiting."""

import heapq
from collections import Counter

from refab_common.contracts.watching import Blocked, Throughput
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Counters
from refab_scheduler.domain.queries.explain import Reasons

STRETCH_SECONDS, STRETCHES = 5, 60


class Pace:
    """The jobs that ended lately. It is kept in memory only, so it begins anew with each leader."""

    def __init__(self) -> None:
        self._totals: tuple[int, int] | None = None
        self._stretches: dict[int, tuple[int, int]] = {}

    def note(self, now: float, counters: Counters) -> None:
        before, self._totals = self._totals, (counters.succeeded, counters.failed)
        if before is None or before == self._totals:
            return
        succeeded, failed = self._stretches.get(stretch := int(now // STRETCH_SECONDS), (0, 0))
        self._stretches[stretch] = succeeded + counters.succeeded - before[0], failed + counters.failed - before[1]
        if len(self._stretches) > STRETCHES:
            del self._stretches[next(iter(self._stretches))]

    def throughput(self, now: float) -> Throughput:
        first = int(now // STRETCH_SECONDS) - STRETCHES + 1
        ended = [self._stretches.get(first + offset, (0, 0)) for offset in range(STRETCHES)]
        oldest, *rest = map(sum, ended[-60 // STRETCH_SECONDS - 1 :])
        succeeded, failed = zip(*ended, strict=True)
        return Throughput(
            start=first * STRETCH_SECONDS,
            seconds=STRETCH_SECONDS,
            succeeded=succeeded,
            failed=failed,
            per_minute=sum(rest) + round(oldest * (1 - now / STRETCH_SECONDS % 1)),
        )


def blocked_jobs(store: JobStore) -> Counter[str]:
    counts = Counter[str]()
    for queue in store.queues.values():
        if queue.unplaced:
            counts[queue.obstacle.code or "waiting"] += queue.unplaced
    return counts


def longest_queues(store: JobStore, reasons: Reasons, limit: int) -> list[Blocked]:
    blocked = []
    for queue in heapq.nlargest(limit, store.queues.values(), key=lambda queue: queue.unplaced):
        if queue.unplaced:
            job, since = store.head(queue)
            submission, index = store.find(job)
            assert submission
            reason = reasons.in_queue(submission, index or 0)
            blocked.append(Blocked(job=job, name=submission.name, jobs=queue.unplaced, since=since, reason=reason))
    return blocked
