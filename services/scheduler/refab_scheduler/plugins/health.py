"""A plugin that keeps a broken node, on which every job fails at once, from failing all the waiting jobs.

`refab.plugins.Plugin` documents the methods, and class attributes such as `fills`. Arrays have one row for each node,
and `among` marks the nodes that earlier filters have left.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from pydantic import Field

from refab.plugins import (
    Column,
    Cycle,
    Duration,
    Ended,
    Mask,
    Plugin,
    PluginOptions,
    Rejection,
    Rows,
    Scores,
    format_duration,
    plural,
)


class HealthOptions(PluginOptions):
    failures: int = Field(default=3, ge=1)
    """A node is paused after this many quick failures in a row."""
    quick: Duration = 10.0
    """A failure counts as quick if the job ran for less than this."""
    pause: Duration = Field(default=2.0, gt=0)
    """The length of the first pause. Each further one is four times as long."""
    longest_pause: Duration = Field(default=300.0, gt=0)
    forget: Duration = Field(default=600.0, gt=0)
    """How long a node's score takes to recover."""


@dataclass(slots=True)
class FailureStreak:
    """A node's failures in a row: the time of the last, their number, and the length and end of its pause."""

    at: float = 0
    failures: int = 0
    pause: float = 0
    until: float = 0


class WorkerHealth(Plugin):
    """A plugin that lowers the score of a node on which jobs fail quickly, and pauses it after several such failures.

    After its pause, the node gets one job as a trial. A success clears its record. The failures of each node are
    stored, so they outlast a restart.
    """

    code = "node-failing"
    stage = 58
    weight = 20
    fills = True
    options: HealthOptions

    def setup(self) -> None:
        self._streaks = {node: FailureStreak(*self.state[node]) for node in self.state}

    def after_end(self, ended: Sequence[Ended]) -> None:
        for one in ended:
            has_failed = one.outcome in ("exited", "cannot-start") and one.exit_code != 0
            if one.outcome == "lost" or (has_failed and one.seconds < self.options.quick):
                self._count_failure(one)
            elif one.outcome == "exited" and not has_failed and one.node in self._streaks:
                if self._streaks[one.node].pause:
                    self.scheduler.wake()
                self.forget_node(one.node)

    def forget_node(self, name: str) -> None:
        if self._streaks.pop(name, None):
            del self.state[name]

    def _count_failure(self, ended: Ended) -> None:
        now, options = self.cluster.now, self.options
        streak = self._recent_streaks().get(ended.node) or FailureStreak()
        streak.at = now
        streak.failures += 1
        self._streaks[ended.node] = streak
        if streak.failures >= options.failures and now >= streak.until and self.cluster.ready.sum() > 1:
            streak.pause = min(options.longest_pause, 4 * streak.pause or options.pause)
            streak.until = now + streak.pause
            for placed in self.cluster.placed(self.cluster.host(ended.node)):
                self.scheduler.retire(placed)
            self.scheduler.wake()
        self.state[ended.node] = astuple(streak)

    def _recent_streaks(self) -> dict[str, FailureStreak]:
        """The streaks that are too recent to be forgotten."""
        horizon = self.cluster.now - self.options.forget
        return {node: streak for node, streak in self._streaks.items() if max(streak.at, streak.until) > horizon}

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        if not self._streaks:
            return None
        now = self.cluster.now
        room = cycle.room.copy()
        trusted = among.copy()
        for node, streak in self._recent_streaks().items():
            host = self.cluster.host(node)
            if not (streak.pause and among[host.row]):
                continue
            # After its pause it gets one job, and is trusted again once that succeeds or has run for a while.
            trials = [one.since for one in self.cluster.placed(host) if one.since >= streak.until]
            free_at = min(trials) + self.options.quick if trials else streak.until
            if now < free_at:
                cycle.retry_in(free_at - now)
            # A gang cannot run as a trial of one job, so it may use the node as soon as the pause is over.
            if now < free_at or not (trials or cycle.shape.gang):
                room[host.row] = 1 if now >= free_at else 0
                trusted[host.row] = False
        # If all the nodes that suit a job are failing, the jobs are the likelier cause.
        return room if trusted.any() else None

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        streaks = self._recent_streaks()
        node = next(node for node, streak in streaks.items() if streak.pause and among[self.cluster.host(node).row])
        failures = plural(streaks[node].failures, "job")
        pause = format_duration(streaks[node].pause)
        return Rejection(f"{node} is paused for {pause}, after {failures} failed on it at once", "check that node")

    def score(self, cycle: Cycle, rows: Rows) -> Scores | None:
        if not self._streaks:
            return None
        scores = np.ones(len(self.cluster.hosts))
        for node, streak in self._recent_streaks().items():
            left = max(0, 1 - (self.cluster.now - streak.at) / self.options.forget)
            scores[self.cluster.host(node).row] = 1 / (1 + left * streak.failures)
        return scores[rows]
