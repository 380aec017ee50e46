"""The real XRT tools on a machine without a card. Debian 13's package lacks the programs, so they come from 14."""

import json
import subprocess
from pathlib import Path

import pytest

from refab_common.contracts.cluster import DeviceConfig, NodeConfig
from refab_devices.discovery import resolve_devices
from refab_devices.driver import driver_class
from refab_devices.images import inspect_image
from support.hardware.xclbin import U55C_INTERFACE, U55C_PLATFORM, U55C_SHELL

pytestmark = pytest.mark.skipif(
    Path("/sys/bus/pci/drivers/xocl").exists(), reason="these tests need a machine without a card"
)


@pytest.fixture(scope="module")
def programs(debian_program):
    return {name: debian_program("libxrt-utils", "forky", name) for name in ("xrt-smi", "xclbinutil")}


@pytest.fixture
def xrt_smi(programs, install, monkeypatch):
    program = programs["xrt-smi"]
    monkeypatch.setenv("XILINX_XRT", program[-1].removesuffix("/bin/xrt-smi"))
    install("xrt-smi", program)


@pytest.mark.usefixtures("xrt_smi")
def test_a_worker_finds_no_card_and_carries_on():
    assert driver_class("xrt").versions()["xrt-smi"].startswith("2.")
    assert resolve_devices(NodeConfig(name="n", discover=["xrt"])) == ()


@pytest.mark.usefixtures("xrt_smi")
def test_a_listed_card_that_is_away_is_unhealthy(drive):
    driver = drive(DeviceConfig(name="card", driver="xrt", address="17:00.1", type=U55C_SHELL))
    assert driver.health(0).startswith("XRT finds no card at 0000:17:00.1")


def test_the_interface_is_read_from_a_file_that_xclbinutil_wrote(programs, tmp_path):
    partition = {
        "schema_version": {"major": "0x1", "minor": "0x0"},
        "logic_uuid": "97088961feaeda9152a21d9dfd63ccef",
        "interfaces": [{"interface_uuid": U55C_INTERFACE}],
    }
    (tmp_path / "partition.json").write_text(json.dumps({"partition_metadata": partition}))
    options = [
        "--add-section",
        "PARTITION_METADATA:JSON:partition.json",
        "--key-value",
        f"SYS:PlatformVBNV:{U55C_PLATFORM}",
    ]
    subprocess.run([*programs["xclbinutil"], *options, "-o", "a.xclbin"], cwd=tmp_path, check=True)
    file = tmp_path / "a.xclbin"
    data = file.read_bytes()
    assert data[336:352].hex() == U55C_INTERFACE
    file.write_bytes(data[:336] + bytes(16) + data[352:])  # Tools before 2023.1 leave the header's copy out.
    info = inspect_image(file)
    assert (info.type, info.interface_uuid) == (U55C_PLATFORM, U55C_INTERFACE)
