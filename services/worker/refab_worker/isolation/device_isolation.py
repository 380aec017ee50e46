"""Keeps each runner's jobs from the devices that they were not granted. Calls here block.

A *runner* is one launcher process at work for one allocation.
"""

import logging
import subprocess
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from refab_worker.isolation.cgroups import UNIFIED, Cgroups
from refab_worker.isolation.device_rules import DeviceNumber, deny_by_controller, deny_by_program, device_numbers

TRIAL = "trial"
"""The name of the temporary cgroup in which a mechanism is tested before the worker relies on it."""
TRIAL_FILE = Path("/dev/full")
"""The device file that the trial denies if the cards have none yet."""
# `test` asks the kernel without opening the file, because closing a card can reset it.
TRIAL_SCRIPT = 'echo 0 > "$0/cgroup.procs" || exit 1; for file; do test ! -r "$file" || exit 1; done'

log = logging.getLogger(__name__)


class Mechanism(NamedTuple):
    """A way to deny devices to a cgroup, and the cgroup hierarchy in which it works."""

    name: str
    hierarchy: str
    deny: Callable[[str, Iterable[DeviceNumber]], None]


MECHANISMS = (Mechanism("cgroup v1", "devices", deny_by_controller), Mechanism("cgroup v2", UNIFIED, deny_by_program))


class DeviceIsolation:
    """The device rules of each runner's cgroup. Several threads may call it at once.

    In its methods, `managed` is every device file that the worker hands out, and `granted` those that a runner may use.
    """

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self.mechanism: Mechanism | None = None
        self._denied: dict[str, set[DeviceNumber]] = {}
        self._lock = threading.RLock()

    def choose(
        self, managed: Iterable[Path], mechanisms: Sequence[Mechanism] = MECHANISMS, *, expects_files: bool = False
    ) -> str | None:
        """Picks the first mechanism that passes a trial, since the kernel accepts some rules without enforcing them.

        With `expects_files`, one is chosen even if there is nothing to deny yet, since a load may add device files.
        """
        devices = device_numbers(managed)
        if not devices and expects_files:
            devices = device_numbers([TRIAL_FILE])
        if not devices:
            return None
        problems = []
        for mechanism in mechanisms:
            try:
                cgroup = self._cgroups.make(TRIAL, mechanism.hierarchy)
                mechanism.deny(cgroup, devices)
                trial = ["/bin/sh", "-c", TRIAL_SCRIPT, cgroup, *map(str, devices.values())]
                if not subprocess.run(trial, capture_output=True, check=False).returncode:
                    self.mechanism = mechanism
                    return mechanism.name
                problems.append(f"{mechanism.name}: its rules had no effect")
            except OSError as error:
                problems.append(f"{mechanism.name}: {error}")
            finally:
                self.release(TRIAL)
        log.warning("jobs can open devices that they were not granted (%s)", "; ".join(problems))
        return None

    def confine(self, runner: str, managed: Iterable[Path], granted: Iterable[Path]) -> list[str]:
        """Returns the cgroups that the runner's launcher is to join."""
        if not self.mechanism:
            return []
        with self._lock:
            cgroup = self._cgroups.make(runner, self.mechanism.hierarchy)
            self._deny(runner, device_numbers(managed), granted)
        return [cgroup]

    def deny_new_files(self, managed: Iterable[Path], granted: Mapping[str, Iterable[Path]]) -> None:
        """A load or a reset can give a card new device files, which running jobs on other cards must not get either."""
        devices = device_numbers(managed)
        for runner, files in granted.items():
            try:
                self._deny(runner, devices, files)
            except OSError as error:
                log.warning("a running job can open a new device node: %s", error)

    def _deny(self, runner: str, managed: Iterable[DeviceNumber], granted: Iterable[Path]) -> None:
        with self._lock:
            if self.mechanism and (cgroup := self._cgroups.of(runner).get(self.mechanism.hierarchy)):
                denied = self._denied.setdefault(runner, set())
                if new := set(managed) - device_numbers(granted).keys() - denied:
                    self.mechanism.deny(cgroup, new)
                    denied |= new

    def release(self, runner: str) -> None:
        with self._lock:
            self._denied.pop(runner, None)
            try:
                self._cgroups.remove(runner)
            except OSError as error:
                log.warning("a cgroup stays until the worker's next start: %s", error)
