"""What a worker needs from the driver of a device, and how it finds one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import ClassVar

from pydantic import ValidationError

from refab_common.contracts.base import UserModel
from refab_common.contracts.cluster import DEFAULT_LOAD_TIMEOUT, DeviceConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput, RefabError
from refab_common.validation import describe_errors

ENTRY_POINT_GROUP = "refab.drivers"


class DeviceError(RefabError):
    code = "device-error"

    def __init__(self, message: str, *, blames_image: bool = False) -> None:
        super().__init__(message)
        self.blames_image = blames_image
        """The driver knows that the image is at fault. False means that either may be."""


@dataclass(frozen=True, slots=True)
class VirtualFunction:
    """An SR-IOV virtual function of a card as it is now, and the function instance behind it."""

    function: str | None
    """None if the image has no use for it."""
    instance: int
    address: str
    device_files: tuple[Path, ...]
    """The nodes under /dev that only this instance's job may open."""
    shared_files: tuple[Path, ...]
    """Nodes that its job needs too, but that give access to no device by themselves, such as /dev/vfio/vfio."""


class Driver(ABC):
    """Drives one device. Calls block, may raise DeviceError, and may come from several threads at once."""

    Options: ClassVar[type[UserModel]] = UserModel
    """The keys that a device's `options` may have."""
    most_regions: ClassVar[int] = 1
    discovers: ClassVar[bool] = False
    """Whether `discover` looks for cards. If so, a device needs an address."""
    reads_back = True
    """False if `identity` only recalls the driver's own last load, and so misses a load by anyone else."""

    def __init__(self, config: DeviceConfig, folder: Path) -> None:
        """`folder` is this device's alone, and outlasts the worker."""
        self.config = config
        self.folder = folder

    @classmethod
    def discover(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> list[DeviceConfig]:
        """This machine's cards, with names that last across boots. It changes nothing on them."""
        return []

    @classmethod
    def versions(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> dict[str, str]:
        """Of the tools that it runs."""
        return {}

    @classmethod
    def normal_address(cls, address: str) -> str:
        """As `discover` spells it. Raises BadInput if it is not an address."""
        return address

    @classmethod
    def checked(cls, config: DeviceConfig) -> DeviceConfig:
        """Raise BadInput for what is wrong on any machine. It touches no hardware."""
        known = cls.Options.model_fields
        if unknown := sorted(config.options.keys() - known):
            advice = f"use one of: {', '.join(known)}" if known else "it takes none"
            raise BadInput(f"the {config.driver} driver has no option {unknown[0]!r}; {advice}")
        try:
            cls.Options.model_validate(config.options)
        except ValidationError as error:
            raise BadInput(f"options: {describe_errors(error)}") from None
        if config.regions > cls.most_regions:
            raise BadInput(f"the {config.driver} driver can program {cls.most_regions} region; lower `regions`")
        if not (config.type or cls.discovers):
            raise BadInput(f"the {config.driver} driver cannot discover the type; add `type`")
        return config.model_copy(update={"address": cls.normal_address(config.address)}) if config.address else config

    @classmethod
    def completed(cls, config: DeviceConfig) -> DeviceConfig:
        """With the type and address that were left out. A full description is taken on trust, card or no card."""
        if config.type and (config.address or not cls.discovers):
            return config
        cards = {card.address or "": card for card in cls.discover(config.load_timeout)}
        card = cards[choose_address(config, cards)]
        return config.model_copy(update={"address": card.address, "type": config.type or card.type})

    @abstractmethod
    def load(self, region: int, image: Image, file: Path | None) -> None:
        """Program the region, or raise DeviceError. Either way, only `identity` proves what is there now."""

    @abstractmethod
    def identity(self, region: int) -> str | None:
        """What is loaded now, whoever loaded it. None if the region is blank or its content unknown."""

    def identity_of(self, image: Image) -> str | None:
        """What `identity` gives while the image is loaded."""
        return image.uuid

    def interface_uuids(self) -> tuple[str, ...]:
        """The interfaces that the card's shell offers. An image built for one of them fits, whatever its type."""
        return ()

    def holds(self, region: int, image: Image) -> bool:
        found = self.identity(region)
        return found is not None and found == self.identity_of(image)

    def serves(self, region: int, image: Image) -> bool:
        """Whether jobs can use the image now: the region holds it, and its virtual functions are all there."""
        return self.holds(region, image)

    def forget(self, region: int) -> None:  # noqa: B027 (a driver that reads back has no record to drop)
        """A job may have loaded anything, so a record of the driver's own last load is void."""

    @abstractmethod
    def health(self, region: int) -> str | None:
        """A problem, or None. It is safe beside a running job, and never raises DeviceError."""

    @abstractmethod
    def reset(self, region: int) -> None:
        """Clear what a job or a hang left, without touching flash. The image may go too, so ask `identity` again."""

    @abstractmethod
    def address(self, region: int, function: str | None = None, instance: int = 0) -> str:
        """How a job reaches one instance of a function, counted from 0, or with no function the whole region."""

    def device_files(self, region: int) -> list[Path]:
        """The nodes under /dev that a job needs. A load or reset can change them."""
        return []

    def job_variables(self, regions: list[int]) -> dict[str, str]:
        """What tells a job that this device is its own. `merge_variables` joins those of several devices."""
        return {}

    def supports_virtual_functions(self) -> bool:
        """Whether an image that lists `virtual_functions` may be loaded."""
        return False

    def virtual_functions(self, region: int) -> list[VirtualFunction]:
        """Those of the loaded image, looked up afresh. Raises DeviceError if they are not as the load left them."""
        return []

    def virtual_function_variables(self, region: int, address: str) -> dict[str, str]:
        """What a job with one virtual function gets in place of `job_variables`, which name the whole card."""
        return {"REFAB_PCI_ADDRESSES": address}

    def expects_device_files(self) -> bool:
        """Whether a load may add nodes under /dev, even if the device has none now."""
        return False

    def preload(self, region: int, image: Image, file: Path | None) -> None:
        """Give the region the image that the cluster file says it starts with."""
        if not self.serves(region, image):
            self.load(region, image, file)

    def close(self) -> None:  # noqa: B027 (real hardware keeps its image, so most drivers have nothing to do)
        """The worker stops for good, and no job uses the device."""


def merge_variables(of_devices: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Different values of one variable become a list with commas, in the order given."""
    values: dict[str, dict[str, None]] = {}
    for variables in of_devices:
        for name, value in variables.items():
            values.setdefault(name, {})[value] = None
    return {name: ",".join(distinct) for name, distinct in values.items()}


def discovered(driver: str, address: str, type: str, **options: str) -> DeviceConfig:
    name = re.sub(r"[^A-Za-z0-9_.+]+", "-", f"{driver}-{address.removeprefix('0000:')}")[:128]
    return DeviceConfig(name=name, driver=driver, address=address, type=type, options=options)


def choose_address(config: DeviceConfig, present: Iterable[str]) -> str:
    """The device's own, or else the only one there is."""
    addresses = list(present)
    if config.address in addresses or (not config.address and len(addresses) == 1):
        return config.address or addresses[0]
    if not addresses:
        raise DeviceError(f"the {config.driver} driver finds no card; `refab devices check` shows what it tried")
    cause = f"there is no card at {config.address}" if config.address else "there are several cards"
    raise DeviceError(f"{cause}; give `address` as one of: {', '.join(addresses)}")


def driver_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def driver_class(name: str) -> type[Driver]:
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        kind: type[Driver] = entry.load()
        return kind
    raise BadInput(f"unknown driver {name!r}; use one of: {', '.join(driver_names())}")


def open_driver(config: DeviceConfig, folder: Path) -> Driver:
    """For a device as `resolve_devices` gives it."""
    kind = driver_class(config.driver)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return kind(kind.checked(config), folder)
