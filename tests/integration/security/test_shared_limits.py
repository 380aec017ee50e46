"""One user who fills a limit on concurrent work does not stop other users."""

import getpass
import json
import subprocess
import sys

import pytest

from refab import Client
from refab_common.tree import LOCAL_JOBS
from refab_scheduler.adapters.image_files import READS_AT_ONCE
from refab_workflow.app import READERS
from support.cluster import LocalCluster
from support.waiting import wait_until

CLUSTER = "nodes: [{name: n1, cpus: 2, devices: [{name: fpga0, driver: emulated, type: emu, load_time: 1ms}]}]"
# The cluster's processes load this at their start. Opening a file whose name begins with `slow` then takes until the
# test lets it go on, as it would on a file server that hangs. A file named `opening-*` shows that it has begun.
SLOW_FILES = """
import os, sys, time
def wait(event, args):
    if event == "open" and isinstance(args[0], str | os.PathLike) and os.path.basename(args[0]).startswith("slow"):
        folder, name = os.path.split(args[0])
        if not os.path.exists(f"{folder}/flow.yaml"):  # It is the gateway's copy of an image file.
            return
        open(f"{folder}/opening-{name}", "w").close()
        while not os.path.exists(f"{folder}/go"):
            time.sleep(0.05)
sys.addaudithook(wait)
"""
MANY_BLOCKED_CALLS = """
import asyncio, threading
from refab_common.runtime.process import run_process
async def serve(stop):
    everyone = threading.Barrier(100, timeout=30)
    await asyncio.gather(*(asyncio.to_thread(everyone.wait) for _ in range(100)))
run_process(serve)
"""


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    (modules := tmp_path_factory.mktemp("modules")).joinpath("sitecustomize.py").write_text(SLOW_FILES)
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER, {"PYTHONPATH": str(modules)}) as cluster:
        cluster.client.add_user("bea", unix_user=getpass.getuser())
        yield cluster


@pytest.fixture
def other(live, tmp_path, monkeypatch):
    """The client of a second user."""
    monkeypatch.chdir(tmp_path)  # The nodes of a workflow run in the folder from which it was submitted.
    yield Client(live.client.url, live.client.create_token("bea").token)
    (tmp_path / "go").touch()


def submit_workflow(client, folder, nodes):
    (folder / "flow.yaml").write_text(json.dumps({"nodes": nodes}))
    return client.submit_workflow(folder / "flow.yaml").id


def assert_succeeds(client, id):
    assert client.wait(id, timeout=60).settled
    assert client.job(id).state == "succeeded"


def await_slow_reads(folder, count):
    wait_until(lambda: len(list(folder.glob("opening-*"))) == count, "the slow reads to begin")


def test_one_users_local_jobs_do_not_stop_anothers_workflow_scripts(live, other, tmp_path):
    many = live.client.submit("sleep 600", local=True, array=f"1-{LOCAL_JOBS}").id
    wait_until(lambda: live.client.job(many).counts["running"] == LOCAL_JOBS, "the local jobs to start")
    assert_succeeds(other, submit_workflow(other, tmp_path, {"a": {"command": "true", "pre": "true"}}))
    live.client.cancel(many)


def test_one_users_slow_node_files_do_not_stop_anothers_workflow(live, other, tmp_path):
    def nodes_that_read(names):
        for name in names:
            (tmp_path / name).write_text("command: 'true'")
        return {f"n{at}": {"file": name} for at, name in enumerate(names)}

    slow = submit_workflow(live.client, tmp_path, nodes_that_read([f"slow{at}.yaml" for at in range(READERS)]))
    await_slow_reads(tmp_path, READERS)
    assert_succeeds(other, submit_workflow(other, tmp_path, nodes_that_read(["quick.yaml"])))
    (tmp_path / "go").touch()
    assert_succeeds(live.client, slow)


def test_one_users_slow_image_files_do_not_stop_anothers_job(live, other, tmp_path):
    def nodes_that_load(names):
        made = {"make": {"command": ["sh", "-c", 'for f; do echo "$f" > "$f"; done', "sh", *names]}}
        loads = {"parents": "make", "command": "true", "device_type": "emu"}
        return made | {f"n{at}": loads | {"image": f"./{name}"} for at, name in enumerate(names)}

    slow = submit_workflow(live.client, tmp_path, nodes_that_load([f"slow{at}.bin" for at in range(READS_AT_ONCE)]))
    await_slow_reads(tmp_path, READS_AT_ONCE)
    assert_succeeds(other, submit_workflow(other, tmp_path, nodes_that_load(["quick.bin"])))
    (tmp_path / "go").touch()
    assert_succeeds(live.client, slow)


def test_blocking_calls_in_a_service_do_not_wait_for_each_other():
    subprocess.run([sys.executable, "-c", MANY_BLOCKED_CALLS], check=True)
