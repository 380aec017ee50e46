"""A worker that stays only for a while: until its wall time is nearly over, or it has been idle for long enough."""

import asyncio
import logging
import time
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from refab_common.contracts.base import Notice
from refab_common.contracts.pools import FIRST_JOB_SECONDS, margin
from refab_worker.domain.core import WorkerCore
from refab_worker.domain.effects import Drain, Exit, LauncherReported

LOOK_SECONDS = 0.25
SUSPENSE_SECONDS = 0.25

log = logging.getLogger(__name__)


class LifetimeLimits(NamedTuple):
    drains_at: float = inf
    ends_at: float | None = None
    """When the jobs that remain are interrupted."""
    idle_timeout: float | None = None

    @classmethod
    def of(cls, now: float, end: float | None, idle_timeout: float | None) -> "LifetimeLimits":
        if end is None:
            return cls(idle_timeout=idle_timeout)
        return cls(end - 2 * margin(end - now), end - margin(end - now), idle_timeout)


class Lifetime:
    def __init__(
        self, limits: LifetimeLimits, core: WorkerCore, stop: asyncio.Event, tell: Callable[[LauncherReported], None]
    ) -> None:
        self._limits, self._core, self._stop, self._tell = limits, core, stop, tell
        self._held: list[LauncherReported] = []
        self._busy_at: float | None = None

    async def watch(self, notify: Callable[[Notice], None]) -> None:
        """It drains, and never just stops: a job that is given to it at that very moment still runs or is returned."""
        limits, core = self._limits, self._core
        patience = limits.idle_timeout or inf
        first_job_by = time.monotonic() + max(patience, FIRST_JOB_SECONDS)
        while not self._stop.is_set():
            if is_busy := bool(core.allocations or core.loads):
                self._busy_at = time.monotonic()
            is_idle = not is_busy and time.monotonic() >= (
                first_job_by if self._busy_at is None else self._busy_at + patience
            )
            if time.time() >= (limits.ends_at or inf) or (core.is_leaving and not is_busy):
                self._stop.set()
            elif not core.is_leaving and (is_idle or time.time() >= limits.drains_at):
                log.info("leaving: %s", "no job has come for a while" if is_idle else "the wall time is nearly over")
                notify(Drain())
            await asyncio.sleep(LOOK_SECONDS)

    def report(self, report: LauncherReported) -> None:
        """A batch system signals a worker and its jobs together, in any order. That is no failure of theirs."""
        self._busy_at = time.monotonic()
        if self._held:
            self._held.append(report)
        elif self._limits.ends_at and any(map(_has_failed, report.exited)):
            self._held.append(report)
            asyncio.get_running_loop().call_later(SUSPENSE_SECONDS, self._release)
        else:
            self._tell(report)

    def _release(self) -> None:
        held, self._held = self._held, []
        for report in held:
            if self._stop.is_set():
                exits = (one._replace(outcome="interrupted") if _has_failed(one) else one for one in report.exited)
                report = report.model_copy(update={"exited": tuple(exits)})
            self._tell(report)


def _has_failed(exited: Exit) -> bool:
    return exited.outcome == "exited" and exited.exit_code != 0
