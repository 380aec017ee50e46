"""`kill -9` of any part loses no job and repeats none. The jobs' own side effects are the witness."""

import os
import signal
import sys
from collections import Counter

import psutil
import pytest

from support.cluster import LocalCluster
from support.waiting import wait_until

pytestmark = pytest.mark.heavy

CLUSTER = """
nodes:
  - name: n1
    cpus: 4
    memory: 4G
    devices: [{name: fpga0, driver: emulated, type: emu}]
images:
  - {name: hash, type: emu, functions: {sha256: 2}}
"""
PARTS = ["scheduler", "inventory", "accelerator", "monitor", "gateway", "worker:n1", "nats"]

# Jobs from the 100th on wait for the test's word, so the kill lands in the middle however fast they run.
JOB = """
echo $REFAB_ARRAY_INDEX >> ran
while [ $REFAB_ARRAY_INDEX -ge 100 ] && [ ! -e go ]; do sleep 0.01; done
echo out $REFAB_ARRAY_INDEX
"""


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def local(request, tmp_path_factory):
    url = request.getfixturevalue("postgres_server").fresh_url() if request.param == "postgres" else None
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER, {"REFAB_DATABASE_URL": url}) as cluster:
        yield cluster


def lines(path):
    return path.read_text().split() if path.exists() else []


@pytest.mark.parametrize("part", PARTS)
def test_each_of_200_jobs_runs_exactly_once(local, part, tmp_path):
    array = local.client.submit(["sh", "-c", JOB], array="1-200", folder=tmp_path).id
    wait_until(lambda: len(lines(tmp_path / "ran")) >= 30, "some jobs to run")
    os.kill(local.pid(part), signal.SIGKILL)
    (tmp_path / "go").touch()

    assert local.client.wait(array, timeout=120).jobs["succeeded"] == 200, local.logs()
    assert Counter(lines(tmp_path / "ran")) == {str(index): 1 for index in range(1, 201)}
    assert {len(job.attempts) for job in local.client.jobs(array)} == {1}
    assert local.client.logs(array) == "".join(f"out {index}\n" for index in range(1, 201)).encode()
    wait_until(lambda: local.client.nodes()[0].cpus.used == 0, "every allocation to be released")


def test_a_running_function_job_outlives_its_worker(local, tmp_path):
    script = """
import json, os, time
from refab_devices.emulated_client import call
print("before", flush=True)
while not os.path.exists("go"):
    time.sleep(0.01)
print(call(json.loads(os.environ["REFAB_DEVICES"])[0]["address"], b"abc").decode()[:8])
"""
    job = local.client.submit([sys.executable, "-c", script], function="sha256", folder=tmp_path).id
    local.await_state(job, "running")
    reports = len(list(local.client.events(types=["node-reported"])))
    local.kill("worker:n1")
    wait_until(lambda: len(list(local.client.events(types=["node-reported"]))) > reports, "the worker to be back")
    (tmp_path / "go").touch()

    assert local.client.wait(job, timeout=60).jobs["succeeded"] == 1
    assert (local.client.logs(job), len(local.client.job(job).attempts)) == (b"before\nba7816bf\n", 1)


def test_a_retry_never_runs_beside_the_orphans_of_a_killed_launcher(local, tmp_path):
    script = """
if [ $REFAB_ATTEMPT = 1 ]; then setsid sleep 600 & echo $PPID $! > new; echo first; mv new pids; wait; fi
grep -s State /proc/$(cut -d' ' -f2 pids)/status | grep -v zombie || echo alone
"""
    job = local.client.submit(["sh", "-c", script], folder=tmp_path).id
    launcher, _ = wait_until(lambda: lines(tmp_path / "pids"), "the job to start")
    wait_until(lambda: local.client.logs(job), "its first line")
    os.kill(int(launcher), signal.SIGKILL)

    assert local.client.wait(job, timeout=60).jobs["succeeded"] == 1
    assert [attempt.outcome for attempt in local.client.job(job).attempts] == ["lost", "exited"]
    assert local.client.logs(job) == b"first\nalone\n"


def test_down_ends_running_jobs_and_up_runs_them_again(local, tmp_path):
    job = local.client.submit(["sh", "-c", "echo $$ >> pids; [ $REFAB_ATTEMPT = 2 ] || sleep 600"], folder=tmp_path).id
    (pid,) = wait_until(lambda: lines(tmp_path / "pids"), "the job to start")
    local.refab("down")
    assert not psutil.pid_exists(int(pid))

    local.up()
    assert local.client.wait(job, timeout=60).jobs["succeeded"] == 1
    assert [attempt.outcome for attempt in local.client.job(job).attempts] == ["interrupted", "exited"]


def test_the_jobs_of_a_silent_worker_run_elsewhere(tmp_path):
    nodes = "nodes: [{name: a, cpus: 1}, {name: b, cpus: 1}]"
    quick = {"REFAB_HEARTBEAT_INTERVAL": "100ms", "REFAB_UNREACHABLE_AFTER": "3s", "REFAB_UNREACHABLE_TOLERATION": "0s"}
    with LocalCluster(tmp_path / "home", nodes, quick) as local:
        script = "echo $$ >> pids; [ $REFAB_ATTEMPT = 2 ] || exec sleep 600"
        job = local.client.submit(["sh", "-c", script], folder=tmp_path).id
        first = local.await_state(job, "running").attempts[0].node
        (pid,) = wait_until(lambda: lines(tmp_path / "pids"), "the first attempt's pid")
        worker = psutil.Process(local.pid(f"worker:{first}"))
        worker.suspend()
        try:
            assert local.client.wait(job, timeout=60).jobs["succeeded"] == 1
            assert {node.name: node.state for node in local.client.nodes()}[first] == "unreachable"
        finally:
            worker.resume()

        wait_until(lambda: {node.state for node in local.client.nodes()} == {"ready"}, "the node to return")
        assert not psutil.pid_exists(int(pid))
        assert [(a.node == first, a.outcome) for a in local.client.job(job).attempts] == [
            (True, "lost"),
            (False, "exited"),
        ]
