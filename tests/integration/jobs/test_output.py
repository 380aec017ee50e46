"""Job output on a live cluster."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from refab import BadInput, NotFound, OutputLost
from support.cluster import LocalCluster
from support.waiting import wait_until

CLUSTER = "nodes: [{name: n1, cpus: 4, memory: 4G}]"
THIRD_TIME_LUCKY = 'echo "try $REFAB_ATTEMPT"; echo "again $REFAB_ATTEMPT"; [ $REFAB_ATTEMPT = 3 ]'


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    settings = {"REFAB_STOP_GRACE": "5s", "REFAB_LOG_SEGMENT_SIZE": "1M", "REFAB_SPOOL_SIZE": "16M"}
    settings["REFAB_DISCARD_GRACE"] = "5s"
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER, settings) as cluster:
        yield cluster


def run(local, command, **options):
    job = local.client.submit(command, **options).id
    assert local.client.wait(job, timeout=90).settled
    return local.client.job(job)


def printed(local, *arguments):
    command = [sys.executable, "-P", "-m", "refab_cli", "logs", *arguments]
    return subprocess.run(command, env=local.env, capture_output=True, check=True).stdout


def seq(*bounds):
    return subprocess.run(["seq", *map(str, bounds)], capture_output=True, check=True).stdout


def stored(local, job):
    """Unlike a glob, a walk survives a folder that is removed under it."""
    walked = os.walk(local.home / "data/monitor/output" / job)
    return [path for folder, _, names in walked for name in names if (path := Path(folder, name)).is_file()]


def loss(local, job, **options):
    try:
        local.client.logs(job, **options)
    except OutputLost as error:
        return str(error)


def test_five_million_lines_come_back_byte_for_byte_through_segments_of_1_mb(local):
    job, expected = run(local, ["seq", "5000000"]).id, seq(5_000_000)
    assert (printed(local, job) == expected) is True

    wait_until(lambda: sum(path.suffix == ".gz" for path in stored(local, job)) == 37, "all to be compressed")
    assert (local.client.logs(job) == expected) is True
    assert (local.client.logs(job, tail=300_000) == seq(4_700_001, 5_000_000)) is True
    wait_until(lambda: not list(local.home.glob("data/worker.n1/spool/*")), "the spool to be emptied")


def test_bytes_stay_bytes(local):
    job = run(local, r"printf '\377\0\r\nno newline'; echo one > /dev/stderr; echo two > /dev/stderr").id
    assert (printed(local, job), printed(local, job, "--stderr")) == (b"\xff\0\r\nno newline", b"one\ntwo\n")


def test_one_line_of_100_mb_passes_a_smaller_spool_whole(local):
    job = run(local, "head -c 100000000 /dev/zero").id
    counts = [(len(chunk), chunk.count(0)) for chunk in local.client.stream_logs(job)]
    assert list(map(sum, zip(*counts, strict=True))) == [100_000_000, 100_000_000]


@pytest.mark.parametrize("ending", ["cancelled", "time-limit"])
def test_output_is_complete_after_a_job_is_ended(local, tmp_path, ending):
    script = """
trap 'asked=1' TERM
(trap '' TERM; seq 100000)  # The time limit may come before it has finished.
touch ready
until [ "$asked" ]; do sleep 0.02; done
seq 100001 200000; printf bye; exit 1
"""
    job = local.client.submit(script, folder=tmp_path, time=1 if ending == "time-limit" else None).id
    if ending == "cancelled":
        wait_until((tmp_path / "ready").exists, "the job to print")
        local.client.cancel(job)
    local.client.wait(job, timeout=60)
    assert local.client.job(job).reason.code == ending
    assert (local.client.logs(job) == seq(200_000) + b"bye") is True


def test_output_is_complete_after_a_memory_kill(local):
    hog = "import time; held = b'x' * (200 << 20); time.sleep(600)"
    script = f'seq 200000; printf "last words"; {sys.executable} -c "{hog}"'
    job = run(local, script, memory="64M", on_memory_overuse="kill")
    assert job.attempts[-1].outcome == "memory-limit"
    assert (local.client.logs(job.id) == seq(200_000) + b"last words") is True


def test_a_follower_gets_every_attempt_across_rotations_and_ends_with_the_job(local):
    script = "seq ${REFAB_ATTEMPT}000000 ${REFAB_ATTEMPT}299999; [ $REFAB_ATTEMPT = 3 ]"
    job = local.client.submit(script, retries=2, hold=True).id
    local.client.release(job)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(b"".join, local.client.stream_logs(job, follow=True, attempt=2))
        whole = b"".join(local.client.stream_logs(job, follow=True))
    attempts = [seq(n * 1_000_000, n * 1_000_000 + 299_999) for n in (1, 2, 3)]
    assert (whole == b"".join(attempts), second.result() == attempts[1]) == (True, True)


def test_a_retry_appends_and_tail_and_attempt_choose_from_it(local, tmp_path):
    (tmp_path / "out").write_text("stale\n")
    job = run(local, THIRD_TIME_LUCKY, retries=2, folder=tmp_path, stdout="out").id
    lines = [b"%b %d\n" % (word, attempt) for attempt in (1, 2, 3) for word in (b"try", b"again")]

    assert local.client.logs(job) == (tmp_path / "out").read_bytes() == b"".join(lines)
    for count in range(8):
        assert local.client.logs(job, tail=count) == b"".join(lines[max(0, 6 - count) :])
    assert printed(local, job, "--attempt", "2", "--tail", "1") == b"again 2\n"
    with pytest.raises(NotFound, match="no attempt 4; it has had 3"):
        local.client.logs(job, attempt=4)


def test_a_tail_can_be_followed_from_the_middle_of_a_line(local, tmp_path):
    job = local.client.submit("printf 'a\\nb\\nc'; until [ -e go ]; do sleep 0.01; done; echo d", folder=tmp_path).id
    wait_until(lambda: local.client.logs(job).endswith(b"c"), "the first lines")
    chunks = local.client.stream_logs(job, follow=True, tail=2)
    assert next(chunks) == b"b\nc"
    (tmp_path / "go").touch()
    assert b"".join(chunks) == b"d\n"


def test_options_replace_output_at_a_retry_and_delete_it_on_success_once_it_has_been_read(local, tmp_path):
    script = "printf h; until [ -e more ]; do sleep 0.01; done; head -c 20000000 /dev/zero"
    large = local.client.submit(script, delete_logs_on_success=True, folder=tmp_path).id
    stalled = local.client.stream_logs(large, follow=True)
    assert next(stalled) == b"h"
    (tmp_path / "more").touch()
    local.await_state(large, "succeeded")

    replaced = run(local, THIRD_TIME_LUCKY, retries=2, retry_output="replace", folder=tmp_path, stdout="last").id
    assert local.client.logs(replaced) == (tmp_path / "last").read_bytes() == b"try 3\nagain 3\n"
    options = {"array": "0-1", "delete_logs_on_success": True, "folder": tmp_path, "stdout": "{index}"}
    script = "printf h; until [ -e go ]; do sleep 0.01; done; echo i; exit $REFAB_ARRAY_INDEX"
    chunks = local.client.stream_logs(array := local.client.submit(script, **options).id, follow=True)
    assert next(chunks) == b"h"
    (tmp_path / "go").touch()
    assert b"".join(chunks) == b"i\nhi\n"

    def left():
        return [path.name for job in (replaced, array) for path in stored(local, job)]

    wait_until(lambda: left() == [f"{replaced}-3.stdout", f"{array}.1-1.stdout"], "the rest to be deleted")
    assert sum(map(len, stalled)) == 20_000_000
    assert f"14 bytes of job {replaced}, attempt 1: replaced by a later attempt" in loss(local, replaced, attempt=1)
    assert (tmp_path / "0").read_text() == "hi\n"
    said = local.refab("logs", array, check=False)
    assert (said.returncode, said.stdout) == (1, "hi\n")
    assert f"3 bytes of job {array}.0, attempt 1: deleted, because the job succeeded" in said.stderr


def test_the_users_files_are_complete_when_wait_returns(local, tmp_path):
    for index in (7, 8):
        (tmp_path / f"in{index}").write_bytes(seq(index * 30_000))
    files = [
        "--stdin",
        "in{index}",
        "--stdout",
        "a b/{{{submission}_{index:03}}}",
        "--stderr",
        "{node}-{job}-{attempt}",
    ]
    job = local.json("submit", "--array", "7-8", *files, "--", "sh", "-c", "cat; echo done >&2", cwd=tmp_path)["id"]
    local.client.wait(job, timeout=60)
    for index in (7, 8):
        assert (tmp_path / f"a b/{{{job}_00{index}}}").read_bytes() == seq(index * 30_000)
        assert (tmp_path / f"n1-{job}.{index}-1").read_text() == "done\n"


def test_both_streams_keep_their_order_in_one_file_which_can_be_appended_to(local, tmp_path):
    (tmp_path / "both").write_text("before\n")
    script = "for n in $(seq 200); do echo out $n; echo err $n >&2; done"
    run(local, script, folder=tmp_path, stdout="both", stderr="./both", append=True)
    assert (tmp_path / "both").read_text() == "before\n" + "".join(f"out {n}\nerr {n}\n" for n in range(1, 201))


def test_the_jobs_of_an_array_do_not_truncate_a_file_that_they_share(local, tmp_path):
    run(local, "echo $REFAB_ARRAY_INDEX", array="1-9", folder=tmp_path, stdout="all")
    assert sorted((tmp_path / "all").read_text().split()) == list("123456789")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"stdout": "/dev/full"}, "could not write all of /dev/full (No space left on device)"),
        ({"stdin": "absent"}, "absent (No such file or directory)"),
        ({"stdin": "pipe"}, "pipe (it is not a file)"),
        ({"stdout": "/dev/stdout"}, "/dev/stdout (it is not a file)"),
        ({"stdout": "data/below"}, "data/below (Not a directory)"),
        ({"stdin": "data", "stdout": "data"}, "it is the job's stdin too"),
    ],
)
def test_a_file_that_cannot_be_used_fails_the_job_and_is_named(local, tmp_path, files, said):
    (tmp_path / "data").write_text("kept")
    os.mkfifo(tmp_path / "pipe")
    job = run(local, "echo hi", folder=tmp_path, **files)
    assert (job.state, (tmp_path / "data").read_text()) == ("failed", "kept")
    assert said in job.reason.message


@pytest.mark.parametrize("pattern", ["{jobs}", "{job.__class__}", "a{", "{job:04}", "{index:9999999}"])
def test_an_unknown_placeholder_is_refused(local, pattern):
    with pytest.raises(BadInput, match="unknown placeholder"):
        local.client.submit("true", stdout=pattern)


def test_output_is_complete_after_a_restart_of_worker_monitor_and_bus(local, tmp_path):
    script = "n=0; until [ -e go ]; do seq $((n + 1)) $((n += 5000)); sleep 0.02; done; echo $n > count"
    job = local.client.submit(["bash", "-c", script], folder=tmp_path, stdout="copy").id
    with ThreadPoolExecutor() as pool:
        followed = pool.submit(b"".join, local.client.stream_logs(job, follow=True))
        wait_until(lambda: local.client.logs(job, tail=1), "the first lines")
        for part in ("monitor", "worker:n1", "nats"):
            local.kill(part)
        before = (tmp_path / "copy").stat().st_size
        wait_until(lambda: (tmp_path / "copy").stat().st_size > before + 1_000_000, "the job to print on")
        (tmp_path / "go").touch()
        local.client.wait(job, timeout=90)
        expected = seq((tmp_path / "count").read_text().strip())
        copies = [local.client.logs(job), followed.result(), (tmp_path / "copy").read_bytes()]
    assert [copy == expected for copy in copies] == [True] * 3


@pytest.fixture(scope="module")
def forgetful(tmp_path_factory):
    rules = {"REFAB_LOG_SEGMENT_AGE": "400ms", "REFAB_LOG_RETENTION": "1s", "REFAB_JOB_RETENTION": "1s"}
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER, rules) as cluster:
        yield cluster


def has_expired(client, job):
    try:
        client.job(job)
    except NotFound:
        return True


def test_records_output_and_the_services_logs_expire(forgetful):
    local, client = forgetful, forgetful.client
    before = client.status().jobs
    running = client.submit("echo early; sleep 600").id
    ended = client.submit("echo hi; exit $REFAB_ARRAY_INDEX", array="0-1").id

    said = wait_until(lambda: loss(local, running), "the output to expire")
    assert f"6 bytes of job {running}, attempt 1: expired, being older than 1s" in said
    wait_until(lambda: [job.id for job in client.jobs()] == [running], "the array's record to expire")
    for ask in (client.job, client.why, client.logs, client.wait, client.jobs):
        for id in (ended, f"{ended}.1"):
            with pytest.raises(NotFound, match=r"job [0-9.]+ has expired"):
                ask(id)
    wait_until(lambda: not (local.home / "data/monitor/output" / ended).exists(), "its last trace to go")
    added = {state: count - before[state] for state, count in client.status().jobs.items()}
    assert added.items() >= {"succeeded": 1, "failed": 1, "running": 1}.items()
    assert int(client.submit("true").id) == int(ended) + 1

    def dropped():
        with suppress(FileNotFoundError):  # It is being rotated.
            return [json.loads(line) for line in (local.home / "logs/supervisor.log").read_text().splitlines()]

    assert wait_until(dropped, "a service's log to expire")[0]["cause"] == "older than 1s"


def test_rescues_and_workflows_outlast_the_records_of_the_jobs_before_them(forgetful, tmp_path):
    client, gate = forgetful.client, "until [ -e go ]; do sleep 0.05; done"
    first = client.submit("until [ -e begin ]; do sleep 0.05; done", folder=tmp_path).id
    array = client.submit(f"[ $REFAB_ARRAY_INDEX = 2 ] && {gate}", array="1-2", after=first, folder=tmp_path).id
    repeated = "until [ -e go ]; do echo b; sleep 0.05; done"  # A single line could expire before it is read.
    last = {"command": f"[ -e mended ] && {repeated}", "parents": "a", "folder": str(tmp_path)}
    (file := tmp_path / "flow.yaml").write_text(json.dumps({"nodes": {"a": {"command": "echo a"}, "b": last}}))
    flow = client.submit_workflow(file).id
    (tmp_path / "begin").touch()
    forgetful.await_state(flow, "failed")
    a, b = client.graph(flow).nodes
    wait_until(lambda: all(has_expired(client, job) for job in (first, *a.jobs, *b.jobs)), "the records to expire")

    with pytest.raises(NotFound, match=f"cannot wait for job {first}: .* has expired"):
        client.submit("true", after=first)
    forgetful.await_state(f"{array}.1", "failed")
    assert client.rescue(array).jobs == 1
    assert [client.job(node.id).state for node in (a, b)] == ["succeeded", "failed"]
    assert f"all of job {a.jobs[0]}: expired with the job's record" in loss(forgetful, flow)

    (tmp_path / "mended").touch()
    client.rescue(flow)
    assert set(next(client.stream_logs(flow, follow=True)).splitlines()) == {b"b"}
    (tmp_path / "go").touch()
    forgetful.await_state(flow, "succeeded")
    wait_until(lambda: has_expired(client, array), "the array to end")
