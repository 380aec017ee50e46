"""What a worker needs from the driver of a device, and how it finds one."""

from abc import ABC, abstractmethod
from importlib.metadata import entry_points
from pathlib import Path

from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput, RefabError

ENTRY_POINT_GROUP = "refab.drivers"


class DeviceError(RefabError):
    code = "device-error"


class Driver(ABC):
    """Drives one device. Calls block, and calls about different regions may come from several threads at once."""

    def __init__(self, config: DeviceConfig, folder: Path) -> None:
        """`folder` is this device's alone, and outlasts the worker."""
        self.config = config
        self.folder = folder

    @abstractmethod
    def load(self, region: int, image: Image, file: Path | None) -> None:
        """Program the region, or raise DeviceError. Either way, only `holds` proves what is there now."""

    @abstractmethod
    def holds(self, region: int, image: Image) -> bool:
        """Read the region's identity back, and compare it with the image's."""

    @abstractmethod
    def address(self, region: int, function: str, instance: int) -> str:
        """How a job reaches one instance of a function. Instances count from 0."""

    def preload(self, region: int, image: Image, file: Path | None) -> None:
        """Give the region the image that the cluster file says it starts with."""
        self.load(region, image, file)

    def close(self) -> None:  # noqa: B027 (real hardware keeps its image, so most drivers have nothing to do)
        """The worker stops for good, and no job uses the device."""


def driver_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def open_driver(config: DeviceConfig, folder: Path) -> Driver:
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=config.driver):
        kind: type[Driver] = entry.load()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return kind(config, folder)
    raise BadInput(
        f"device {config.name} has the unknown driver {config.driver!r}; use one of: {', '.join(driver_names())}"
    )
