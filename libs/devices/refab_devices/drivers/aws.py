"""Drives the FPGA slots of AWS F1 and F2 instances through the `fpga-*` tools, which need root.

AWS calls an image an *AFI* (Amazon FPGA Image), and loads it by its global id, the *AGFI*. A card's *shell* is the
fixed part of its design, into which images are loaded. XRT is the Xilinx Runtime, which programs built with AMD's Vitis
tools use.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from refab_common.contracts.base import UserModel
from refab_common.contracts.cluster import DEFAULT_LOAD_TIMEOUT, DeviceConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput
from refab_devices.driver import DeviceError, discovered
from refab_devices.formats.base import Contents
from refab_devices.host import PCI_ADDRESS, device_nodes, pci_folder, read_attribute, users_of
from refab_devices.tool_driver import ToolDriver
from refab_devices.tools import ToolResult, log, run_tool, tool_version

_DESCRIBE = "fpga-describe-local-image"
_AFI_ROW = re.compile(r"(?m)^AFI +\d+ +(No AFI|\S+) +(\S+) +\d+ +(\S+) +-?\d+ +(0x[0-9a-f]{8})")
_DEVICE_ROW = re.compile(rf"(?m)^AFIDEVICE +(\d+) +\S+ +(\S+) +({PCI_ADDRESS})")
_REFUSED_IMAGE = ("invalid-afi-id", "cl-id-mismatch", "shell-version-not-supported")
_F2_DEVICE_ID = "0x9048"
# XRT's daemon `mpd`, which Vitis programs need, has this library loaded and keeps each slot's mailbox node open.
_MPD_PLUGIN = r"mpd_plugin\.so"
_MAILBOX = "mailbox.u"
_F1_XRT_IMAGE = "agfi-069ddd533a748059b"


@dataclass(frozen=True, slots=True)
class Slot:
    """One FPGA of an instance, as `fpga-describe-local-image` describes it."""

    image: str | None
    status: str
    error: str
    shell: str
    device_id: str
    pci: str

    @property
    def type(self) -> str:
        """The generation of the FPGA.

        A loaded image changes the device id, so the shell's version counts too. That is a date, 0xMMDDYY.., and F2's
        shells start in 2024.
        """
        return "aws-f2" if self.device_id == _F2_DEVICE_ID or self.shell[6:8] >= "23" else "aws-f1"


def parse_slot(outcome: ToolResult) -> Slot:
    afi = _AFI_ROW.search(outcome.stdout)
    device = _DEVICE_ROW.search(outcome.stdout)
    if not (afi and device):
        raise outcome.error("did not describe the slot")
    return Slot(afi[1] if afi[1].startswith("agfi-") else None, afi[2], afi[3], afi[4], device[2], device[3])


def parse_slots(outcome: ToolResult) -> dict[str, str]:
    """Returns each slot's PCI address, by the slot's number."""
    slots = {slot: pci for slot, _, pci in _DEVICE_ROW.findall(outcome.stdout)}
    if outcome.status or (outcome.output and not slots):
        raise outcome.error("did not list the slots")
    return slots


class AwsDriver(ToolDriver):
    """The driver of one slot. It changes a slot only while no program uses it, which AWS's tools do not check."""

    class Options(UserModel):
        xrt_image: Annotated[str, Field(pattern=r"^agfi-[0-9a-f]{17}$")] | None = None
        """The image that a cleared slot gets while XRT's `mpd` runs. On F1, the default is XRT's own."""

    formats = ("awsxclbin", "agfi")
    discovers = True
    _pci: str | None = None

    @classmethod
    def discover(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> list[DeviceConfig]:
        return [
            discovered("aws", slot, parse_slot(run_tool([_DESCRIBE, "-S", slot], timeout)).type)
            for slot in parse_slots(run_tool([f"{_DESCRIBE}-slots"], timeout))
        ]

    @classmethod
    def versions(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> dict[str, str]:
        return tool_version([_DESCRIBE, "--version"], timeout)

    @classmethod
    def normal_address(cls, address: str) -> str:
        if not re.fullmatch(r"[0-9]{1,3}", address):
            raise BadInput(f"{address!r} is not a slot; give its number, like 0")
        return str(int(address))

    def program(self, region: int, image: Image, contents: Contents, file: Path) -> None:
        assert contents.agfi
        self._refuse_if_busy()
        # Only the image's file has the AWS id, and `identity_of` needs that id when the file is not at hand.
        (self.folder / f"{image.file}.agfi").write_text(contents.agfi)
        outcome = self.run("fpga-load-local-image", "-S", self.card, "-I", contents.agfi)
        if outcome.status or "Error:" in outcome.output or "load-failed" in outcome.output:
            blames_image = any(error in outcome.output for error in (*_REFUSED_IMAGE, "afi-power-violation"))
            raise outcome.error(f"did not load {image.name}", blames_image=blames_image)

    def read_identity(self, region: int) -> str | None:
        slot = self._describe()
        return slot.image if slot.status == "loaded" else None

    def identity_of(self, image: Image) -> str | None:
        return read_attribute(self.folder / f"{image.file}.agfi")

    def find_problem(self, region: int) -> str | None:
        slot = self._describe()
        if slot.error in ("ok", "busy", *_REFUSED_IMAGE):  # The slot still shows its last refusal, but it works.
            return None
        return f"the slot is {slot.status}, with the error {slot.error}"

    def clear(self, region: int) -> None:
        self._refuse_if_busy()
        outcome = self.run("fpga-clear-local-image", "-S", self.card)
        if outcome.status or (slot := self._describe()).status != "cleared":
            raise outcome.error("did not clear the slot")
        if users_of(_MPD_PLUGIN):
            self._return_to_xrt(slot)

    def device_files(self, region: int) -> list[Path]:
        return device_nodes(pci_folder(self._pci or self._describe().pci))

    def job_variables(self, regions: list[int]) -> dict[str, str]:
        return {"REFAB_AWS_SLOTS": self.card, "REFAB_PCI_ADDRESSES": self._pci or self._describe().pci}

    def _describe(self) -> Slot:
        slot = parse_slot(self.run(_DESCRIBE, "-S", self.card))
        self._pci = slot.pci
        return slot

    def _return_to_xrt(self, slot: Slot) -> None:
        """Loads a default image, because XRT does not see a cleared slot until it holds a Vitis image again.

        AWS advises restarting `mpd`, which loads a default image. But it does so in the background and for all slots,
        where it could replace what a worker has just loaded. So the driver loads that image itself, on this slot alone.
        """
        agfi = self.Options.model_validate(self.config.options).xrt_image
        if not agfi and slot.type == "aws-f1":
            agfi = _F1_XRT_IMAGE
        cause = "the device has no option `xrt_image`"
        if agfi:
            outcome = self.run("fpga-load-local-image", "-S", self.card, "-I", agfi)
            if self.read_identity(0) == agfi:
                return
            cause = str(outcome.error(f"did not load {agfi}"))
        log.warning("XRT will not see slot %s until its next load, because %s", self.card, cause)

    def _refuse_if_busy(self) -> None:
        """Raises if the slot is loading or a program uses it, since the tools would reprogram it regardless."""
        slot = self._describe()
        if slot.status == "busy":
            raise DeviceError(f"slot {self.card} is busy with an earlier load; try again")
        nodes = (f"{re.escape(str(node))}$" for node in self.device_files(0) if not node.name.startswith(_MAILBOX))
        if users := users_of("|".join((f"{re.escape(slot.pci)}/resource", *nodes))):
            raise DeviceError(f"slot {self.card} is in use by process {users[0]}; end it first")
