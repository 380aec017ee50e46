"""Boards on a USB JTAG probe, through `openFPGALoader`. Only SRAM is ever loaded."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field, model_validator

from refab_common.contracts.base import Name, UserModel
from refab_common.contracts.cluster import DEFAULT_LOAD_TIMEOUT, DeviceConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput
from refab_devices.driver import DeviceError, choose_address, discovered
from refab_devices.formats.base import Contents
from refab_devices.formats.bit import chip_of
from refab_devices.host import device_nodes, host_path, read_attribute
from refab_devices.tool_driver import ToolDriver
from refab_devices.tools import Outcome, run_tool, tool_version

_TOOL = "openFPGALoader"
_PROBE_ROW = re.compile(r"(?m)^(\d+) +(\d+) +0x\w{4}:0x\w{4} +(\S+)(.*)")
_CHIP = re.compile(r"index (\d+):\s+idcode \S+\s+manufacturer (.+)\s+family (.+)\s+model +(\S+)")
_CABLES = {"FTDI2232": "ft2232", "FTDI4232": "ft4232", "ft232H": "ft232"}
# The suffix decides what the tool does: given one that it does not know, it writes a Xilinx board's flash despite -m.
_SRAM_SUFFIXES = {"xilinx": ".bin", "lattice": ".bit", "altera": ".rbf", "gowin": ".fs", "anlogic": ".bit"}
_FLASH_ONLY_FAMILIES = re.compile(r"(?i)xcf|xc2c|xc9500|max")


@dataclass(frozen=True, slots=True)
class _Chip:
    maker: str
    type: str
    index: str


class _Options(UserModel):
    board: Name | None = None
    cable: Name | None = None
    index: Annotated[int, Field(ge=0)] | None = None
    """Of the FPGA in a JTAG chain that has several."""

    @model_validator(mode="after")
    def _says_how_to_connect(self) -> "_Options":
        if not (self.board or self.cable):
            raise BadInput(f"give `board` or `cable`, as `{_TOOL} --list-boards` or `--list-cables` names it")
        return self


def _usb_devices() -> dict[tuple[int, int], Path]:
    """By bus and device number."""
    found = {}
    for folder in host_path("/sys/bus/usb/devices").glob("*"):
        bus, number = read_attribute(folder / "busnum"), read_attribute(folder / "devnum")
        if bus and number:
            found[int(bus), int(number)] = folder
    return found


def _find_probe(address: str) -> tuple[str, Path]:
    """Its `bus:device` now, and its folder. An address is a serial number, or a USB port like 1-2.4."""
    found = [
        (f"{bus}:{number}", folder)
        for (bus, number), folder in _usb_devices().items()
        if address in (folder.name, read_attribute(folder / "serial"))
    ]
    if len(found) > 1:
        ports = " or ".join(sorted(folder.name for _, folder in found))
        raise DeviceError(f"several probes have the serial number {address}; give a port as `address`: {ports}")
    if not found:
        raise DeviceError(f"the USB probe {address} is not connected")
    return found[0]


def _scan(timeout: float) -> dict[str, str]:
    """Each probe's likely cable, by its address."""
    outcome = run_tool([_TOOL, "--scan-usb"], timeout)
    if outcome.status or "vid:pid" not in outcome.output:
        raise outcome.error("did not list the probes")
    devices, probes = _usb_devices(), {}
    serials = [read_attribute(folder / "serial") for folder in devices.values()]
    for bus, number, kind, names in _PROBE_ROW.findall(outcome.output):
        if folder := devices.get((int(bus), int(number))):
            serial = read_attribute(folder / "serial")
            cable = "digilent" if kind == "FTDI2232" and "Digilent" in names else _CABLES.get(kind, kind)
            probes[serial if serial and serials.count(serial) == 1 else folder.name] = cable
    return probes


def _connection(config: DeviceConfig) -> list[str]:
    options = _Options.model_validate(config.options)
    board, cable = ["-b", options.board] if options.board else [], ["-c", options.cable] if options.cable else []
    return [_TOOL, *board, *cable, "--busdev-num", _find_probe(config.address or "")[0]]


def _detect(config: DeviceConfig, run: Callable[[list[str]], Outcome]) -> _Chip:
    """This also keeps out boards on SPI or DFU, where the tool writes flash whatever it is told."""
    outcome = run([*_connection(config), "--detect"])
    wanted = _Options.model_validate(config.options).index
    chips = [
        _Chip(maker.lower(), (maker == "xilinx" and chip_of(model)) or model.lower(), index)
        for index, maker, family, model in _CHIP.findall(outcome.output)
        if maker.lower() in _SRAM_SUFFIXES and not _FLASH_ONLY_FAMILIES.match(family) and wanted in (None, int(index))
    ]
    if outcome.status or not chips:
        raise outcome.error("found no FPGA whose SRAM it can load over JTAG")
    if len(chips) > 1:
        raise DeviceError(f"the JTAG chain has {len(chips)} FPGAs; choose one with the option `index`")
    return chips[0]


class OpenFpgaLoaderDriver(ToolDriver):
    Options = _Options
    formats = ("bit", "raw")
    discovers = True
    reads_back = False

    @classmethod
    def discover(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> list[DeviceConfig]:
        boards = []
        for address, cable in _scan(timeout).items():
            with suppress(DeviceError, ValueError):  # The same chips serve as plain serial adapters.
                boards.append(cls._typed(discovered("openfpgaloader", address, "", cable=cable), timeout))
        return boards

    @classmethod
    def completed(cls, config: DeviceConfig) -> DeviceConfig:
        """Through the device's own board or cable, and leaving other probes alone."""
        if not config.address:
            config = config.model_copy(update={"address": choose_address(config, _scan(config.load_timeout))})
        return config if config.type else cls._typed(config, config.load_timeout)

    @staticmethod
    def _typed(config: DeviceConfig, timeout: float) -> DeviceConfig:
        return config.model_copy(update={"type": _detect(config, partial(run_tool, timeout=timeout)).type})

    @classmethod
    def versions(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> dict[str, str]:
        return tool_version([_TOOL, "-V"], timeout)

    def program(self, region: int, image: Image, contents: Contents, file: Path) -> None:
        chip = _detect(self.config, lambda words: self.run(*words))
        if contents.format != "bit":
            file = file.rename(file.with_suffix(_SRAM_SUFFIXES[chip.maker]))
        outcome = self.run(*_connection(self.config), "--index-chain", chip.index, "-m", file)
        done = re.search(r"(?m)^ir: .* done 1\s*$" if chip.maker == "xilinx" else r"(?i)\bdone\b", outcome.output)
        if outcome.status or not done:
            unfit = contents.type not in (None, chip.type)
            what = f"did not load {image.name}" + (f", made for {contents.type}, on {chip.type}" if unfit else "")
            raise outcome.error(what, blames_image=unfit)

    def power_cycle(self) -> str:
        """A board that was unplugged or switched off comes back under another device number."""
        with suppress(DeviceError):
            return f"{super().power_cycle()} {_find_probe(self.card)[0]}"
        return "unplugged"

    def find_problem(self, region: int) -> str | None:
        _find_probe(self.card)  # Scanning the chain would disturb a job that uses JTAG itself.
        return None

    def clear(self, region: int) -> None:
        """The FPGA drops its design, and starts as it does at power-on."""
        chip = _detect(self.config, lambda words: self.run(*words))
        outcome = self.run(*_connection(self.config), "--index-chain", chip.index, "--reset")
        if outcome.status:
            raise outcome.error("did not reset the board")

    def device_files(self, region: int) -> list[Path]:
        return device_nodes(_find_probe(self.card)[1])

    def job_variables(self, regions: list[int]) -> dict[str, str]:
        return {"REFAB_USB_DEVICES": _find_probe(self.card)[0]}
