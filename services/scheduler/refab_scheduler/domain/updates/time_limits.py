"""Changes the time limits of attempts that are already on their workers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf

from refab.plugins import ExtendedJob, Extension
from refab_common.core import Core
from refab_common.errors import Refused
from refab_common.units import format_duration
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.model.jobs import JobRecord


@dataclass(eq=False, repr=False)
class TimeLimits:
    """The part that decides whether running attempts may have another time limit. A limit of None is no limit."""

    _core: Core
    _allocations: AllocationTable
    _plugins: Plugins

    def check(
        self, jobs: Sequence[JobRecord], limit: float | None, related: Collection[int], by_operator: bool
    ) -> list[str]:
        """Raises Refused, or returns warnings. `related` has the submissions that are being updated together."""
        warnings = []
        extended = []
        for job in jobs:
            allocation = self._allocations.of(job)
            placed = allocation.placed
            node = self._allocations.nodes[allocation.resources.node].node
            began = placed.since if job.state == "running" else self._core.now
            old_end = began + (placed.shape.time_limit or inf)
            new_end = began + (limit or inf)
            if new_end == old_end:
                continue
            self._allocations.check_feature(job, "change-time-limit")
            self._check_not_over(job, began, old_end, new_end)
            if new_end > old_end:
                _check_wall_time(job, node.name, began, new_end, node.ends_at)
                extended.append(ExtendedJob(job.id, placed, new_end))
            if node.state == "unreachable":
                warnings.append(f"{node.name} is unreachable, so the old limit applies there until it is back")
        for objection in self._plugins.extend(Extension(tuple(extended), related)) if extended else ():
            if not by_operator:
                advice = objection.advice or "ask for less time, or ask an operator to extend it"
                raise Refused(f"{objection.message}; {advice}")
            warnings.append(f"{objection.message}; it was extended anyway, because you are an operator")
        return warnings

    def _check_not_over(self, job: JobRecord, began: float, old_end: float, new_end: float) -> None:
        now = self._core.now
        if old_end <= now:
            raise Refused(
                f"job {job.id} has already reached its time limit; "
                f"`refab rescue {job.id} --time DURATION` runs it again"
            )
        if new_end <= now:
            raise Refused(
                f"job {job.id} has already run for {format_duration(now - began)}, and a time limit counts from its "
                "start; give a longer limit, or end the job with `refab cancel`"
            )


def _check_wall_time(job: JobRecord, node: str, began: float, new_end: float, worker_end: float | None) -> None:
    """Not even an operator can override this, because the worker leaves whatever the job's limit is."""
    if worker_end is not None and new_end > worker_end:
        longest = format_duration(max(0, int(worker_end - began)))
        raise Refused(f"job {job.id} cannot run for over {longest}, because the worker on {node} then has to leave")
