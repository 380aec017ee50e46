"""The choice of cores, on a machine that is described by a folder in place of sysfs."""

import pytest

from refab_common.errors import BadInput
from refab_worker.isolation.core_pinning import CorePinning


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts pinning on two NUMA nodes. Core N has the hyperthread N+4, and the GPU is on the second node."""
    monkeypatch.setenv("REFAB_HOST_ROOT", str(tmp_path))
    files = {f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    files["bus/pci/devices/0000:3b:00.0/local_cpulist"] = "2-3,6-7"
    for name, text in files.items():
        (path := tmp_path / "sys" / name).parent.mkdir(parents=True)
        path.write_text(f"{text}\n")

    def start(cpus=8):
        pinning = CorePinning(tmp_path / "cores.json", range(8), cpus)
        pinning.locate_devices({"gpu0": "0000:3b:00.0"})
        return pinning

    return start


def test_a_job_gets_whole_physical_cores_near_its_device_and_others_when_those_are_taken(start):
    pinning = start()
    assert pinning.assign("a", 2, ["gpu0"]) == [2, 6]
    assert pinning.assign("b", 2, []) == [0, 4]
    assert pinning.assign("c", 3, ["gpu0"]) == [3, 7, 1]
    assert pinning.assign("d", 0.5, ["gpu0"]) == []
    pinning.release("a", {})
    assert pinning.assign("e", 1, ["gpu0"]) == [2]


def test_a_restarted_worker_keeps_the_cores_of_the_runners_that_it_adopts(start):
    before = start()
    assert (before.assign("ended", 2, []), before.assign("running", 2, [])) == ([0, 4], [1, 5])
    after = start()
    after.keep_only(["running"])
    assert after.assign("new", 4, []) == [0, 4, 2, 6]


def test_a_node_that_overstates_its_cpus_cannot_pin(start):
    with pytest.raises(BadInput, match="offers 9 CPUs"):
        start(cpus=9)
