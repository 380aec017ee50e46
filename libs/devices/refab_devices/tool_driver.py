"""Provides the base class for drivers of real hardware."""

import os
import shutil
import threading
import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput
from refab_devices.driver import DeviceError, Driver, VirtualFunction
from refab_devices.formats.base import Contents
from refab_devices.host import host_path, read_attribute
from refab_devices.images import open_unpacked, read_contents, verify_checksum
from refab_devices.sriov import PhysicalFunction
from refab_devices.tools import ToolResult, run_tool


class ToolDriver(Driver):
    """The base of drivers that program real hardware by running a tool.

    It checks and unpacks the image before a load, and reads the card's identity afterwards. If the device's address is
    a PCI address, it also disables and enables the card's SR-IOV virtual functions around the load.

    A region's *identity* is an id of the image that it holds. A driver *reads back* if it can ask the card for that id.
    Otherwise it *remembers* its own last load in a file.
    """

    formats: ClassVar[tuple[str, ...]] = ()
    """The image formats that the driver loads. Empty means any."""

    def __init__(self, config: DeviceConfig, folder: Path) -> None:
        super().__init__(config, folder)
        self._one_tool_at_a_time = threading.Lock()
        self._physical_function = PhysicalFunction.of(config, folder)

    @abstractmethod
    def program(self, region: int, image: Image, contents: Contents, file: Path) -> None:
        """Runs the tool, and raises unless it shows success.

        `file` is an unpacked copy, alone in a temporary folder.
        """

    def read_identity(self, region: int) -> str | None:
        """Asks the card what the region holds. A driver needs this only if `reads_back` is true."""
        raise NotImplementedError

    @abstractmethod
    def find_problem(self, region: int) -> str | None:
        """Returns the region's problem, or None. A DeviceError that it raises counts as a problem too."""

    def clear(self, region: int) -> None:
        """Resets the hardware. `reset` calls it after forgetting the image and disabling virtual functions."""

    def power_cycle(self) -> str:
        """Returns a text that changes whenever the card may have lost power, and with it its image."""
        return read_attribute(host_path("/proc/sys/kernel/random/boot_id")) or ""

    def run(self, *words: str | Path, folder: Path | None = None, answer: str = "") -> ToolResult:
        """Runs a tool within the device's `load_timeout`, and never two at once. `answer` is the tool's input."""
        with self._one_tool_at_a_time:
            lock = self.folder / "tool.lock"
            return run_tool(words, self.config.load_timeout, folder=folder, answer=answer, lock=lock)

    def load(self, region: int, image: Image, file: Path | None) -> None:
        # The copy is not put in the device's folder, because some tools hand its path to a shell unquoted.
        prefix = f"refab-image-{zlib.crc32(bytes(self.folder)):08x}-{region}-"
        with self._changing(region), TemporaryDirectory(prefix=prefix) as scratch:
            contents, copy = self._unpack(image, file, Path(scratch))
            if self._physical_function:
                self._physical_function.disable_virtual_functions(even_foreign=bool(image.virtual_functions))
            self._remember(region, None)
            self.program(region, image, contents, copy)
            if not self.reads_back:
                self._remember(region, self.identity_of(image))
        for left_by_a_crash in Path(scratch).parent.glob(f"{prefix}*"):
            shutil.rmtree(left_by_a_crash, ignore_errors=True)
        if not self.holds(region, image):
            found = self.identity(region) or "nothing"
            raise DeviceError(f"the load of {image.name} reported success, but {self.config.name} holds {found}")
        if self._physical_function and image.virtual_functions:
            with self._changing(region):
                self._physical_function.enable_virtual_functions(image)

    def serves(self, region: int, image: Image) -> bool:
        if not self.holds(region, image):
            return False
        return self._physical_function.is_set_up_for(image) if self._physical_function else not image.virtual_functions

    def supports_virtual_functions(self) -> bool:
        return self._physical_function is not None

    def virtual_functions(self, region: int) -> list[VirtualFunction]:
        return self._physical_function.virtual_functions() if self._physical_function else []

    def expects_device_files(self) -> bool:
        return self.supports_virtual_functions()

    def identity(self, region: int) -> str | None:
        return self.read_identity(region) if self.reads_back else self.remembered(region)

    def identity_of(self, image: Image) -> str | None:
        return image.uuid if self.reads_back else image.file

    def health(self, region: int) -> str | None:
        try:
            return self.find_problem(region)
        except DeviceError as error:
            return str(error)

    def forget(self, region: int) -> None:
        with self._changing(region):
            self._remember(region, None)

    def reset(self, region: int) -> None:
        with self._changing(region):
            self._remember(region, None)  # The job may have loaded anything.
            if self._physical_function:
                self._physical_function.disable_virtual_functions()
            self.clear(region)

    def address(self, region: int, function: str | None = None, instance: int = 0) -> str:
        return self.card

    @property
    def card(self) -> str:
        """The device's address, as its tools take it."""
        return self.config.address or ""

    def remembered(self, region: int) -> str | None:
        """Returns the identity of the driver's own last load, unless the card may have lost power since."""
        identity, _, cycle = (read_attribute(self.folder / f"{region}.loaded") or "").partition("\n")
        return identity if cycle == f"during {self.power_cycle()}." else None

    def _remember(self, region: int, identity: str | None) -> None:
        # No atomic write is needed. A record that a crash cut short lacks its last line, and so reads as nothing.
        with (self.folder / f"{region}.loaded").open("w") as record:
            record.write(f"{identity}\nduring {self.power_cycle()}." if identity else "")
            record.flush()
            os.fsync(record)

    @contextmanager
    def _changing(self, region: int) -> Iterator[None]:
        """Checks that the region exists, and turns an OSError into a DeviceError."""
        if not 0 <= region < self.config.regions:
            raise DeviceError(f"there is no region {region} of {self.config.name}")
        try:
            yield
        except OSError as error:
            raise DeviceError(f"{self.config.name} cannot be changed: {error}") from error

    def _unpack(self, image: Image, file: Path | None, folder: Path) -> tuple[Contents, Path]:
        """Checks that the image fits this device, and writes an unpacked copy of its file into the folder."""
        if image.type != self.config.type and image.interface_uuid not in self.interface_uuids():
            raise _bad_image(image, f"fits type {image.type}, but {self.config.name} has type {self.config.type}")
        if image.virtual_functions and not self.supports_virtual_functions():
            raise DeviceError(f"image {image.name} has virtual functions, which need a PCI address and one region")
        # An image that came through the REST API has not been through `describe_image`, which checks this too.
        if image.virtual_functions and Counter(filter(None, image.virtual_functions)) != image.functions:
            raise _bad_image(image, "does not list one virtual function for each of its instances")
        if not (file and image.file):
            raise _bad_image(image, "has no file, so only the emulated driver can load it")
        verify_checksum(file, image)
        try:
            contents = read_contents(file)
        except BadInput as error:
            raise _bad_image(image, str(error)) from None
        if self.formats and contents.format not in self.formats:
            wanted = " or ".join(self.formats)
            raise _bad_image(image, f"has format {contents.format}, but the {self.config.driver} driver loads {wanted}")
        # Tools tell formats by suffix, and some hand the name to a shell or copy the file to a shared folder.
        copy = folder / f"refab-{image.file[:16]}.{'bin' if contents.format == 'raw' else contents.format}"
        with open_unpacked(file) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        return contents, copy


def _bad_image(image: Image, cause: str) -> DeviceError:
    return DeviceError(f"image {image.name} {cause}", blames_image=True)
