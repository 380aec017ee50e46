"""Keeps a node that fails every job at once from eating the queue."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from pydantic import Field

from refab.plugins import Column, Cycle, Duration, Ended, Mask, Plugin, PluginOptions, Rejection, Rows, Scores
from refab_common.units import format_duration, plural


class HealthOptions(PluginOptions):
    failures: int = Field(default=3, ge=1)
    """So many quick ones in a row pause a node."""
    quick: Duration = 10.0
    pause: Duration = Field(default=2.0, gt=0)
    """The first. Each further one is four times as long."""
    longest_pause: Duration = Field(default=300.0, gt=0)
    forget: Duration = Field(default=600.0, gt=0)
    """How long its score takes to recover."""


@dataclass(slots=True)
class Streak:
    at: float = 0
    failures: int = 0
    pause: float = 0
    until: float = 0


class WorkerHealth(Plugin):
    code, stage, weight, fills = "node-failing", 58, 20, True
    options: HealthOptions

    def setup(self) -> None:
        self._streaks = {node: Streak(*self.state[node]) for node in self.state}

    def after_end(self, ended: Sequence[Ended]) -> None:
        for one in ended:
            if one.outcome == "lost" or (one.outcome in ("exited", "cannot-start") and one.exit_code != 0):
                if one.outcome == "lost" or one.seconds < self.options.quick:
                    self._blame(one)
            elif one.outcome == "exited" and one.node in self._streaks:
                self._forgive(one.node)

    def forget_node(self, name: str) -> None:
        if self._streaks.pop(name, None):
            del self.state[name]

    def _forgive(self, node: str) -> None:
        if self._streaks.pop(node).pause:
            self.scheduler.wake()
        del self.state[node]

    def _blame(self, ended: Ended) -> None:
        now, options = self.cluster.now, self.options
        streak = self._current().get(ended.node) or Streak()
        streak.at, streak.failures = now, streak.failures + 1
        self._streaks[ended.node] = streak
        if streak.failures >= options.failures and now >= streak.until and self.cluster.ready.sum() > 1:
            streak.pause = min(options.longest_pause, 4 * streak.pause or options.pause)
            streak.until = now + streak.pause
            for placed in self.cluster.placed(self.cluster.host(ended.node)):
                self.scheduler.retire(placed)
            self.scheduler.wake()
        self.state[ended.node] = astuple(streak)

    def _current(self) -> dict[str, Streak]:
        horizon = self.cluster.now - self.options.forget
        return {node: streak for node, streak in self._streaks.items() if max(streak.at, streak.until) > horizon}

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        if not self._streaks:
            return None
        now, room, trusted = self.cluster.now, cycle.room.copy(), among.copy()
        for node, streak in self._current().items():
            host = self.cluster.host(node)
            if not (streak.pause and among[host.row]):
                continue
            # After its pause it gets one job, and is trusted again once that succeeds or has run for a while.
            trials = [one.since for one in self.cluster.placed(host) if one.since >= streak.until]
            free_at = min(trials) + self.options.quick if trials else streak.until
            if now < free_at:
                cycle.retry_in(free_at - now)
            # A gang cannot be tried in part.
            if now < free_at or not (trials or cycle.shape.gang):
                room[host.row], trusted[host.row] = now >= free_at, False
        # If all the nodes that suit a job are failing, the jobs are the likelier cause.
        return room if trusted.any() else None

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        streaks = self._current()
        node = next(node for node, streak in streaks.items() if streak.pause and among[self.cluster.host(node).row])
        failures, pause = plural(streaks[node].failures, "job"), format_duration(streaks[node].pause)
        return Rejection(f"{node} is paused for {pause}, after {failures} failed on it at once", "check that node")

    def score(self, cycle: Cycle, rows: Rows) -> Scores | None:
        if not self._streaks:
            return None
        scores = np.ones(len(self.cluster.hosts))
        for node, streak in self._current().items():
            left = max(0, 1 - (self.cluster.now - streak.at) / self.options.forget)
            scores[self.cluster.host(node).row] = 1 / (1 + left * streak.failures)
        return scores[rows]
