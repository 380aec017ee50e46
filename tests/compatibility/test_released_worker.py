"""A worker of the first release joins today's services and runs their jobs, as it does in the middle of an upgrade."""

import os
import subprocess
import sys

import psutil
import pytest
from compatibility import released

from refab import Executor
from refab_replay.engine import Replay
from refab_replay.outcome import Outcome
from support.cluster import LocalCluster
from support.in_memory.recording import write_export
from support.waiting import wait_until

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        not released.is_in_history(),
        reason=f"needs the commit {released.COMMIT}, which git's history here does not have",
    ),
]

SERVICES = """
nodes: [{name: head, cpus: 1, gpus: 0, taints: [head]}]
images:
  - {name: zip, type: emu, functions: {gzip: 2}}
  - {name: design, type: big, functions: {blink: 1}}
"""
OLD_NODE = """
nodes:
  - name: old
    cpus: 4
    memory: 4G
    gpus: 0
    devices: [{name: fpga0, driver: emulated, type: emu}, {name: fpga1, driver: emulated, type: big}]
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    variables = released.unpack(source := folder / "source")
    (folder / "node.yaml").write_text(OLD_NODE)
    with LocalCluster(folder / "home", SERVICES) as cluster:
        variables |= {
            "REFAB_HOME": str(folder / "host"),
            "REFAB_JOIN_TOKEN": cluster.client.join_token().token,
            "REFAB_ALLOW_ROOT_JOBS": "true",
        }
        command = [sys.executable, "-P", "-m", "refab_cli", "worker", "--join", cluster.client.url]
        with subprocess.Popen([*command, "--cluster", folder / "node.yaml"], env=os.environ | variables) as worker:
            try:
                wait_until(lambda: worker.poll() is not None or is_ready(cluster), "the released worker to join", 120)
                assert worker.poll() is None
                # A worker tells its launchers where its own code is, which shows which code that is.
                children = psutil.Process(worker.pid).children
                wait_until(lambda: any(str(source) in " ".join(one.cmdline()) for one in children()), "a launcher")
                yield cluster
                assert not any(cluster.client.set_aside().events.values())
            finally:
                worker.terminate()


def is_ready(cluster):
    return any((node.name, node.state) == ("old", "ready") for node in cluster.client.nodes())


def run(cluster, command, **options):
    id = cluster.client.submit(command, **{"folder": "/"} | options).id
    cluster.client.wait(id, timeout=90)
    return cluster.client.job(id)


def test_it_runs_jobs_and_ships_their_output(cluster):
    job = run(cluster, "echo $WORD on $REFAB_NODE; echo try $REFAB_ATTEMPT >&2; exit 3", env={"WORD": "hi"}, retries=1)
    assert (job.state, [attempt.exit_code for attempt in job.attempts]) == ("failed", [3, 3])
    assert cluster.client.logs(job.id) == b"hi on old\n" * 2
    assert cluster.client.logs(job.id, stderr=True) == b"try 1\ntry 2\n"
    assert run(cluster, "true", array="1-50").counts["succeeded"] == 50
    assert run(cluster, "true", gang=2).counts["succeeded"] == 2


def test_entering_one_of_its_jobs_is_refused_with_the_advice_to_upgrade(cluster):
    id = cluster.client.submit(["sleep", "600"], folder="/").id
    cluster.await_state(id, "running")
    refused = cluster.refab("exec", id, "--", "true", check=False)
    cluster.client.cancel(id)
    assert (refused.returncode, "upgrade that worker" in refused.stderr) == (1, True)


def test_it_is_never_given_a_python_call(cluster):
    with Executor(cluster.client, folder="/") as pool:
        future = pool.submit(abs, -1)
        wait_until(lambda: "call Python functions" in cluster.refab("why", future.job_id).stdout, "the explanation")
        assert future.cancel()
    assert not cluster.client.job(future.job_id).attempts


def test_it_ends_a_job_that_is_cancelled(cluster):
    id = cluster.client.submit(["sleep", "600"], folder="/").id
    cluster.await_state(id, "running")
    cluster.client.cancel(id)
    assert [attempt.outcome for attempt in cluster.await_state(id, "cancelled").attempts] == ["stopped"]


@pytest.mark.parametrize(
    ("needs", "device", "image"), [({"function": "gzip"}, "fpga0", "zip"), ({"image": "design"}, "fpga1", "design")]
)
def test_it_loads_an_image_for_a_function_and_for_a_whole_region(cluster, needs, device, image):
    def loaded():
        return next(one.regions[0].image for one in cluster.client.devices() if one.name == device)

    assert loaded() is None
    job = run(cluster, "echo $REFAB_DEVICES", **needs)
    assert (job.state, loaded()) == ("succeeded", image)
    assert device.encode() in cluster.client.logs(job.id)


def test_it_stages_a_sandbox_and_delivers_through_todays_submit_side(cluster, tmp_path):
    (tmp_path / "given").write_text("text\n")
    command = f'test "$PWD" != {tmp_path} && tr a-z A-Z < given > made'
    job = run(cluster, command, sandbox=True, input="given", output="made", folder=tmp_path)
    assert (job.state, job.attempts[0].node, (tmp_path / "made").read_text()) == ("succeeded", "old", "TEXT\n")


def test_it_runs_staged_jobs_that_have_start_conditions(cluster, tmp_path):
    parent = run(cluster, "true", array="1-2").id
    conditions = {"after": f"each:{parent}", "begin": "now", "start_by": "+1h", "singleton": True, "exclusive": True}
    assert run(cluster, "true", array="1-2", sandbox=True, folder=tmp_path, **conditions).counts["succeeded"] == 2


def test_the_released_client_reads_jobs_that_have_newer_options(cluster, tmp_path):
    parent = cluster.client.submit("true", array="1-2", begin="+1h", signal="USR1", exclusive=True).id
    child = cluster.client.submit("true", array="1-2", after=f"each:{parent}").id
    variables = os.environ | released.unpack(tmp_path) | {"REFAB_HOME": str(cluster.home)}
    for words in (["jobs"], ["show", child], ["why", f"{child}.1"], ["cancel", child], ["cancel", parent]):
        subprocess.run([sys.executable, "-P", "-m", "refab_cli", *words], env=variables, check=True)
    assert cluster.client.job(child).spec.after == (f"each:{parent}",)


def test_the_released_client_reads_jobs_that_ended_at_a_limit_of_their_namespace(cluster, tmp_path):
    cluster.client.set_namespace("limited", max_processes=3, max_stored="1M")
    options = {"namespace": "limited", "tolerate": "head", "folder": tmp_path}
    forking = cluster.client.run(["sh", "-c", "for i in 1 2 3 4; do sleep 600 & done; wait"], **options)
    storing = cluster.client.run(["head", "-c", "2M", "/dev/urandom"], sandbox=True, stdout="large", **options)
    assert [job.attempts[0].reason.code for job in (forking, storing)] == ["process-limit", "storage-limit"]
    variables = os.environ | released.unpack(tmp_path / "release") | {"REFAB_HOME": str(cluster.home)}
    program = f"""
import refab
client = refab.Client()
for id in ("{forking.id}", "{storing.id}"):
    assert id in {{job.id for job in client.jobs()}}
    assert client.why(id).code == client.job(id).reason.code
    assert client.wait(id).jobs["failed"] == 1
    client.logs(id), client.waited(id), list(client.story(id))
    (exited,) = client.events(job=id, types="job-exited")
    assert exited["data"]["outcome"] == client.job(id).reason.code
"""
    subprocess.run([sys.executable, "-P", "-c", program], env=variables, check=True)


def test_the_released_client_reads_and_submits_batch_scripts(cluster, tmp_path):
    (tmp_path / "new.sh").write_text("#!/bin/sh\n#SBATCH --hold -N 2\ntrue\n")
    (tmp_path / "array.sh").write_text("#!/bin/sh\n#SBATCH --hold -a 1-2 -o %j.out\ntrue\n")
    (tmp_path / "old.sh").write_text("#!/bin/sh\n#SBATCH --mem=50M -o old.out\nsrun echo done\n")
    wide, array = (cluster.json("submit", name, cwd=tmp_path)["id"] for name in ("new.sh", "array.sh"))
    variables = os.environ | released.unpack(tmp_path / "release") | {"REFAB_HOME": str(cluster.home)}
    program = f"""
import refab
client = refab.Client()
assert {{"{wide}", "{array}"}} <= {{job.id for job in client.jobs(fold=True)}}
assert [job.state for job in client.jobs("{array}")] == [client.job("{array}.1").state] * 2
client.job("{wide}")
"""

    for words in (["-c", program], ["-m", "refab_cli", "submit", "--wait", "old.sh"]):
        subprocess.run([sys.executable, "-P", *words], env=variables, cwd=tmp_path, check=True)

    assert (tmp_path / "old.out").read_text() == "done\n"
    for id in (wide, array):
        cluster.client.cancel(id)


def test_it_is_not_given_an_argument_that_is_not_utf8_and_does_not_misname_such_an_input(cluster, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    id = cluster.client.submit(["echo", name], folder="/").id
    wait_until(lambda: "not UTF-8" in cluster.client.why(id).message, "the reason why the job waits")
    cluster.client.cancel(id)

    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).touch()
    job = run(cluster, "true", input="in", folder=tmp_path)
    assert (job.state, "until Refab is upgraded" in job.reason.message) == ("held", True)
    cluster.client.cancel(job.id)


def test_its_step_records_replay_beside_those_of_todays_services(cluster, tmp_path):
    job = run(cluster, "true")
    events = list(cluster.client.events())
    sources = {event["source"] for event in events if event["type"] == "step-recorded"}
    assert [source.endswith("-steps") for source in sources if source.startswith("worker:old/")] == [False]

    replay = Replay(write_export(tmp_path / "events", events))
    for step in replay.steps():
        if step.service != "worker:old":  # Its decisions are those of another release.
            replay.run(step)
    assert (replay.difference, replay.skipped) == (None, {})
    assert Outcome(replay).job(job.id).state == "succeeded"


def test_a_batch_script_and_a_submit_file_with_newer_options_run(cluster, tmp_path):
    files = {
        "script": "#!/bin/bash\n#SBATCH -a 1 -o out --mem=64M --comment=c --deadline=now+1day\necho $SLURM_JOB_ID",
        "submit": "shell = touch made\nshould_transfer_files = IF_NEEDED\non_exit_hold = ExitCode != 0\nqueue",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for words in (["script"], ["script", "--sandbox"], ["submit"]):
        cluster.refab("submit", *words, "--wait", "--require", "node=old", "--prefer", "a|b", cwd=tmp_path)

    assert [int(id) >= 10**9 for id in (tmp_path / "out").read_text().split()] == [True, True]
    assert (tmp_path / "made").exists()


def test_it_runs_a_plain_srun_of_one_task_and_is_not_given_any_other(cluster, tmp_path):
    def submit(line):
        (tmp_path / "script").write_text(f"#!/bin/sh\n#SBATCH -o out --mem=64M\n{line}\n")
        return cluster.json("submit", "script", cwd=tmp_path)["id"]

    plain = submit("srun sh -c 'echo $SLURM_PROCID of $SLURM_NTASKS; exit 3'")
    assert (cluster.await_state(plain, "failed").exit_code, (tmp_path / "out").read_text()) == (3, "0 of 1\n")
    with_option = submit("srun --output=other true")
    wait_until(lambda: "cannot run srun" in cluster.client.why(with_option).message, "the reason why the job waits")
    cluster.client.cancel(with_option)
