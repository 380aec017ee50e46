"""What is special to each driver of real hardware."""

import json
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import nullcontext, suppress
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
from refab_devices.tools import ToolResult
from support.hardware.cards import ARTIX, BOARD_COMMANDS
from support.hardware.image_files import AFU, INTERFACE, build_bit, build_gbs
from support.hardware.xclbin import (
    IMAGE_UUID,
    PLATFORM,
    U55C_INTERFACE,
    U55C_PLATFORM,
    U55C_SHELL,
    build_u55c_xclbin,
    build_xclbin,
)
from support.waiting import wait_until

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
        found("xrt")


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
    assert host.calls[-1][:-1] == ["fpgaconf", "-B", "0x3b", "-D", "0x00", "-F", "0x0"]


@pytest.mark.parametrize(("address", "segment"), [("0000:af:00.0", []), ("0001:af:00.0", ["--segment", "0x0001"])])
def test_opae_never_passes_the_flag_that_older_versions_take_for_the_socket(host, drive, stored, address, segment):
    driver = drive(host.add_opae(address=address))
    driver.load(0, *stored(build_gbs()))
    assert host.calls[-1][1:-1] == [*segment, "-B", "0xaf", "-D", "0x00", "-F", "0x0"]


def test_opae_blames_another_interface_under_an_overridden_type(host, drive, stored):
    with pytest.raises(DeviceError, match="No suitable slots") as raised:
        drive(host.add_opae()).load(0, *stored(build_gbs(interface=AFU), type=INTERFACE))
    assert raised.value.blames_image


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
    assert [address for _, address, _ in found("openfpgaloader")] == ["FTDI"]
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
