"""Gives each runner's jobs the devices of their allocation, and keeps them from all other devices.

A *runner* is one launcher process at work for one allocation.
"""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from refab_common.contracts.resources import Allocation
from refab_common.system.threads import in_thread
from refab_devices.nvidia import is_real
from refab_worker.devices import grants
from refab_worker.devices.hardware import Hardware
from refab_worker.domain.allocations import WorkerAllocation
from refab_worker.isolation.cgroups import Cgroups
from refab_worker.isolation.device_isolation import DeviceIsolation
from refab_worker.launcher.meter import GpuGrant
from refab_worker.launcher.program import Variables


class DeviceGrant(NamedTuple):
    """What a launcher needs so that its jobs can use their devices and no others."""

    variables: Variables
    cgroups: list[str]
    sockets: list[str]


class DeviceAccess:
    """The link between the node's hardware and the cgroups that restrict it. It owns those cgroups."""

    def __init__(self, hardware: Hardware, folder: Path, allocations: Mapping[str, WorkerAllocation]) -> None:
        self._hardware = hardware
        self._allocations = allocations
        self._cgroups = Cgroups(str(folder), prefix=f"refab-{secrets.token_hex(4)}")
        self._isolation = DeviceIsolation(self._cgroups)

    async def choose_isolation(self) -> str | None:
        """Finds a mechanism that works here, applies it to the adopted runners, and returns its name."""
        expects_files = self._hardware.expects_files()
        name = await in_thread(self._isolation.choose, self._hardware.all_files(), expects_files=expects_files)
        await self.deny_new_files()
        return name

    def grant_blocks(self, allocation: Allocation) -> bool:
        """Whether `grant` has to call a driver or make a cgroup, and so belongs in a thread."""
        return bool(allocation.instances or allocation.whole or self._isolation.mechanism)

    def grant(self, runner: str, allocation: Allocation) -> DeviceGrant:
        variables, files = self.variables_and_files(allocation)
        cgroups = self._isolation.confine(runner, self._hardware.all_files(), files)
        return DeviceGrant(variables, cgroups, grants.granted_sockets(self._hardware, allocation))

    def variables_and_files(self, allocation: Allocation) -> tuple[Variables, list[Path]]:
        """The environment variables and the device files that the allocation's jobs get."""
        return grants.job_variables(self._hardware, allocation), grants.granted_files(self._hardware, allocation)

    def gpu_grant(self, allocation: Allocation) -> GpuGrant:
        """A job has either whole GPUs, or a share of a single one."""
        first = allocation.gpus[0]
        gpu = self._hardware.gpus[first.gpu]
        share_bytes = gpu.bytes_of(first.share) if first.share < 1 and gpu.memory_bytes else None
        return GpuGrant(len(allocation.gpus), share_bytes, is_emulated=not is_real(gpu))

    def revoke(self, runner: str) -> None:
        """Removes the runner's cgroups in the background."""
        if self._cgroups.of(runner):
            in_thread(self._isolation.release, runner)

    async def deny_new_files(self) -> None:
        """Denies running jobs the device files that have appeared since they started, as after a load or a reset."""
        if self._isolation.mechanism:
            allocations = self._allocations.items()
            granted = {runner: grants.granted_files(self._hardware, one.allocation) for runner, one in allocations}
            await in_thread(self._isolation.deny_new_files, self._hardware.all_files(), granted)

    async def remove_unused_cgroups(self) -> None:
        for runner in self._cgroups.names() - set(self._allocations):
            await in_thread(self._isolation.release, runner)
