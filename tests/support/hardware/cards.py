"""A fake host: sysfs trees, and a PATH that has only stand-ins for the vendors' tools."""

import ast
import gzip
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from refab_common.contracts.cluster import DeviceConfig, ImageConfig
from refab_devices.discovery import resolve_device
from refab_devices.driver import driver_class, open_driver
from refab_devices.images import describe_image
from support.hardware.image_files import INTERFACE
from support.hardware.xclbin import PLATFORM, U55C_INTERFACE, U55C_SHELL

_AWS_TOOLS = [f"fpga-{verb}-local-image" for verb in ("describe", "load", "clear")]
_FORBIDDEN = {"--force", "--base", "--write-flash", "--external-flash", "--bulk-erase", "--unprotect-flash", "-y", "-A"}
ARTIX = ("xilinx", "artix a7 35t", "xc7a35")
BOARD_COMMANDS = {
    "load": ["boardctl", "load", "{region}", "{file}", "{sha256}"],
    **{action: ["boardctl", action, "{region}"] for action in ("identify", "health", "reset")},
}


class FakeHost:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._xrt, self._slots, self._answers = {}, {}, {}
        self.write("proc/sys/kernel/random/boot_id", "first boot\n")
        source = Path(__file__).with_name("stand_in_tool.py").read_text()
        self.write("bin/.stand-in", f"#!{Path(sys.executable).resolve()} -IS\n{source}").chmod(0o755)

    def write(self, path: str, text: str = "") -> Path:
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)
        return self.root / path

    def link(self, path: str, target: str) -> None:
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(self.root / target)

    def install(self, *tools: str) -> None:
        for tool in tools:
            if not (self.root / "bin" / tool).exists():
                self.link(f"bin/{tool}", "bin/.stand-in")

    def fail(self, fault: str) -> None:
        """From now on: `silent` (exit 0, nothing loaded), `busy`, `hang`, `stranger`, `garbage`, `unfit`, or none."""
        self.write("fault", fault)

    def answer(self, words: str, text: str, status: int = 0) -> None:
        """For every call that starts with these words."""
        self.install(words.split()[0])
        self._answers[words] = (status, text)
        self.write("draft", ascii(self._answers)).replace(self.root / "answers")  # A tool may be reading it.

    @property
    def calls(self) -> list[list[str]]:
        log = self.root / "calls"
        return [ast.literal_eval(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    @property
    def last_loaded(self) -> bytes:
        return (self.root / "last-loaded").read_bytes()

    def assert_nothing_was_forced_or_flashed(self) -> None:
        assert not (self.root / "flash-written").exists()
        for tool, *words in self.calls:
            assert not _FORBIDDEN.intersection(words), [tool, *words]
            assert not (tool == "openFPGALoader" and "-f" in words)
            assert tool not in ("fpgasupdate", "xbmgmt")

    def add_xrt(self, address: str = "0000:17:00.1", tool: str = "xrt-smi", shell: str = PLATFORM) -> DeviceConfig:
        self.install(tool, "xbmgmt")
        folder, node = f"sys/bus/pci/devices/{address}", f"renderD{128 + len(self._xrt)}"
        self.write(f"{folder}/xclbinuuid", "00000000-0000-0000-0000-000000000000")
        self.write(f"{folder}/ready", "0x1\n")
        self.write(f"{folder}/drm/{node}/uevent", f"MAJOR=226\nDEVNAME=dri/{node}\n")
        self.write(f"{folder}/rom.u.0/VBNV", f"{shell}\n")
        if shell == U55C_SHELL:
            self.write(f"{folder}/interface_uuids", f"{U55C_INTERFACE}\n" * 2)  # A real one lists it twice.
        self._xrt[address] = shell
        self.write("xrt-cards", ascii(self._xrt))
        return DeviceConfig(name="card", driver="xrt", address=address)

    def add_opae(
        self, old_layout: bool = False, has_afu_id: bool = True, address: str = "0000:3b:00.0"
    ) -> DeviceConfig:
        self.install("fpgaconf", "fpgasupdate")
        entry, prefix = ("fpga/intel-fpga-dev.0", "intel-fpga") if old_layout else ("fpga_region/region0", "dfl")
        card = f"sys/devices/pci0000:3a/0000:3a:00.0/{address}/{entry}"
        interface = "pr/interface_id" if old_layout else "dfl-fme-region.0/fpga_region/region1/compat_id"
        self.write(f"{card}/{prefix}-fme.0/{interface}", INTERFACE.replace("-", "") + "\n")
        self.link(f"sys/class/{entry}", card)
        self.port = f"{card}/{prefix}-port.0"
        self.write(f"{self.port}/errors/errors", "0x0\n")
        if has_afu_id:
            self.write(f"{self.port}/afu_id", "0" * 32 + "\n")
        for part in ("fme", "port"):
            self.write(f"dev/{prefix}-{part}.0")
        self.write(f"opae-{address}", ascii([str(self.root / self.port / "afu_id"), INTERFACE]))
        return DeviceConfig(name="card", driver="opae")

    def add_aws(self, shell: str = "0x04261818") -> DeviceConfig:
        self.install(*_AWS_TOOLS, "fpga-describe-local-image-slots")
        slot = str(len(self._slots))
        self._slots[slot] = shell
        self.write("aws-slots", ascii(self._slots))
        self.write(f"sys/bus/pci/devices/0000:00:1{slot}.0/xdma/user/uevent", f"DEVNAME=xdma{slot}_user\n")
        return DeviceConfig(name="card", driver="aws", address=slot)

    def add_fpga_manager(self) -> DeviceConfig:
        self.install("fpgautil")
        for name, text in {"state": "unknown\n", "status": "", "firmware": "", "flags": "0\n"}.items():
            self.write(f"sys/class/fpga_manager/fpga0/{name}", text)
        return DeviceConfig(name="card", driver="fpga-manager", type="xc7a35t")

    def add_probe(
        self, serial: str = "210319A", number: int = 5, chips=(ARTIX,), model: str = "0403:6010"
    ) -> DeviceConfig:
        self.install("openFPGALoader")
        facts = {"busnum": "1", "devnum": str(number), "serial": serial, "uevent": f"DEVNAME=bus/usb/001/{number:03}"}
        facts["idVendor"], facts["idProduct"] = model.split(":")
        for name, text in facts.items():
            self.write(f"sys/bus/usb/devices/1-{number}/{name}", text + "\n")
        with (self.root / "probes").open("a") as probes:
            probes.write(f"001 {number:03}    0x0403:0x6010 FTDI2232   Digilent     {serial} Digilent USB Device\n")
        chain = [
            f"index {index}:\n\tidcode 0x1\n\tmanufacturer {maker}\n\tfamily {family}\n\tmodel  {model}\n\tirlength 6\n"
            for index, (maker, family, model) in enumerate(chips)
        ]
        self.write(f"chain-1:{number}", "".join(chain))
        return DeviceConfig(name="card", driver="openfpgaloader", options={"board": "arty"})

    def add_board(self, **options: object) -> DeviceConfig:
        self.install("boardctl")
        return DeviceConfig(name="card", driver="command", type="xc7a35t", options=options or BOARD_COMMANDS)


@pytest.fixture
def host(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[FakeHost]:
    host = FakeHost(tmp_path / "a host's $root")
    monkeypatch.setenv("REFAB_HOST_ROOT", str(host.root))
    monkeypatch.setenv("PATH", str(host.root / "bin"))
    monkeypatch.setenv("XILINX_XRT", str(host.root / "opt/xilinx/xrt"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield host
    host.assert_nothing_was_forced_or_flashed()


@pytest.fixture
def stored(tmp_path):
    """An image and its file, as a worker has it: named by its checksum, and here also gzipped."""

    def store(data, name="design", type=None):
        packed = gzip.compress(data, mtime=0)
        file = tmp_path / hashlib.sha256(packed).hexdigest()
        file.write_bytes(packed)
        return describe_image(ImageConfig(name=name, type=type, file=file), need_functions=False), file

    return store


@pytest.fixture
def drive(tmp_path):
    """A second call for one device is its worker starting again."""
    drivers = []

    def open_device(config, **changes):
        config = resolve_device(config.model_copy(update=changes))
        drivers.append(open_driver(config, tmp_path / "devices" / config.name))
        return drivers[-1]

    yield open_device
    for driver in drivers:
        driver.close()


def discovered_cards(driver):
    """The name, address and type of each card that a driver discovers."""
    return [(card.name, card.address, card.type) for card in driver_class(driver).discover()]
