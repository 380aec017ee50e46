"""Peaks and overuse as users meet them."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from refab_common.bus.connection import connect
from refab_common.contracts.usage import PACE
from refab_common.errors import BadInput, NotFound
from refab_common.units import MIB, format_size
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import bus_settings
from support.cluster import LocalCluster
from support.waiting import wait_until

UNTIL_GO = "while not os.path.exists('go'): time.sleep(0.01)"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    nodes = "nodes: [{name: n1, cpus: 2, memory: 4G}]"
    with LocalCluster(tmp_path_factory.mktemp("home"), nodes, {"REFAB_STOP_GRACE": "600s"}) as cluster:
        yield cluster


def hog(then=""):
    return [sys.executable, "-I", "-S", "-c", f"import os, time\nheld = b'x' * (200 << 20)\n{then}"]


def once_warned(local, id):
    """The answer that has the warning. A later one would lack its peak if the monitor were slow."""
    return wait_until(lambda: (job := local.client.job(id)).warnings and job, "the warning, while it runs")


def test_a_node_shows_the_peak_and_series_of_its_running_job(local, tmp_path):
    node = {"command": hog(UNTIL_GO), "folder": str(tmp_path)}
    (file := tmp_path / "flow.yaml").write_text(json.dumps({"nodes": {"step": node}}))
    flow = local.client.submit_workflow(file).id
    assert once_warned(local, f"{flow}.0").peak_memory_bytes > 128 * MIB
    wait_until(lambda: local.client.usage_series(f"{flow}.0").points, "a series")
    (tmp_path / "go").touch()
    local.await_state(flow, "succeeded")


def test_every_view_shows_one_peak_and_auto_applies_the_suggestion(local, tmp_path):
    id = local.client.submit(hog(UNTIL_GO), name="fit", folder=tmp_path).id
    running = once_warned(local, id).attempts[0]
    wait_until(lambda: len(local.client.usage_series(id).points) > 1, "a series")
    (tmp_path / "go").touch()
    job = local.await_state(id, "succeeded")
    wait_until(lambda: local.client.usage_profile("fit").attempts, "the monitor to hear of the end")

    peak, shown = job.peak_memory_bytes, local.json("usage", id)
    (exited,) = local.client.events(job=id, types=["job-exited"])
    assert 128 * MIB < running.peak_memory_bytes <= peak == pytest.approx(200 * MIB, abs=16 * MIB)
    assert {
        job.attempts[0].peak_memory_bytes,
        local.client.jobs(id)[0].peak_memory_bytes,
        exited["data"]["peak_memory_bytes"],
        shown["peak_memory_bytes"],
        shown["profile"]["peak_memory_bytes"]["max"],
        max(point["memory_bytes"] for point in shown["points"]),
    } == {peak}
    assert (shown["requested_memory_bytes"], shown["rounded_peak_bytes"]) == (128 * MIB, 224 * MIB)
    text = local.refab("usage", id).stdout
    assert all(part in text for part in (format_size(peak), "128 MiB", "█", "--memory 256M"))

    again = local.json("submit", "--memory", "auto", "--name", "fit", "--", "true")["id"]
    assert local.client.job(again).spec.memory_bytes == 256 * MIB
    (file := tmp_path / "job.yaml").write_text("{name: fit, command: [sleep, '0'], memory: auto, hold: true}")
    for options, size in (((), 256 * MIB), (("--memory", "64M"), 64 * MIB)):
        assert local.client.job(local.json("submit", file, *options)["id"]).spec.memory_bytes == size
    assert local.client.job(local.client.submit("true", name="new", memory="auto").id).spec.memory_bytes == 128 * MIB
    with pytest.raises(NotFound, match="has had 1 attempt"):
        local.client.usage_series(id, attempt=2)


def test_a_job_that_overran_and_exited_with_3_failed_because_of_the_3(local):
    job = local.await_state(local.client.submit(hog("os._exit(3)")).id, "failed")
    assert (job.reason.code, job.exit_code) == ("exit-code", 3)
    assert "over the 128 MiB" in job.warnings[0]


def test_a_killed_job_runs_again_with_more(local):
    command = hog("time.sleep(600 if os.environ['REFAB_ATTEMPT'] == '1' else 0)")
    first, second = local.await_state(local.client.submit(command, on_memory_overuse="retry").id, "succeeded").attempts
    assert f"{format_size(first.peak_memory_bytes)}, over its limit of 128 MiB on n1" in first.reason.message
    assert (first.outcome, second.requested_memory_bytes) == ("memory-limit", 256 * MIB)


def test_a_suspended_job_goes_on_when_released(local, tmp_path):
    command = [sys.executable, "-m", "refab_cli", "run", "--on-memory-overuse", "suspend", "--", *hog(UNTIL_GO)]
    with subprocess.Popen(command, env=local.env, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as run:
        id = next(line for line in run.stderr if "is suspended: its memory peaked at" in line).split()[2]
        assert f"`refab release {id}`" in next(run.stderr)
        (tmp_path / "go").touch()
        assert not local.client.wait(id, timeout=0.2).settled
        local.client.release(id)
    assert (run.returncode, len(local.client.job(id).attempts)) == (0, 1)


def test_an_attempt_that_loses_its_launcher_keeps_its_peak(local, tmp_path):
    command = ["sh", "-c", 'echo $PPID > launcher; exec "$@"', "sh", *hog("time.sleep(600)")]
    id = local.client.submit(command, rerun=False, folder=tmp_path).id
    wait_until(lambda: (local.client.job(id).peak_memory_bytes or 0) >= 200 * MIB, "its peak")
    os.kill(int((tmp_path / "launcher").read_text()), signal.SIGKILL)
    (lost,) = local.await_state(id, "held").attempts
    assert (lost.outcome, lost.peak_memory_bytes >= 200 * MIB, lost.usage.peak_is_lower_bound) == ("lost", True, True)


def test_resources_are_freed_only_when_the_last_process_has_gone(local, tmp_path):
    child = "trap 'touch asked' TERM; echo $$ > new; mv new pid; until [ -e go ]; do sleep 0.01; done"
    id = local.client.submit(["sh", "-c", 'setsid sh -c "$0" & wait', child], cpus=2, folder=tmp_path).id
    wait_until((tmp_path / "pid").exists, "the child")
    child = psutil.Process(int((tmp_path / "pid").read_text()))
    main = child.parent()
    following = local.client.submit("true").id
    local.client.cancel(id)
    try:
        wait_until(lambda: (tmp_path / "asked").exists() and not main.is_running(), "only the child to be left")
        assert not local.client.wait(following, timeout=0.2).settled
        assert (local.client.why(id).code, local.client.nodes()[0].cpus.used) == ("cancelling", 2)
    finally:
        (tmp_path / "go").touch()
    local.await_state(following, "succeeded")
    assert (local.client.job(id).state, child.is_running()) == ("cancelled", False)


@pytest.mark.parametrize("options", [{"on_memory_overuse": "swap"}, {"on_memory_overuse": "retry", "rerun": False}])
def test_a_policy_that_cannot_be_followed_is_refused(local, options):
    with pytest.raises(BadInput, match="overuse"):
        local.client.submit("true", **options)


def test_jobs_report_less_often_when_the_monitor_asks(local):
    async def ask():
        async with await connect(bus_settings(HomePaths(local.home)), "test") as bus:
            for word in (b"nonsense", b"8"):
                await bus.publish(PACE, word)
            await bus.flush()

    asyncio.run(ask())
    id = local.client.submit(["sleep", "1"], name="paced").id
    wait_until(lambda: local.client.usage_profile("paced").attempts, "its final sample")
    assert len(list(local.client.events(job=id, types=["job-usage-sampled"]))) <= 3
