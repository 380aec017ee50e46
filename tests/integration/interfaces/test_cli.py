"""The `refab` command, as a user types it."""

import hashlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from refab.home import is_supervised
from support.cluster import LocalCluster
from support.command_line.in_process import run_in_this_process
from support.hardware.xclbin import build_xclbin
from support.waiting import wait_until

EXAMPLES = Path(__file__).parents[3] / "examples"
REFAB = [sys.executable, "-m", "refab_cli"]


@pytest.fixture(scope="module")
def home(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def cluster(home: Path) -> Iterator[LocalCluster]:
    with LocalCluster(home, (EXAMPLES / "cluster.yaml").read_text(), real_processes=True) as cluster:
        yield cluster


def start(home: Path, *command: Any, **variables: str) -> subprocess.Popen[bytes]:
    variables["REFAB_HOME"] = str(home)
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=os.environ | variables)


def finish(home: Path, *command: Any, **variables: str) -> tuple[int, bytes, str]:
    with start(home, *command, **variables) as process:
        output, errors = process.communicate()
    return process.returncode, output, errors.decode()


def finish_in_this_process(home: Path, *words: Any, **variables: str) -> tuple[int, str, str]:
    done = run_in_this_process([str(word) for word in words], os.environ | variables | {"REFAB_HOME": str(home)})
    return done.returncode, done.stdout, done.stderr


def test_help_imports_nothing_heavy(tmp_path: Path) -> None:
    status, output, imports = finish(tmp_path, *REFAB, "--help", PYTHONPROFILEIMPORTTIME="1")

    assert (status, output.split()[:2]) == (0, [b"Usage:", b"refab"])
    assert {"pydantic", "rich", "yaml", "asyncio"}.isdisjoint(imports.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("submit --memory lots -- true", "'lots' is not a size"),
        ("submit --cpus nan -- true", "cpus: "),
        ("run --time soon -- true", "'soon' is not a duration"),
        ("submit --array 9-1 -- true", "must count upwards"),
        ("submit --env NAME -- true", "write NAME=VALUE"),
        ("submit --array 1 2 -- true", "'2' comes before --"),
        ("submit absent.yaml", "absent.yaml: no such file"),
        ("submit hostname", "refab submit -- hostname"),
        ("images inspect absent.xclbin", "no such file"),
        ("submit --image absent.xclbin -- true", "absent.xclbin: no such file"),
        ("submit --image mixed --function gzip -- true", "but not both"),
        ("run --idle-timeout 1m -- sh", "add --pty"),
        ("run --pty --array 1-2 -- sh", "a job on a terminal is a single one"),
        ("devices drain fpga0", "like n1/fpga0/0"),
        ("submit --require zone~a -- true", "'zone~a' is not a selector"),
        ("run --tolerate old:soon -- true", "'soon' is not a duration"),
        ("submit --attach volume:x -- true", "is not an attachment"),
        ("submit --gang 2 --array 1-2 -- true", "cannot be an array too"),
        ("submit --namespace a/b -- true", "namespace: 'a/b' is not a name"),
        ("namespaces set lab --max-memory lots", "'lots' is not a size"),
        ("namespaces set lab --lift cpus", "one of max-cpus"),
        ("namespaces set lab --max-jobs 0 --lift max-jobs", "both set and lifted"),
        ("nodes taint n1 old:never", "'no-schedule'"),
        ("nodes taint n1 old --after 1m", "only a no-execute taint"),
        ("nodes label n1 zone=a,b", "is not a label"),
        ("cancel first", "'first' is not a job id"),
        ("serve dinner", "no service 'dinner'"),
    ],
)
def test_bad_input_exits_with_2_and_one_clear_error(tmp_path: Path, words: str, message: str) -> None:
    status, output, errors = finish_in_this_process(tmp_path, *words.split())

    assert (status, output, errors[:7]) == (2, "", "error: ")
    assert message in errors


@pytest.mark.parametrize(
    ("words", "message"), [("serve gateway", "REFAB_TOKEN"), ("worker --node a/b", "'a/b' is not a name")]
)
def test_a_badly_started_service_exits_with_2_and_one_clear_error(tmp_path: Path, words: str, message: str) -> None:
    status, output, errors = finish(tmp_path, *REFAB, *words.split())

    assert (status, output, errors[:7]) == (2, b"", "error: ")
    assert message in errors


def test_deleted_working_folder_is_bad_input(tmp_path: Path) -> None:
    script = f'mkdir "$0"; cd "$0"; rmdir "$0"; {shlex.join(REFAB)} submit -- true'
    status, _, errors = finish(tmp_path, "sh", "-c", script, tmp_path / "gone")

    assert status == 2
    assert "the working folder is gone" in errors


def test_without_a_cluster_commands_say_how_to_start_one(tmp_path: Path) -> None:
    status, _, errors = finish(tmp_path, *REFAB, "jobs")

    assert status == 3
    assert "refab up" in errors


def test_dry_run_expands_arrays_and_lets_options_override_the_file(tmp_path: Path) -> None:
    words = ["submit", EXAMPLES / "job.yaml", "--array", "3-4", "--cpus", "0.5", "--dry-run", "--json"]
    plan = json.loads(finish_in_this_process(tmp_path, *words)[1])

    listed = [(job["name"], job["index"], job["cpus"], job["memory_bytes"]) for job in plan["jobs"]]
    assert (listed, plan["edges"]) == ([("checksum", index, 0.5, 256 * 1024**2) for index in (3, 4)], [])


def test_dry_run_lists_a_gang_by_rank_with_its_constraints(tmp_path: Path) -> None:
    (file := tmp_path / "job.yaml").write_text("command: mpi\ngang: 2\nspread: yes\nprefer: ssd\nattach: volume:2")
    words = ["submit", file, "--require", "zone == a", "--require", "!spot", "--tolerate", "old:1m", "--dry-run"]

    jobs = json.loads(finish_in_this_process(tmp_path, *words, "--json")[1])["jobs"]

    assert [job["index"] for job in jobs] == [0, 1]
    constraints = [jobs[1][key] for key in ("require", "prefer", "tolerate", "attach", "spread")]
    assert constraints == [["!spot", "zone=a"], ["ssd"], ["old:1m"], {"volume": 2}, True]


@pytest.mark.parametrize(
    ("variable", "key", "option", "chosen"),
    [("", "", [], "default"), ("a", "", [], "a"), ("a", "b", [], "b"), ("a", "b", ["--namespace", "c"], "c")],
)
def test_namespace_is_the_options_then_the_files_then_the_variables(tmp_path, variable, key, option, chosen) -> None:
    (file := tmp_path / "job.yaml").write_text(f"command: x\nnamespace: {key}")

    words = ["submit", file, *option, "--dry-run", "--json"]
    output = finish_in_this_process(tmp_path, *words, REFAB_NAMESPACE=variable)[1]

    assert json.loads(output)["jobs"][0]["namespace"] == chosen


def test_closed_pipe_ends_a_command_quietly(tmp_path: Path) -> None:
    script = f"{shlex.join(REFAB)} submit --dry-run --json --array 1-1000000000 -- true | head -c 8"
    assert finish(tmp_path, "sh", "-c", script) == (0, b'{"jobs":', "")


def test_run_passes_on_both_outputs_and_the_exit_status(cluster: LocalCluster, home: Path) -> None:
    script = r"printf 'out\377'; printf err >&2; exit 7"
    status, output, errors = finish(home, *REFAB, "run", "--", "sh", "-c", script)

    errors = re.sub(r"refab: job \d+ is pending: .*\n", "", errors)  # Said of a job that is slow to start.
    assert (status, output, errors) == (7, b"out\xff", "err")


def test_run_explains_a_program_that_cannot_start(cluster: LocalCluster) -> None:
    result = cluster.refab("run", "--", "no-such-program", check=False)

    assert result.returncode == 127
    assert "no-such-program" in result.stderr


def test_job_gets_the_environment_less_secrets(cluster: LocalCluster, home: Path) -> None:
    command = ["--env", "SET=a=b", "--", "sh", "-c", 'echo "$MINE|$SET|$REFAB_TOKEN"']
    variables = {"MINE": "caf\udce9", "REFAB_TOKEN": "secret"}

    assert finish(home, *REFAB, "run", *command, **variables)[1] == b"caf\xe9|a=b|\n"
    assert finish(home, *REFAB, "run", "--export", "none", *command, **variables)[1] == b"|a=b|\n"


def test_run_says_why_it_waits_and_ctrl_c_cancels(cluster: LocalCluster, home: Path) -> None:
    with start(home, *REFAB, "run", "--name", "stuck", "--function", "fft", "--", "true") as run:
        assert b"fft" in next(line for line in run.stderr if b"is pending" in line)
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130

    assert [job.state for job in cluster.client.jobs(name="stuck")] == ["cancelled"]


def test_logs_follow_a_job_through_its_retries(cluster: LocalCluster, tmp_path: Path, home: Path) -> None:
    script = "echo try $REFAB_ATTEMPT; until [ -e go ]; do sleep 0.05; done; [ $REFAB_ATTEMPT = 3 ]"
    id = cluster.client.submit(script, retries=2, folder=tmp_path).id

    with start(home, *REFAB, "logs", "-f", id) as follower:
        assert follower.stdout.readline() == b"try 1\n"
        (tmp_path / "go").touch()
        assert (follower.stdout.read(), follower.wait()) == (b"try 2\ntry 3\n", 0)
    assert [attempt["exit_code"] for attempt in cluster.json("show", id)["attempts"]] == [1, 1, 0]


def test_array_is_one_row_many_json_entries_and_logs_in_order(cluster: LocalCluster) -> None:
    script = "echo $REFAB_ARRAY_INDEX; [ $REFAB_ARRAY_INDEX != 7 ]"
    result = cluster.refab(
        "submit", "--array", "1-120", "--name", "[red]\x1b", "--wait", "--", "sh", "-c", script, check=False
    )
    id = result.stdout.strip()

    assert result.returncode == 1
    assert "119 succeeded, 1 failed" in result.stderr
    _, row = cluster.refab("jobs", "--name", "[red]\x1b").stdout.splitlines()
    assert row.split()[:3] == [f"{id}[1-120]", r"[red]\x1b", "failed"]
    assert [job["id"] for job in cluster.json("jobs", id, "--state", "failed")] == [f"{id}.7"]
    assert cluster.refab("logs", id).stdout.split() == [str(index) for index in range(1, 121)]


def test_hold_release_and_cancel(cluster: LocalCluster) -> None:
    id = cluster.client.submit(["sleep", "600"], hold=True).id
    assert cluster.refab("wait", id, check=False).returncode == 1
    assert cluster.json("why", id)["advice"] == f"`refab release {id}` lets it run"

    assert cluster.json("release", id) == {"id": id, "jobs": 1}
    wait_until(lambda: cluster.client.job(id).peak_memory_bytes, "a peak while it runs")
    assert "timed out with 1 running" in cluster.refab("wait", id, "--timeout", "50ms", check=False).stderr

    refused = cluster.refab("cancel", "999999", id, check=False)
    assert (refused.returncode, refused.stdout) == (1, f"Cancelled {id}\n")
    assert cluster.client.wait(id).jobs["cancelled"] == 1


def test_examples_run_and_a_jobs_events_tell_its_story(cluster: LocalCluster, home: Path) -> None:
    id = cluster.refab("submit", "job.yaml", "--wait", cwd=EXAMPLES).stdout.strip()
    digest = hashlib.sha256((EXAMPLES / "cluster.yaml").read_bytes()).hexdigest()
    assert cluster.refab("logs", id).stdout == f"{digest} cluster.yaml\n"
    squares = finish(home, sys.executable, EXAMPLES / "squares.py")[1]
    assert [line.split()[-1] for line in squares.splitlines()] == [b"1", b"4", b"9", b"16"]

    last = {"allocation-released", "job-usage-sampled"}
    wait_until(lambda: {event["type"] for event in cluster.client.events(job=id, types=last)} == last, f"{last}")
    story = [json.loads(line) for line in cluster.refab("events", "export", "--job", id).stdout.splitlines()]

    turns = ["job-submitted", "allocation-failed", "region-locked", "device-reprogrammed", "allocation-granted"]
    turns += ["job-started", "job-finished", "allocation-released"]
    assert [kind for kind in dict.fromkeys(event["type"] for event in story) if kind in turns] == turns
    assert any(event["data"].get("rebuild") for event in story)
    assert "job-usage-sampled" in {event["type"] for event in story}
    assert {event["data"].get("job") for event in story} == {id, None}
    _, device = cluster.refab("devices").stdout.splitlines()
    assert device.split()[:5] == ["n1/fpga0/0", "emulated", "emu", "ready", "mixed"]


def test_array_member_gets_its_arrays_submission_but_not_its_siblings_events(cluster: LocalCluster) -> None:
    id = cluster.client.submit(["true"], array="1-3").id
    cluster.client.wait(id)
    types = ["job-submitted", "job-started", "job-exited"]

    story = cluster.client.events(job=f"{id}.2", types=types)

    assert [event["data"]["job"] for event in story] == [id, f"{id}.2", f"{id}.2"]


def test_images_are_inspected_added_and_listed(cluster: LocalCluster, tmp_path: Path) -> None:
    (file := tmp_path / "my filter.xclbin").write_bytes(build_xclbin(["blur:blur_1", "blur:blur_2"]))

    assert cluster.json("images", "inspect", str(file))["functions"] == {"blur": 2}
    assert "the cluster has emu" in cluster.refab("images", "add", str(file)).stderr
    cluster.refab("images", "add", str(file), "--name", "other", "--type", "emu", "--function", "sharpen:3")

    listed = {image["name"]: image["functions"] for image in cluster.json("images", "list")}
    assert listed == {"mixed": {"gzip": 2, "sha256": 4}, "my_filter": {"blur": 2}, "other": {"sharpen": 3}}


def test_set_aside_asks_every_service(cluster: LocalCluster) -> None:
    assert list(cluster.client.set_aside().events) == [
        "scheduler",
        "inventory",
        "accelerator",
        "monitor",
        "workflow",
        "provisioner",
        "worker:n1",
    ]
    result = cluster.refab("events", "set-aside", "worker:n1", "--discard", "a/b/1", check=False)
    assert result.returncode == 1
    assert "has not set a/b/1 aside" in result.stderr


def test_status_shows_the_processes_even_when_the_cluster_does_not_answer(cluster: LocalCluster) -> None:
    status = cluster.json("status")
    pids = {process["name"]: process["pid"] for process in status["processes"]}
    assert (status["url"], status["workers"]) == (cluster.client.url, 1)

    os.kill(pids["inventory"], signal.SIGSTOP)
    try:
        silent = cluster.refab("status", "--json", check=False)
    finally:
        os.kill(pids["inventory"], signal.SIGCONT)

    assert silent.returncode == 3
    assert {"nats", "worker:n1"} < {process["name"] for process in json.loads(silent.stdout)["processes"]}


def test_command_outlasts_a_killed_gateway(cluster: LocalCluster, home: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("REFAB_HOME", str(home))
    assert is_supervised()

    os.kill(cluster.pid("gateway"), signal.SIGKILL)

    assert cluster.refab("run", "--", "echo", "back").stdout == "back\n"
