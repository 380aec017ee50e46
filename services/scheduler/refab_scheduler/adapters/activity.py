"""The figures for the dashboard's overview: how fast jobs end, and what keeps the others waiting."""

import heapq
from collections import Counter
from collections.abc import Iterable

from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.watching import Blocked, Throughput
from refab_scheduler.domain.model.jobs import Counters
from refab_scheduler.domain.model.queues import Queue
from refab_scheduler.domain.queries.explain import Explainer

BUCKET_SECONDS = 5
BUCKETS = 60


class ThroughputMeter:
    """Counts of the jobs that ended lately, in buckets of time. They are not stored, so a new leader starts anew."""

    def __init__(self) -> None:
        self._totals: tuple[int, int] | None = None
        self._buckets: dict[int, tuple[int, int]] = {}

    def note(self, now: float, counters: Counters) -> None:
        before = self._totals
        self._totals = (counters.succeeded, counters.failed)
        if before is None or before == self._totals:
            return
        bucket = int(now // BUCKET_SECONDS)
        succeeded, failed = self._buckets.get(bucket, (0, 0))
        self._buckets[bucket] = succeeded + counters.succeeded - before[0], failed + counters.failed - before[1]
        if len(self._buckets) > BUCKETS:
            del self._buckets[next(iter(self._buckets))]

    def throughput(self, now: float) -> Throughput:
        first = int(now // BUCKET_SECONDS) - BUCKETS + 1
        ended = [self._buckets.get(first + offset, (0, 0)) for offset in range(BUCKETS)]
        # The last minute covers the newest buckets, and a part of the one before them.
        oldest, *rest = map(sum, ended[-60 // BUCKET_SECONDS - 1 :])
        succeeded, failed = zip(*ended, strict=True)
        return Throughput(
            start=first * BUCKET_SECONDS,
            seconds=BUCKET_SECONDS,
            succeeded=succeeded,
            failed=failed,
            per_minute=sum(rest) + round(oldest * (1 - now / BUCKET_SECONDS % 1)),
        )


def blocked_jobs(queues: Iterable[Queue]) -> Counter[str]:
    counts = Counter[str]()
    for queue in queues:
        if queue.unplaced:
            counts[queue.obstacle.code or "waiting"] += queue.unplaced
    return counts


def longest_queues(queues: Iterable[Queue], reasons: Explainer, limit: int) -> list[Blocked]:
    blocked = []
    for queue in heapq.nlargest(limit, queues, key=lambda queue: queue.unplaced):
        if queue.unplaced:
            job, since = queue.head()
            submission = queue.submissions[0]
            reason = reasons.in_queue(submission, parse_job_id(job)[1] or 0)
            blocked.append(Blocked(job=job, name=submission.name, jobs=queue.unplaced, since=since, reason=reason))
    return blocked
