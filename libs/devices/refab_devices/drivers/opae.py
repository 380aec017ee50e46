"""Drives Intel/Altera cards through sysfs and `fpgaconf`. It never runs `fpgasupdate`, which can write flash.

OPAE is Intel's software for these cards. A card has a management engine (`fme` in sysfs) and *ports*, each of which
holds one image. `dfl` and `intel-fpga` are the newer and the older kernel driver.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from refab_common.contracts.cluster import DEFAULT_LOAD_TIMEOUT, DeviceConfig
from refab_common.contracts.resources import Image
from refab_devices.driver import DeviceError, discovered
from refab_devices.formats.base import Contents
from refab_devices.host import PCI_ADDRESS, host_path, loaded_uuid, normal_pci_address, read_attribute
from refab_devices.tool_driver import ToolDriver
from refab_devices.tools import tool_version

_LAYOUTS = (  # The class's entries, the prefix of a card's parts, and the interface id within its management engine.
    ("fpga_region/region*", "dfl", "dfl-fme-region.*/fpga_region/region*/compat_id"),
    ("fpga/intel-fpga-dev.*", "intel-fpga", "pr/interface_id"),
)
_UNREADABLE_IMAGE, _NO_CARD_FITS = 2, 4  # These are exit statuses of `fpgaconf`.
_ALL_ONES = "f" * 32


@dataclass(frozen=True, slots=True)
class _Card:
    """A card's folders in sysfs, and the id of the interface that its images must be built for."""

    engine: Path
    """The folder of its FPGA management engine."""
    port: Path
    """The folder of its first port, since `fpgaconf` programs no other."""
    interface: str


def _cards() -> dict[str, _Card]:
    """Returns the cards that have a programmable region, by PCI address."""
    cards = {}
    for entries, prefix, interface_file in _LAYOUTS:
        for entry in host_path("/sys/class").glob(entries):
            addresses = re.findall(PCI_ADDRESS, os.path.realpath(entry))
            ports = sorted(entry.glob(f"{prefix}-port.*"), key=lambda port: (len(port.name), port.name))
            for engine in entry.glob(f"{prefix}-fme.*"):
                interface = next(filter(None, map(read_attribute, engine.glob(interface_file))), None)
                if addresses and ports and interface:
                    cards[addresses[-1]] = _Card(engine, ports[0], interface)
    return dict(sorted(cards.items()))


def _selection(address: str) -> list[str]:
    """Returns the options that choose a card. They avoid -S, which means the CPU socket up to OPAE 2.0.1."""
    segment, bus, device, function = (f"0x{number}" for number in re.split("[:.]", address))
    words = ["-B", bus, "-D", device, "-F", function]
    if all(card.startswith("0000:") for card in _cards()):
        return words  # OPAE before 1.2 has no --segment, and here none is needed.
    return ["--segment", segment, *words]


class OpaeDriver(ToolDriver):
    """The driver of one Intel card's first port. It loads with `fpgaconf`, and reads everything else from sysfs."""

    formats = ("gbs",)
    discovers = True
    normal_address = staticmethod(normal_pci_address)

    def __init__(self, config: DeviceConfig, folder: Path) -> None:
        super().__init__(config, folder)
        card = _cards().get(self.card)
        self.reads_back = card is None or (card.port / "afu_id").exists()

    @classmethod
    def discover(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> list[DeviceConfig]:
        return [discovered("opae", address, loaded_uuid(card.interface) or "") for address, card in _cards().items()]

    @classmethod
    def versions(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> dict[str, str]:
        return tool_version(["fpgaconf", "--version"], timeout)

    def program(self, region: int, image: Image, contents: Contents, file: Path) -> None:
        interface = loaded_uuid(self._find_responding().interface)
        outcome = self.run("fpgaconf", *_selection(self.card), file)
        if outcome.status:
            has_other_interface = outcome.status == _NO_CARD_FITS and contents.type != interface
            blames_image = outcome.status == _UNREADABLE_IMAGE or has_other_interface
            raise outcome.error(f"did not load {image.name}", blames_image=blames_image)

    def read_identity(self, region: int) -> str | None:
        """Returns the id of the accelerator functional unit (AFU), which is Intel's name for a loaded image."""
        afu = read_attribute(self._find_responding().port / "afu_id")
        if afu is None:
            raise DeviceError(f"the port of {self.config.name} does not say what it holds; it may be disabled")
        return loaded_uuid(afu)

    def find_problem(self, region: int) -> str | None:
        errors = read_attribute(self._find_responding().port / "errors/errors")
        return f"the port reports the errors {errors}" if errors and errors.strip("0x") else None

    def clear(self, region: int) -> None:
        """Opens and closes the port, which makes the kernel reset it.

        O_EXCL fails while a program has the port open.
        """
        port = self._find().port
        os.close(os.open(host_path(f"/dev/{port.name}"), os.O_RDWR | os.O_EXCL))
        if (errors := read_attribute(port / "errors/errors")) and errors.strip("0x"):
            # Errors stay until their value is written back. The old driver has a file of its own for that.
            (port / "errors" / ("clear" if (port / "errors/clear").exists() else "errors")).write_text(errors)

    def device_files(self, region: int) -> list[Path]:
        card = self._find()
        return [host_path(f"/dev/{part.name}") for part in (card.engine, card.port)]

    def job_variables(self, regions: list[int]) -> dict[str, str]:
        return {"REFAB_PCI_ADDRESSES": self.card}

    def _find(self) -> _Card:
        if card := _cards().get(self.card):
            return card
        raise DeviceError(f"there is no OPAE card at {self.card}; check that its kernel driver is loaded")

    def _find_responding(self) -> _Card:
        card = self._find()
        if _ALL_ONES in (card.interface, read_attribute(card.port / "afu_id")):
            raise DeviceError(f"the card at {self.card} does not answer: its ids read as all ones")
        return card
