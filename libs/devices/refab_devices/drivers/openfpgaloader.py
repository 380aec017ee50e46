"""Drives boards on a USB JTAG probe through `openFPGALoader`. It loads only SRAM, and never flash.

A *probe* is the USB adapter, which the tool calls a *cable*, and a JTAG *chain* is the chips behind it. SVF is a text
format for JTAG commands, and a chip raises its DONE signal once it has accepted a bitstream.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from pydantic import Field, model_validator

from refab_common.contracts.base import Name, UserModel
from refab_common.contracts.cluster import DEFAULT_LOAD_TIMEOUT, DeviceConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput
from refab_devices.driver import DeviceError, choose_address, discovered
from refab_devices.formats.base import Contents
from refab_devices.formats.bit import chip_of
from refab_devices.host import device_nodes, read_attribute
from refab_devices.tool_driver import ToolDriver
from refab_devices.tools import CommandLine, ToolResult, log, run_tool, tool_version
from refab_devices.usb import find_probe, model_of, usb_devices

_TOOL = "openFPGALoader"
_PROBE_ROW = re.compile(r"(?m)^(\d+) +(\d+) +0x\w{4}:0x\w{4} +(\S+)(.*)")
_CHIP = re.compile(r"index (\d+):\s+idcode \S+\s+manufacturer (.+)\s+family (.+)\s+model +(\S+)")
_CABLES = {"FTDI2232": "ft2232", "FTDI4232": "ft4232", "ft232H": "ft232"}
# The suffix decides what the tool does: given one that it does not know, it writes a Xilinx board's flash despite -m.
_SRAM_SUFFIXES = {"xilinx": ".bin", "lattice": ".bit", "altera": ".rbf", "gowin": ".fs", "anlogic": ".bit"}
_FLASH_ONLY_FAMILIES = re.compile(r"(?i)xcf|xc2c|xc9500|max")
# The tool honours --busdev-num only for probes with an FTDI chip (sold also by Olimex and Numato) or a CH347.
_SELECTABLE_MODELS = ("0403:", "15ba:", "2a19:", "1a86:55dd")

# These are SVF scripts, which every version of the tool plays, failing if the chip's answer differs from TDO.
# A Xilinx chip answers a new instruction with its status: 01 in the lowest bits, and the DONE signal in bit 5.
# Shifting 32 ones selects BYPASS, which changes nothing, whatever the length of the instruction register.
_EXPECT_DONE = "SIR 32 TDI (ffffffff) TDO (00000021) MASK (00000023);\n"
_EXPECT_BLANK = "SIR 32 TDI (ffffffff) TDO (00000001) MASK (00000023);\n"
# The tool refuses --reset for these families, so a script sends the JPROGRAM instruction and waits for the erase.
# A Spartan-3 may then start again from its flash, so it need not stay blank.
_ERASE = "SIR 6 TDI (0b);\nRUNTEST 120000 TCK;\n"
_RESET_SCRIPTS = {
    "spartan3": _ERASE + "SIR 6 TDI (3f);\n",
    "spartan3e": _ERASE + "SIR 6 TDI (3f);\n",
    "zynq": _ERASE + _EXPECT_BLANK,
    "zynqmp": "SIR 12 TDI (fcb);\nRUNTEST 120000 TCK;\n" + _EXPECT_BLANK,
}


class _AmbiguousProbe(DeviceError):
    """The tool might open another probe than the one that is meant."""


@dataclass(frozen=True, slots=True)
class _Chip:
    """An FPGA in a JTAG chain, as `--detect` describes it."""

    maker: str
    family: str
    type: str
    index: str


class _Options(UserModel):
    board: Name | None = None
    cable: Name | None = None
    index: Annotated[int, Field(ge=0)] | None = None
    """The position of the FPGA in a JTAG chain that has several."""

    @model_validator(mode="after")
    def _says_how_to_connect(self) -> "_Options":
        if not (self.board or self.cable):
            raise BadInput(f"give `board` or `cable`, as `{_TOOL} --list-boards` or `--list-cables` names it")
        return self


def _was_sent(chip: _Chip, load: ToolResult) -> bool:
    """Says whether the tool sent the file.

    It exits with 0 for a Xilinx file that it cannot read, so that is no proof.
    """
    return bool(re.search(r"(?m)^Done\s*$" if chip.maker == "xilinx" else r"(?i)\bdone\b", load.output))


def _scan(timeout: float) -> dict[str, str]:
    """Returns the likely cable of each probe, by the probe's address."""
    outcome = run_tool([_TOOL, "--scan-usb"], timeout)
    if outcome.status or "vid:pid" not in outcome.output:
        raise outcome.error("did not list the probes")
    devices = usb_devices()
    probes = {}
    serials = [read_attribute(folder / "serial") for folder in devices.values()]
    for bus, number, kind, names in _PROBE_ROW.findall(outcome.output):
        if folder := devices.get((int(bus), int(number))):
            serial = read_attribute(folder / "serial")
            cable = "digilent" if kind == "FTDI2232" and "Digilent" in names else _CABLES.get(kind, kind)
            probes[serial if serial and serials.count(serial) == 1 else folder.name] = cable
    return probes


def _select_probe(address: str) -> str:
    """Returns the value for --busdev-num. It raises if the tool would ignore that and might open another probe."""
    number, folder = find_probe(address)
    model = model_of(folder)
    ports = sorted(other.name for other in usb_devices().values() if model_of(other) == model)
    if len(ports) > 1 and not model.startswith(_SELECTABLE_MODELS):
        raise _AmbiguousProbe(
            f"{_TOOL} cannot choose between the probes of model {model} on the USB ports {' and '.join(ports)}, "
            "and might program the wrong board; leave only one of them connected"
        )
    return number


def _connection(config: DeviceConfig) -> list[str]:
    options = _Options.model_validate(config.options)
    board = ["-b", options.board] if options.board else []
    cable = ["-c", options.cable] if options.cable else []
    return [_TOOL, *board, *cable, "--busdev-num", _select_probe(config.address or "")]


def _detect(config: DeviceConfig, run: Callable[[CommandLine], ToolResult]) -> _Chip:
    """Returns the board's FPGA.

    This also refuses boards on SPI or DFU, where the tool writes flash whatever it is told.
    """
    outcome = run([*_connection(config), "--detect"])
    wanted = _Options.model_validate(config.options).index
    chips = [
        _Chip(maker.lower(), family, (maker == "xilinx" and chip_of(model)) or model.lower(), index)
        for index, maker, family, model in _CHIP.findall(outcome.output)
        if maker.lower() in _SRAM_SUFFIXES and not _FLASH_ONLY_FAMILIES.match(family) and wanted in (None, int(index))
    ]
    if outcome.status or not chips:
        raise outcome.error("found no FPGA whose SRAM it can load over JTAG")
    if len(chips) > 1:
        raise DeviceError(f"the JTAG chain has {len(chips)} FPGAs; choose one with the option `index`")
    return chips[0]


class OpenFpgaLoaderDriver(ToolDriver):
    """The driver of one FPGA behind a USB JTAG probe. JTAG does not say what is loaded, so the driver remembers it."""

    Options = _Options
    formats = ("bit", "raw")
    discovers = True
    reads_back = False

    @classmethod
    def discover(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> list[DeviceConfig]:
        boards = []
        for address, cable in _scan(timeout).items():
            try:
                boards.append(cls._with_type(discovered("openfpgaloader", address, "", cable=cable), timeout))
            except _AmbiguousProbe as error:
                log.warning("The probe %s is not used: %s", address, error)
            except (DeviceError, ValueError):
                continue  # The same chips serve as plain serial adapters.
        return boards

    @classmethod
    def completed(cls, config: DeviceConfig) -> DeviceConfig:
        """Detects the chip through the device's own board or cable, and does not touch other probes."""
        if not config.address:
            config = config.model_copy(update={"address": choose_address(config, _scan(config.load_timeout))})
        return config if config.type else cls._with_type(config, config.load_timeout)

    @staticmethod
    def _with_type(config: DeviceConfig, timeout: float) -> DeviceConfig:
        return config.model_copy(update={"type": _detect(config, partial(run_tool, timeout=timeout)).type})

    @classmethod
    def versions(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> dict[str, str]:
        return tool_version([_TOOL, "-V"], timeout)

    def program(self, region: int, image: Image, contents: Contents, file: Path) -> None:
        chip = self._chip()
        if contents.format != "bit":
            file = file.rename(file.with_suffix(_SRAM_SUFFIXES[chip.maker]))
        outcome = self._run_on(chip, "-m", file)
        blames_image = contents.type not in (None, chip.type)
        what = f"did not load {image.name}" + (f", made for {contents.type}, on {chip.type}" if blames_image else "")
        if outcome.status or not _was_sent(chip, outcome):
            raise outcome.error(what, blames_image=blames_image)
        if chip.maker == "xilinx" and not self._is_done(outcome):
            message = f"{_TOOL} {what}: it sent the file, but the chip's DONE signal is low"
            raise DeviceError(message, blames_image=blames_image)

    def power_cycle(self) -> str:
        """Includes the probe's device number, which changes when a board is unplugged or switched off."""
        with suppress(DeviceError):
            return f"{super().power_cycle()} {find_probe(self.card)[0]}"
        return "unplugged"

    def find_problem(self, region: int) -> str | None:
        _select_probe(self.card)  # Scanning the chain would disturb a job that uses JTAG itself.
        return None

    def clear(self, region: int) -> None:
        """Erases the design. A Zynq's fabric then stays blank, and other chips start as they do at power-on."""
        chip = self._chip()
        if chip.family == "zynqmp_cfgn":
            return  # Its fabric joins the JTAG chain with the first load, so there has been none since power-on.
        script = _RESET_SCRIPTS.get(chip.family)
        outcome = self._play(chip, script) if script else self._run_on(chip, "--reset")
        if outcome.status:
            raise outcome.error("did not reset the board")

    def device_files(self, region: int) -> list[Path]:
        return device_nodes(find_probe(self.card)[1])

    def job_variables(self, regions: list[int]) -> dict[str, str]:
        return {"REFAB_USB_DEVICES": find_probe(self.card)[0]}

    def _chip(self) -> _Chip:
        return _detect(self.config, lambda words: self.run(*words))

    def _run_on(self, chip: _Chip, *words: str | Path) -> ToolResult:
        return self.run(*_connection(self.config), "--index-chain", chip.index, *words)

    def _play(self, chip: _Chip, script: str) -> ToolResult:
        with TemporaryDirectory(prefix="refab-jtag-") as folder:
            file = Path(folder, "script.svf")
            file.write_text(script)
            return self._run_on(chip, file)

    def _is_done(self, load: ToolResult) -> bool:
        """Says whether a Xilinx chip accepted the file.

        The tool prints this only from 0.13 on, and never for Spartan-3.
        """
        if shown := re.search(r"(?m)^ir: .* done ([01])\s*$", load.output):
            return shown[1] == "1"
        check = self._play(self._chip(), _EXPECT_DONE)  # The first load changes the chain of a Zynq UltraScale+.
        if "isn't the one expected" in check.output:
            return False
        if check.status or "end of SVF file" not in check.output:
            raise check.error("could not read the chip's DONE signal after the load")
        return True
