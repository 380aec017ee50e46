"""Loads and grants on a card with SR-IOV, through the `command` driver and a fake sysfs."""

import json
from contextlib import closing

import pytest

from refab_common.contracts.cluster import ImageConfig, NodeConfig
from refab_common.contracts.resources import Allocation, Device, Instance, RegionId, WholeRegion
from refab_common.errors import BadInput
from refab_devices import sriov
from refab_devices.driver import DeviceError
from refab_devices.images import describe_image, describe_own_image, inspect_image
from refab_worker.devices import grants
from refab_worker.devices.hardware import Hardware
from refab_worker.domain.effects import LoadImage
from support.hardware.cards import BOARD_COMMANDS
from support.hardware.image_files import build_bit
from support.hardware.sriov import FakeSriovCard

CARD, KEY = "0000:3b:00.0", ("card", 0)
SIX = ("a", "b", "b", "a", "b", "b")


@pytest.fixture
def card(host):
    with closing(FakeSriovCard(host, CARD)) as card:
        yield card


@pytest.fixture
def start(host, card, tmp_path):
    """Gives a new Hardware each time, as a worker's restart does."""
    options = {"device_files": [str(host.root / "dev/card")], "variables": {"BOARD": "pci:{address}"}}
    device = host.add_board(**BOARD_COMMANDS, **options).model_copy(update={"address": "3b:00.0"})
    return lambda: Hardware(NodeConfig(name="n1", gpus=0, devices=[device]), {}, tmp_path)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "top.bit").write_bytes(build_bit())
    return tmp_path / "top.bit"


def load_image(hardware, image, file):
    region = RegionId(node="n1", device=KEY[0], index=KEY[1])
    return hardware.load(KEY, LoadImage(region, image, "cause"), file)[0]


def load(hardware, file, functions=SIX, driver="vfio-pci"):
    described = {"virtual_functions": functions, "virtual_function_driver": driver}
    image = describe_image(ImageConfig(name="top", file=file, **(described if functions else {"functions": {"a": 2}})))
    return load_image(hardware, image, file)


def allocation(*instances, whole=None):
    held = [Instance(device="card", region=0, generation=1, function=name, instance=n) for name, n in instances]
    return Allocation(id="a", shape="s", node="n1", worker="w", cpus=1, memory_bytes=1, instances=held, whole=whole)


def granted(hardware, host, held):
    return {str(file.relative_to(host.root / "dev")) for file in grants.granted_files(hardware, held)}


def test_a_job_gets_the_addresses_and_nodes_of_its_own_instances_only(host, card, start, file):
    load(hardware := start(), file)
    held = allocation(("a", 1), ("b", 3))
    variables = grants.job_variables(hardware, held)

    assert [entry["address"] for entry in json.loads(variables["REFAB_DEVICES"])] == ["0000:3b:01.3", "0000:3b:01.5"]
    assert variables["REFAB_PCI_ADDRESSES"] == "0000:3b:01.3,0000:3b:01.5"
    assert variables["BOARD"] == "pci:0000:3b:01.3,pci:0000:3b:01.5"
    own = {"vfio/13", "vfio/15", "vfio/devices/vfio13", "vfio/devices/vfio15"}
    assert granted(hardware, host, held) == own | {"vfio/vfio"}
    assert len(hardware.all_files()) == 1 + 2 * 6
    assert host.root / "dev/vfio/vfio" not in hardware.all_files()

    whole = allocation(whole=WholeRegion(device="card", region=0, owner="ann"))
    assert set(grants.granted_files(hardware, whole)) > set(hardware.all_files())


def test_they_are_found_again_after_each_load_and_after_a_restart(host, card, start, file):
    load(hardware := start(), file)
    image = load(hardware, file, [None, "b"])
    assert card.writes == [6, 0, 2]

    hardware = start()
    assert hardware.check(KEY, image) == (image, None)
    assert granted(hardware, host, allocation(("b", 0))) == {"vfio/31", "vfio/devices/vfio31", "vfio/vfio"}
    assert host.root / "dev/vfio/30" in hardware.all_files()

    load(hardware, file, None)
    assert card.writes == [6, 0, 2, 0]
    assert granted(hardware, host, allocation(("a", 0))) == {"card"}


def test_those_that_an_operator_enabled_stay_until_an_image_needs_its_own(card, start, file):
    card.set_count(3)
    load(hardware := start(), file, None)
    assert card.writes == [3]
    load(hardware, file, driver=None)
    assert card.writes == [3, 0, 6]


def test_once_they_have_gone_the_image_is_not_offered_and_no_job_gets_the_card(card, start, file):
    image = load(hardware := start(), file)
    card.set_count(0)
    with pytest.raises(DeviceError, match="should have 6 virtual functions, but has 0"):
        grants.job_variables(hardware, allocation(("a", 0)))
    assert hardware.check(KEY, image) == (None, None)


def test_a_load_fails_if_the_card_cannot_give_each_instance_its_own(card, start, file, monkeypatch):
    hardware = start()
    with pytest.raises(DeviceError, match=f"lists 9 virtual functions, but {CARD} offers at most 8"):
        load(hardware, file, ["a"] * 9)
    with pytest.raises(DeviceError, match="run `modprobe igb_uio`"):
        load(hardware, file, driver="igb_uio")
    six = describe_image(ImageConfig(name="top", file=file, virtual_functions=SIX))
    with pytest.raises(DeviceError, match="does not list one virtual function for each"):
        load_image(hardware, six.model_copy(update={"functions": {"a": 3, "b": 4}}), file)
    card.one_group = True
    with pytest.raises(DeviceError, match=r"01\.0 shares its IOMMU group with 0000:3b:01\.1"):
        load(hardware, file)
    assert card.writes == [6, 0]

    card.most_enabled = 0
    monkeypatch.setattr(sriov, "SETTLE_SECONDS", 0)
    with pytest.raises(DeviceError, match="should have 6 virtual functions, but has 0"):
        load(hardware, file)


def test_they_are_not_disabled_under_a_process(host, card, start, file):
    load(hardware := start(), file)
    host.link("proc/77/fd/3", "dev/vfio/12")
    with pytest.raises(DeviceError, match="process 77 still uses a virtual function"):
        load(hardware, file)
    assert card.writes == [6]


def test_the_device_of_an_older_worker_does_not_accept_such_an_image(start, file):
    image = load(hardware := start(), file)
    device = hardware.probe("w", None, (), ()).devices[0]
    assert device.accepts(image)
    older = Device(**device.model_dump(include={"name", "driver", "type", "fixed", "regions"}))
    assert not older.accepts(image)
    assert "up-to-date worker" in older.unmet_need(image)


def test_the_manifest_gives_the_functions_and_must_not_contradict_itself(file):
    manifest = file.with_name("top.bit.yaml")
    manifest.write_text("virtual_functions: [a, null, b, a]")
    assert describe_image(ImageConfig(name="top", file=file)).functions == {"a": 2, "b": 1}
    assert inspect_image(file).functions == {"a": 2, "b": 1}
    with pytest.raises(BadInput, match="only an image in the catalogue"):
        describe_own_image(ImageConfig(name="top", file=file))
    for text, complaint in {
        "{virtual_functions: [a], functions: {a: 2}}": "2 x a in `functions`, but 1 x a in `virtual_functions`",
        "virtual_functions: [null]": "names no function",
        "{virtual_function_driver: vfio-pci, functions: {a: 1}}": "but no `virtual_functions`",
    }.items():
        manifest.write_text(text)
        with pytest.raises(BadInput, match=complaint):
            describe_image(ImageConfig(name="top", file=file))
