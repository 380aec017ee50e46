"""The figures for the dashboard's overview: how fast jobs end, and what keeps the others waiting."""

import heapq
from collections import Counter
from collections.abc import Iterable

from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.watching import Activity, Blocked, GetActivity, Throughput
from refab_scheduler.domain.model.jobs import Counters
from refab_scheduler.domain.model.queues import Queue
from refab_scheduler.domain.queries.views import JobViews

BUCKET_SECONDS = 5
BUCKETS = 60


class ThroughputMeter:
    """Counts of the jobs that ended lately, in buckets of time. They are not stored, so a new leader starts anew."""

    def __init__(self) -> None:
        self._totals: tuple[int, int] | None = None
        self._buckets: dict[int, tuple[int, int]] = {}

    def note(self, now: float, counters: Counters) -> None:
        """Adds the jobs that have ended since the last call to the current bucket."""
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


def activity(views: JobViews, queues: Iterable[Queue], query: GetActivity, throughput: Throughput) -> Activity:
    """A queue is blocked if it has unplaced jobs, which are waiting jobs that have no allocation to go to."""
    blocked = [queue for queue in queues if queue.unplaced]
    by_obstacle = Counter[str]()
    for queue in blocked:
        by_obstacle[queue.obstacle.code or "waiting"] += queue.unplaced
    longest = []
    for queue in heapq.nlargest(query.queues, blocked, key=lambda queue: queue.unplaced):
        job, since = queue.head()
        submission = queue.submissions[0]
        reason = views.reasons.in_queue(submission, parse_job_id(job)[1] or 0)
        longest.append(Blocked(job=job, name=submission.name, jobs=queue.unplaced, since=since, reason=reason))
    return Activity(jobs=views.totals().jobs, blocked=tuple(longest), blocked_jobs=by_obstacle, throughput=throughput)
