"""Pins each allocation's jobs to cores near its devices. A *core* here is one of the kernel's logical CPUs.

An allocation with a whole number of CPUs gets that many cores to itself. All other allocations share the remaining
cores, and are moved when those change. Otherwise scattered fractions could leave no whole core for a job that fits.

The pinning is set on the allocation's launcher, from which its jobs inherit it, so a job pays nothing for it. A
*runner* is one launcher at work for one allocation.
"""

import json
import logging
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from refab_common.contracts.base import Model
from refab_common.contracts.resources import Allocation
from refab_common.errors import BadInput
from refab_common.indexes import Indexes
from refab_common.system.atomic_files import write_atomically
from refab_devices.host import host_path, pci_folder, read_attribute

log = logging.getLogger(__name__)


class PinningSettings(Model):
    pin_cores: bool = False


class CorePinning:
    """The record of which runner has which cores to itself. It is kept in a file, since jobs outlive their worker."""

    def __init__(self, file: Path, cores: Collection[int], offered_cpus: float) -> None:
        if offered_cpus > len(cores):
            raise BadInput(
                f"REFAB_PIN_CORES: the node offers {offered_cpus:g} CPUs, but its worker may use only {len(cores)} "
                "cores; lower the node's cpus, or leave pinning off"
            )
        self._file = file
        self._cores = sorted(cores, key=lambda core: (_first_sibling(core), core))
        """The hyperthreads of one physical core are adjacent here, so that a job gets them together."""
        self._near: dict[str, set[int]] = {}
        """The cores of each device's NUMA node, by the device's name."""
        self._exclusive: dict[str, list[int]] = {}
        with suppress(FileNotFoundError, ValueError):  # It is not synced, since no job outlives a power cut.
            self._exclusive = json.loads(file.read_bytes())

    def locate_devices(self, pci_addresses: Mapping[str, str]) -> None:
        self._near = {name: _read_cores(pci_folder(one) / "local_cpulist") for name, one in pci_addresses.items()}

    def keep_only(self, runners: Collection[str]) -> None:
        self._exclusive = {runner: cores for runner, cores in self._exclusive.items() if runner in runners}

    def pin(self, runner: str, allocation: Allocation, launchers: Mapping[str, int]) -> None:
        """Pins a new runner. `launchers` has the pid of every runner's launcher, including this one's."""
        devices = [one.gpu for one in allocation.gpus] + [device for device, _ in sorted(allocation.regions)]
        if cores := self.assign(runner, allocation.cpus, devices):
            _set_affinity(launchers[runner], cores)
        self._pin_sharing_runners(launchers)

    def assign(self, runner: str, cpus: float, devices: list[str]) -> list[int]:
        """Returns the cores that the runner gets to itself, which are none if it has to share."""
        free = self._shared_cores()
        if cpus != int(cpus) or not 0 < cpus <= len(free):
            return []
        near_any = set().union(*self._near.values())
        chosen = []
        for turn in range(int(cpus)):
            near = self._near.get(devices[turn % len(devices)], set()) if devices else set()
            # Failing a core near its own device, a job takes one that no other device is near.
            _, _, position = min((core not in near, core in near_any, at) for at, core in enumerate(free))
            chosen.append(free.pop(position))
        self._exclusive[runner] = chosen
        self._save()
        return chosen

    def release(self, runner: str, launchers: Mapping[str, int]) -> None:
        if self._exclusive.pop(runner, None):
            self._save()
            self._pin_sharing_runners(launchers)

    def _shared_cores(self) -> list[int]:
        taken = set().union(*self._exclusive.values())
        return [core for core in self._cores if core not in taken]

    def _pin_sharing_runners(self, launchers: Mapping[str, int]) -> None:
        cores = self._shared_cores() or self._cores  # None is left if the node was made smaller while jobs ran.
        for runner, pid in launchers.items():
            if runner not in self._exclusive:
                _pin_process_tree(pid, cores)

    def _save(self) -> None:
        try:
            write_atomically(self._file, json.dumps(self._exclusive), sync=False)
        except OSError as error:
            log.warning("the pinned cores were not recorded, so jobs may share some after a restart: %s", error)


def _pin_process_tree(launcher: int, cores: list[int]) -> None:
    """The launcher comes first, so that a job that it starts meanwhile has the new cores too."""
    with suppress(OSError, psutil.Error):
        if os.sched_getaffinity(launcher) == set(cores):
            return
        _set_affinity(launcher, cores)
        for process in psutil.Process(launcher).children(recursive=True):
            with suppress(psutil.Error):
                for thread in process.threads():
                    _set_affinity(thread.id, cores)


def _set_affinity(thread: int, cores: list[int]) -> None:
    try:
        os.sched_setaffinity(thread, cores)
    except ProcessLookupError:
        pass
    except OSError as error:
        log.warning("process %d could not be pinned to the cores %s: %s", thread, cores, error.strerror)


def _first_sibling(core: int) -> int:
    return min(_read_cores(host_path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")), default=core)


def _read_cores(file: Path) -> set[int]:
    """Reads one of the kernel's lists of cores, such as `0-7,16-23`."""
    return set(Indexes.parse(text)) if (text := read_attribute(file)) else set()
