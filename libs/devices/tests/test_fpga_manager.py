"""What is special to the driver of the kernel's FPGA manager."""

import pytest

from refab_devices.driver import DeviceError
from support.hardware.image_files import build_bit


@pytest.mark.parametrize(
    "complaint",
    [
        "sh: 1: cannot create {}: Permission denied",
        "sh: line 1: {}: Keine Berechtigung",
        "sh: can't create {}: Read-only file system",
    ],
    ids=["dash", "bash", "busybox"],
)
def test_an_old_fpgautil_without_root_is_not_believed(host, drive, stored, complaint):
    driver = drive(host.add_fpga_manager())
    driver.load(0, *stored(build_bit("first")))
    host.write("shell-error", complaint)
    host.fail("unprivileged")
    with pytest.raises(DeviceError, match="run the worker as root") as raised:
        driver.load(0, *stored(build_bit("second")))
    assert (driver.identity(0), raised.value.blames_image) == (None, False)


def test_the_fpga_manager_gets_a_swapped_payload_and_notices_a_later_error(host, drive, stored):
    driver = drive(host.add_fpga_manager())
    driver.load(0, *stored(build_bit("top;PARTIAL=TRUE", payload=bytes.fromhex("aa99556601020304"))))
    assert (host.calls[-1][-2:], host.last_loaded.hex()) == (["-f", "Partial"], "665599aa04030201")
    driver.load(0, *stored(b"as it is", type="xc7a35t"))
    assert (host.calls[-1][-2:], host.last_loaded) == (["-f", "Full"], b"as it is")
    host.write("sys/class/fpga_manager/fpga0/state", "write error\n")
    assert (driver.identity(0), driver.health(0)) == (None, "the manager's state became 'write error'")
