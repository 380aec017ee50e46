"""What every driver must do."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from refab_common.contracts.cluster import DeviceConfig
from refab_devices.driver import DeviceError, driver_names
from support.hardware.cards import BOARD_COMMANDS
from support.hardware.image_files import build_bit, build_gbs
from support.hardware.xclbin import build_xclbin
from support.waiting import wait_until


def uuid(number):
    return f"abcdef0{number}-0000-0000-0000-000000000000"


def xclbin(number):
    return build_xclbin(["gzip:gzip_1"], uuid=uuid(number))


def gbs(number):
    return build_gbs(afu=uuid(number))


def bit(number):
    return build_bit(design=f"top{number}")


def aws_image(platform):
    return lambda number: build_xclbin(["gzip:gzip_1"], platform=platform, bitstream=b"agfi-%017d" % number)


CARDS = {
    "xrt": (lambda host: host.add_xrt(), xclbin),
    "opae": (lambda host: host.add_opae(), gbs),
    "opae:old": (lambda host: host.add_opae(old_layout=True), gbs),
    "aws": (lambda host: host.add_aws(), aws_image("xilinx_aws-vu9p-f1_shell-v04261818_201920_3")),
    "aws:f2": (lambda host: host.add_aws("0x10212415"), aws_image("xilinx_aws-vu47p-f2_202410_1")),
    "fpga-manager": (lambda host: host.add_fpga_manager(), bit),
    "openfpgaloader": (lambda host: host.add_probe(), bit),
    "command": (lambda host: host.add_board(), bit),
    "command:blind": (lambda host: host.add_board(load=BOARD_COMMANDS["load"], success="^configured"), bit),
    "emulated": (lambda host: DeviceConfig(name="card", driver="emulated", type="xc7a35t"), bit),
}
REAL = [name for name in CARDS if name != "emulated"]
BLIND = ["fpga-manager", "openfpgaloader", "command:blind"]
ONE_OF_EACH = [name for name in REAL if ":" not in name]


def on(names):
    return pytest.mark.parametrize("kind", names)


@pytest.fixture
def config(kind, host):
    return CARDS[kind][0](host)


@pytest.fixture
def driver(drive, config):
    return drive(config)


@pytest.fixture
def first(kind, stored):
    return stored(CARDS[kind][1](1), "first")


@pytest.fixture
def second(kind, stored):
    return stored(CARDS[kind][1](2), "second")


def test_no_driver_is_left_out():
    # The simulated driver needs HDL tools, so its tests are in tests/hdl.
    # The dfx-mgr driver has a stand-in of its own, and is tested in test_dfx_mgr.py.
    assert sorted({name.partition(":")[0] for name in CARDS} | {"simulated", "dfx-mgr"}) == driver_names()


@on(CARDS)
def test_a_load_is_read_back_and_outlasts_the_worker(kind, drive, driver, first, second):
    assert driver.config.type == first[0].type
    assert driver.reads_back == (kind not in BLIND)
    assert (driver.identity(0), driver.health(0)) == (None, None)
    driver.load(0, *first)
    identity = driver.identity(0)
    driver.load(0, *second)
    assert driver.identity(0) not in (None, identity)
    restarted = drive(driver.config)
    assert (restarted.holds(0, first[0]), restarted.holds(0, second[0]), restarted.health(0)) == (False, True, None)
    assert restarted.address(0)
    assert restarted.address(0, "gzip", 0)
    with pytest.raises(DeviceError, match="there is no region 1"):
        driver.load(1, *first)


@on(CARDS)
def test_a_reset_leaves_a_sound_region_that_loads_again(kind, driver, first):
    driver.load(0, *first)
    driver.reset(0)
    assert (driver.holds(0, first[0]), driver.health(0)) == (kind.startswith("opae"), None)
    driver.preload(0, *first)
    assert driver.holds(0, first[0])


@on([*ONE_OF_EACH, "command:blind"])
@pytest.mark.parametrize("fault", ["silent", "busy", "garbage"])
def test_a_failed_load_raises_whatever_the_exit_status(kind, host, driver, first, second, fault):
    driver.load(0, *first)
    host.fail(fault)
    with pytest.raises(DeviceError) as raised:
        driver.load(0, *second)
    assert not raised.value.blames_image
    host.fail("")
    assert driver.holds(0, first[0]) == (kind not in BLIND)


@on([name for name in ONE_OF_EACH if name not in BLIND])
def test_another_identity_after_a_load_is_a_failure(host, driver, first):
    host.fail("stranger")
    with pytest.raises(DeviceError, match=r"reported success, but card holds (9999|agfi-9999|stranger)"):
        driver.load(0, *first)


@on(["xrt", "opae", "aws", "fpga-manager"])
def test_an_image_that_the_card_refuses_is_blamed_and_the_card_is_not(host, driver, first):
    host.fail("unfit")
    with pytest.raises(DeviceError) as raised:
        driver.load(0, *first)
    assert (raised.value.blames_image, driver.health(0)) == (True, None)


@on(ONE_OF_EACH)
def test_a_hung_tool_is_killed_with_its_children(host, driver, first):
    host.fail("hang")
    run = driver.run

    def impatient_with_the_load(*words, **options):
        loading = {"program", "fpgaconf", "fpga-load-local-image", "fpgautil", "-m", "load"}.intersection(words)
        driver.config = driver.config.model_copy(update={"load_timeout": 0.4 if loading else 60})
        return run(*words, **options)

    driver.run = impatient_with_the_load
    with pytest.raises(DeviceError, match="did not end within 400ms, and was killed"):
        driver.load(0, *first)
    tool = str(host.root / "bin")
    wait_until(
        lambda: not any(tool in " ".join(one.info["cmdline"] or ()) for one in psutil.process_iter(["cmdline"])),
        "the tool's children to end",
    )
    assert not driver.holds(0, first[0])


@on(ONE_OF_EACH)
def test_no_tool_sees_a_file_that_is_unfit_or_changed(host, driver, first, second):
    image, file = first
    calls = host.calls
    for wrong, wrong_file, cause, blamed in [
        (image.model_copy(update={"type": "other"}), file, "fits type other", True),
        (image.model_copy(update={"file": None}), None, "has no file", True),
        (image, second[1], "does not have the checksum", False),
        (image, file.with_name("gone"), "No such file", False),
    ]:
        with pytest.raises(DeviceError, match=cause) as raised:
            driver.load(0, wrong, wrong_file)
        assert raised.value.blames_image == blamed
    assert host.calls == calls


@on(ONE_OF_EACH)
def test_a_missing_tool_is_named(host, driver, first):
    shutil.rmtree(host.root / "bin")
    with pytest.raises(DeviceError, match="is not installed, or not on the worker's PATH"):
        driver.load(0, *first)


@on(BLIND)
def test_a_memory_is_dropped_before_a_load_and_by_a_reboot(host, drive, driver, first, second):
    driver.load(0, *first)
    host.write("proc/sys/kernel/random/boot_id", "second boot\n")
    assert driver.identity(0) is None
    driver.load(0, *first)
    host.fail("hang")
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(driver.load, 0, *second)
        hung = host.root / "hung"
        tool = psutil.Process(int(wait_until(lambda: hung.exists() and hung.read_text(), "the load to start")))
        try:
            assert drive(driver.config).identity(0) is None  # What a worker that crashed just now would find.
        finally:
            for process in (*tool.children(), tool):
                process.kill()
        assert isinstance(loading.exception(), DeviceError)
