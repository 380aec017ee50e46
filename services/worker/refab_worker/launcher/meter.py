"""One attempt's figures, and when to take and report them."""

import math
import os
import resource
import time

from refab_worker.launcher import processes
from refab_worker.launcher.gauges import MIB, PAGE, Gauge, ProcGauge

QUICKEST, SLOWEST = 1 / 16, 16.0
SLOWEST_UNAIDED = 2.0
"""Where nothing but a sample can see what several processes hold together."""

CHARGE_BATCH = 64 * PAGE
"""The kernel charges a cgroup this much ahead, so a smaller job may not move its mark."""

FEW_MAPPED = 64 * MIB
"""A process's own high-water mark counts the files that it maps, so it is only trusted while those are few."""

FIRST_PEAK = processes.own_peak() + 4 * MIB
"""Spares a small job the look at how large the launcher has grown since."""


def interval(age: float, pace: float = 0) -> float:
    """Seconds between samples. `pace` is the least that the monitor asks for, given the pool's size."""
    for_age = 2.0 ** math.floor(math.log2(min(max(age / 2, QUICKEST), SLOWEST)))
    return max(for_age, 2.0 ** math.ceil(math.log2(pace)) if pace else 0)


def next_beat(now: float, seconds: float) -> float:
    """All of a node's launchers wake together, so their samples share a message."""
    return (now // seconds + 1) * seconds


class Meter:
    def __init__(self, gauge: Gauge, began: float) -> None:
        self._gauge, self._began = gauge, began
        gauge.begin(began)
        self.peak = self.resident = 0
        self.certain_peak = 0
        """Without the marks of single processes, which can count a file that was mapped between two looks."""
        self.cpu_seconds = 0.0
        self.children: list[int] = []
        """Those of the launcher: the job's main process, and the orphans that it has left."""
        self.look_at = self._report_at = next_beat(began + QUICKEST / 2, QUICKEST)
        self._peak_at = self._reaped_seconds = 0.0
        self._recent = self._mapped = self._reaped_mark = self._reaped_faults = 0
        self._at_most: int | None = 0
        self._virtual: int | None = None
        self._cache: int | None = None
        self._marks: dict[int, int] = {}

    def reaped(self, usage: resource.struct_rusage) -> None:
        self._reaped_seconds += usage.ru_utime + usage.ru_stime
        self._reaped_mark = max(self._reaped_mark, usage.ru_maxrss * 1024)
        self._reaped_faults += usage.ru_minflt

    def look(self, now: float, pace: float) -> bool:
        """Whether a report is due too."""
        tree, launcher = processes.survey(), os.getpid()
        self.children = [process.pid for process in tree if process.parent == launcher]
        if self._gauge.misses(tree):
            self._gauge, self._marks = ProcGauge(), {}
        self._take(tree, now)
        self._virtual = max(self._virtual or 0, sum(process.virtual for process in tree))
        age = now - self._began
        if is_due := now >= self._report_at:
            self._report_at = next_beat(now, interval(age, pace))
        self.look_at = self._report_at
        if not self._gauge.remembers_peaks:
            cost = time.monotonic() - now
            seconds = min(interval(age), SLOWEST_UNAIDED if len(tree) > 1 else SLOWEST)
            self.look_at = min(self.look_at, next_beat(now + min(10 * cost, SLOWEST), seconds))
        return is_due

    def finish(self, now: float) -> None:
        if not self._peak_at and (slight := self._gauge.slight_growth()):
            self.cpu_seconds = self._reaped_seconds
            self._raise_peak(max(slight, min(self._reaped_faults * PAGE, CHARGE_BATCH)))
            return
        self._take([], now)
        if not self.peak:
            self._raise_peak(min(self._reaped_mark, max(1, self._reaped_faults) * PAGE))

    def _take(self, tree: list[processes.Process], now: float) -> None:
        reading = self._gauge.read(tree, now)
        self.resident = reading.resident
        self.cpu_seconds = max(self.cpu_seconds, self._reaped_seconds + sum(process.cpu_seconds for process in tree))
        if reading.cache is not None:
            self._cache = max(self._cache or 0, reading.cache)
        self._at_most = None if reading.at_most is None else max(self._at_most or 0, reading.at_most)
        # A process's mark can only be above the gauge's upper bound by counting mapped files.
        held, ceiling = reading.at_least, math.inf if reading.at_most is None else reading.at_most
        self.certain_peak = max(self.certain_peak, held)
        self._mapped = max([self._mapped, *(process.mapped for process in tree)])
        if not self._gauge.remembers_peaks and ceiling > held + MIB and self._mapped < FEW_MAPPED:
            held = max(held, int(min(ceiling, self._new_mark(tree) - self._mapped)))
        self._raise_peak(held)

    def _new_mark(self, tree: list[processes.Process]) -> int:
        """The highest high-water mark of one process that has not been counted yet."""
        marks = {process.pid: process.mark for process in tree}
        # A child's ru_maxrss starts at the launcher's own size, and says nothing unless it has risen above that.
        if self._reaped_mark > FIRST_PEAK and self._reaped_mark > processes.own_peak():
            marks[0] = self._reaped_mark
        before, self._marks = self._marks, marks
        return max((mark for pid, mark in marks.items() if mark > before.get(pid, 0)), default=0)

    def _raise_peak(self, held: int) -> None:
        self._recent = max(self._recent, held)
        if held > self.peak or not self._peak_at:
            self.peak, self._peak_at = held, time.time()

    def usage(self) -> dict[str, object]:
        """The fields of the contract's `Usage` that apply, and the most that it has held since the last call."""
        recent, self._recent = self._recent, 0
        usage = {"recent": recent, "method": self._gauge.method, "peak_at": self._peak_at}
        usage["cpu_seconds"] = round(self.cpu_seconds, 4)
        if self._at_most is None or self._at_most - self.certain_peak > max(16 * MIB, self.peak // 20):
            usage["peak_is_lower_bound"] = True
        if self._virtual is not None or self._cache is not None:
            usage |= {"resident_bytes": self.resident, "virtual_bytes": self._virtual, "file_cache_bytes": self._cache}
        return usage
