"""The life of a discovered card in a real cluster, with a stand-in for `xrt-smi`."""

import asyncio
import getpass
import json
import os
from pathlib import Path

import psutil
import pytest

from refab_common.bus.connection import connect
from refab_common.bus.rpc import ask
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.scheduler import SubmitJob
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import bus_settings
from support.cluster import LocalCluster
from support.hardware.cards import FakeHost
from support.hardware.xclbin import PLATFORM, build_xclbin
from support.waiting import wait_until

ADDRESS = "0000:03:00.1"
CARD = "n1/xrt-03-00.1"
SHARED, OWN = "1" * 32, "2" * 32
LOADED = f"sys/bus/pci/devices/{ADDRESS}/xclbinuuid"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    machine = FakeHost(tmp_path_factory.mktemp("machine"))
    machine.add_xrt(ADDRESS)
    (machine.root / "vadd.xclbin").write_bytes(build_xclbin(["vadd:a", "vadd:b"], uuid=SHARED))
    (machine.root / "own.xclbin").write_bytes(build_xclbin(["vadd:a"], uuid=OWN))
    yield machine
    machine.assert_nothing_was_forced_or_flashed()


@pytest.fixture(scope="module")
def local(tmp_path_factory, machine):
    described = {
        "nodes": [{"name": "n1", "cpus": 2, "gpus": 0, "discover": ["xrt"]}],
        "images": [{"name": "vadd", "file": str(machine.root / "vadd.xclbin")}],
    }
    settings = {
        "REFAB_HEALTH_INTERVAL": "1h",  # So that what is found was found by the reading after a job or a load.
        "REFAB_LOAD_AHEAD": "false",
        "REFAB_HOST_ROOT": str(machine.root),
        "PATH": f"{machine.root}/bin:{os.environ['PATH']}",
    }
    with LocalCluster(tmp_path_factory.mktemp("home"), json.dumps(described), settings) as cluster:
        yield cluster


def region(local):
    return local.client.devices()[0].regions[0]


def changes(machine):
    return [words[0] for _, *words in machine.calls if words[0] != "examine"]


def run(local, machine, script, **needs):
    job = local.client.submit(["sh", "-c", script], folder=machine.root, **needs).id
    local.await_state(job, "succeeded")
    return local.client.logs(job).decode().strip()


@pytest.fixture
def news(local, machine):
    """Starts with the shared image on a clean card. Gives what the tool has done to the card since."""
    run(local, machine, "true", function="vadd")
    before = len(changes(machine))
    return lambda: changes(machine)[before:]


def test_an_own_image_never_serves_a_function_of_the_same_name(local, machine, news):
    told = f"cat {LOADED}; echo '' $XILINX_VISIBLE_DEVICES $REFAB_PCI_ADDRESSES"
    assert run(local, machine, told, image=machine.root / "own.xclbin") == f"{OWN} 0 {ADDRESS}"
    assert run(local, machine, told, function="vadd") == f"{SHARED} 0 {ADDRESS}"
    assert news() == ["program", "reset", "program"]


def test_a_card_is_read_again_after_a_whole_job_and_reset_only_for_another_user(local, machine, news):
    run(local, machine, f"printf {OWN} > {LOADED}", image="vadd")
    wait_until(lambda: region(local).image is None, "the job's own load to be seen")
    assert (run(local, machine, f"cat {LOADED}", device_type=PLATFORM), news()) == (OWN, [])

    async def submit_as_another_user():
        spec = JobSpec(command=("cat", LOADED), folder=str(machine.root), device_type=PLATFORM)
        async with await connect(bus_settings(HomePaths(local.home)), "test") as bus:
            return await ask(bus, SubmitJob(spec=spec, owner="another", unix_user=getpass.getuser(), key="another"))

    local.await_state(job := asyncio.run(submit_as_another_user()).id, "succeeded")
    assert (set(local.client.logs(job).decode()), news()) == ({"0", "-"}, ["reset"])


def test_a_card_is_reset_after_a_job_that_hung(local, machine, news):
    job = local.client.submit(["sleep", "600"], image="vadd", time="100ms").id
    local.await_state(job, "failed")
    wait_until(lambda: region(local).state == "blank", "the reset")
    assert news() == ["reset"]


def test_a_card_that_a_job_left_hanging_is_back_at_once_when_resumed(local, machine, news):
    run(local, machine, "echo yes > ill", image="vadd")
    wait_until(lambda: region(local).state == "unhealthy", "the fault")
    job = local.client.submit(["cat", LOADED], folder=machine.root, function="vadd").id
    # The accelerator resets the card only if it too has heard of the fault, which came before this job.
    wait_until(lambda: list(local.client.events(job=job, types=["build-deferred"])), "the accelerator's answer")
    local.refab("devices", "resume", CARD)
    local.await_state(job, "succeeded")
    assert local.client.logs(job).decode() == SHARED
    assert news() == ["reset", "program"]


def test_a_load_is_repeated_after_a_crash_once_its_tool_has_gone(local, machine, news):
    machine.fail("hang")
    job = local.client.submit(["cat", LOADED], folder=machine.root, image=machine.root / "own.xclbin").id
    hung = machine.root / "hung"
    tool = psutil.Process(int(wait_until(lambda: hung.exists() and hung.read_text(), "the load to hang")))
    copy = Path(tool.cmdline()[-1])
    machine.fail("")
    try:
        local.kill("worker:n1")
        wait_until(lambda: len(list(copy.parent.parent.glob(f"{copy.parent.name[:20]}*"))) == 2, "the second try")
        assert (news(), local.client.job(job).attempts) == (["program"], ())
    finally:
        for process in (*tool.children(), tool):
            process.kill()

    local.await_state(job, "succeeded")
    assert (local.client.logs(job).decode(), news(), copy.exists()) == (OWN, ["program", "program"], False)
