"""What is special to each driver of real hardware."""

import json
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from types import SimpleNamespace
from uuid import UUID

import psutil
import pytest

from refab_common.contracts.cluster import DeviceConfig, NodeConfig
from refab_common.errors import BadInput
from refab_devices import tool_lock
from refab_devices.discovery import resolve_devices
from refab_devices.driver import DeviceError, driver_class, merge_variables
from refab_devices.drivers import aws, xrt
from refab_devices.tools import Outcome
from support.cards import ARTIX, BOARD_COMMANDS
from support.image_files import AFU, INTERFACE, build_bit, build_gbs
from support.waiting import wait_until
from support.xclbin import IMAGE_UUID, PLATFORM, build_xclbin

XCLBIN = build_xclbin(["gzip:gzip_1"])
AGFI = b"agfi-0123456789abcdef0\n"


def found(driver):
    return [(card.name, card.address, card.type) for card in driver_class(driver).discover()]


def test_cards_are_discovered_only_when_asked_and_listed_ones_keep_their_settings(host):
    host.add_xrt("0000:17:00.1")
    host.add_xrt("0000:b3:00.1")
    host.add_opae()
    assert (resolve_devices(NodeConfig(name="n")), host.calls) == ((), [])
    mine = DeviceConfig(name="mine", driver="xrt", address="B3:00.1", load_timeout="1m")
    assert resolve_devices(NodeConfig(name="n", devices=[mine], discover="xrt")) == (
        mine.model_copy(update={"address": "0000:b3:00.1", "type": PLATFORM}),
        DeviceConfig(name="xrt-17-00.1", driver="xrt", address="0000:17:00.1", type=PLATFORM),
    )


@pytest.mark.parametrize(
    ("devices", "discover", "cause"),
    [
        ([{}], [], "device a: there are several cards; give `address` as one of: 0000:17:00.1, 0000:b3:00.1"),
        ([{"address": "18:00.1"}], [], "there is no card at 0000:18:00.1"),
        ([{"address": "17:00.1"}, {"name": "b", "address": "0000:17:00.1"}], [], "a and b are both the card"),
        ([{"name": "xrt-b3-00.1", "address": "17:00.1"}], ["xrt"], "two devices called xrt-b3-00.1"),
        ([{"driver": "opae"}], [], "the opae driver finds no card"),
        ([], ["fpga-manager"], "card at fpga0 has no known type"),
        ([], ["command"], "cannot discover cards"),
    ],
)
def test_an_unclear_device_is_refused(host, devices, discover, cause):
    host.add_xrt("0000:17:00.1")
    host.add_xrt("0000:b3:00.1")
    host.add_fpga_manager()
    node = NodeConfig(name="n", devices=[{"name": "a", "driver": "xrt"} | one for one in devices], discover=discover)
    with pytest.raises((BadInput, DeviceError), match=cause):
        resolve_devices(node)


@pytest.mark.parametrize("driver", ["xrt", "aws", "openfpgaloader"])
def test_garbage_is_not_taken_for_no_cards(host, driver):
    host.add_xrt()
    host.add_aws()
    host.add_probe()
    host.fail("garbage")
    with pytest.raises(DeviceError, match=r"segmentation fault|cannot be read"):
        found(driver)


def crash_during(driver, script, timeout):
    """A worker dies once its tool has printed a pid. Gives that process."""
    told = driver.folder / "pid"
    words, lock = ["/bin/sh", "-c", script, str(told)], driver.folder / "tool.lock"
    call = f"import pathlib, refab_devices.tools as t; t.run_tool({words}, {timeout}, lock=pathlib.Path({str(lock)!r}))"
    with subprocess.Popen([sys.executable, "-c", call]) as worker:
        wait_until(lambda: told.exists() and told.read_text() and lock.read_text(), "the tool to start")
        worker.kill()
    return psutil.Process(int(told.read_text()))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_tool_that_outlived_its_worker_is_killed_at_its_time_limit_and_no_sooner(host, drive, monkeypatch):
    driver = drive(host.add_board(), load_timeout=0.05)
    tool = crash_during(driver, 'echo $$ > "$0"; exec /bin/sleep 60', timeout=600)
    with pytest.raises(DeviceError, match="an earlier tool still runs"):
        driver.identity(0)
    assert (is_alive(tool), host.calls) == (True, [])

    monkeypatch.setattr(tool_lock, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 600))
    assert drive(host.add_board()).identity(0) is None
    wait_until(lambda: not is_alive(tool), "the tool to end")


def test_a_server_that_such_a_tool_left_behind_neither_keeps_the_device_nor_is_killed(host, drive):
    driver = drive(host.add_board())
    server = crash_during(driver, '/bin/sleep 60 & echo $! > "$0"; wait', timeout=600)
    server.parent().kill()
    assert (driver.identity(0), is_alive(server)) == (None, True)
    server.kill()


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


def test_xrt_reads_a_text_report_too():
    text = f"Xclbin UUID\n  {AFU}\n\nCompute Units\n    0       vadd:vadd_1   0x800000   0   (IDLE)\n"
    assert xrt.parse_report(text) == xrt.CardReport(AFU, {"vadd": 1})


def test_real_xrt_reports(samples):
    for file, values in samples("outputs/xbutil"):
        report = xrt.parse_report(file.read_text())
        assert (report.uuid, report.kernels) == (values.get("uuid"), values["kernels"])


def test_real_sysfs_trees(samples, host, drive, tmp_path, monkeypatch):
    for file, values in samples("sysfs/"):
        with tarfile.open(file) as archive:
            archive.extractall(tmp_path / file.name, filter="tar")
        monkeypatch.setenv("REFAB_HOST_ROOT", str(tmp_path / file.name / "tmp"))
        [card] = driver_class("opae").discover()
        assert (card.address, UUID(card.type).hex, card.regions) == (
            values["pci"],
            values["interface_id"],
            values["ports"],
        )
        driver = drive(card)
        assert driver.identity(0) == (values["afu_id"] and str(UUID(values["afu_id"])))
        assert (driver.reads_back, driver.health(0)) == (values["afu_id"] is not None, None)
        assert [node.exists() for node in driver.device_files(0)] == [True, True]


def test_opae_health(host, drive):
    driver = drive(host.add_opae())
    assert found("opae") == [("opae-3b-00.0", "0000:3b:00.0", INTERFACE)]
    host.write(f"{host.port}/errors/errors", "0x100\n")
    assert driver.health(0) == "the port reports the errors 0x100"
    clear = host.write(f"{host.port}/errors/clear")
    driver.reset(0)
    assert clear.read_text() == "0x100"
    host.write(f"{host.port}/afu_id", "f" * 32)
    assert "does not answer" in driver.health(0)
    shutil.rmtree(host.root / "sys/class")
    assert "there is no OPAE card at 0000:3b:00.0" in driver.health(0)


def test_an_opae_port_without_an_id_is_remembered(host, drive, stored):
    driver = drive(host.add_opae(has_afu_id=False))
    image, file = stored(build_gbs())
    driver.load(0, image, file)
    assert (driver.reads_back, driver.identity(0)) == (False, image.file)
    assert host.calls[-1][:-1] == ["fpgaconf", "-S", "0x0000", "-B", "0x3b", "-D", "0x00", "-F", "0x0"]


def test_opae_blames_another_interface_under_an_overridden_type(host, drive, stored):
    with pytest.raises(DeviceError, match="No suitable slots") as raised:
        drive(host.add_opae()).load(0, *stored(build_gbs(interface=AFU), type=INTERFACE))
    assert raised.value.blames_image


def test_real_aws_outputs(samples):
    for file, values in samples("outputs/aws"):
        outcome = Outcome("tool", 0, file.read_text(), "")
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
    assert found("aws") == [("aws-0", "0", "aws-f1"), ("aws-1", "1", "aws-f2")]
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


def test_the_fpga_manager_gets_a_swapped_payload_and_notices_a_later_error(host, drive, stored):
    driver = drive(host.add_fpga_manager())
    driver.load(0, *stored(build_bit("top;PARTIAL=TRUE", payload=bytes.fromhex("aa99556601020304"))))
    assert (host.calls[-1][-2:], host.last_loaded.hex()) == (["-f", "Partial"], "665599aa04030201")
    driver.load(0, *stored(b"as it is", type="xc7a35t"))
    assert (host.calls[-1][-2:], host.last_loaded) == (["-f", "Full"], b"as it is")
    host.write("sys/class/fpga_manager/fpga0/state", "write error\n")
    assert (driver.identity(0), driver.health(0)) == (None, "the manager's state became 'write error'")


def test_probes_are_known_by_serial_number_or_else_by_port(host):
    host.add_probe("A1", 5)
    host.add_probe("same", 6, [("lattice", "ECP5", "LFE5U-25")])
    host.add_probe("same", 7, [("xilinx", "xcf", "xcf04s"), ("xilinx", "zynqmp", "xczu3cg/eg")])
    host.add_probe("console", 8, [])
    assert found("openfpgaloader") == [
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


def test_commands_get_each_value_as_one_word(host, drive, stored):
    load = ["boardctl", "load", "{region}", "{file}", "{image}", "at={address}", "{{kept}} ${HOME}"]
    extras = {"suffix": ".svf", "variables": {"BOARD": "{device}.{region}"}, "device_files": ["/dev/board{region}"]}
    driver = drive(host.add_board(**BOARD_COMMANDS | {"load": load} | extras), regions=2, address="a b; $(c) {file}")
    driver.load(1, *stored(build_bit(), "blink"))
    [call] = [call for call in host.calls if call[1] == "load"]
    assert (call[3][-4:], call[4:]) == (".svf", ["blink", "at=a b; $(c) {file}", "{kept} ${HOME}"])
    assert (driver.identity(0), driver.identity(1)) == (None, "blink")
    assert (driver.job_variables([0, 1]), str(*driver.device_files(1))) == ({"BOARD": "card.0,card.1"}, "/dev/board1")
    host.write("ill", "yes")
    assert driver.health(0) == "boardctl found a problem (exit status 1): too hot"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"load": ["x"]}, "exit status does not prove a load"),
        ({"load": "x {file}", "success": "ok"}, "load: must be a list"),
        ({"load": ["x", "{path}"], "success": "ok"}, "{path} is not a placeholder here"),
        ({"load": ["x"], "identify": ["x", "{file}"]}, "{file} is not a placeholder here"),
        ({"load": ["sudo", "/bin/bash", "-ec", "x {file}"], "success": "ok"}, "a shell would run the value"),
        ({"load": ["x"], "success": "("}, "success: must be a valid regular expression"),
    ],
)
def test_bad_commands_are_refused(host, drive, options, cause):
    with pytest.raises(BadInput) as raised:
        drive(host.add_board(**options))
    assert cause in str(raised.value)


def test_a_shell_may_take_values_as_arguments(host, drive, stored):
    driver = drive(host.add_board(load=["/bin/sh", "-c", 'echo "got $1"', "sh", "{image}"], success="got blink"))
    image, file = stored(build_bit(), "blink")
    driver.load(0, image, file)
    assert driver.holds(0, image)
