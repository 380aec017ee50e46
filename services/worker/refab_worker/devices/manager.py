"""Loads, inspects and watches the node's devices for the core, with one call at a time on each region."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Protocol

from refab_common.contracts.base import Notice
from refab_common.contracts.resources import RegionId
from refab_common.errors import RefabError
from refab_common.tree import RegionKey, regions_of
from refab_common.units import format_duration
from refab_devices.driver import DeviceError
from refab_worker.devices.hardware import Finding, Hardware
from refab_worker.domain import effects
from refab_worker.domain.core import WorkerCore
from refab_worker.file_cache import FileCache
from refab_worker.threads import in_thread

TOOL_CALLS, SPARE_SECONDS = 4, 10.0
"""A driver limits each call of a tool. One that overruns even these has hung by itself."""

log = logging.getLogger(__name__)


class Host(Protocol):
    core: WorkerCore

    def notify(self, *notices: Notice) -> None: ...

    async def tighten(self) -> None:
        """Device nodes may have changed."""


class DeviceManager:
    def __init__(self, host: Host, hardware: Hardware, files: FileCache) -> None:
        self._host, self._hardware, self._files = host, hardware, files
        self._turns: defaultdict[RegionKey, threading.Lock] = defaultdict(threading.Lock)
        self._inspecting: set[RegionKey] = set()

    def busy(self) -> set[RegionKey]:
        """The regions that are loading, or that a job has the whole of and may be loading itself."""
        core = self._host.core
        wholes = (shift.allocation.whole for shift in core.allocations.values())
        lent = {(whole.device, whole.region) for whole in wholes if whole}
        return lent | self._inspecting | {_key(load.region) for load in core.loads.values()}

    async def load(self, effect: effects.LoadImage) -> None:
        key, image, began = _key(effect.region), effect.image, time.monotonic()
        found, problem, blames_image = None, None, False
        try:
            try:
                file = await self._files.fetch_verified(image.file) if image and image.file else None
            except RefabError as error:  # The store lacks it or has it damaged, so no other region would do better.
                raise DeviceError(str(error), blames_image=True) from error
            found, _ = await self._change(
                key, partial(self._hardware.load, key, image, file, effect.reset, effect.kept)
            )
        except Exception as error:  # A driver's fault fails the load, not the node.
            log.warning("%s %s failed: %s", f"loading {image.name} on" if image else "resetting", effect.region, error)
            problem, blames_image = _text(error), isinstance(error, DeviceError) and error.blames_image
        seconds = round(time.monotonic() - began, 6)
        self._host.notify(
            effects.LoadEnded(
                region=effect.region, image=found, seconds=seconds, error=problem, blames_image=blames_image
            )
        )

    async def inspect(self, effect: effects.InspectRegion) -> None:
        if (key := _key(effect.region)) in self._inspecting:
            return  # A second reset could hit the next job.
        self._inspecting.add(key)
        try:
            image, fault = await self._change(key, partial(self._hardware.inspect, key, effect.expected, effect.reset))
        except Exception as error:
            log.warning("inspecting %s failed: %s", effect.region, error)
            image, fault = None, _text(error)
        self._inspecting.remove(key)
        self._host.notify(effects.RegionInspected(region=effect.region, image=image, fault=fault))

    async def _change(self, key: RegionKey, call: Callable[[], Finding]) -> Finding:
        try:
            return await self._call(key, call)
        finally:
            await self._host.tighten()

    async def _call(self, key: RegionKey, call: Callable[[], Finding]) -> Finding:
        config, turn = self._hardware.drivers[key[0]].config, self._turns[key]
        # The regions of a device may have to take turns.
        limit = config.load_timeout * TOOL_CALLS * config.regions + SPARE_SECONDS
        given_up = threading.Event()

        def in_turn() -> Finding:
            if not turn.acquire(timeout=min(limit, threading.TIMEOUT_MAX)):
                raise TimeoutError
            try:
                if given_up.is_set():
                    raise TimeoutError
                return call()
            finally:
                turn.release()

        try:
            return await asyncio.wait_for(in_thread(in_turn), limit)
        except TimeoutError:
            given_up.set()
            raise DeviceError(f"the {config.driver} driver did not answer within {format_duration(limit)}") from None

    # Health

    async def watch(self) -> None:
        """Each device has a loop of its own, so that one that hangs delays no other."""
        async with asyncio.TaskGroup() as tasks:
            for device in self._hardware.drivers:
                tasks.create_task(self._watch_device(device))
            if self._hardware.gpus:
                tasks.create_task(self._watch_gpus())

    async def _watch_device(self, device: str) -> None:
        while True:
            await asyncio.sleep(self._host.core.settings.health_interval)
            for index in range(self._hardware.drivers[device].config.regions):
                await self.check((device, index))
            await self._host.tighten()

    async def check(self, key: RegionKey) -> None:
        """If a load or a whole-region job begins meanwhile, the generation moves on and the core drops the finding."""
        node = self._host.core.node
        region = next(region for device, region in regions_of(node) if (device.name, region.index) == key)
        if key in self.busy():
            return
        try:
            image, fault = await self._call(key, partial(self._hardware.check, key, region.image))
        except Exception as error:
            image, fault = region.image, _text(error)
        if (image, fault) != (region.image, region.fault):
            where = RegionId(node=node.name, device=key[0], index=key[1])
            log.warning("%s holds %s, and %s", where, image.name if image else "no known image", fault or "is healthy")
            self._host.notify(
                effects.RegionChecked(region=where, generation=region.generation, image=image, fault=fault)
            )

    async def _watch_gpus(self) -> None:
        while True:
            await asyncio.sleep(self._host.core.settings.health_interval)
            faults = await in_thread(self._hardware.check_gpus)
            await self._host.tighten()
            if faults != {gpu.name: gpu.fault for gpu in self._host.core.node.gpus if gpu.fault}:
                self._host.notify(effects.GpusChecked(faults=faults))


def _key(region: RegionId) -> RegionKey:
    return region.device, region.index


def _text(error: Exception) -> str:
    return (str(error) or repr(error))[:1000]
