"""A file store that is full for a while loses no result. A limit on the size of the gateway's files makes it full."""

import os
import resource
from contextlib import contextmanager

import pytest

from refab import Executor, ImageConfig, RefabError
from support.cluster import LocalCluster
from support.waiting import wait_until

CLUSTER = "nodes: [{name: n1, cpus: 2, devices: [{name: fpga0, driver: emulated, type: emu}]}]"
ROOM_BYTES = 8 << 20
"""The gateway's database and log stay below this size."""
FILE_BYTES = ROOM_BYTES + (1 << 20)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER) as cluster:
        yield cluster


@contextmanager
def full_store(local):
    """Gives a function that returns once some part has logged that it will send a refused file again."""

    def refusals():
        return sum(log.read_text().count("FileStoreFull") for log in local.home.glob("logs/*.log"))

    gateway = local.pid("gateway")
    earlier = refusals()
    limits = resource.prlimit(gateway, resource.RLIMIT_FSIZE)
    resource.prlimit(gateway, resource.RLIMIT_FSIZE, (ROOM_BYTES, limits[1]))
    try:
        yield lambda: wait_until(lambda: refusals() > earlier, "a file to wait for room")
    finally:
        resource.prlimit(gateway, resource.RLIMIT_FSIZE, limits)


def submit_writer(local, folder):
    command = ["sh", "-c", f"head -c {FILE_BYTES} /dev/urandom > result"]
    return local.client.submit(command, folder=folder, sandbox=True, output="result").id


def test_an_output_waits_for_room(local, tmp_path):
    with full_store(local) as await_refusal:
        job = submit_writer(local, tmp_path)
        await_refusal()

    assert local.client.wait(job, timeout=60).jobs["succeeded"] == 1
    assert len(local.client.job(job).attempts) == 1
    assert (tmp_path / "result").stat().st_size == FILE_BYTES


def test_a_job_that_waits_for_room_can_be_cancelled_and_leaves_no_draft(local, tmp_path):
    with full_store(local) as await_refusal:
        job = submit_writer(local, tmp_path)
        await_refusal()
        local.client.cancel(job)
        local.await_state(job, "cancelled")

    (drafts,) = local.home.rglob("drafts")
    assert not list(drafts.iterdir())


def test_a_calls_result_waits_for_room_and_its_argument_is_refused(local):
    with Executor(local.client) as pool, full_store(local) as await_refusal:
        future = pool.submit(os.urandom, FILE_BYTES)
        await_refusal()
        with pytest.raises(RefabError, match="file store"):
            pool.submit(len, os.urandom(FILE_BYTES))

    assert len(future.result()) == FILE_BYTES
    assert len(local.client.job(future.job_id).attempts) == 1


def test_a_built_image_waits_for_room(local, tmp_path):
    # The output equals the source, which is already stored. So only the gateway's copy of the image lacks room.
    (tmp_path / "top.v").write_bytes(b"x" * FILE_BYTES)
    build = {"command": ["cp", "top.v", "top.bin"], "sources": "top.v", "folder": tmp_path, "output": "top.bin"}
    local.client.add_image(ImageConfig(name="large", type="emu", functions={"large": 1}, build=build))

    with full_store(local) as await_refusal:
        job = local.client.submit(["true"], function="large").id
        await_refusal()

    assert local.client.wait(job, timeout=60).jobs["succeeded"] == 1
    assert [job.state for job in local.client.jobs() if job.name == "image-build-large"] == ["succeeded"]
