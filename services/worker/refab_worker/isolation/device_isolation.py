"""Keeps each shift from the devices that it was not granted. Calls here block."""

import logging
import subprocess
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from refab_worker.isolation.cgroups import UNIFIED, Cgroups
from refab_worker.isolation.device_rules import DeviceNumber, deny_by_controller, deny_by_program, device_numbers

TRIAL = "trial"
TRIAL_NODE = Path("/dev/full")
"""Stands in for the cards' nodes in the trial, while they have none."""
# `test` asks the kernel without opening the node: closing a card can reset it.
TRIAL_SCRIPT = 'echo 0 > "$0/cgroup.procs" || exit 1; for file; do test ! -r "$file" || exit 1; done'

log = logging.getLogger(__name__)


class Mechanism(NamedTuple):
    name: str
    hierarchy: str
    deny: Callable[[str, Iterable[DeviceNumber]], None]


MECHANISMS = (Mechanism("cgroup v1", "devices", deny_by_controller), Mechanism("cgroup v2", UNIFIED, deny_by_program))


class DeviceIsolation:
    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self.mechanism: Mechanism | None = None
        self._denied: dict[str, set[DeviceNumber]] = {}
        self._turn = threading.RLock()

    def choose(
        self, managed: Iterable[Path], mechanisms: Sequence[Mechanism] = MECHANISMS, *, expects_nodes: bool = False
    ) -> str | None:
        """The first that is seen to work. The kernel accepts some rules that it does not enforce.

        With `expects_nodes`, one is chosen even if there is nothing to deny yet, since a load may add nodes.
        """
        devices = device_numbers(managed)
        if not devices and expects_nodes:
            devices = device_numbers([TRIAL_NODE])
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

    def confine(self, shift: str, managed: Iterable[Path], granted: Iterable[Path]) -> list[str]:
        """Gives the cgroups for the shift's launcher to join."""
        if not self.mechanism:
            return []
        with self._turn:
            cgroup = self._cgroups.make(shift, self.mechanism.hierarchy)
            self._deny(shift, device_numbers(managed), granted)
        return [cgroup]

    def tighten(self, managed: Iterable[Path], granted: Mapping[str, Iterable[Path]]) -> None:
        """A load or a reset can give a card new nodes, which the running jobs of other cards must not get either."""
        devices = device_numbers(managed)
        for shift, files in granted.items():
            try:
                self._deny(shift, devices, files)
            except OSError as error:
                log.warning("a running job can open a new device node: %s", error)

    def _deny(self, shift: str, managed: Iterable[DeviceNumber], granted: Iterable[Path]) -> None:
        with self._turn:
            if self.mechanism and (cgroup := self._cgroups.of(shift).get(self.mechanism.hierarchy)):
                denied = self._denied.setdefault(shift, set())
                if new := set(managed) - device_numbers(granted).keys() - denied:
                    self.mechanism.deny(cgroup, new)
                    denied |= new

    def release(self, shift: str) -> None:
        with self._turn:
            self._denied.pop(shift, None)
            try:
                self._cgroups.remove(shift)
            except OSError as error:
                log.warning("a cgroup stays until the worker's next start: %s", error)
