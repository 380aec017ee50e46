"""Jobs' files on a live cluster. n1 is the submit side."""

import asyncio
import hashlib
import os
import platform
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from refab import BadInput, JobSpec, Refused
from refab_common.bus.connection import connect
from refab_common.bus.rpc import ask
from refab_common.contracts.transfers import AwaitOutputs, ReadCredentials
from refab_common.subjects import REQUESTS
from refab_common.units import MIB
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import bus_settings
from support.cluster import LocalCluster
from support.jobs.checkpoints import check_checkpoints
from support.waiting import wait_until

CLUSTER = "nodes: [{name: n1, cpus: 2, memory: 4G}, {name: n2, cpus: 2, memory: 4G}]"
SETTINGS = {
    "REFAB_CACHE_SIZE": "3M",
    "REFAB_CREDENTIAL_INTERVAL": "100ms",
    "REFAB_CONTAINER_RUNTIME": "none",
    "REFAB_FILE_SWEEP_INTERVAL": "500ms",
    "REFAB_JOB_FILE_RETENTION": "1h",
}
UNTIL_GO = 'while [ ! -e "$0/go" ]; do sleep 0.02; done'


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER, SETTINGS) as cluster:
        yield cluster


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "my {work}, 100%").mkdir()
    return folder


@pytest.fixture
def submit(local, folder, tmp_path):
    """A script's $0 is a folder that the test and the job both see."""

    def submit(script, **options):
        return local.client.submit(["sh", "-c", script, tmp_path], folder=folder, **options).id

    return submit


def settled(local, job):
    assert local.client.wait(job, timeout=60).settled
    return local.client.job(job)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def tree(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def stored(local, content):
    return local.home / "data/gateway/files/jobs" / hashlib.sha256(content).hexdigest()


def test_program_and_inputs_travel_to_private_scratch_and_declared_outputs_come_back(local, folder):
    script = "#!/bin/sh\nfind . -type f | sort; pwd; stat -c %a .; mkdir res; cp data/a res; echo 2 | tee b > junk\n"
    given = {"bin/run": script, "data/a": "1\n", "flat/f": "", "unsent": "", "x": "", "../outer": ""}
    write(folder, given)
    before = tree(folder)
    inputs = [f"--input={path}" for path in ("data", "flat/", "../outer", "x::deep/y")]
    job = local.refab("submit", "--wait", *inputs, "--output=res", "--output=b::to/c", "--", "bin/run", cwd=folder)
    assert tree(folder) == before | {"res/a": "1\n", "to/c": "2\n"}
    *files, scratch, mode = local.client.logs(job.stdout.strip()).decode().splitlines()
    assert (files, mode) == (["./data/a", "./deep/y", "./f", "./outer", "./run"], "700")
    wait_until(lambda: not Path(scratch).parent.exists(), "the sandbox to be removed")


def test_a_sandbox_needs_neither_the_folder_nor_the_inputs_once_they_are_stored(local, submit, folder):
    write(folder, {"in": "as submitted"})
    job = submit("cat in", input="in", hold=True)
    shutil.rmtree(folder)
    local.client.release(job)
    assert settled(local, job).state == "succeeded"
    assert local.client.logs(job) == b"as submitted"


def test_a_program_is_stored_once_and_fetched_once_per_node(local, folder):
    (folder / "run").write_bytes(program := b"#!/bin/sh\necho $REFAB_NODE; echo spoilt > run; exit\n")
    options = {"command": ["./run"], "folder": folder, "sandbox": True}
    array = local.client.submit(**options, array="1-40", hold=True).id
    first = stored(local, program).stat()
    for node in ("n1", "n2"):
        assert settled(local, local.client.submit(**options, require=f"node={node}").id).state == "succeeded"
    assert stored(local, program).stat().st_ino == first.st_ino
    stored(local, program).unlink()  # So any further fetch would fail.
    local.client.release(array)
    assert settled(local, array).counts["succeeded"] == 40
    assert set(local.client.logs(array).split()) == {b"n1", b"n2"}


def test_the_cache_keeps_to_its_size_even_when_one_job_needs_more(local, submit, folder):
    for name in "abcde":
        (folder / name).write_bytes(name.encode() * MIB)
    job = submit("cat a b c d e | wc -c", input=list("abcde"), require="node=n2")
    assert (settled(local, job).state, int(local.client.logs(job))) == ("succeeded", 5 * MIB)
    assert MIB < sum(path.stat().st_size for path in (local.home / "data/worker.n2/cache").iterdir()) <= 3 * MIB


def test_outputs_are_in_place_when_the_job_finishes_and_a_child_reads_them_when_it_starts(local, submit, folder):
    parent = submit("echo made > mid", sandbox=True, output="mid", require="node=n2", hold=True)
    child = JobSpec(command=["cp", "mid", "end"], folder=str(folder), inputs=["mid"], outputs=["end"], after=parent)
    child = local.client.submit_spec(child).id
    local.client.release(parent)
    next(event for event in local.client.events(job=parent, types="job-finished", follow=True))
    assert (folder / "mid").read_text() == "made\n"
    assert settled(local, child).state == "succeeded"
    assert tree(folder) == {"mid": "made\n", "end": "made\n"}


def test_an_arrays_jobs_have_files_and_streams_of_their_own(local, submit, folder):
    write(folder, given := {"in.1": "a\n", "in.2": "b\n", "keys": "typed\n"})
    paths = {"input": "in.{index}::in", "output": "out::out.{index:02}", "stdout": "log/{index}", "stderr": "errors"}
    settled(local, submit("cp in out; cat; echo oops >&2", array="1-2", stdin="keys", **paths))
    made = {"out.01": "a\n", "out.02": "b\n", "log/1": "typed\n", "log/2": "typed\n", "errors": "oops\noops\n"}
    assert tree(folder) == given | made


def test_a_templated_program_travels_for_each_job(local, folder):
    write(folder, {"step1": "echo one", "step2": "echo two", "shared": ""})
    spec = JobSpec(command=["./step{index}"], folder=str(folder), templated=True, array="1-2", inputs=["shared"])
    assert local.client.logs(settled(local, local.client.submit_spec(spec).id).id) == b"one\ntwo\n"


@pytest.mark.parametrize(("depth", "deeper"), [("top", {}), ("all", {"d/deep": "3\n"})])
def test_new_and_changed_files_can_come_back_undeclared(local, submit, folder, depth, deeper):
    write(folder, {"same": "0\n", "changed": "0\n"})
    script = "echo 1 > changed; echo 2 > new; mkdir d; echo 3 > d/deep; ln -s /etc/hostname link"
    job = submit(script, input=["same", "changed"], new_files=depth, hold=True)
    write(folder, {"same": "edited since\n"})
    local.client.release(job)
    assert settled(local, job).state == "succeeded"
    assert tree(folder) == {"same": "edited since\n", "changed": "1\n", "new": "2\n"} | deeper


def test_a_job_in_a_shared_folder_ends_only_when_the_submit_side_sees_its_output(local, submit, folder, tmp_path):
    async def run_until_its_node_has_measured_the_output():
        async with await connect(bus_settings(HomePaths(local.home)), "test") as bus:
            questions = await bus.subscribe(f"{REQUESTS}.{AwaitOutputs.service}.{AwaitOutputs.type}.n2")
            await bus.flush(60)
            job = submit("echo whole > out", output="out", require="node=n2")
            await questions.next_msg(60)
        return job

    os.kill(side := local.pid("worker:n1"), signal.SIGSTOP)
    try:
        job = asyncio.run(run_until_its_node_has_measured_the_output())
        (folder / "out").write_text("wh")  # As a slow folder would show it.
    finally:
        os.kill(side, signal.SIGCONT)
    assert not local.client.wait(job, timeout=0.5).settled
    (folder / "out").write_text("whole\n")
    assert settled(local, job).state == "succeeded"


def test_links_lead_no_file_out_of_the_sandbox_or_into_another_folder(local, submit, folder, tmp_path):
    write(tmp_path, {"elsewhere/private": "x"})
    job = settled(local, submit('ln -s "$0/elsewhere/private" out', sandbox=True, output="out"))
    assert (job.state, job.reason.code, tree(folder)) == ("failed", "missing-output", {})
    assert "outside the folder" in job.reason.message
    script = 'mkdir out; echo 1 > out/a; ln -s "$0/elsewhere/private" out/b; echo 2 > out/c'
    job = settled(local, submit(script, sandbox=True, output="out"))
    assert (job.state, tree(folder)) == ("failed", {"out/a": "1\n", "out/c": "2\n"})
    assert "out/b is a link to" in job.reason.message
    shutil.rmtree(folder / "out")

    (folder / "res").symlink_to(tmp_path / "elsewhere")
    job = settled(local, submit("mkdir res; echo 1 > res/private", sandbox=True, output="res/private"))
    assert (job.state, job.reason.code, tree(tmp_path / "elsewhere")) == ("held", "undelivered", {"private": "x"})
    (rescued := tmp_path / "rescued").mkdir()
    local.refab("fetch", job.id, cwd=rescued)
    assert tree(rescued) == {"res/private": "1\n"}
    with pytest.raises(BadInput, match=r"res is a link to .* outside"):
        submit("true", input="./")


def test_a_failure_is_reported_before_the_output_that_it_cost(local, submit, folder):
    job = settled(local, submit("echo why > log; exit 7", sandbox=True, output=["result", "log"], require="node=n1"))
    assert (job.exit_code, job.reason.code, tree(folder)) == (7, "exit-code", {"log": "why\n"})
    assert job.reason.message == "exited with 7 on n1; also, it did not make result"
    job = settled(local, submit("true", output="result", require="node=n1"))
    assert (job.state, job.reason.message) == ("failed", "it did not make result on n1")


def test_a_missing_input_is_refused_or_else_holds_the_job_until_it_is_there(local, submit, folder):
    with pytest.raises(BadInput, match="late does not exist"):
        submit("true", input="late")
    job = settled(local, submit("cat late0", input="late{index}"))
    assert (job.state, job.reason.code) == ("held", "missing-input")
    write(folder, {"late0": "here"})
    local.client.release(job.id)
    assert (settled(local, job.id).state, local.client.logs(job.id)) == ("succeeded", b"here")


def test_a_job_that_outgrows_its_disk_is_ended(local, submit):
    job = settled(local, submit("head -c 2M /dev/urandom > big; sleep 60", disk="1M"))
    assert (job.state, job.reason.code) == ("failed", "over-disk")


def test_checkpoints_follow_a_job_from_node_to_node_and_a_half_written_one_is_dropped(local, folder):
    check_checkpoints(local, folder)


def test_a_credential_is_a_private_file_that_is_renewed_and_stored_nowhere(local, submit, folder):
    write(folder, {"proxy": "first-s3cret"})
    script = 'stat -c %a "$PROXY"; while grep -q first "$PROXY"; do sleep 0.02; done; sha256sum < "$PROXY"; echo $PROXY'
    job = submit(script, credential={"PROXY": folder / "proxy"}, new_files="all", require="node=n2")
    wait_until(lambda: local.client.logs(job), "the job to have read the first")
    write(folder, {"proxy": "second-s3cret"})
    assert settled(local, job).state == "succeeded"
    mode, digest, _, copy = local.client.logs(job).decode().split()
    assert (mode, digest) == ("600", hashlib.sha256(b"second-s3cret").hexdigest())
    wait_until(lambda: not Path(copy).exists(), "the copy to be removed")
    traces = (b"s3cret", b"Zmlyc3QtczNjcmV0", b"c2Vjb25kLXMzY3Jld")  # Also in base64.
    for parent, _, names in os.walk(local.home):
        for path in filter(Path.is_file, (Path(parent, name) for name in names)):
            with suppress(FileNotFoundError):  # The job's journal and spool are being removed.
                assert not any(trace in path.read_bytes() for trace in traces), path


def test_a_credential_goes_only_to_the_node_that_has_the_attempt(local, submit, folder, tmp_path):
    async def read(node, job, attempt=1):
        own = {"nats_credentials": HomePaths(local.home).bus_secrets / f"worker.{node}.creds"}
        async with await connect(bus_settings(HomePaths(local.home)).model_copy(update=own), "test") as bus:
            return (await ask(bus, ReadCredentials(job=job, attempt=attempt, node=node))).contents

    write(folder, {"proxy": "mine"})
    running, waiting = (
        submit(UNTIL_GO, credential={"PROXY": folder / "proxy"}, require=f"node={node}") for node in ("n1", "none")
    )
    local.await_state(running, "running")
    assert asyncio.run(read("n1", running)) == {"PROXY": b"mine"}
    for wrong in (("n2", running), ("n1", running, 2), ("n2", waiting)):
        with pytest.raises(Refused, match="is over, or is not on node"):
            asyncio.run(read(*wrong))
    local.client.cancel(waiting)
    (tmp_path / "go").touch()
    assert settled(local, running).state == "succeeded"


def test_a_local_job_runs_on_the_submit_side_while_the_pool_is_full(local, submit):
    pool = submit("sleep 60", array="1-6")
    wait_until(lambda: local.client.job(pool).counts["running"] == 4, "the pool to fill")
    job = settled(local, submit("true", local=True))
    assert (job.state, job.attempts[0].node, local.client.job(pool).counts["pending"]) == ("succeeded", "n1", 2)
    local.client.cancel(pool)
    settled(local, pool)


def test_outputs_are_delivered_although_the_worker_was_killed_under_the_job(local, submit, folder, tmp_path):
    job = submit(f"{UNTIL_GO}; echo 1 > out", new_files="top", require="node=n2")
    local.await_state(job, "running")
    local.kill("worker:n2")
    (tmp_path / "go").touch()
    assert (len(settled(local, job).attempts), tree(folder)) == (1, {"out": "1\n"})


def test_the_store_drops_old_files_but_not_those_of_an_unfinished_job(local, submit, folder):
    write(folder, {"kept": "still needed", "spent": "no longer needed"})
    held = submit("cat kept", input="kept", hold=True)
    settled(local, submit("true", input="spent"))
    spent, long_ago = stored(local, b"no longer needed"), time.time() - 7200
    for path in sorted(spent.parent.iterdir(), key=spent.__eq__):  # Last, since its removal is what ends the wait.
        os.utime(path, (long_ago, long_ago))
    wait_until(lambda: not spent.exists(), "a sweep")
    local.client.release(held)
    assert settled(local, held).state == "succeeded"


def test_workers_label_their_platform_and_a_container_job_waits_for_a_runtime(local, submit):
    labels = local.client.nodes()[1].labels
    assert [labels[key] for key in ("arch", "os", "glibc")] == [platform.machine(), "linux", platform.libc_ver()[1]]
    job = submit("true", container="alpine")
    why = local.client.why(job)
    assert (why.state, why.code, "container runtime" in why.message) == ("pending", "no-runtime", True)
