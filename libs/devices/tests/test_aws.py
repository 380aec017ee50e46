"""What is special to the driver of AWS's FPGA slots."""

import pytest

from refab_devices.driver import DeviceError
from refab_devices.drivers import aws
from refab_devices.tools import ToolResult
from support.hardware.cards import discovered_cards

AGFI = b"agfi-0123456789abcdef0\n"


def test_real_aws_outputs(samples):
    for file, values in samples("outputs/aws"):
        outcome = ToolResult("tool", 0, file.read_text(), "")
        assert list(aws.parse_slots(outcome).values()) == values["pci"]
        if "status" in values:
            slot = aws.parse_slot(outcome)
            assert (slot.image or "none", slot.status, slot.error, slot.shell, slot.type) == (
                *(values[key] for key in ("image", "status", "error", "shell")),
                "aws-f1",
            )


def test_aws_loads_a_bare_id_and_notices_a_later_power_violation(host, drive, stored):
    host.add_aws()
    driver = drive(host.add_aws("0x10162423"))
    assert discovered_cards("aws") == [("aws-0", "0", "aws-f1"), ("aws-1", "1", "aws-f2")]
    driver.load(0, *stored(AGFI, type="aws-f2"))
    assert ["fpga-load-local-image", "-S", "1", "-I", "agfi-0123456789abcdef0"] in host.calls
    assert driver.job_variables([0]) == {"REFAB_AWS_SLOTS": "1", "REFAB_PCI_ADDRESSES": "0000:00:11.0"}
    assert driver.device_files(0) == [host.root / "dev/xdma1_user"]
    host.write("ill", "yes")
    assert driver.identity(0) is None
    assert driver.health(0) == "the slot is load-failed, with the error afi-power-violation"
    driver.reset(0)
    assert driver.health(0) is None


@pytest.mark.parametrize("use", ["mapped", "open"])
def test_aws_leaves_a_slot_that_a_program_uses(host, drive, stored, use):
    driver = drive(host.add_aws())
    if use == "mapped":
        host.write("proc/77/maps", "7f00-7f01 rw-s 0 00:14 9 /sys/devices/pci0000:00/0000:00:10.0/resource0\n")
    else:
        host.link("proc/77/fd/3", "dev/xdma0_user")
    for change in (lambda: driver.reset(0), lambda: driver.load(0, *stored(AGFI, type="aws-f1"))):
        with pytest.raises(DeviceError, match="in use by process 77"):
            change()
    assert all(tool.startswith("fpga-describe") for tool, *_ in host.calls)


def run_mpd(host):
    """XRT's daemon as the kernel shows it, and the nodes that XRT's kernel driver makes for slot 0."""
    slot = "sys/bus/pci/devices/0000:00:10.0"
    host.write(f"{slot}/mailbox.u.0/xrt_user/mailbox.u128.0/uevent", "DEVNAME=xfpga/mailbox.u128.0\n")
    host.write(f"{slot}/drm/renderD128/uevent", "DEVNAME=dri/renderD128\n")
    host.link("proc/55/fd/4", "dev/xfpga/mailbox.u128.0")
    host.write("proc/55/maps", "7f00-7f01 r-xp 0 08:01 9 /opt/xilinx/xrt/lib/libaws_mpd_plugin.so\n")


def test_aws_loads_beside_xrts_daemon_but_not_beside_a_vitis_program(host, drive, stored):
    driver = drive(host.add_aws())
    run_mpd(host)
    driver.load(0, *stored(AGFI, type="aws-f1"))
    host.link("proc/77/fd/3", "dev/dri/renderD128")
    with pytest.raises(DeviceError, match="in use by process 77"):
        driver.load(0, *stored(AGFI, type="aws-f1"))


@pytest.mark.parametrize(
    ("shell", "options", "image"),
    [
        ("0x04261818", {}, "agfi-069ddd533a748059b"),
        ("0x10212415", {"xrt_image": "agfi-" + "1" * 17}, "agfi-" + "1" * 17),
        ("0x10212415", {}, None),
    ],
)
def test_aws_gives_a_cleared_slot_back_to_xrt(host, drive, stored, caplog, shell, options, image):
    driver = drive(host.add_aws(shell), options=options)
    driver.load(0, *stored(AGFI, type=driver.config.type))
    run_mpd(host)
    driver.reset(0)
    assert ["fpga-clear-local-image", "-S", "0"] in host.calls
    assert (driver.identity(0), driver.health(0)) == (image, None)
    assert ("XRT will not see slot 0" in caplog.text) == (image is None)
