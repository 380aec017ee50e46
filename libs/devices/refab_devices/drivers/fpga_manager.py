"""Drives the fabric of a Zynq or Versal chip, through the kernel's fpga_manager and Xilinx's `fpgautil`.

The *fabric* is the FPGA part of such a chip. A *partial* bitstream reprograms only a part of it.
"""

import re
import shutil
from array import array
from pathlib import Path

from refab_common.contracts.base import UserModel
from refab_common.contracts.cluster import DEFAULT_LOAD_TIMEOUT, DeviceConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput
from refab_devices.driver import DeviceError, discovered
from refab_devices.formats.base import Contents
from refab_devices.formats.bit import read_header
from refab_devices.host import host_path, read_attribute
from refab_devices.tool_driver import ToolDriver
from refab_devices.tools import MissingTool

_MANAGER = "fpga0"  # fpgautil knows no other.


def _attribute(name: str) -> Path:
    return host_path(f"/sys/class/fpga_manager/{_MANAGER}/{name}")


class FpgaManagerDriver(ToolDriver):
    """The driver of the fabric behind `fpga0`. The kernel does not say what is loaded, so the driver remembers it."""

    class Options(UserModel):
        partial: bool = False
        """Whether raw files are partial. A .bit file says so itself."""

    formats = ("bit", "raw")
    discovers = True
    reads_back = False

    @classmethod
    def discover(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> list[DeviceConfig]:
        """Finds the manager only on Xilinx's kernel, whose `firmware` attribute a load needs. Its type is unknown."""
        return [discovered("fpga-manager", _MANAGER, "")] if _attribute("firmware").exists() else []

    @classmethod
    def versions(cls, timeout: float = DEFAULT_LOAD_TIMEOUT) -> dict[str, str]:
        if not shutil.which("fpgautil"):
            raise MissingTool("fpgautil is not installed, or not on the worker's PATH")
        return {"fpgautil": "unknown"}

    @classmethod
    def normal_address(cls, address: str) -> str:
        if address != _MANAGER:
            raise BadInput(f"fpgautil programs only {_MANAGER}, not {address!r}; use the command driver")
        return address

    def program(self, region: int, image: Image, contents: Contents, file: Path) -> None:
        partial = self.Options.model_validate(self.config.options).partial
        if contents.format == "bit":
            partial = contents.partial
            file = _as_bin(file)
        # The tool hands the file's name to a shell unquoted, so it gets no path. It finds -f's value by position.
        outcome = self.run("fpgautil", "-b", file.name, "-f", "Partial" if partial else "Full", folder=file.parent)
        # An older fpgautil writes to sysfs through a shell and ignores a failure. It then sees the `operating` state
        # of the earlier image and prints success, so the shell's complaint is the only sign.
        if complaint := re.search(r"(?m)^sh: .*fpga_manager/.*", outcome.stderr):
            raise DeviceError(f"fpgautil did not load {image.name} ({complaint[0]}); run the worker as root")
        state = read_attribute(_attribute("state"))
        if outcome.status or "manager successfully" not in outcome.output or state != "operating":
            status = read_attribute(_attribute("status")) or ""
            what = f"did not load {image.name}, and the manager's state is {state!r} {status}".strip()
            raise outcome.error(what, blames_image="incompatible image" in status)

    def identity(self, region: int) -> str | None:
        return self.remembered(region) if read_attribute(_attribute("state")) == "operating" else None

    def find_problem(self, region: int) -> str | None:
        state = read_attribute(_attribute("state"))
        if state is None:
            raise DeviceError(f"there is no FPGA manager {_MANAGER}; check the kernel and its device tree")
        # After a failed load the state keeps showing the error, and only another load can clear it.
        if state != "operating" and self.remembered(region):
            return f"the manager's state became {state!r} {read_attribute(_attribute('status')) or ''}".strip()
        return None


def _as_bin(bit: Path) -> Path:
    """Converts a .bit file to what the kernel takes: the payload alone, with the bytes of each word reversed."""
    with bit.open("rb") as file:
        length = read_header(file).payload_bytes
        words = array("I", file.read(length) + bytes(-length % 4))
    words.byteswap()
    bit.with_suffix(".bin").write_bytes(words)
    return bit.with_suffix(".bin")
