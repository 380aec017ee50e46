"""The limits of namespaces on a real cluster, as an operator sets them and users meet them."""

import os
import sys
from itertools import count

import pytest

from refab import Client, Executor, RefabError, Refused, Workflow
from refab_common.errors import Forbidden
from refab_common.units import KIB, MIB
from support.batch_systems.slurm_commands import SlurmCommands
from support.cluster import LocalCluster

pytestmark = pytest.mark.heavy

CLUSTER = "nodes: [{name: n1, cpus: 4, devices: [{name: fpga0, driver: emulated, type: emu}]}]"
NO_ROOM = r"the namespace lab\d+ may store 1 MiB and stores .* `refab namespaces free lab\d+`"
_numbers = count()


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER) as cluster:
        yield cluster


@pytest.fixture
def lab(local):
    """A new namespace that may store 1 MiB."""
    name = f"lab{next(_numbers)}"
    local.refab("namespaces", "set", name, "--max-stored", "1M")
    return name


def add_user(local, name, *namespaces):
    local.client.add_user(name, namespaces=namespaces, unix_user="root" if os.getuid() == 0 else None)
    return Client(local.client.url, local.client.create_token(name).token)


def write_output(local, lab, folder, size, **options):
    command = ["sh", "-c", f"head -c {size} /dev/urandom > result"]
    return local.client.run(command, folder=folder, sandbox=True, output="result", namespace=lab, **options)


def test_the_command_sets_shows_and_lifts_each_limit(local, lab):
    limits = {"default-time": "10m", "max-time": "2h", "weakest-memory-overuse": "kill", "max-processes": "64"}
    limits |= {"weakest-cpu-overuse": "throttle", "max-queued": "5"}
    shown = local.refab("namespaces", "set", lab, *(f"--{name}={value}" for name, value in limits.items())).stdout
    assert (
        f"Limits of {lab}: default time 10m, longest time 2h, at least kill on memory overuse, at least throttle on "
        "CPU overuse, 64 processes and threads for each job, 0/5 queued jobs, 0 B/1 MiB stored."
    ) in shown
    for bad in ("--max-time=5m", "--weakest-cpu-overuse=kill", "--max-processes=0", "--max-stored=lots"):
        assert local.refab("namespaces", "set", lab, bad, check=False).returncode == 2
    refused = local.refab("submit", "--namespace", lab, "--time", "3h", "--", "true", check=False)
    assert (refused.returncode, "allows time limits of up to 2h" in refused.stderr) == (1, True)
    assert "gives it 10m" in local.refab("submit", "--namespace", lab, "--", "true").stderr

    lifted = local.refab("namespaces", "set", lab, *(f"--lift={name}" for name in [*limits, "max-stored"]))
    assert "Limits of" not in lifted.stdout
    assert local.client.namespace_storage(lab).max_stored_bytes is None


def test_slurms_commands_show_and_obey_the_time_limits(local, lab, tmp_path):
    local.client.set_namespace(lab, default_time="10m", max_time="2h", max_queued=7)
    slurm = SlurmCommands.of_refab(local, tmp_path)
    slurm.env["REFAB_NAMESPACE"] = lab
    assert slurm.output("sinfo -h -o '%l %L'") == "2:00:00 10:00\n"
    assert {"DefaultTime=00:10:00", "MaxTime=02:00:00"} <= set(slurm.output("scontrol show partition").split())
    assert slurm.output(f"sacctmgr -nP show assoc account={lab} format=MaxWall,GrpSubmit") == "02:00:00|7\n"
    job = slurm.submit("--hold --wrap true")
    for line in ("sbatch -t 3:00:00 --wrap true", f"scontrol update job={job} TimeLimit=UNLIMITED"):
        refused = slurm.run(line)
        assert (refused.returncode, "allows time limits of up to 2h" in refused.stderr) == (1, True)
    assert local.client.job(job).spec.time_limit == 600


def test_the_commands_warn_when_the_namespace_replaces_an_explicit_choice(local, lab, tmp_path):
    local.client.set_namespace(lab, max_time="2h", weakest_memory_overuse="kill")
    script = tmp_path / "job.sh"
    script.write_text("#!/bin/sh\n#SBATCH --time=UNLIMITED\ntrue\n")
    slurm = SlurmCommands.of_refab(local, tmp_path)
    slurm.env["REFAB_NAMESPACE"] = lab
    submit = ("submit", "--namespace", lab, "--hold", "--on-memory-overuse", "warn")
    for done in (
        local.refab(*submit, "--", "true"),
        local.refab(*submit, str(script)),
        slurm.run("sbatch --hold --time=UNLIMITED --wrap true"),
    ):
        assert f"warning: the job names no time limit, so the namespace {lab} gives it 2h" in done.stderr
        assert "does not allow the policy warn for memory overuse, so the job has kill" in done.stderr


def test_a_jobs_own_token_is_held_to_the_limits(local, lab):
    local.client.set_namespace(lab, max_queued=1)
    job = local.client.run([sys.executable, "-m", "refab_cli", "submit", "--", "true"], namespace=lab, folder="/")
    assert job.exit_code == 1
    assert b"may have 1 queued job and has 1" in local.client.logs(job.id, stderr=True)


def test_why_names_the_limit_on_processes(local, lab):
    local.client.set_namespace(lab, max_processes=3)
    job = local.client.run(["sh", "-c", "for i in 1 2 3 4; do sleep 600 & done; wait"], namespace=lab, folder="/")
    why = local.json("why", job.id)
    assert (job.state, why["code"]) == ("failed", "process-limit")
    assert "limit of 3 processes and threads" in why["message"]
    assert "--max-processes" in why["advice"]


def test_python_calls_are_held_to_the_limits(local, lab):
    # The executor also stores the source of every test module that this process has imported, which takes some MiB.
    local.refab("namespaces", "set", lab, "--max-processes=1", "--max-time=1h", "--max-stored=16M")
    no_room = NO_ROOM.replace("1 MiB", "16 MiB")
    with Executor(local.client, namespace=lab, folder="/") as pool:
        small = pool.submit(abs, -1)
        assert (small.result(), local.client.job(small.job_id).spec.time_limit) == (1, 3600)
        with pytest.raises(RefabError, match="limit of 1 processes"):
            pool.submit(os.system, "sleep 2").result()
        large = pool.submit(os.urandom, 17 * MIB)
        with pytest.raises(RefabError, match=no_room):
            large.result()
        assert local.client.job(large.job_id).reason.code == "storage-limit"
        with pytest.raises(Refused, match=no_room):
            pool.submit(len, os.urandom(17 * MIB)).result()


def test_a_job_whose_outputs_are_refused_fails_and_can_be_rescued_once_there_is_room(local, lab, tmp_path):
    first, second = (write_output(local, lab, tmp_path, 600 * KIB, export="none") for _ in range(2))
    assert (first.state, second.state, second.reason.code) == ("succeeded", "failed", "storage-limit")
    assert f"`refab namespaces storage {lab}`" in local.json("why", second.id)["advice"]
    assert "job-file" in local.refab("namespaces", "storage", lab).stdout

    assert local.json("namespaces", "free", lab)["files"] == 0
    # The listing of the outputs and the environment count as 4 KiB each.
    assert local.json("namespaces", "free", lab, "--older-than", "0")["freed_bytes"] == 608 * KIB
    with pytest.raises(RefabError):
        local.client.fetch(first.id, tmp_path)
    local.client.rescue(second.id)
    assert local.client.wait(second.id, timeout=60).jobs["succeeded"] == 1


def test_a_refused_checkpoint_or_stream_does_not_let_the_job_succeed(local, lab, tmp_path):
    options = {"folder": tmp_path, "sandbox": True, "namespace": lab}
    script = f"head -c {2 * MIB} /dev/urandom"
    checkpointing = local.client.run(["sh", "-c", f"{script} > state; exit 85"], checkpoint_exit_code=85, **options)
    printing = local.client.run(["sh", "-c", script], stdout="printed", **options)
    assert [(job.state, job.reason.code) for job in (checkpointing, printing)] == [("failed", "storage-limit")] * 2


def test_inputs_images_and_environments_over_the_limit_are_refused(local, lab, tmp_path):
    user = add_user(local, f"ada-{lab}", "default", lab)
    (tmp_path / "large").write_bytes(os.urandom(20 * MIB))
    (tmp_path / "large.yaml").write_text("type: emu\nfunctions: {gzip: 1}\n")
    variables = {f"V{number}": "x" * 100 * KIB for number in range(12)}
    for options in ({"sandbox": True, "input": "large"}, {"image": tmp_path / "large"}, {"env": variables}):
        with pytest.raises(Refused, match=NO_ROOM):
            user.submit(["true"], folder=tmp_path, namespace=lab, **options)
    flow = Workflow()
    flow.add("a", ["true"], env=variables)
    with pytest.raises(Refused, match=NO_ROOM):
        user.submit_workflow(flow, namespace=lab)


def test_an_input_that_the_submit_side_reads_later_counts_too(local, lab, tmp_path):
    (tmp_path / "input1").write_bytes(os.urandom(2 * MIB))
    array = local.client.submit(["true"], array="1", input="input{index}", sandbox=True, folder=tmp_path, namespace=lab)
    held = local.await_state(f"{array.id}.1", "held")
    assert "may store 1 MiB" in held.reason.message


def test_a_user_frees_only_their_own_unneeded_files_and_the_count_survives_a_restart(local, lab, tmp_path):
    ada, bob, eve = (add_user(local, f"{name}-{lab}", at) for name, at in (("a", lab), ("b", lab), ("e", "default")))

    def submit(user):
        (tmp_path / "input").write_bytes(os.urandom(100 * KIB))
        return user.submit(["true"], input="input", sandbox=True, folder=tmp_path, hold=True, export="none").id

    submit(ada)
    ada.cancel(submit(ada))
    bob.cancel(submit(bob))
    before = ada.namespace_storage(lab).stored_bytes
    local.kill("gateway")
    assert ada.free_storage(lab, older_than=0).freed_bytes == 104 * KIB
    assert next(one for one in ada.namespaces() if one.name == lab).stored_bytes == before - 104 * KIB
    for call in (eve.namespace_storage, eve.free_storage):
        with pytest.raises(Forbidden):
            call(lab)
    (tmp_path / "input").write_bytes(os.urandom(MIB))
    with pytest.raises(Refused, match=NO_ROOM):
        ada.submit(["true"], input="input", sandbox=True, folder=tmp_path)
