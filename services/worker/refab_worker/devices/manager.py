"""Loads images, inspects regions and checks the health of the node's devices, and reports the results to the core."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from refab_common.contracts.base import Notice
from refab_common.contracts.resources import Node, RegionId
from refab_common.errors import RefabError
from refab_common.system.threads import in_thread
from refab_common.tree import RegionKey, regions_of
from refab_common.units import format_duration
from refab_devices.driver import DeviceError
from refab_worker.devices.hardware import Hardware, RegionContents
from refab_worker.domain import effects
from refab_worker.domain.core import WorkerCore
from refab_worker.domain.notices import GpusChecked, LoadEnded, RegionChecked, RegionInspected
from refab_worker.file_cache import FileCache

TOOL_CALLS = 4
SPARE_SECONDS = 10.0
"""A driver times out its own calls of vendor tools. If it outlasts this many of them and these seconds, it has hung."""

log = logging.getLogger(__name__)


@dataclass
class DeviceManager:
    """The part that carries out the core's effects on devices, and checks their health. It only reads the core.

    Each call to a driver runs in a thread, with a timeout, and only one runs at a time on each region.
    """

    core: WorkerCore
    hardware: Hardware
    files: FileCache
    notify: Callable[[Notice], None]
    on_files_changed: Callable[[], Awaitable[None]]
    """It is called after anything that may have given a device new files under /dev."""
    _locks: dict[RegionKey, threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))
    _inspecting: set[RegionKey] = field(default_factory=set)

    def _busy_regions(self) -> set[RegionKey]:
        """The regions that are being loaded or inspected, or that a job has to itself and may be loading."""
        whole_regions = (record.allocation.whole for record in self.core.allocations.values())
        taken = {(whole.device, whole.region) for whole in whole_regions if whole}
        return taken | self._inspecting | {_key(load.region) for load in self.core.loads.values()}

    async def probe(self, worker: str) -> Node:
        used = {key for record in self.core.allocations.values() for key in record.allocation.regions}
        return await in_thread(self.hardware.probe, worker, self.core.known_node, used, self._busy_regions())

    async def load(self, effect: effects.LoadImage) -> None:
        region, image = effect.region, effect.image
        began = time.monotonic()
        found = problem = None
        blames_image = False
        try:
            try:
                file = await self.files.fetch_verified(image.file) if image and image.file else None
            except RefabError as error:  # The store lacks it or has it damaged, so no other region would do better.
                raise DeviceError(str(error), blames_image=True) from error
            found, _ = await self._change(_key(region), partial(self.hardware.load, _key(region), effect, file))
        except Exception as error:  # A driver's fault fails the load, not the node.
            log.warning("%s %s failed: %s", f"loading {image.name} on" if image else "resetting", region, error)
            problem = _error_text(error)
            blames_image = isinstance(error, DeviceError) and error.blames_image
        seconds = round(time.monotonic() - began, 6)
        self.notify(LoadEnded(region=region, image=found, seconds=seconds, error=problem, blames_image=blames_image))

    async def inspect(self, effect: effects.InspectRegion) -> None:
        if (key := _key(effect.region)) in self._inspecting:
            return  # The core repeats effects after a restore. A second reset could hit the next job.
        self._inspecting.add(key)
        try:
            image, fault = await self._change(key, partial(self.hardware.inspect, key, effect.expected, effect.reset))
        except Exception as error:
            log.warning("inspecting %s failed: %s", effect.region, error)
            image, fault = None, _error_text(error)
        self._inspecting.remove(key)
        self.notify(RegionInspected(region=effect.region, image=image, fault=fault))

    async def _change(self, key: RegionKey, call: Callable[[], RegionContents]) -> RegionContents:
        """Runs a driver's call that may change the region, and with it the region's device files."""
        try:
            return await self._call(key, call)
        finally:
            await self.on_files_changed()

    async def _call(self, key: RegionKey, call: Callable[[], RegionContents]) -> RegionContents:
        """Runs a driver's call in a thread, under the region's lock and with a timeout."""
        config = self.hardware.drivers[key[0]].config
        lock = self._locks[key]
        # A driver may handle a device's regions one after another, so the limit allows for all of them.
        limit = config.load_timeout * TOOL_CALLS * config.regions + SPARE_SECONDS
        given_up = threading.Event()

        def with_lock() -> RegionContents:
            if not lock.acquire(timeout=min(limit, threading.TIMEOUT_MAX)):
                raise TimeoutError
            try:
                if given_up.is_set():
                    raise TimeoutError
                return call()
            finally:
                lock.release()

        try:
            return await asyncio.wait_for(in_thread(with_lock), limit)
        except TimeoutError:
            given_up.set()
            raise DeviceError(f"the {config.driver} driver did not answer within {format_duration(limit)}") from None

    # Health

    async def watch_health(self) -> None:
        """Each device has a loop of its own, so that one that hangs delays no other."""
        async with asyncio.TaskGroup() as tasks:
            for device in self.hardware.drivers:
                tasks.create_task(self._watch_device(device))
            if self.hardware.gpus:
                tasks.create_task(self._watch_gpus())

    async def _watch_device(self, device: str) -> None:
        while True:
            await asyncio.sleep(self.core.settings.health_interval)
            for index in range(self.hardware.drivers[device].config.regions):
                await self.check((device, index))
            await self.on_files_changed()

    async def check(self, key: RegionKey) -> None:
        """Reads a region, and tells the core if it differs from the core's record.

        If a load or a whole-region job begins meanwhile, the region's generation rises and the core ignores the notice.
        """
        region = next(region for device, region in regions_of(self.core.node) if (device.name, region.index) == key)
        if key in self._busy_regions():
            return
        try:
            image, fault = await self._call(key, partial(self.hardware.check, key, region.image))
        except Exception as error:
            image, fault = region.image, _error_text(error)
        if (image, fault) != (region.image, region.fault):
            where = RegionId(node=self.core.node.name, device=key[0], index=key[1])
            log.warning("%s holds %s, and %s", where, image.name if image else "no known image", fault or "is healthy")
            self.notify(RegionChecked(region=where, generation=region.generation, image=image, fault=fault))

    async def _watch_gpus(self) -> None:
        while True:
            await asyncio.sleep(self.core.settings.health_interval)
            faults = await in_thread(self.hardware.check_gpus)
            await self.on_files_changed()
            if faults != {gpu.name: gpu.fault for gpu in self.core.node.gpus if gpu.fault}:
                self.notify(GpusChecked(faults=faults))


def _key(region: RegionId) -> RegionKey:
    return region.device, region.index


def _error_text(error: Exception) -> str:
    return (str(error) or repr(error))[:1000]
