"""Bundles, and the dfx-mgr driver against a stand-in for its client."""

import gzip
import json
import subprocess

import pytest

from refab_common.contracts.cluster import ImageConfig
from refab_common.contracts.resources import Device, Region
from refab_common.errors import BadInput
from refab_devices.driver import DeviceError
from refab_devices.drivers.dfx_mgr import DfxMgrDriver
from refab_devices.images import describe_image, inspect_image, read_contents
from support.hardware.dfx import SHELL, accelerator_files, add_kria, build_bundle

SLOT0 = f"{SHELL}/AES128/AES128_slot0"
OVERLAY0 = f"{SLOT0}/opendfx_shell_i_RP_0_AES128_inst_0_partial.dtbo"


@pytest.fixture
def bundle(tmp_path):
    def make(name, **options):
        file = tmp_path / f"{name}.tar.gz"
        file.write_bytes(gzip.compress(build_bundle(accelerator_files(name, **options))))
        return describe_image(ImageConfig(name=name, file=file)), file

    return make


def bitstreams(host):
    return {int(slot): one["bitstream"] for slot, one in json.loads((host.root / "dfx-slots").read_text()).items()}


@pytest.mark.parametrize("release", ["2022.1", "2024.2", "2025.2", "2026.1"])
def test_an_image_goes_into_the_slot_that_was_asked_for_and_the_other_stays(host, tmp_path, bundle, release):
    driver = DfxMgrDriver(add_kria(host, release), tmp_path)
    aes, fft = bundle("AES128"), bundle("FFT")

    driver.load(1, *aes)  # Left to itself, the daemon would take slot 0. From 2024, slot 1 now has handle 0.
    assert bitstreams(host) == {1: "AES128 for slot 1"}
    driver.load(0, *aes)
    driver.load(1, *fft)
    assert bitstreams(host) == {0: "AES128 for slot 0", 1: "FFT for slot 1"}

    restarted = DfxMgrDriver(driver.config, tmp_path)
    restarted.reset(0)
    assert (restarted.identity(0), restarted.identity(1)) == (None, fft[0].file)


def test_a_failure_is_noticed_although_the_client_exits_with_0(host, tmp_path, bundle):
    driver = DfxMgrDriver(add_kria(host, "2022.1"), tmp_path)
    driver.load(0, *bundle("FFT"))
    host.fail("unload")
    with pytest.raises(DeviceError, match="did not unload"):
        driver.reset(0)
    host.fail("load")
    with pytest.raises(DeviceError, match=r"did not load FFT in slot 0.*exit status 0.*Load Error"):
        driver.load(0, *bundle("FFT"))


def test_a_package_that_was_loaded_by_hand_is_recognised_and_replaced(host, tmp_path, bundle):
    driver = DfxMgrDriver(add_kria(host), tmp_path)
    for path, content in accelerator_files("FIR").items():
        host.write(f"lib/firmware/xilinx/{path}", content.decode("latin-1"))
    for _ in range(2):
        subprocess.run(["dfx-mgr-client", "-load", "FIR"], check=True, capture_output=True)
    assert driver.identity(1) == "FIR"
    driver.load(1, *bundle("FFT"))
    assert bitstreams(host) == {0: "FIR for slot 0", 1: "FFT for slot 1"}


def test_another_shell_is_reported_and_never_unloaded(host, tmp_path, bundle):
    driver = DfxMgrDriver(add_kria(host).model_copy(update={"regions": 3}), tmp_path)
    assert "has only 2 slots" in driver.health(2)
    host.fail("flat")
    assert driver.identity(0) is None
    with pytest.raises(DeviceError, match=r"k26-starter-kits is loaded.*xmutil unloadapp"):
        driver.load(0, *bundle("FFT"))


def test_a_job_is_told_its_slot_and_gets_only_that_slots_nodes(host, tmp_path, bundle):
    driver = DfxMgrDriver(add_kria(host), tmp_path)
    driver.load(1, *bundle("FFT"))
    assert (driver.address(1, "FFT"), driver.job_variables([1])["REFAB_DFX_SLOTS"]) == ("1", "1")
    assert [[node.name for node in driver.device_files(slot)] for slot in (0, 1)] == [[], ["uio6", "uio7"]]


def test_an_image_that_lacks_a_slot_is_refused_before_anything_is_unloaded(host, tmp_path, bundle):
    driver = DfxMgrDriver(add_kria(host), tmp_path)
    driver.load(1, *bundle("FFT"))
    image, file = bundle("FIR", slots=[0])
    with pytest.raises(DeviceError, match="no bitstream for slot 1"):
        driver.load(1, image, file)
    assert bitstreams(host) == {1: "FFT for slot 1"}

    device = Device(name="kria", driver="dfx-mgr", type=SHELL, regions=[Region(index=0), Region(index=1)])
    assert (device.accepts(image), device.accepts(bundle("FFT")[0])) == (False, True)
    assert image == image.model_copy(update={"slots": ()})  # As an older worker reports it.


def test_a_bundle_names_its_function_type_and_slots(bundle):
    info = inspect_image(bundle("AES128")[1])
    assert (info.format, info.functions, info.type, info.slots) == ("dfx", {"AES128": 1}, SHELL, (0, 1))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({f"{SLOT0}/other.bit": b"x"}, "exactly one bitstream in AES128_slot0"),
        ({OVERLAY0: None}, "exactly one overlay .* has none"),
        ({OVERLAY0: b"/dts-v1/;"}, "not a compiled overlay"),
        ({OVERLAY0: b"\xd0\x0d\xfe\xed"}, "would wipe the other slots"),
        ({f"{SLOT0}/accel.json": b"{}"}, "faulty AES128_slot0/accel.json"),
        ({f"{SLOT0}/notes": "../notes"}, "not a plain file"),
        ({f"{SLOT0}/my notes": b"x"}, "use only letters"),
        (accelerator_files("FFT"), "more than one accelerator"),
    ],
)
def test_a_faulty_bundle_is_refused(tmp_path, change, complaint):
    files = {path: content for path, content in (accelerator_files() | change).items() if content}
    (tmp_path / "aes.tar").write_bytes(build_bundle(files))
    with pytest.raises(BadInput, match=complaint):
        inspect_image(tmp_path / "aes.tar")


def test_a_bundle_that_is_cut_between_two_slots_is_refused_and_another_archive_is_raw(tmp_path):
    (file := tmp_path / "aes.tar").write_bytes(build_bundle(accelerator_files())[: 6 * 512])
    with pytest.raises(BadInput, match="cut short"):
        inspect_image(file)
    file.write_bytes(build_bundle({"top.sof": b"x"}))
    assert read_contents(file).format == "raw"
