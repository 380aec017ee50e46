"""The ways to learn how much memory a job held since the last look: its anonymous and shared pages, not file cache."""

import os
from typing import NamedTuple

from refab_worker.launcher import processes
from refab_worker.launcher.processes import Process

MIB = 1 << 20
PAGE = os.sysconf("SC_PAGE_SIZE")
SLIGHT = 4 * MIB
"""Growth below this is not worth telling apart into a job's own memory and cache."""

BASELINE_SECONDS = 1.0
CACHE_OVERHEAD = 1.05
"""The kernel's records of cached pages are charged along with them."""


class Reading(NamedTuple):
    resident: int
    at_least: int
    at_most: int | None = None
    """The two bound the most that the job held since the last reading."""
    cache: int | None = None


class ProcGauge:
    """Sees only the moments at which it looks."""

    method = "proc"
    remembers_peaks = False

    def __init__(self) -> None:
        self._last: tuple[object, int] = (None, 0)

    def begin(self, now: float) -> None:
        pass

    def slight_growth(self) -> int | None:
        return None

    def misses(self, tree: list[Process]) -> bool:
        return False

    def read(self, tree: list[Process], now: float) -> Reading:
        if len(tree) < 2:
            resident = sum(process.resident for process in tree)
        else:
            # Shares cost milliseconds a gigabyte to work out, and stay as they are until a page is touched or freed.
            if (state := [(process.pid, process.resident, process.faults) for process in tree]) != self._last[0]:
                first = [processes.share_of_memory(process) for process in tree]
                # A share grows when a fork exits, and its page would be counted twice in one pass.
                self._last = state, sum(map(min, first, map(processes.share_of_memory, tree)))
            resident = self._last[1]
        return Reading(resident, resident)

    def close(self) -> None:
        pass


class Charge(NamedTuple):
    own: int
    cache: int
    kernel: int

    @property
    def other(self) -> int:
        return self.cache + self.kernel


class CgroupGauge:
    """The kernel's high-water mark misses nothing, but counts cache. So it is reset at every look, and the most cache
    that there can have been since the last is taken off. The launcher is in the cgroup too, and so is taken off.
    """

    def __init__(self, cgroup: str) -> None:
        self._files: list[int] = []
        self._name, self._outside = os.fsencode(os.path.basename(cgroup)), set[int]()
        self._is_v1 = os.path.exists(f"{cgroup}/memory.max_usage_in_bytes")
        self.method = "cgroup v1" if self._is_v1 else "cgroup v2"
        mark = f"{cgroup}/{'memory.max_usage_in_bytes' if self._is_v1 else 'memory.peak'}"
        try:
            self._stat = self._open(f"{cgroup}/memory.stat")
            self._total = self._open(f"{cgroup}/{'memory.usage_in_bytes' if self._is_v1 else 'memory.current'}")
            self._kernel = self._open(f"{cgroup}/memory.kmem.usage_in_bytes") if self._is_v1 else None
            # Cgroup v2 can reset its mark from Linux 6.12 on. Before, the mark says something only when it rises.
            self.remembers_peaks = bool(os.stat(mark).st_mode & 0o200)
            self._mark = self._open(mark, os.O_RDWR if self.remembers_peaks else os.O_RDONLY)
            self._traffic = processes.disk_traffic(os.getpid())
            self._restart(self._charge(), now=0)
        except OSError:
            self.close()
            raise
        self._baseline = self._before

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
            kernel = _number(self._kernel)
        return Charge(anonymous + shared, files - shared, kernel)

    def _reset(self) -> None:
        if self.remembers_peaks:
            os.write(self._mark, b"0")
        self._mark_was, self._total_was = _number(self._mark), _number(self._total)

    def _restart(self, charge: Charge, now: float) -> None:
        self._reset()
        self._before, self._before_at, self._before_total = charge, now, self._total_was

    def begin(self, now: float) -> None:
        self._reset()
        if now - self._before_at > BASELINE_SECONDS or abs(self._total_was - self._before_total) > SLIGHT:
            self._traffic = processes.disk_traffic(os.getpid())
            self._restart(self._charge(), now)
        self._baseline = self._before

    def slight_growth(self) -> int | None:
        """For a job that has had no reading: its peak, if that is too small to be worth one."""
        grown = _number(self._mark) - self._total_was
        return max(PAGE, grown) if grown < SLIGHT else None

    def misses(self, tree: list[Process]) -> bool:
        """A container runtime may move a job's processes away. Twice, since one that is exiting seems to be outside."""
        before = self._outside
        self._outside = {one.pid for one in tree if one.virtual and not processes.is_within(one.pid, self._name)}
        return bool(before & self._outside)

    def read(self, tree: list[Process], now: float) -> Reading:
        # The job writes on meanwhile, so traffic counts from before one look's figures until after the next's.
        traffic_was, self._traffic = self._traffic, _disk_traffic(tree)
        # Read before the reset, since cache that goes in between would be taken for the job's own next time.
        before, charge = self._before, self._charge()
        mark, mark_was = _number(self._mark), self._mark_was
        self._restart(charge, now if not tree else 0)
        # A file that was written and deleted between two looks shows only in the traffic.
        traffic = max(0, self._traffic - traffic_was, _disk_traffic(tree) - traffic_was)
        most_other = max(charge.other, before.other + int(CACHE_OVERHEAD * traffic))
        self._baseline = base = Charge(*map(min, self._baseline, charge))
        resident, at_most = charge.own - base.own, mark - min(before.other, charge.other) - base.own
        at_least = mark - most_other - base.own if self.remembers_peaks or mark > mark_was else 0
        return Reading(resident, max(resident, at_least), at_most, charge.cache - base.cache)

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())


def _disk_traffic(tree: list[Process]) -> int:
    return processes.disk_traffic(os.getpid()) + sum(processes.disk_traffic(process.pid) for process in tree)


def _number(file: int) -> int:
    return int(os.pread(file, 32, 0))


Gauge = ProcGauge | CgroupGauge
