"""What is special to the driver of boards on a USB JTAG probe."""

import shutil

import pytest

from refab_devices.driver import DeviceError
from support.hardware.cards import ARTIX, discovered_cards
from support.hardware.image_files import build_bit


def test_probes_are_known_by_serial_number_or_else_by_port(host):
    host.add_probe("A1", 5)
    host.add_probe("same", 6, [("lattice", "ECP5", "LFE5U-25")])
    host.add_probe("same", 7, [("xilinx", "xcf", "xcf04s"), ("xilinx", "zynqmp", "xczu3cg/eg")])
    host.add_probe("console", 8, [])
    assert discovered_cards("openfpgaloader") == [
        ("openfpgaloader-A1", "A1", "xc7a35t"),
        ("openfpgaloader-1-6", "1-6", "lfe5u-25"),
        ("openfpgaloader-1-7", "1-7", "xczu3"),
    ]


@pytest.mark.parametrize(("chip", "suffix"), [(ARTIX, ".bin"), (("altera", "cyclone IV", "EP4CE22"), ".rbf")])
def test_a_raw_file_gets_the_suffix_that_means_sram(host, drive, stored, chip, suffix):
    drive(host.add_probe(chips=[chip]), type="board").load(0, *stored(b"raw", type="board"))
    assert host.calls[-1][1:-1] == ["-b", "arty", "--busdev-num", "1:5", "--index-chain", "0", "-m"]
    assert host.calls[-1][-1].endswith(suffix)


@pytest.mark.parametrize(
    "chips", [[], [("altera", "MAX 10", "10M08")], [("xilinx", "xc9500xl", "xc9572xl")], [ARTIX] * 2]
)
def test_a_board_is_not_loaded_unless_one_sram_chip_answers(host, drive, stored, chips):
    with pytest.raises(DeviceError, match=r"found no FPGA|has 2 FPGAs"):
        drive(host.add_probe(chips=chips), type="board").load(0, *stored(b"raw", type="board"))
    assert not any("-m" in call for call in host.calls)


@pytest.mark.parametrize(
    ("model", "twin"),
    [("09fb:6001", "09fb:6001"), ("09fb:6810", "09fb:6010"), ("1209:c0ca", "1209:c0ca"), ("0547:1002", "0547:1002")],
    ids=["usb-blaster", "usb-blasterII", "dirtyJtag", "anlogicCable"],
)
def test_a_probe_that_the_tool_cannot_tell_from_another_is_refused(host, drive, stored, caplog, model, twin):
    driver = drive(host.add_probe("A1", 5, model=model))
    host.add_probe("FTDI", 6)
    driver.load(0, *stored(build_bit()))
    host.add_probe("A2", 7, model=twin)
    calls = host.calls
    for change in (lambda: driver.load(0, *stored(build_bit())), lambda: driver.reset(0)):
        with pytest.raises(DeviceError, match=f"probes of model {model} on the USB ports 1-5 and 1-7") as raised:
            change()
        assert not raised.value.blames_image
    assert host.calls == calls
    assert "leave only one of them connected" in driver.health(0)
    assert [address for _, address, _ in discovered_cards("openfpgaloader")] == ["FTDI"]
    assert "The probe A2 is not used" in caplog.text


def test_the_done_signal_is_asked_for_when_the_tool_does_not_print_it(host, drive, stored):
    driver = drive(host.add_probe(chips=[("xilinx", "spartan3e", "xc3s500e")]))
    driver.load(0, *stored(build_bit(part="3s500evq100")))
    host.fail("silent")
    with pytest.raises(DeviceError, match="DONE signal is low"):
        driver.load(0, *stored(build_bit(part="3s500evq100")))


@pytest.mark.parametrize(("family", "model", "scripts"), [("zynq", "xc7z020", 1), ("zynqmp_cfgn", "xczu9eg", 0)])
def test_a_zynq_is_reset_without_the_flag_that_the_tool_refuses(host, drive, family, model, scripts):
    drive(host.add_probe(chips=[("xilinx", family, model)])).reset(0)
    assert sum(call[-1].endswith(".svf") for call in host.calls) == scripts


def test_a_board_that_was_unplugged_has_lost_its_image(host, drive, stored):
    driver = drive(host.add_probe())
    driver.load(0, *stored(build_bit()))
    assert driver.device_files(0) == [host.root / "dev/bus/usb/001/005"]
    shutil.rmtree(host.root / "sys/bus/usb")
    assert driver.health(0) == "the USB probe 210319A is not connected"
    host.add_probe(number=9)
    assert (driver.health(0), driver.identity(0), driver.job_variables([0])) == (
        None,
        None,
        {"REFAB_USB_DEVICES": "1:9"},
    )
