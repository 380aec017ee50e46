"""Keeps each attempt's memory peak and a series that thins with age, from the workers' samples."""

import math
from dataclasses import dataclass

from refab_common.contracts.base import Duration, Model
from refab_common.contracts.events import JobUsageSampled
from refab_common.contracts.usage import Usage
from refab_common.core import Core, Records, Tick, handles

FORGET_SECONDS, SWEEP_SECONDS = 3600.0, 60.0
"""Samples can be lost, the final one too. An attempt that is silent for the first of these has ended."""

POINTS_PER_DOUBLING = 16
SAMPLES_PER_SECOND = 2500
"""What the monitor asks the whole pool to stay under."""


class MonitorSettings(Model):
    usage_retention: Duration = 30 * 86400.0
    discard_grace: Duration = 30.0


@dataclass(slots=True)
class Heard:
    job: str
    attempt: int
    peak: int = 0
    usage: Usage | None = None
    heard_at: float = 0
    slot: int = -1
    most_in_slot: int = 0


def slot_of(age: float) -> int:
    return int(POINTS_PER_DOUBLING * math.log2(1 + max(0, age)))


class MonitorCore(Core):
    name = "monitor"

    def __init__(self, settings: MonitorSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self._running = Records(self, "running", Heard)

    def reindex(self) -> None:
        silent_from = min((heard.heard_at + FORGET_SECONDS for heard in self._running.values()), default=None)
        self._sweep_at = silent_from and silent_from + SWEEP_SECONDS

    def next_deadline(self) -> float | None:
        return self._sweep_at

    def heard(self, job: str, attempt: int) -> Heard | None:
        return self._running.get(f"{job}/{attempt}")

    @property
    def pace(self) -> float:
        """The fewest seconds between a job's samples."""
        return min(len(self._running) / SAMPLES_PER_SECOND, FORGET_SECONDS / 8)

    @handles
    def sampled(self, sample: JobUsageSampled) -> None:
        known = self._running.get(key := f"{sample.job}/{sample.attempt}")
        heard = known or Heard(sample.job, sample.attempt)
        if known or not sample.final:
            self._plot(heard, sample)
        if sample.peak_memory_bytes >= heard.peak:  # A restarted worker sends old samples again.
            heard.peak, heard.usage = sample.peak_memory_bytes, sample.usage
        heard.heard_at = self.now
        if sample.final:
            self._close(key, heard, sample.profile, sample.age)
        else:
            self._running.put(key, heard)
            self._sweep_at = self._sweep_at or self.now + FORGET_SECONDS + SWEEP_SECONDS

    def _plot(self, heard: Heard, sample: JobUsageSampled) -> None:
        """A point's row is written again with each sample of its slot, so nothing has to be thinned out later."""
        if (slot := slot_of(sample.age)) >= heard.slot:
            heard.most_in_slot = max(sample.memory_bytes, heard.most_in_slot if slot == heard.slot else 0)
            heard.slot, cpu_seconds = slot, sample.usage.cpu_seconds if sample.usage else 0
            figures = {"at": sample.at, "memory_bytes": heard.most_in_slot, "cpu_seconds": cpu_seconds}
            self.archive("points", job=heard.job, attempt=heard.attempt, slot=slot, **figures)

    @handles
    def tick(self, notice: Tick) -> None:
        for key, heard in list(self._running.items()):
            if heard.heard_at + FORGET_SECONDS <= self.now:
                self._close(key, heard)
        self.reindex()

    def _close(self, key: str, heard: Heard, profile: str | None = None, age: float = 0) -> None:
        self._running.drop(key)
        self.archive(
            "peaks",
            job=heard.job,
            attempt=heard.attempt,
            at=heard.heard_at,
            memory_bytes=heard.peak,
            cpus=heard.usage.cpu_seconds / age if heard.usage and age > 0 else 0,
            # With a profile it ended in good order, and the scheduler has these figures.
            usage=heard.usage.model_dump_json() if heard.usage and not profile else None,
            profile=profile,
        )
