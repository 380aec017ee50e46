"""Real processes: how they start, end, and are measured."""

import json
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from refab_common.units import MIB
from support.cluster import LocalCluster
from support.shared import shared_path
from support.waiting import wait_until

CLUSTER = "nodes: [{name: n1, cpus: 2, memory: 4G}]"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    settings = {"REFAB_STOP_GRACE": "300ms"}
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER, settings) as cluster:
        yield cluster


def run(local, command, **options):
    job = local.client.submit(["sh", "-c", command] if isinstance(command, str) else command, **options).id
    assert local.client.wait(job, timeout=60).settled
    return local.client.job(job)


def test_a_job_gets_its_folder_its_environment_and_no_secret(local, tmp_path):
    job = run(local, ["env", "-0"], array="7", folder=tmp_path, env={"GREETING": "a b\n$c"})
    variables = dict(line.split("=", 1) for line in local.client.logs(job.id).decode().split("\0")[:-1])

    expected = {"REFAB_JOB_ID": f"{job.id}.7", "REFAB_ARRAY_INDEX": "7", "REFAB_ATTEMPT": "1", "REFAB_NODE": "n1"}
    assert (
        variables.items() >= (expected | {"REFAB_DEVICES": "[]", "PWD": str(tmp_path), "GREETING": "a b\n$c"}).items()
    )
    assert not {"REFAB_TOKEN", "REFAB_NATS_URL"} & variables.keys()
    assert "a b" not in json.dumps(list(local.client.events(job=job.id)))


@pytest.mark.parametrize(
    ("content", "mode", "exit_code", "message"),
    [
        (None, 0, 127, "cannot run ./job (No such file or directory) on n1"),
        ("true", 0o644, 126, "cannot run ./job (Permission denied) on n1"),
        ("#!/bin/sh\r\ntrue", 0o755, 127, "its interpreter is missing"),
        ("exit 4", 0o755, 4, "exited with 4 on n1"),
        ("#!/bin/sh\nkill -SEGV $$", 0o755, 139, "ended by SIGSEGV on n1"),
    ],
)
def test_a_failure_says_what_went_wrong(local, tmp_path, content, mode, exit_code, message):
    if content:
        (tmp_path / "job").write_bytes(content.encode())
        (tmp_path / "job").chmod(mode)
    job = run(local, ["./job"], folder=tmp_path)
    assert (job.state, job.exit_code) == ("failed", exit_code)
    assert message in job.reason.message


def test_a_missing_folder_holds_the_job_until_it_is_there(local, tmp_path):
    (folder := tmp_path / "work").mkdir()
    job = local.client.submit(["pwd"], folder=folder, hold=True).id
    folder.rmdir()
    local.client.release(job)
    assert str(folder) in local.await_state(job, "held").reason.message

    folder.mkdir()
    local.client.release(job)
    local.await_state(job, "succeeded")
    assert local.client.logs(job) == f"{folder}\n".encode()


@pytest.mark.parametrize("ending", ["cancel", "time-limit", "exit"])
def test_no_process_outlives_its_job(local, tmp_path, ending):
    script = "(trap '' TERM; sleep 600) & a=$!; setsid env -i sleep 600 & echo $a $! > new; mv new pids"
    options = {"time": "2s"} if ending == "time-limit" else {}
    command = ["sh", "-c", script if ending == "exit" else f"{script}; wait"]
    job = local.client.submit(command, folder=tmp_path, **options).id
    wait_until((tmp_path / "pids").exists, "the children to start")
    if ending == "cancel":
        local.client.cancel(job)
    local.client.wait(job, timeout=60)

    assert local.client.job(job).state == {"cancel": "cancelled", "time-limit": "failed", "exit": "succeeded"}[ending]
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "pids").read_text().split())


def test_a_running_jobs_peak_comes_from_its_samples(local, tmp_path):
    hog = [sys.executable, "-c", "import time; held = b'x' * (100 << 20); time.sleep(600)"]
    job = local.client.submit(["sh", "-c", '"$@" & "$@" & wait', "sh", *hog]).id
    wait_until(lambda: (local.client.job(job).peak_memory_bytes or 0) > 200 * MIB, "both children to be counted")
    local.client.cancel(job)

    assert 200 * MIB < local.await_state(job, "cancelled").peak_memory_bytes < 240 * MIB
    assert max(e["data"]["memory_bytes"] for e in local.client.events(job=job, types=["job-usage-sampled"])) > 200 * MIB


def test_jobs_that_share_an_allocation_keep_their_own_exit_code_output_and_peak(local):
    hog = f"{sys.executable} -c \"b'x' * (150 << 20)\""
    script = f"i=$REFAB_ARRAY_INDEX; echo out $i; echo err $i >&2; [ $i != 40 ] || {hog}; exit $((i % 5))"
    array = run(local, script, array="1-120").id

    assigned = local.client.events(job=array, types=["jobs-assigned"])
    assert max(len(event["data"]["batches"][0]["runs"]) for event in assigned) > 1
    for index, job in enumerate(local.client.jobs(array), 1):
        assert job.exit_code == index % 5
        assert (job.peak_memory_bytes > 150 * MIB) if index == 40 else (0 < job.peak_memory_bytes < 30 * MIB)
        assert local.client.logs(job.id) == f"out {index}\n".encode()
        assert local.client.logs(job.id, stderr=True) == f"err {index}\n".encode()


def test_jobs_taken_back_from_behind_a_long_one_run_once(local, tmp_path):
    script = "echo $REFAB_ARRAY_INDEX >> ran; [ $REFAB_ARRAY_INDEX != 50 ] || exec sleep 600"
    array = local.client.submit(["sh", "-c", script], array="1-150", folder=tmp_path).id
    wait_until(lambda: local.client.job(array).counts["succeeded"] == 149, "all but the long job to end")
    wait_until(lambda: "50" in (tmp_path / "ran").read_text().split(), "the long job to begin")
    local.client.cancel(array)
    local.client.wait(array, timeout=60)

    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(1, 151))


def test_a_worker_runs_more_jobs_than_its_soft_file_limit_would_allow(tmp_path, monkeypatch):
    # The limit is not for this process, in which earlier tests may have left more files open.
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nulimit -Sn 64 && exec {shlex.quote(sys.executable)} "$@"')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    with LocalCluster(tmp_path / "home", "nodes: [{name: n1, cpus: 40, memory: 40G}]") as local:
        only_core = {"REFAB_SOFT_LIMITS": "core=0"}  # So the limit on files is the worker's, and not the submitter's.
        array = local.client.submit(["sh", "-c", "ulimit -n; exec sleep 600"], array="1-40", env=only_core).id
        wait_until(lambda: local.client.logs(array) == b"64\n" * 40, "all to run at once, with the user's limit")


def test_twelve_jobs_of_a_real_image_cause_one_load_and_run_six_at_a_time(tmp_path: Path):
    image = shared_path("data/devices/xclbin/filter2d_6cu.awsxclbin")
    cluster = f"""
nodes: [{{name: n1, cpus: 16, memory: 16G, devices: [{{name: fpga0, driver: emulated, type: emu}}]}}]
images: [{{name: filter, type: emu, file: "{image}"}}]
"""
    script = 'echo "$REFAB_DEVICES"; while [ ! -e go-$(( (REFAB_JOB_ID - 1) / 6 )) ]; do sleep 0.02; done'
    with LocalCluster(tmp_path / "home", cluster) as local:
        client = local.client
        jobs = [client.submit(["sh", "-c", script], function="Filter2DKernel", folder=tmp_path).id for _ in range(12)]
        for wave in (0, 1):
            six = jobs[6 * wave : 6 * wave + 6]
            wait_until(lambda six=six: [job.id for job in client.jobs(state="running")] == six, "six jobs to run")
            assert client.devices()[0].regions[0].functions["Filter2DKernel"].model_dump() == {"total": 6, "used": 6}
            (tmp_path / f"go-{wave}").touch()
            assert client.wait(*six, timeout=60).jobs["succeeded"] == 6
            assert sorted(json.loads(client.logs(job))[0]["instance"] for job in six) == list(range(6))
        assert len(list(client.events(types=["reprogram-requested"]))) == 1


def test_jobs_that_follow_each_other_on_one_allocation_each_get_their_own_variables(local, tmp_path):
    """Each takes both CPUs, so one launcher runs them all, and may reuse the environment of the one before."""
    gate = local.client.submit("until test -e go; do sleep 0.05; done", cpus=2, folder=tmp_path).id
    cases = [("a", tmp_path), ("a", tmp_path), ("b", tmp_path), ("b", tmp_path.parent), ("a", tmp_path.parent)]
    ids = [
        local.client.submit(["printenv", "WORD", "PWD", "REFAB_JOB_ID"], cpus=2, env={"WORD": word}, folder=folder).id
        for word, folder in cases
    ]
    (tmp_path / "go").touch()

    assert local.client.wait(gate, *ids, timeout=60).jobs["succeeded"] == 6
    expected = [f"{word}\n{folder}\n{id}\n" for (word, folder), id in zip(cases, ids, strict=True)]
    assert [local.client.logs(id).decode() for id in ids] == expected


def test_commands_take_a_job_of_an_array_by_each_of_its_three_ids(local):
    array = local.json("submit", "--array", "6-7", "--wait", "--", "sh", "-c", "echo task $REFAB_ARRAY_INDEX")["id"]
    job = local.json("show", f"{array}.7")
    for id in (f"{array}_7", str(job["slurm_id"])):
        assert local.json("show", id) == job
        assert [one["id"] for one in local.json("jobs", id)] == [job["id"]]
        assert local.refab("logs", id).stdout == "task 7\n"
        assert job["id"] in {event["data"].get("job") for event in local.events("--job", id)}
        local.refab("wait", id)
        dependent = local.json("submit", "--after", id, "--wait", "--", "true")["id"]
        assert local.json("show", dependent)["spec"]["after"] == [f"ok:{job['id']}"]
