"""Keeps each attempt's memory peak, from the workers' samples."""

from dataclasses import dataclass

from refab_common.contracts.base import Model
from refab_common.contracts.events import JobUsageSampled
from refab_common.core import Core, Records, Tick, handles

FORGET_SECONDS = 3600.0
"""Samples can be lost, the final one too. An attempt that is silent for this long has ended."""


class MonitorSettings(Model):
    pass


@dataclass(slots=True)
class Peak:
    job: str
    attempt: int
    memory_bytes: int
    heard_at: float


class MonitorCore(Core):
    name = "monitor"

    def __init__(self, settings: MonitorSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self._running = Records(self, "running", Peak)

    def reindex(self) -> None:
        self._sweep_at = min((peak.heard_at + FORGET_SECONDS for peak in self._running.values()), default=None)

    def next_deadline(self) -> float | None:
        return self._sweep_at

    def peak(self, job: str, attempt: int) -> int | None:
        peak = self._running.get(f"{job}/{attempt}")
        return peak.memory_bytes if peak else None

    @handles
    def sampled(self, sample: JobUsageSampled) -> None:
        highest = max(sample.peak_memory_bytes, sample.memory_bytes, self.peak(sample.job, sample.attempt) or 0)
        key, peak = f"{sample.job}/{sample.attempt}", Peak(sample.job, sample.attempt, highest, self.now)
        if sample.final:
            self._close(key, peak)
        else:
            self._running.put(key, peak)
            self._sweep_at = self._sweep_at or self.now + FORGET_SECONDS

    @handles
    def tick(self, notice: Tick) -> None:
        for key, peak in list(self._running.items()):
            if peak.heard_at + FORGET_SECONDS <= self.now:
                self._close(key, peak)
        self.reindex()

    def _close(self, key: str, peak: Peak) -> None:
        self._running.drop(key)
        self.archive("peaks", job=peak.job, attempt=peak.attempt, memory_bytes=peak.memory_bytes)
