"""Jobs on the virtual functions of an OPAE card, in a real cluster and real cgroups."""

import json
import os
from contextlib import closing

import pytest

from refab_worker.isolation.cgroups import own_cgroup
from refab_worker.isolation.device_isolation import MECHANISMS
from support.cluster import LocalCluster
from support.hardware.cards import FakeHost
from support.hardware.image_files import build_gbs
from support.hardware.sriov import FakeSriovCard
from support.waiting import wait_until

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not any(os.access(own_cgroup(one.hierarchy) or "", os.W_OK) for one in MECHANISMS),
    reason="needs root and a writable cgroup",
)

REPORT = """
echo $REFAB_DEVICES; echo $REFAB_PCI_ADDRESSES; touch started-$0
until [ -e go ]; do sleep 0.05; done
for node in $(find dev -type c | sort); do test -r $node && echo $node; done; true
"""


def test_each_job_can_open_only_its_own_virtual_function(tmp_path):
    machine = FakeHost(tmp_path / "machine")
    machine.add_opae()
    (machine.root / "six.gbs").write_bytes(build_gbs())
    machine.write("six.gbs.yaml", "{virtual_functions: [a, a, b, b, b, b], virtual_function_driver: vfio-pci}")
    described = {
        "nodes": [{"name": "n1", "cpus": 8, "gpus": 0, "discover": ["opae"]}],
        "images": [{"name": "six", "file": str(machine.root / "six.gbs")}],
    }
    settings = {"REFAB_HOST_ROOT": str(machine.root), "PATH": f"{machine.root}/bin:{os.environ['PATH']}"}
    (tmp_path / "home").mkdir()
    with closing(FakeSriovCard(machine, "0000:3b:00.0", real_nodes=True)) as card:
        card.make_node("dfl-fme.0", 1)
        card.make_node("dfl-port.0", 2)
        with LocalCluster(tmp_path / "home", json.dumps(described), settings) as local:

            def submit(name, **needs):
                job = local.client.submit(["sh", "-c", REPORT, name], folder=machine.root, **needs).id
                wait_until((machine.root / f"started-{name}").exists, f"job {name} to start")
                return job

            without_card = submit("early")  # It runs before the virtual functions exist.
            jobs = [submit("a0", function="a"), submit("b0", function="b")]
            local.kill("worker:n1")
            jobs += [submit("a1", function="a"), submit("b1", function="b")]
            machine.write("go")
            for job in (without_card, *jobs):
                local.await_state(job, "succeeded")

            assert local.client.logs(without_card).decode().split() == ["[]", "dev/vfio/vfio"]
            addresses = set()
            for job in jobs:
                devices, address, *nodes = local.client.logs(job).decode().splitlines()
                [entry] = json.loads(devices)
                number = entry["instance"] + {"a": 0, "b": 2}[entry["function"]]
                assert address == entry["address"] == f"0000:3b:01.{number}"
                assert nodes == [f"dev/vfio/1{number}", f"dev/vfio/devices/vfio1{number}", "dev/vfio/vfio"]
                addresses.add(address)
            assert (len(addresses), card.writes) == (4, [6])
