"""Drives the slots of a Kria board's shell through AMD's dfx-mgr daemon. Each slot is a region.

DFX is AMD's name for reprogramming one part of an FPGA. The *shell* is the fixed design that has the slots, and PL is
the programmable logic. A *package* is a folder of firmware files that the daemon can load by name.
"""

import re
import threading
import zlib
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from refab_common.contracts.base import Model, Text, UserModel
from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.resources import Image
from refab_devices.driver import DeviceError
from refab_devices.formats.base import Contents
from refab_devices.formats.dfx_bundle import ACCEL_JSON, FORMAT, AccelJson, slot_files
from refab_devices.host import device_nodes, host_path, read_attribute, wait_until
from refab_devices.tool_driver import ToolDriver

CLIENT = "dfx-mgr-client"
RESCAN_SECONDS = 10.0
"""How long the daemon may take to notice new files. It watches its firmware folders in a thread of its own."""

_CHECKSUM_FILE = ".refab-sha256"
_SHOWN_OF_SHELL_NAME = 8  # From 2025.1, the listing cuts a long name short.
_SLOT_COUNTS = re.compile(r"\(\d+(?:\+\d+)+\)")


class _Options(UserModel):
    shell_folder: Text | None = None
    """The folder with the shell's shell.json. By default it is /lib/firmware/xilinx/TYPE."""


class _ShellJson(Model):
    shell_type: str
    num_pl_slots: int = 0


@dataclass(frozen=True, slots=True)
class _Package:
    """One row of the daemon's listing."""

    name: str
    columns: str
    """The text that has the package's type and its shell. Long values run together, so it is not split."""
    handles: dict[int, int]
    """For each slot that it is loaded in, the number by which the daemon unloads it."""


@dataclass(frozen=True, slots=True)
class _Listing:
    """The daemon's packages, and the flags with which this release of its client loads and unloads one."""

    packages: list[_Package]
    load_flag: str
    unload_flag: str


def _parse_listing(output: str) -> _Listing:
    """Reads `-listPackage -all`. After a column like (0+2+0), a row ends in one of these ways.

    Up to 2023: `0,1,`, with the name first in the row. A slot's handle is its number.
    2024: `0->1,1->0,`, which are pairs of slot and handle.
    2025: the same, and then the name.
    From 2026.1: `0,1  1,0  NAME`, which are the slots and their handles. -load and -remove then have other names.
    """
    has_handle_column = "accelType" in output
    packages = []
    for line in output.splitlines():
        columns, *rest = _SLOT_COUNTS.split(line, maxsplit=1)
        if not rest or "RPU" in columns.split():  # Firmware of the real-time cores has slots of its own.
            continue
        if has_handle_column:
            slots, handles, name = rest[0].split(maxsplit=2)
            pairs = list(zip(slots.split(","), handles.split(","), strict=True))
        else:
            pairs = re.findall(r"(\d+)(?:->(\d+))?,", rest[0])
            name = re.sub(r"^\s*(-1|[\d>,-]+,)", "", rest[0]).strip() or columns.split()[0]
        loaded = {int(slot): int(handle or slot) for slot, handle in pairs if slot != "-1"}
        packages.append(_Package(name.strip(), columns, loaded))
    if has_handle_column:
        return _Listing(packages, "-loadByName", "-unloadByHandle")
    return _Listing(packages, "-load", "-remove")


class DfxMgrDriver(ToolDriver):
    """The driver for a shell whose slots each take a partial bitstream of their own.

    The daemon cannot be told which slot to use: it takes the first free one that the package has a folder for. So the
    driver keeps one package for each region in the shell's folder, with only that slot's folder in it, and replaces
    the files there while the slot is empty. Older clients exit with 0 after a failure, so every step is checked
    against the daemon's listing.
    """

    Options = _Options
    formats = (FORMAT,)
    most_regions = 8  # The daemon takes ten packages for each shell.

    def __init__(self, config: DeviceConfig, folder: Path) -> None:
        super().__init__(config, folder)
        options = _Options.model_validate(config.options)
        self._shell = host_path(options.shell_folder or f"/lib/firmware/xilinx/{config.type}")
        self._changing_slots = threading.Lock()

    def program(self, region: int, image: Image, contents: Contents, file: Path) -> None:
        if region not in contents.slots:
            raise DeviceError(f"image {image.name} has no bitstream for slot {region}; build it for every slot")
        files = slot_files(file, region)
        with self._changing_slots:
            if problem := self.find_problem(region):
                raise DeviceError(problem)
            listing = self._list()
            self._unload(listing, region)
            self._install(region, files, image.file or "")
            outcome = self.run(CLIENT, listing.load_flag, self._package_name(region))
            if outcome.status or not self.holds(region, image):
                raise outcome.error(f"did not load {image.name} in slot {region}; see `journalctl -u dfx-mgr`")

    def read_identity(self, region: int) -> str | None:
        """Returns the image's checksum, or the name of a package that someone else loaded."""
        if not (package := self._occupant(self._list(), region)):
            return None
        if package.name != self._package_name(region):
            return package.name
        return read_attribute(self._slot_folder(region) / _CHECKSUM_FILE)

    def identity_of(self, image: Image) -> str | None:
        return image.file

    def find_problem(self, region: int) -> str | None:
        path = self._shell / "shell.json"
        try:
            shell = _ShellJson.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            return f"{path} is missing or unreadable; install the shell's firmware, or set the option `shell_folder`"
        if shell.shell_type != "PL_DFX":
            return f"the shell {self._shell.name} has no slots, since its shell_type is {shell.shell_type}, not PL_DFX"
        if region >= shell.num_pl_slots:
            return f"the shell {self._shell.name} has only {shell.num_pl_slots} slots; lower `regions`"
        for package in self._list().packages:
            if package.handles and not self._is_of_shell(package):
                return f"{package.name} is loaded, which is not for {self._shell.name}; run `xmutil unloadapp`"
        return None

    def clear(self, region: int) -> None:
        with self._changing_slots:
            self._unload(self._list(), region)

    def address(self, region: int, function: str | None = None, instance: int = 0) -> str:
        return str(region)

    def device_files(self, region: int) -> list[Path]:
        """Returns the UIO nodes of the devices that the slot's accel.json names."""
        try:
            description = AccelJson.model_validate_json(read_attribute(self._slot_folder(region) / ACCEL_JSON) or "")
        except ValidationError:  # Refab has not loaded this slot yet.
            return []
        names = {device.dev_name for device in description.accel_devices}
        folders = host_path("/sys/bus/platform/devices").glob("*/uio")
        return sorted(node for folder in folders if folder.parent.name in names for node in device_nodes(folder))

    def expects_device_files(self) -> bool:
        return True

    def job_variables(self, regions: list[int]) -> dict[str, str]:
        return {
            "REFAB_DFX_SLOTS": ",".join(map(str, regions)),
            "REFAB_DFX_FOLDERS": ",".join(str(self._slot_folder(region)) for region in regions),
        }

    def _package_name(self, region: int) -> str:
        """Returns a name that is unique among all shells, and short, since the daemon has room only for short paths."""
        return f"refab{region}_{zlib.crc32(self._shell.name.encode()):08x}"

    def _slot_folder(self, region: int) -> Path:
        name = self._package_name(region)
        return self._shell / name / f"{name}_slot{region}"

    def _list(self) -> _Listing:
        outcome = self.run(CLIENT, "-listPackage", "-all")
        if outcome.status or "#slots" not in outcome.stdout:
            raise outcome.error("did not list the packages; check that the dfx-mgr service runs")
        try:
            return _parse_listing(outcome.stdout)
        except (ValueError, IndexError):
            raise outcome.error("listed the packages in a form that Refab does not know") from None

    def _is_of_shell(self, package: _Package) -> bool:
        return self._shell.name[:_SHOWN_OF_SHELL_NAME] in package.columns and (self._shell / package.name).is_dir()

    def _occupant(self, listing: _Listing, region: int) -> _Package | None:
        return next((one for one in listing.packages if region in one.handles and self._is_of_shell(one)), None)

    def _unload(self, listing: _Listing, region: int) -> None:
        if package := self._occupant(listing, region):
            outcome = self.run(CLIENT, listing.unload_flag, str(package.handles[region]))
            # The daemon lists the slot as free even if it could not remove the overlay.
            if outcome.status or "(Ok)" not in outcome.stdout or self._occupant(self._list(), region):
                raise outcome.error(f"did not unload {package.name} from slot {region}")

    def _install(self, region: int, files: dict[str, bytes], checksum: str) -> None:
        """Replaces the files of the region's package, and waits until the daemon lists it with their type."""
        folder = self._slot_folder(region)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _CHECKSUM_FILE).unlink(missing_ok=True)
        for old in folder.iterdir():
            if old.name != ACCEL_JSON:  # The daemon reads that at any time, so it is only ever replaced.
                old.unlink()
        # Each file is renamed into place. Up to 2024.2, writing to an accel.json can crash a daemon that has run long.
        for name, content in (*files.items(), (_CHECKSUM_FILE, checksum.encode())):
            (folder / ".new").write_bytes(content)
            (folder / ".new").replace(folder / name)
        accel_type = AccelJson.model_validate_json(files[ACCEL_JSON]).accel_type

        def is_listed() -> bool:
            return any(one.name == folder.parent.name and accel_type in one.columns for one in self._list().packages)

        if not wait_until(is_listed, RESCAN_SECONDS, interval=0.1):
            raise DeviceError(
                f"dfx-mgr does not list {folder.parent}; check that `firmware_location` in its daemon.conf "
                "covers that folder, and that the shell has at most ten accelerators"
            )
