"""The cgroups that a launcher is in. Joining one can take milliseconds, so its jobs inherit the launcher's place."""

import os
from contextlib import suppress

from refab_worker.isolation import cgroups
from refab_worker.launcher.gauges import CgroupGauge, Gauge, ProcGauge

PREFIX = "refab-launcher-"


class CgroupMembership:
    def __init__(self, parent: str = "", way_out: str = "") -> None:
        """With a `parent`, it makes a cgroup beneath that for measuring memory, and keeps it for life."""
        self.cgroup: str | None = None
        self.gauge: Gauge = ProcGauge()
        self._way_out, self._of_shift = way_out, list[str]()
        if parent:
            with suppress(OSError, KeyError):
                os.mkdir(cgroup := f"{parent}/{PREFIX}{os.getpid()}-{os.urandom(4).hex()}")
                self.cgroup = cgroup
                self._measure_in(cgroup)

    def _measure_in(self, cgroup: str) -> None:
        cgroups.join(cgroup)
        self.gauge.close()
        self.gauge = ProcGauge()
        with suppress(OSError, KeyError):
            self.gauge = CgroupGauge(cgroup)

    def _displaces(self, cgroup: str) -> bool:
        """In cgroup v2 a process is in one cgroup for all purposes."""
        return self.cgroup is not None and os.path.dirname(cgroup) == os.path.dirname(self.cgroup)

    def enter(self, of_shift: list[str]) -> None:
        self._of_shift = of_shift
        for cgroup in of_shift:
            (self._measure_in if self._displaces(cgroup) else cgroups.join)(cgroup)

    def leave(self) -> None:
        for cgroup in self._of_shift:
            if self.cgroup and self._displaces(cgroup):
                with suppress(FileExistsError):
                    os.mkdir(self.cgroup)
                self._measure_in(self.cgroup)
            else:
                cgroups.leave(cgroup)

    def close(self) -> None:
        """If this fails, a worker sweeps the cgroup away later."""
        if self.cgroup:
            with suppress(OSError):
                cgroups.join(self._way_out)
                os.rmdir(self.cgroup)
