"""Alveo U55C cards in a real cluster. Their shell's name differs from the platform name in their images."""

import json
import os

import pytest

from support.cluster import LocalCluster
from support.hardware.cards import FakeHost
from support.hardware.xclbin import U55C_INTERFACE, U55C_PLATFORM, U55C_SHELL, build_u55c_xclbin

CARDS = {"team-a": "0000:03:00.1", "team-b": "0000:04:00.1", U55C_SHELL: "0000:05:00.1"}
UUIDS = {"vadd": "1" * 32, "fir": "2" * 32, "fft": "3" * 32, "own": "4" * 32}


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    machine = FakeHost(tmp_path_factory.mktemp("machine"))
    for address in CARDS.values():
        machine.add_xrt(address, shell=U55C_SHELL)
    for name, uuid in UUIDS.items():
        (machine.root / f"{name}.xclbin").write_bytes(build_u55c_xclbin([f"{name}:{name}_1"], uuid=uuid))
    return machine


@pytest.fixture(scope="module")
def local(tmp_path_factory, machine):
    listed = [{"name": team, "driver": "xrt", "type": team, "address": CARDS[team]} for team in ("team-a", "team-b")]
    described = {
        "nodes": [{"name": "n1", "cpus": 2, "gpus": 0, "devices": listed, "discover": ["xrt"]}],
        "images": [
            {"name": "vadd", "file": str(machine.root / "vadd.xclbin")},
            {"name": "fir", "file": str(machine.root / "fir.xclbin"), "type": "team-a"},
            {"name": "fft", "file": str(machine.root / "fft.xclbin"), "type": "team-b"},
        ],
    }
    settings = {"REFAB_HOST_ROOT": str(machine.root), "PATH": f"{machine.root}/bin:{os.environ['PATH']}"}
    with LocalCluster(tmp_path_factory.mktemp("home"), json.dumps(described), settings) as cluster:
        yield cluster


def card_and_content(local, machine, **needs):
    script = "echo $REFAB_PCI_ADDRESSES; cat sys/bus/pci/devices/$REFAB_PCI_ADDRESSES/xclbinuuid"
    job = local.client.submit(["sh", "-c", script], folder=machine.root, **needs).id
    local.await_state(job, "succeeded")
    return local.client.logs(job).decode().split()


def test_a_discovered_card_takes_images_that_were_built_for_its_interface(local, machine):
    assert {image.name: image.type for image in local.client.images()}["vadd"] == U55C_PLATFORM
    assert card_and_content(local, machine, function="vadd") == [CARDS[U55C_SHELL], UUIDS["vadd"]]
    assert card_and_content(local, machine, image=machine.root / "own.xclbin") == [CARDS[U55C_SHELL], UUIDS["own"]]
    assert card_and_content(local, machine, image="vadd") == [CARDS[U55C_SHELL], UUIDS["vadd"]]


def test_adding_an_image_warns_only_if_no_card_takes_it(local, machine):
    (other := machine.root / "other.xclbin").write_bytes(build_u55c_xclbin(["other:a"], interface="2" * 32))
    assert "warning" not in local.refab("images", "add", str(machine.root / "own.xclbin")).stderr
    assert "warning: other fits devices of type" in local.refab("images", "add", str(other)).stderr


def test_cards_with_types_of_their_own_are_kept_apart(local, machine):
    interfaces = {device.type: device.interface_uuids for device in local.client.devices()}
    assert interfaces == {"team-a": (), "team-b": (), U55C_SHELL: (U55C_INTERFACE,)}
    assert card_and_content(local, machine, function="fft") == [CARDS["team-b"], UUIDS["fft"]]
    assert card_and_content(local, machine, function="fir") == [CARDS["team-a"], UUIDS["fir"]]
