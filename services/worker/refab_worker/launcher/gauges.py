"""Measures a job's memory, through a cgroup or through /proc. Anonymous and shared pages count, but not file cache.

A *gauge* is one of these two ways to measure, and a *reading* is one measurement. Both gauges have the same methods,
which `CgroupGauge` documents. A `tree` is the list of the job's processes.
"""

import os
from typing import NamedTuple

from refab_worker.launcher import processes
from refab_worker.launcher.processes import Process

MIB = 1 << 20
PAGE = os.sysconf("SC_PAGE_SIZE")
SMALL_GROWTH = 4 * MIB
"""Growth below this is not worth telling apart into a job's own memory and cache."""

BASELINE_SECONDS = 1.0
CACHE_OVERHEAD = 1.05
"""The kernel's records of cached pages are charged along with them."""


class Reading(NamedTuple):
    """A job's memory in bytes. `resident` is what it holds now."""

    resident: int
    at_least: int
    at_most: int | None = None
    """`at_least` and `at_most` bound the job's peak since the last reading."""
    cache: int | None = None
    """The file cache that the job has filled, if the gauge can tell."""

    def plus(self, more: int) -> "Reading":
        at_most = None if self.at_most is None else self.at_most + more
        return Reading(self.resident + more, self.at_least + more, at_most, self.cache)


class ProcGauge:
    """A gauge that adds up the job's processes in /proc. It misses a peak between two readings."""

    method = "proc"
    remembers_peaks = False
    """Whether the gauge also notices a peak that came and went between two readings."""

    def __init__(self) -> None:
        self._last: tuple[object, int] = (None, 0)

    def begin(self, now: float) -> None:
        pass

    def small_growth(self) -> int | None:
        return None

    def misses(self, tree: list[Process]) -> bool:
        return False

    def read(self, tree: list[Process], now: float) -> Reading:
        if len(tree) < 2:
            resident = sum(process.resident for process in tree)
        else:
            # Forks share pages, so each process counts only its share. Working that out costs milliseconds for each
            # gigabyte, so the result is kept until a process touches or frees a page.
            state = [(process.pid, process.resident, process.faults) for process in tree]
            if state != self._last[0]:
                first = [processes.share_of_memory(process) for process in tree]
                # If a fork exits during a pass, its pages count twice. The lower of two passes avoids that.
                self._last = state, sum(map(min, first, map(processes.share_of_memory, tree)))
            resident = self._last[1]
        return Reading(resident, resident)

    def close(self) -> None:
        pass


class Charge(NamedTuple):
    """The memory that the kernel charges to a cgroup. `own` is the anonymous and shared memory."""

    own: int
    cache: int
    kernel: int

    @property
    def other(self) -> int:
        return self.cache + self.kernel


class CgroupGauge:
    """A gauge that reads the launcher's memory cgroup, whose high-water mark misses no peak.

    That mark also counts file cache. So the gauge resets it at every reading, and subtracts the most cache that there
    can have been since the last one. It also subtracts the *baseline*: what the cgroup held before the job began,
    which is mostly the launcher itself.
    """

    def __init__(self, cgroup: str) -> None:
        self._files: list[int] = []
        self._name = os.fsencode(os.path.basename(cgroup))
        self._outside: set[int] = set()
        """The job's processes that were outside the cgroup at the last check."""
        self._is_v1 = os.path.exists(f"{cgroup}/memory.max_usage_in_bytes")
        self.method = "cgroup v1" if self._is_v1 else "cgroup v2"
        mark = f"{cgroup}/{'memory.max_usage_in_bytes' if self._is_v1 else 'memory.peak'}"
        try:
            self._stat = self._open(f"{cgroup}/memory.stat")
            self._total = self._open(f"{cgroup}/{'memory.usage_in_bytes' if self._is_v1 else 'memory.current'}")
            self._kernel = self._open(f"{cgroup}/memory.kmem.usage_in_bytes") if self._is_v1 else None
            # Cgroup v2 can reset its mark from Linux 6.12 on. Before, the mark says something only when it rises.
            self.remembers_peaks = bool(os.stat(mark).st_mode & 0o200)
            self._peak_file = self._open(mark, os.O_RDWR if self.remembers_peaks else os.O_RDONLY)
            self._disk_bytes = processes.disk_traffic(os.getpid())
            self._start_interval(self._charge(), now=0)
        except OSError:
            self.close()
            raise
        self._baseline = self._last_charge

    def _open(self, path: str, flags: int = os.O_RDONLY) -> int:
        self._files.append(os.open(path, flags))
        return self._files[-1]

    def _charge(self) -> Charge:
        words = os.pread(self._stat, 8192, 0).split()
        stat = dict(zip(words[::2], words[1::2], strict=False))
        if self._kernel is None:
            anonymous, files, shared = (int(stat[name]) for name in (b"anon", b"file", b"shmem"))
            kernel = int(stat.get(b"kernel", 0)) + int(stat.get(b"sock", 0))
        else:
            anonymous, files, shared = (int(stat[name]) for name in (b"total_rss", b"total_cache", b"total_shmem"))
            kernel = _read_number(self._kernel)
        return Charge(anonymous + shared, files - shared, kernel)

    def _reset_high_water_mark(self) -> None:
        if self.remembers_peaks:
            os.write(self._peak_file, b"0")
        self._peak_at_reset, self._total_at_reset = _read_number(self._peak_file), _read_number(self._total)

    def _start_interval(self, charge: Charge, now: float) -> None:
        """Begins the interval that the next reading covers."""
        self._reset_high_water_mark()
        self._last_charge, self._last_charge_at = charge, now
        self._last_total = self._total_at_reset

    def begin(self, now: float) -> None:
        """Sets the baseline for a new job. Between short jobs, a recent one is reused, to save reading the cgroup."""
        self._reset_high_water_mark()
        if now - self._last_charge_at > BASELINE_SECONDS or abs(self._total_at_reset - self._last_total) > SMALL_GROWTH:
            self._disk_bytes = processes.disk_traffic(os.getpid())
            self._start_interval(self._charge(), now)
        self._baseline = self._last_charge

    def small_growth(self) -> int | None:
        """The peak of a job that has had no reading yet, if it is so small that a full reading is not worthwhile."""
        grown = _read_number(self._peak_file) - self._total_at_reset
        return max(PAGE, grown) if grown < SMALL_GROWTH else None

    def misses(self, tree: list[Process]) -> bool:
        """Whether a process of the job has left the cgroup, as a container runtime can make it do.

        It must be seen outside twice, since a process that is exiting also appears to be outside.
        """
        before = self._outside
        self._outside = {one.pid for one in tree if one.virtual and not processes.is_within(one.pid, self._name)}
        return bool(before & self._outside)

    def read(self, tree: list[Process], now: float) -> Reading:
        # The job keeps writing meanwhile, so its disk I/O is counted from before one reading until after the next.
        disk_bytes_before, self._disk_bytes = self._disk_bytes, _disk_traffic(tree)
        # Read before the reset, since cache that goes in between would be taken for the job's own next time.
        before = self._last_charge
        charge = self._charge()
        mark = _read_number(self._peak_file)
        peak_at_reset = self._peak_at_reset
        self._start_interval(charge, now if not tree else 0)
        # A file that was written and deleted between two readings shows only in the traffic.
        traffic = max(0, self._disk_bytes - disk_bytes_before, _disk_traffic(tree) - disk_bytes_before)
        max_other = max(charge.other, before.other + int(CACHE_OVERHEAD * traffic))
        self._baseline = base = Charge(*map(min, self._baseline, charge))
        resident = charge.own - base.own
        at_most = mark - min(before.other, charge.other) - base.own
        at_least = mark - max_other - base.own if self.remembers_peaks or mark > peak_at_reset else 0
        return Reading(resident, max(resident, at_least), at_most, charge.cache - base.cache)

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())


def _disk_traffic(tree: list[Process]) -> int:
    return processes.disk_traffic(os.getpid()) + sum(processes.disk_traffic(process.pid) for process in tree)


def _read_number(file: int) -> int:
    return int(os.pread(file, 32, 0))


Gauge = ProcGauge | CgroupGauge
