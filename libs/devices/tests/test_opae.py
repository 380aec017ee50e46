"""What is special to the driver of Intel cards."""

import shutil
import tarfile
from uuid import UUID

import pytest

from refab_devices.driver import DeviceError, driver_class
from support.hardware.cards import discovered_cards
from support.hardware.image_files import AFU, INTERFACE, build_gbs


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
    assert discovered_cards("opae") == [("opae-3b-00.0", "0000:3b:00.0", INTERFACE)]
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
