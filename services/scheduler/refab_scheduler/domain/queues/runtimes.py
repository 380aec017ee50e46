"""Learns how long jobs really run, as an estimate of how long similar jobs will."""

from math import sqrt

from refab_common.contracts.jobs import Shape
from refab_common.core import Core, Records
from refab_scheduler.domain.model.jobs import AttemptRecord
from refab_scheduler.domain.model.queues import Queue
from refab_scheduler.domain.queues.table import QueueTable

REMEMBERED = 4096
"""The most means that are kept. Beyond it, the oldest quarter is dropped."""
SHORTEST_SECONDS = 1.0
"""Shorter jobs count as this long, because changing the order among them is not worthwhile."""


class Runtimes:
    """Two estimates: a queue's own average, which sizes prefetching, and a longer-lived mean that plugins rank by."""

    def __init__(self, core: Core, queues: QueueTable) -> None:
        self._core = core
        self._queues = queues
        self._means: Records[tuple[float, float]] = Records(core, "runtimes", tuple[float, float])
        """Seconds, and when they were last updated. A key is a shape's id, or `@` and an owner."""

    def usual(self, shape: Shape) -> float | None:
        """The job's own estimate of its run time, or else the mean of its shape, or else that of its owner."""
        if shape.estimate is not None:
            return shape.duration
        known = self._means.get(shape.id) or self._means.get(f"@{shape.owner}")
        return min(known[0], shape.time_limit or known[0]) if known else None

    def learn(self, queue: Queue, attempt: AttemptRecord) -> None:
        seconds = float(attempt.seconds)
        record = queue.record
        record.runtime = seconds if record.runtime is None else 0.8 * record.runtime + 0.2 * seconds
        self._queues.save(queue)
        if attempt.outcome not in ("exited", "time-limit"):
            return
        # A geometric mean in which each job weighs as much as all before it.
        seconds = max(seconds, SHORTEST_SECONDS)
        for key in (queue.id, f"@{queue.shape.owner}"):
            known = self._means.get(key)
            if not known or known[0] != seconds:
                self._means.put(key, (sqrt(known[0] * seconds) if known else seconds, self._core.now))
        if len(self._means) > REMEMBERED:
            for key in sorted(self._means, key=lambda key: (self._means[key][1], key))[: REMEMBERED // 4]:
                self._means.drop(key)
