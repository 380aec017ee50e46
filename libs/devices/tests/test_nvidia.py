from collections import Counter

import pytest

from refab_common.contracts.cluster import NodeConfig
from refab_common.contracts.resources import Gpu
from refab_devices.driver import DeviceError
from refab_devices.nvidia import (
    discover_gpus,
    gpu_device_files,
    gpu_pci_addresses,
    gpu_problems,
    parse_query,
    resolve_gpus,
)

LISTED = """\
GPU 0: NVIDIA L4 (UUID: GPU-aaaa1111)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bbbb2222)
  MIG 3g.20gb     Device  0: (UUID: MIG-cccc3333)
  MIG 1g.5gb      Device  1: (UUID: MIG-dddd4444)
GPU 2: NVIDIA A100-SXM4-40GB (UUID: GPU-eeee5555)
"""
MODES = "uuid, mig.mode.current\nGPU-aaaa1111, [N/A]\nGPU-bbbb2222, Enabled\nGPU-eeee5555, Enabled\n"
GPUS = [
    Gpu(name="gpu0", model="NVIDIA L4", address="GPU-aaaa1111"),
    Gpu(name="gpu1-mig0", model="NVIDIA A100-SXM4-40GB MIG 3g.20gb", address="MIG-cccc3333"),
    Gpu(name="gpu1-mig1", model="NVIDIA A100-SXM4-40GB MIG 1g.5gb", address="MIG-dddd4444"),
]


@pytest.fixture
def machine(host):
    host.answer("nvidia-smi -L", LISTED)
    host.answer("nvidia-smi --query-gpu=uuid,mig", MODES)
    return host


def test_a_pci_address_is_spelled_as_in_sysfs_and_a_slice_has_its_cards(machine):
    rows = "uuid, pci.bus_id\nGPU-aaaa1111, 00000000:3B:00.0\nGPU-bbbb2222, 00000001:AF:00.0\n"
    machine.answer("nvidia-smi --query-gpu=uuid,pci", rows)
    assert gpu_pci_addresses(GPUS[:2]) == {"gpu0": "0000:3b:00.0", "gpu1-mig0": "0001:af:00.0"}


def test_slices_stand_in_for_their_parent(machine):
    assert resolve_gpus(NodeConfig(name="n")) == tuple(GPUS)


@pytest.mark.parametrize(
    ("visible", "kept"),
    [("", []), ("-1", []), ("1", [1, 2]), ("MIG-dddd4444, GPU-aa", [2, 0]), ("0,7,1", [0]), ("2,0,0", [0])],
)
def test_the_workers_own_choice_is_respected(machine, monkeypatch, visible, kept):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert discover_gpus() == [GPUS[at] for at in kept]


def test_no_tool_or_no_driver_means_none(host, caplog):
    assert discover_gpus() == []
    host.answer("nvidia-smi", "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", 9)
    assert discover_gpus() == []
    host.answer("nvidia-smi", "Failed to initialize NVML: Driver/library version mismatch", 18)
    with pytest.raises(DeviceError, match="version mismatch"):
        discover_gpus()
    assert resolve_gpus(NodeConfig(name="n")) == ()
    assert "version mismatch" in caplog.text


@pytest.mark.parametrize(
    ("gpus", "models"),
    [(0, []), ([], []), ("2", ["emulated"] * 2), ([{"model": "A100", "count": 2}, {}], ["A100", "A100", "emulated"])],
)
def test_listed_gpus_are_emulated(machine, gpus, models):
    found = resolve_gpus(NodeConfig(name="n", gpus=gpus))
    assert found == tuple(Gpu(name=f"gpu{at}", model=model, address=str(at)) for at, model in enumerate(models))
    assert (gpu_problems(found), [file for gpu in found for file in gpu_device_files(gpu)]) == ({}, [])
    assert machine.calls == []


def test_device_files_follow_minor_numbers(machine):
    pieces = "".join(
        f"<mig_device><index>{index}</index><gpu_instance_id>{instance}</gpu_instance_id>"
        "<compute_instance_id>0</compute_instance_id></mig_device>"
        for index, instance in ((0, 2), (1, 9))
    )
    for uuid, minor, inside in (("GPU-aaaa1111", 3, ""), ("GPU-bbbb2222", 0, pieces)):
        gpu = f"<gpu><mig_devices>{inside}</mig_devices><minor_number>{minor}</minor_number></gpu>"
        machine.answer(f"nvidia-smi -q -x -i {uuid}", f'<!DOCTYPE log SYSTEM "nvsmi.dtd">\n<log>{gpu}</log>')
    machine.write(
        "proc/driver/nvidia-caps/mig-minors", "gpu0/gi2/access 21\ngpu0/gi9/access 84\ngpu0/gi9/ci0/access 85\n"
    )
    shared = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"]
    assert [[str(file.relative_to(machine.root / "dev")) for file in gpu_device_files(gpu)] for gpu in GPUS[::2]] == [
        ["nvidia3", *shared],
        ["nvidia0", *shared, "nvidia-caps/nvidia-cap84", "nvidia-caps/nvidia-cap85"],
    ]
    with pytest.raises(DeviceError, match="no device node for the MIG instance gpu0/gi2/ci0"):
        gpu_device_files(GPUS[1])
    machine.answer("nvidia-smi -q -x -i GPU-aaaa1111", "<log><gpu><minor_number>N/A</minor_number></gpu></log>")
    assert gpu_device_files(GPUS[0]) == []


def test_problems_reach_the_slices_of_a_card_and_spare_the_others(machine):
    def problems(first, second):
        rows = f"uuid, ecc.errors.uncorrected.volatile.total, pstate\nGPU-aaaa1111, {first}\nGPU-bbbb2222, {second}"
        machine.answer("nvidia-smi --query-gpu=uuid,ecc", rows)
        return gpu_problems(GPUS)

    assert problems("[N/A], P8", "0, P0") == {}
    assert problems("0, [GPU requires reset]", "0, P0") == {"gpu0": "nvidia-smi reports [GPU requires reset]"}
    assert list(problems("0, P0", "2, P0")) == ["gpu1-mig0", "gpu1-mig1"]
    machine.answer("nvidia-smi -L", LISTED.replace("GPU 0: NVIDIA L4", "Unable to determine the device handle"), 15)
    assert problems("0, P0", "0, P0") == {"gpu0": "nvidia-smi no longer lists it"}


def test_real_outputs(samples, host):
    for (listed, counts), (queried, table) in zip(
        samples("outputs/nvidia-smi-L"), samples("outputs/nvidia-smi-query"), strict=True
    ):
        [row], [expected] = parse_query(queried.read_text()), table["rows"]
        assert {key: row[key] for key in expected} == expected
        host.answer("nvidia-smi -L", listed.read_text())
        host.answer("nvidia-smi --query-gpu", queried.read_text())
        slices = {f"{row['name']} MIG {profile}": count for profile, count in counts["mig"].items()}
        assert Counter(gpu.model for gpu in discover_gpus()) == (slices or {row["name"]: counts["gpus"]})
