"""The node as it really is: its size, and its devices through their drivers. Calls here block."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

import psutil

from refab_common.contracts.cluster import DeviceConfig, NodeConfig
from refab_common.contracts.resources import Allocation, Device, Image, Node, Region, RegionId
from refab_common.tree import regions_of
from refab_devices.driver import DeviceError, open_driver

Preloads = Mapping[str, tuple[Image, Path | None]]
"""The images that devices start with, by name, each with its file."""

log = logging.getLogger(__name__)


class Hardware:
    def __init__(self, config: NodeConfig, preloads: Preloads, folder: Path) -> None:
        self.config, self._preloads = config, preloads
        self.cpus = len(os.sched_getaffinity(0)) if config.cpus is None else config.cpus
        self._drivers = {
            device.name: open_driver(device, folder / "devices" / device.name) for device in config.devices
        }

    def probe(self, worker: str, known: Node | None, loading: set[str]) -> Node:
        """Regions are read back: what the worker remembers may have gone while it was away."""
        remembered = (
            {(device.name, region.index): region.image for device, region in regions_of(known)} if known else {}
        )
        devices = []
        for device in self.config.devices:
            regions = []
            for index in range(device.regions):
                where = RegionId(node=self.config.name, device=device.name, index=index)
                image = (
                    None
                    if str(where) in loading
                    else self._content(device, index, remembered.get((device.name, index)))
                )
                regions.append(Region(index=index, image=image))
            facts = device.model_dump(include={"name", "driver", "type", "fixed"})
            devices.append(Device(**facts, regions=tuple(regions)))
        return Node(
            name=self.config.name,
            worker=worker,
            cpus=self.cpus,
            memory_bytes=self.config.memory or psutil.virtual_memory().total,
            labels=self.config.labels,
            devices=tuple(devices),
        )

    def _content(self, device: DeviceConfig, index: int, remembered: Image | None) -> Image | None:
        driver = self._drivers[device.name]
        first, file = self._preloads[device.loaded] if device.loaded else (None, None)
        try:
            if remembered and (remembered == first or not device.fixed) and driver.holds(index, remembered):
                return remembered
            if first:
                driver.preload(index, first, file)
            return first if first and driver.holds(index, first) else None
        except DeviceError as error:
            log.error("region %d of %s is taken as blank: %s", index, device.name, error)
            return None

    def load(self, where: RegionId, image: Image, file: Path | None) -> None:
        driver = self._drivers[where.device]
        driver.load(where.index, image, file)
        if not driver.holds(where.index, image):
            raise DeviceError(f"the load reported success, but {where} does not read back as {image.name}")

    def variables(self, allocation: Allocation) -> dict[str, str]:
        """What tells a job which devices are its own."""
        devices = [
            held.model_dump(exclude={"generation"})
            | {"address": self._drivers[held.device].address(held.region, held.function, held.instance)}
            for held in allocation.instances
        ]
        return {"REFAB_NODE": allocation.node, "REFAB_DEVICES": json.dumps(devices)}

    def close(self) -> None:
        for driver in self._drivers.values():
            driver.close()
