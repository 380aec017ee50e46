"""Makes a worker leave when its wall time is nearly over, or when it has been idle for long enough."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from refab_common.contracts.base import Notice
from refab_common.contracts.pools import FIRST_JOB_SECONDS, margin
from refab_worker.domain.core import WorkerCore
from refab_worker.domain.notices import Drain, Exit, LauncherReported

CHECK_SECONDS = 0.25
REPORT_DELAY_SECONDS = 0.25
"""How long a failed job's report is held back, to see whether the worker is being stopped too."""

log = logging.getLogger(__name__)


class LifetimeLimits(NamedTuple):
    """When a worker leaves by itself. By default it stays until it is stopped."""

    drains_at: float = inf
    """When it stops taking jobs."""
    ends_at: float | None = None
    """When the jobs that remain are interrupted."""
    idle_timeout: float | None = None

    @classmethod
    def of(cls, now: float, end: float | None, idle_timeout: float | None) -> "LifetimeLimits":
        """The limits for a worker whose wall time ends at `end`. A `margin` is a tenth of it, and at most a minute."""
        if end is None:
            return cls(idle_timeout=idle_timeout)
        return cls(end - 2 * margin(end - now), end - margin(end - now), idle_timeout)


@dataclass
class Lifetime:
    """The timer that drains and stops a worker according to its limits. It only reads the core."""

    limits: LifetimeLimits
    core: WorkerCore
    stop: asyncio.Event
    notify: Callable[[Notice], None]
    _delayed_reports: list[LauncherReported] = field(default_factory=list)
    _busy_at: float | None = None

    async def watch(self) -> None:
        """An idle worker drains before it stops, so that a job assigned at that moment still runs or is returned."""
        limits, core = self.limits, self.core
        idle_timeout = limits.idle_timeout or inf
        first_job_by = time.monotonic() + max(idle_timeout, FIRST_JOB_SECONDS)
        while not self.stop.is_set():
            if is_busy := bool(core.allocations or core.loads):
                self._busy_at = time.monotonic()
            idle_at = first_job_by if self._busy_at is None else self._busy_at + idle_timeout
            is_idle = not is_busy and time.monotonic() >= idle_at
            if time.time() >= (limits.ends_at or inf) or (core.is_leaving and not is_busy):
                self.stop.set()
            elif not core.is_leaving and (is_idle or time.time() >= limits.drains_at):
                log.info("leaving: %s", "no job has come for a while" if is_idle else "the wall time is nearly over")
                self.notify(Drain())
            await asyncio.sleep(CHECK_SECONDS)

    def forward(self, report: LauncherReported) -> None:
        """Passes a launcher's report on to the core.

        A batch system signals a worker and its jobs together, in any order. So a worker with a wall time holds back a
        failure for a moment, and reports the job as interrupted if the worker's own signal arrives meanwhile.
        """
        self._busy_at = time.monotonic()
        if self._delayed_reports:
            self._delayed_reports.append(report)
        elif self.limits.ends_at and any(map(_has_failed, report.exited)):
            self._delayed_reports.append(report)
            asyncio.get_running_loop().call_later(REPORT_DELAY_SECONDS, self._forward_delayed)
        else:
            self.notify(report)

    def _forward_delayed(self) -> None:
        reports, self._delayed_reports = self._delayed_reports, []
        for report in reports:
            if self.stop.is_set():
                exits = (one._replace(outcome="interrupted") if _has_failed(one) else one for one in report.exited)
                report = report.model_copy(update={"exited": tuple(exits)})
            self.notify(report)


def _has_failed(exited: Exit) -> bool:
    return exited.outcome == "exited" and exited.exit_code != 0
