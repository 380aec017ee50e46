"""Futures outlive restarts of the cluster's parts."""

import os
import signal

import psutil
import pytest

from refab import Executor
from support.cluster import LocalCluster
from support.jobs.python_functions import has_ended, square, started_pids, wait_for_file
from support.waiting import wait_until

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("part", ["gateway", "scheduler", "worker:n1", "nats"])
def test_a_call_that_ends_while_a_part_is_down_runs_once(local, gate, part):
    with Executor(local.client, cpus=2) as pool:
        future = pool.submit(wait_for_file, gate, "kept")
        following = pool.map(square, range(50))
        pid, _ = wait_until(lambda: future.running() and started_pids(gate), "the call to run")
        os.kill(local.pid(part), signal.SIGSTOP)
        gate.touch()
        wait_until(lambda: has_ended(pid), "the call to end")
        local.kill(part)

        assert future.result(90) == "kept"
        assert list(following) == list(map(square, range(50)))
    assert len(gate.with_suffix(".started").read_text().splitlines()) == 1


def test_a_result_that_waits_for_the_gateway_survives_a_restart_of_the_worker(local, gate):
    with Executor(local.client) as pool:
        future = pool.submit(wait_for_file, gate, "kept")
        pid, _ = wait_until(lambda: future.running() and started_pids(gate), "the call to run")
        os.kill(local.pid("gateway"), signal.SIGSTOP)
        gate.touch()
        wait_until(lambda: has_ended(pid), "the call to end")
        local.kill("worker:n1")
        local.kill("gateway")

        assert future.result(90) == "kept"
    assert len(local.client.job(future.job_id).attempts) == 1
    wait_until(lambda: not list(local.home.glob("data/worker.n1/call-results/*")), "the node's copies to be removed")


def test_a_call_whose_launcher_dies_runs_again(local, gate):
    with Executor(local.client) as pool:
        future = pool.submit(wait_for_file, gate, "again")
        pids = wait_until(lambda: future.running() and started_pids(gate), "the call to run")
        os.kill(psutil.Process(pids[1]).ppid(), signal.SIGKILL)
        wait_until(lambda: all(map(has_ended, pids)), "the call and its interpreter to be killed")
        gate.touch()

        assert future.result(90) == "again"
    assert [attempt.outcome for attempt in local.client.job(future.job_id).attempts] == ["lost", "exited"]


def test_the_decisions_about_calls_replay(local, tmp_path):
    with Executor(local.client) as pool:
        assert list(pool.map(square, range(3))) == [0, 1, 4]
    for options in ([], ["--redact"]):
        (tmp_path / "export").write_text(local.refab("events", "export", *options).stdout)
        local.refab("events", "replay", "--verify", tmp_path / "export")


def test_a_rescue_runs_a_failed_call_again(local, tmp_path):
    with Executor(local.client) as pool:
        failed = pool.submit(os.path.getsize, tmp_path / "late")
        assert isinstance(failed.exception(), FileNotFoundError)
        (tmp_path / "late").write_text("abc")
        local.refab("rescue", failed.job_id)

        assert pool.future(failed.job_id).result() == 3


def test_the_arguments_of_a_waiting_call_outlive_the_retention_and_its_result_does_not(tmp_path):
    settings = {"REFAB_JOB_FILE_RETENTION": "3s", "REFAB_FILE_SWEEP_INTERVAL": "200ms"}
    with LocalCluster(tmp_path / "home", "nodes: [{name: n1, cpus: 1}]", settings) as local:
        earlier = local.client.submit(["true"], hold=True)
        with Executor(local.client, after=earlier.id) as waiting, Executor(local.client) as pool:
            later = waiting.submit(len, bytes(100_000))
            try:
                ended = pool.submit(square, 3)
                assert ended.result() == 9
                wait_until(lambda: "has expired" in str(pool.future(ended.job_id).exception()), "the result to expire")
            finally:
                local.client.release(earlier)

        assert later.result() == 100_000
