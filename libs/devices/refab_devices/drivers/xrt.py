"""Drives AMD/Xilinx Alveo cards through `xrt-smi`, the tool of the Xilinx Runtime (XRT).

A card's *shell* is the fixed part of its design, into which images are loaded. XRT calls its name the VBNV, and a
card's PCI address the BDF. An image is an *xclbin* file, whose *kernels* are its functions and whose *compute units*
are their instances.
"""

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from refab_common.contracts.cluster import DEFAULT_LOAD_TIMEOUT, DeviceConfig
from refab_common.contracts.resources import Image
from refab_devices.driver import DeviceError, discovered
from refab_devices.formats.base import Contents
from refab_devices.formats.xclbin import normal_interface_uuid, shell_type
from refab_devices.host import device_nodes, loaded_uuid, normal_pci_address, pci_folder, read_attribute
from refab_devices.tool_driver import ToolDriver
from refab_devices.tools import CommandLine, ToolResult, log, run_tool, tool_version

_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True, slots=True)
class CardReport:
    """What XRT reports about the image that a card holds."""

    uuid: str | None
    """The UUID as XRT prints it, or None if the report has none, as in the releases of 2020."""
    kernels: dict[str, int]
    status: str = "UNKNOWN"


def parse_report(text: str) -> CardReport:
    """Parses the `dynamic-regions` report, which may be JSON or text."""
    if shown := re.search(r"(?m)^Xclbin UUID\s+(\S+)", text):
        return CardReport(shown[1], Counter(re.findall(r"(?m)^\s*\d+\s+(\w+):\w+\s", text)))
    try:
        device = json.loads(text)["devices"][0]
        regions = device.get("dynamic_regions", [device]) or [{"xclbin_uuid": "0" * 32}]
        if isinstance(regions, dict):
            raise DeviceError(f"XRT cannot query the card: {regions['error_msg']}")
        units = [unit["name"] for region in regions for unit in region.get("compute_units") or ()]
        uuid = regions[0].get("xclbin_uuid")
        kernels = Counter(name.partition(":")[0] for name in units)
        return CardReport(str(uuid) if uuid else None, kernels, str(device.get("device_status", "UNKNOWN")))
    except _UNREADABLE:
        raise DeviceError(f"XRT's report cannot be read: {text[:200]!r}") from None


def _tool() -> str:
    """Finds the tool. AMD's packages put it in a folder that only XRT's setup script adds to PATH."""
    names = ("xrt-smi", "xbutil")
    folder = Path(os.environ.get("XILINX_XRT") or "/opt/xilinx/xrt", "bin")
    candidates = [*names, *(str(folder / name) for name in names)]
    return next(filter(shutil.which, candidates), names[0])


def _examine(run: Callable[[CommandLine], ToolResult], *options: str) -> str | None:
    """Returns the report of `examine`, or None if XRT sees no card at all."""
    with TemporaryDirectory(prefix="refab-xrt-") as folder:
        file = Path(folder, "report.json")  # The tool writes JSON only to a file, and only to a new one.
        outcome = run([_tool(), "examine", *options, "-f", "JSON", "-o", file])
        report = read_attribute(file)
    if outcome.status and not report:  # A part of the report can fail, and the rest then says why.
        # From 2025.1 on, the tool takes its options from a card's driver, and without a card it knows no -f or -o.
        knows_no_json = "Unrecognized arguments" in outcome.output
        if knows_no_json and re.search(r"\b0 devices found", run([_tool(), "examine"]).stdout):
            return None
        raise outcome.error("examine failed")
    log.debug("%s", report or "(no JSON report)")
    return report or outcome.stdout


class XrtDriver(ToolDriver):
    """The driver of one Alveo card. It runs XRT's tool, and reads the shell's name and interfaces from sysfs."""

    formats = ("xclbin",)
    discovers = True
    normal_address = staticmethod(normal_pci_address)

    @classmethod
    def discover(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> list[DeviceConfig]:
        report = _examine(partial(run_tool, timeout=timeout))
        if report is None:
            return []
        try:
            cards = json.loads(report)["system"]["host"].get("devices") or ()
            # Ryzen NPUs are listed too, without a shell.
            return [
                discovered("xrt", normal_pci_address(card["bdf"]), shell_type(card["vbnv"]))
                for card in cards
                if card.get("vbnv") and not re.match(r"RyzenAI|NPU", card["vbnv"])
            ]
        except _UNREADABLE:
            raise DeviceError(f"XRT's list of cards cannot be read: {report[:200]!r}") from None

    @classmethod
    def versions(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> dict[str, str]:
        return tool_version([_tool(), "--version"], timeout)

    def program(self, region: int, image: Image, contents: Contents, file: Path) -> None:
        if not image.uuid:
            raise DeviceError(f"image {image.name} has no UUID, so a load cannot be verified", blames_image=True)
        outcome = self.run(_tool(), "program", "-d", self.card, "-u", file)
        if outcome.status or "program succeeded" not in outcome.output:
            what = f"did not load {image.name}"
            # XRT reports a wrong interface only as EINVAL, which has other causes too.
            offered = self._shell_interfaces()
            if offered and contents.interface_uuid not in (None, *offered):
                what += f", which was built for interface {contents.interface_uuid}; the card has {', '.join(offered)}"
                raise outcome.error(what, blames_image=True)
            blames_image = re.search(r"(?i)does not match shell|isn't signed", outcome.output)
            raise outcome.error(what, blames_image=bool(blames_image))

    def interface_uuids(self) -> tuple[str, ...]:
        """Returns the shell's interfaces.

        A card with a type of the operator's own has none, and matches by type alone.
        """
        shells = [shell_type(read_attribute(file) or "") for file in pci_folder(self.card).glob("rom*/VBNV")]
        return self._shell_interfaces() if self.config.type in shells else ()

    def read_identity(self, region: int) -> str | None:
        uuid = self._report().uuid
        if uuid is None:
            raise DeviceError("XRT's report has no xclbin UUID; install XRT 2021.1 or later")
        return loaded_uuid(uuid)

    def find_problem(self, region: int) -> str | None:
        if read_attribute(pci_folder(self.card) / "ready") in ("0", "0x0"):
            return "XRT says that the card is not ready"
        return "XRT says that the card hangs" if self._report().status == "HANG" else None

    def clear(self, region: int) -> None:
        # Unlike a load, a reset does not refuse a busy card: it kills the card's clients.
        if re.search(r"contexts?:\s*[1-9]", read_attribute(pci_folder(self.card) / "kdsstat") or ""):
            raise DeviceError(f"{self.config.name} is in use, so it was not reset; end the processes that use it")
        outcome = self.run(_tool(), "reset", "-d", self.card, answer="y\n")
        if outcome.status or "Successfully reset" not in outcome.output:
            raise outcome.error("did not reset the card")

    def device_files(self, region: int) -> list[Path]:
        return device_nodes(pci_folder(self.card))

    def job_variables(self, regions: list[int]) -> dict[str, str]:
        """Adds the card's index in PCI order, which Xilinx's container runtime reads.

        XRT itself reads no such variable.
        """
        cards = sorted(path.parent.name for path in pci_folder(self.card).parent.glob("*/xclbinuuid"))
        index = {"XILINX_VISIBLE_DEVICES": str(cards.index(self.card))} if self.card in cards else {}
        return {"REFAB_PCI_ADDRESSES": self.card, **index}

    def _report(self) -> CardReport:
        report = _examine(lambda words: self.run(*words), "-d", self.card, "-r", "dynamic-regions")
        if report is None:
            raise DeviceError(f"XRT finds no card at {self.card}; check that the xocl kernel driver is loaded")
        return parse_report(report)

    def _shell_interfaces(self) -> tuple[str, ...]:
        """Reads the shell's interfaces. Shells from before 2019.2 have none, and the kernel then refuses the read."""
        lines = (read_attribute(pci_folder(self.card) / "interface_uuids") or "").split()
        return tuple(dict.fromkeys(filter(None, map(normal_interface_uuid, lines))))
