"""What is special to the driver of Alveo cards."""

import json
import shlex
from contextlib import nullcontext

import pytest

from refab_common.contracts.cluster import DeviceConfig, NodeConfig
from refab_devices.discovery import resolve_devices
from refab_devices.driver import DeviceError, merge_variables
from refab_devices.drivers import xrt
from support.hardware.cards import discovered_cards
from support.hardware.image_files import AFU, build_bit
from support.hardware.xclbin import (
    IMAGE_UUID,
    PLATFORM,
    U55C_INTERFACE,
    U55C_PLATFORM,
    U55C_SHELL,
    build_u55c_xclbin,
    build_xclbin,
)

XCLBIN = build_xclbin(["gzip:gzip_1"])


def test_a_job_on_two_cards_is_told_both(host, drive):
    configs = [host.add_xrt(f"0000:{bus}:00.1", tool="xbutil") for bus in ("17", "65", "b3")]
    drivers = [drive(config) for config in configs[1:]]
    assert merge_variables(driver.job_variables([0]) for driver in [*drivers, drivers[0]]) == {
        "XILINX_VISIBLE_DEVICES": "1,2",
        "REFAB_PCI_ADDRESSES": "0000:65:00.1,0000:b3:00.1",
    }
    assert drivers[0].device_files(0) == [host.root / "dev/dri/renderD129"]


def test_xrt_sees_a_load_by_someone_else_and_does_not_reset_under_a_client(host, drive, stored):
    driver = drive(host.add_xrt())
    driver.load(0, *stored(XCLBIN))
    assert (driver.identity(0), host.last_loaded) == (IMAGE_UUID, XCLBIN)
    host.write("sys/bus/pci/devices/0000:17:00.1/xclbinuuid", AFU)
    assert driver.identity(0) == AFU
    clients = host.write("sys/bus/pci/devices/0000:17:00.1/kdsstat", "outstanding execs:\t0\ncontexts:\t\t1\n")
    with pytest.raises(DeviceError, match="is in use"):
        driver.reset(0)
    clients.unlink()
    host.fail("silent")
    with pytest.raises(DeviceError, match=r"did not reset the card \(exit status 0\)"):
        driver.reset(0)


def test_xrt_health(host, drive):
    driver = drive(host.add_xrt())
    host.write("ill", "yes")
    assert driver.health(0) == "XRT says that the card hangs"
    host.answer("xrt-smi examine", json.dumps({"devices": [{"dynamic_regions": {"error_msg": "I/O error"}}]}))
    assert driver.health(0) == "XRT cannot query the card: I/O error"
    host.write("sys/bus/pci/devices/0000:17:00.1/ready", "0x0\n")
    assert driver.health(0) == "XRT says that the card is not ready"


@pytest.mark.parametrize(
    ("data", "cause"),
    [(build_xclbin([], uuid="0" * 32), "has no UUID"), (build_bit(), "has format bit")],
    ids=["zero", "bit"],
)
def test_xrt_blames_what_it_cannot_load_or_verify(host, drive, stored, data, cause):
    with pytest.raises(DeviceError, match=cause) as raised:
        drive(host.add_xrt()).load(0, *stored(data, type=PLATFORM))
    assert raised.value.blames_image


@pytest.mark.parametrize(
    ("card_type", "image_type", "fits"),
    [
        ("", None, True),
        (U55C_SHELL, None, True),
        ("", U55C_SHELL, True),
        (U55C_PLATFORM, None, True),
        ("team-a", "team-a", True),
        ("team-a", "team-b", False),
        ("team-a", None, False),
        ("", "team-a", False),
    ],
)
def test_a_u55c_takes_its_images_unless_it_has_a_type_of_its_own(host, drive, stored, card_type, image_type, fits):
    driver = drive(host.add_xrt(shell=U55C_SHELL), type=card_type)
    assert driver.interface_uuids() == ((U55C_INTERFACE,) if card_type in ("", U55C_SHELL) else ())
    image, file = stored(build_u55c_xclbin(["vadd:vadd_1"]), type=image_type)
    with nullcontext() if fits else pytest.raises(DeviceError, match="but card has type"):
        driver.load(0, image, file)
    assert driver.holds(0, image) == fits


def test_xrt_blames_an_image_for_einval_only_if_its_interface_differs(host, drive, stored):
    driver = drive(host.add_xrt(shell=U55C_SHELL), type="u55c")
    with pytest.raises(DeviceError, match=f"built for interface {'2' * 32}; the card has {U55C_INTERFACE}") as raised:
        driver.load(0, *stored(build_u55c_xclbin(["vadd:vadd_1"], interface="2" * 32), type="u55c"))
    assert raised.value.blames_image
    host.fail("invalid")
    with pytest.raises(DeviceError, match="err = -22") as raised:
        driver.load(0, *stored(build_u55c_xclbin(["vadd:vadd_1"]), type="u55c"))
    assert not raised.value.blames_image


def test_xrt_without_a_card_finds_none_although_it_then_knows_no_json(host, drive):
    host.install("xrt-smi")
    assert resolve_devices(NodeConfig(name="n", discover="xrt")) == ()
    driver = drive(DeviceConfig(name="card", driver="xrt", address="17:00.1", type=U55C_SHELL))
    assert driver.health(0).startswith("XRT finds no card at 0000:17:00.1")
    host.answer("xrt-smi examine", "ERROR: Unrecognized arguments:\n  -f", status=1)
    with pytest.raises(DeviceError, match="examine failed"):
        discovered_cards("xrt")


@pytest.mark.parametrize("tool", ["xrt-smi", "xbutil"])
def test_xrt_is_found_in_its_own_folder_when_it_is_not_on_the_path(host, drive, stored, tool):
    config = host.add_xrt(tool=tool)
    # The stand-in finds the fake host two levels above itself.
    script = f'#!/bin/sh\nexec {shlex.quote(str(host.root / "elsewhere" / tool))} "$@"\n'
    (host.root / "bin").rename(host.root / "elsewhere")
    (host.root / "elsewhere" / tool).unlink()
    host.link(f"elsewhere/{tool}", "elsewhere/.stand-in")
    host.write(f"opt/xilinx/xrt/bin/{tool}", script).chmod(0o755)
    driver = drive(config)
    driver.load(0, *stored(XCLBIN))
    assert driver.identity(0) == IMAGE_UUID


def test_xrt_reads_a_text_report_too():
    text = f"Xclbin UUID\n  {AFU}\n\nCompute Units\n    0       vadd:vadd_1   0x800000   0   (IDLE)\n"
    assert xrt.parse_report(text) == xrt.CardReport(AFU, {"vadd": 1})


def test_real_xrt_reports(samples):
    for file, values in samples("outputs/xbutil"):
        report = xrt.parse_report(file.read_text())
        assert (report.uuid, report.kernels) == (values.get("uuid"), values["kernels"])
