"""Defines the interface between a worker and the driver of a device, and finds drivers by name."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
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
    """A device or its tool has failed."""

    code = "device-error"

    def __init__(self, message: str, *, blames_image: bool = False) -> None:
        super().__init__(message)
        self.blames_image = blames_image
        """True if the driver knows that the image is at fault. False means that the image or the device may be."""


@dataclass(frozen=True, slots=True)
class VirtualFunction:
    """An SR-IOV virtual function of a card as it is now, and the function instance behind it."""

    function: str | None
    """None if the image does not use this virtual function."""
    instance: int
    address: str
    device_files: tuple[Path, ...]
    """The nodes under /dev that only this instance's job may open."""
    shared_files: tuple[Path, ...]
    """Nodes that its job needs too, but that give access to no device by themselves, such as /dev/vfio/vfio."""


class Driver(ABC):
    """The interface to one FPGA device, which has one or more regions that are programmed separately.

    The worker opens one driver for each device. Its calls block, may raise DeviceError, and may come from several
    threads at once. A driver for real hardware usually extends `ToolDriver` instead of this class.

    A card's *shell* is the fixed part of its design, into which images are loaded. A device's *type* is the name that
    says which images fit it, and the *cluster file* is the operator's description of the nodes.
    """

    Options: ClassVar[type[UserModel]] = UserModel
    """The keys that a device's `options` may have."""
    most_regions: ClassVar[int] = 1
    discovers: ClassVar[bool] = False
    """Whether `discover` looks for cards. If so, a device needs an address."""
    reads_back = True
    """False if `identity` only recalls the driver's own last load, and so misses a load by anyone else."""

    def __init__(self, config: DeviceConfig, folder: Path) -> None:
        """`folder` belongs to this device alone, and its files survive a restart of the worker."""
        self.config = config
        self.folder = folder

    @classmethod
    def discover(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> list[DeviceConfig]:
        """Returns this machine's cards, with names that stay the same across boots. It must not change the cards."""
        return []

    @classmethod
    def versions(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> dict[str, str]:
        """Returns the version of each tool that the driver runs."""
        return {}

    @classmethod
    def normal_address(cls, address: str) -> str:
        """Returns an address as `discover` spells it, or raises BadInput if it is not a valid one."""
        return address

    @classmethod
    def checked(cls, config: DeviceConfig) -> DeviceConfig:
        """Validates a device's description without touching hardware, and returns it with its address normalised."""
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
        """Discovers the type and address that were left out.

        A complete description is accepted even if its card is absent.
        """
        if config.type and (config.address or not cls.discovers):
            return config
        cards = {card.address or "": card for card in cls.discover(config.load_timeout)}
        card = cards[choose_address(config, cards)]
        return config.model_copy(update={"address": card.address, "type": config.type or card.type})

    @abstractmethod
    def load(self, region: int, image: Image, file: Path | None) -> None:
        """Programs the region, or raises DeviceError.

        In both cases, only `identity` proves what the region now holds.
        """

    @abstractmethod
    def identity(self, region: int) -> str | None:
        """Returns an id of what the region holds, whoever loaded it.

        Returns None if it is blank or its content is unknown.
        """

    def identity_of(self, image: Image) -> str | None:
        """Returns what `identity` gives while this image is loaded."""
        return image.uuid

    def interface_uuids(self) -> tuple[str, ...]:
        """Returns the interfaces that the card's shell offers.

        An image built for one of them fits, whatever its type.
        """
        return ()

    def holds(self, region: int, image: Image) -> bool:
        """Says whether the image is loaded in the region."""
        found = self.identity(region)
        return found is not None and found == self.identity_of(image)

    def serves(self, region: int, image: Image) -> bool:
        """Says whether jobs can use the image now: the region holds it, and its virtual functions are all there."""
        return self.holds(region, image)

    def forget(self, region: int) -> None:  # noqa: B027 (a driver that reads back has no record to drop)
        """Drops the driver's record of its own last load, because a job may have loaded something else."""

    @abstractmethod
    def health(self, region: int) -> str | None:
        """Returns a description of the region's problem, or None.

        It must be safe beside a running job, and must not raise DeviceError.
        """

    @abstractmethod
    def reset(self, region: int) -> None:
        """Clears what a job or a hang left, without touching flash.

        This may remove the image, so ask `identity` again.
        """

    @abstractmethod
    def address(self, region: int, function: str | None = None, instance: int = 0) -> str:
        """Returns how a job reaches one instance of a function, counted from 0.

        Without a function, it is the whole region's.
        """

    def device_files(self, region: int) -> list[Path]:
        """Returns the nodes under /dev that a job needs. A load or a reset can change them."""
        return []

    def job_variables(self, regions: list[int]) -> dict[str, str]:
        """Returns the environment variables for a job that has these regions.

        `merge_variables` joins those of several devices.
        """
        return {}

    def supports_virtual_functions(self) -> bool:
        """Says whether an image that lists `virtual_functions` may be loaded."""
        return False

    def virtual_functions(self, region: int) -> list[VirtualFunction]:
        """Looks up the loaded image's virtual functions. Raises DeviceError if they are not as the load left them."""
        return []

    def virtual_function_variables(self, region: int, address: str) -> dict[str, str]:
        """Returns the variables for a job with one virtual function.

        They replace `job_variables`, which name the whole card.
        """
        return {"REFAB_PCI_ADDRESSES": address}

    def expects_device_files(self) -> bool:
        """Says whether a load may add nodes under /dev, even if the device has none now."""
        return False

    def preload(self, region: int, image: Image, file: Path | None) -> None:
        """Gives the region the image that the cluster file says it starts with."""
        if not self.serves(region, image):
            self.load(region, image, file)

    def close(self) -> None:  # noqa: B027 (real hardware keeps its image, so most drivers have nothing to do)
        """Releases the device. It is called when the worker stops for good and no job uses the device."""


def merge_variables(of_devices: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Joins several devices' variables.

    Different values of one variable become a list with commas, in the order given.
    """
    values: dict[str, dict[str, None]] = {}
    for variables in of_devices:
        for name, value in variables.items():
            values.setdefault(name, {})[value] = None
    return {name: ",".join(distinct) for name, distinct in values.items()}


def discovered(driver: str, address: str, type: str, **options: str) -> DeviceConfig:
    """Describes a card that `discover` has found, and names it after its driver and address."""
    name = re.sub(r"[^A-Za-z0-9_.+]+", "-", f"{driver}-{address.removeprefix('0000:')}")[:128]
    return DeviceConfig(name=name, driver=driver, address=address, type=type, options=options)


def choose_address(config: DeviceConfig, present: Iterable[str]) -> str:
    """Returns the device's address if a card is present there. If it has none, returns that of the only card."""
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
    return _load_driver(name)


@cache  # Each search reads a file of every installed package.
def _load_driver(name: str) -> type[Driver]:
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        kind: type[Driver] = entry.load()
        return kind
    raise BadInput(f"unknown driver {name!r}; use one of: {', '.join(driver_names())}")


def open_driver(config: DeviceConfig, folder: Path) -> Driver:
    """Creates the driver for a device that `resolve_devices` returned."""
    kind = driver_class(config.driver)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return kind(kind.checked(config), folder)
