"""Replays the calls of tools for Slurm, as read from their source. `make test-tools` runs other tools themselves."""

import re
import socket
import subprocess

import pytest

from refab_common.units import MIB
from support.batch_systems.slurm_commands import SlurmCommands
from support.cluster import LocalCluster
from support.waiting import wait_until

NODES = "nodes: [{name: n1, cpus: 4, memory: 4G}, {name: n2, cpus: 4, memory: 4G}]"
WAIT_FOR_GO = "until [ -e go ]; do sleep 0.05; done"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), NODES) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def variables(cluster):
    return SlurmCommands.of_refab(cluster, None).env


@pytest.fixture
def slurm(variables, tmp_path):
    return SlurmCommands(variables, tmp_path)


def nextflow_task(folder, body, *directives):
    """Nextflow learns of a task's end from the file .exitcode, which its script writes when it exits."""
    usual = ["-J nf-ALIGN_(1)", f"-o {folder}/.command.log", "--no-requeue", "--signal B:USR2@30", "-t 00:10:00"]
    header = "".join(f"#SBATCH {directive}\n" for directive in (*usual, *directives))
    return f"#!/bin/bash\n{header}trap 'echo $? > .exitcode$SLURM_ARRAY_TASK_ID' EXIT\n{body}\n"


def nextflow_states(slurm, options="-u $(id -un)"):
    rows = slurm.output(f"squeue --noheader -o '%i %t' -t all {options}").splitlines()
    return dict(row.split(" ") for row in rows)


def await_nextflow_states(slurm, expected):
    wait_until(lambda: nextflow_states(slurm).items() >= expected.items(), f"squeue to show {expected}")


def submit_for_nextflow(slurm, arguments="", stdin=""):
    return re.fullmatch(r"Submitted batch job (\d+)\n", slurm.output(f"sbatch {arguments}", stdin))[1]


def test_nextflow_follows_a_task_to_its_failure(cluster, slurm):
    body = f"echo out; echo err >&2; {WAIT_FOR_GO}; exit 3"
    script = nextflow_task(slurm.folder, body, "-c 2", "--mem 512M", "-p main", "-A default")
    (slurm.folder / ".command.run").write_text(script)

    id = submit_for_nextflow(slurm, ".command.run")
    await_nextflow_states(slurm, {id: "R"})
    (slurm.folder / "go").touch()
    await_nextflow_states(slurm, {id: "F"})

    assert nextflow_states(slurm, "-p main -u $(id -un)")[id] == nextflow_states(slurm, "--only-job-state")[id] == "F"
    assert (slurm.folder / ".exitcode").read_text() == "3\n"
    assert sorted((slurm.folder / ".command.log").read_text().split()) == ["err", "out"]
    spec = cluster.client.job(id).spec
    assert (spec.name, spec.cpus, spec.memory_bytes, spec.time_limit) == ("nf-ALIGN_(1)", 2, 512 * MIB, 600)


def test_nextflow_follows_and_cancels_the_tasks_of_an_array(slurm):
    body = f"[ $SLURM_ARRAY_TASK_ID = 0 ] || {WAIT_FOR_GO}"
    id = submit_for_nextflow(slurm, stdin=nextflow_task(slurm.folder, body, "--array 0-2", "--mem-per-cpu 200M"))

    await_nextflow_states(slurm, {f"{id}_0": "CD", f"{id}_1": "R", f"{id}_2": "R"})
    slurm.output(f"scancel {id}_1 {id}_2")

    await_nextflow_states(slurm, {f"{id}_0": "CD", f"{id}_1": "CA", f"{id}_2": "CA"})
    assert (slurm.folder / ".exitcode0").read_text() == "0\n"


def test_nextflows_script_is_signalled_before_its_time_limit(cluster, slurm):
    body = f"trap 'exit 140' USR2; touch started; {WAIT_FOR_GO}"
    id = submit_for_nextflow(slurm, stdin=nextflow_task(slurm.folder, body))
    wait_until((slurm.folder / "started").exists, "the task to start")

    cluster.refab("update", id, "--time", "31s")  # The signal is now due a second after the start.

    await_nextflow_states(slurm, {id: "F"})
    assert (slurm.folder / ".exitcode").read_text() == "140\n"


def test_batchtools_tells_the_waiting_jobs_of_an_array_from_the_running_ones(slurm):
    header = "#SBATCH --ntasks=1 --cpus-per-task=4 --mem-per-cpu=100 --time=5 --array=1-4 --output=job.log_%a"
    (slurm.folder / "job").write_text(f"#!/bin/bash\n{header}\necho $SLURM_ARRAY_TASK_ID; {WAIT_FOR_GO}\n")
    id = slurm.output("sbatch job 2>&1").splitlines()[0].split(" ")[3]

    def listing(states):
        return f"squeue --user=$(id -un) --states={states} --noheader --format=%i -r | sort"

    waiting = listing("PD,CF,RF,RH,RQ,SE")
    running = listing("R,S,CG,RS,SI,SO,ST")
    slurm.await_output(running, f"{id}_1\n{id}_2\n")
    assert slurm.output(waiting) == f"{id}_3\n{id}_4\n"
    slurm.output(f"scancel {id}_3; touch go")
    slurm.await_output(f"{waiting}; {running}", "")
    logs = {log.name: log.read_text() for log in slurm.folder.glob("job.log_*")}
    assert logs == {f"job.log_{index}": f"{index}\n" for index in (1, 2, 4)}


def test_clustermq_cancels_its_workers_by_name(cluster, slurm):
    options = "--output=/dev/null --error=/dev/null --mem-per-cpu=200 --array=1-2 --cpus-per-task=1"
    ours = slurm.submit("", f"#!/bin/sh\n#SBATCH --job-name=cmq6001 {options}\n{WAIT_FOR_GO}\n")
    other = slurm.submit("", f"#!/bin/sh\n#SBATCH --job-name=cmq6002 {options}\n{WAIT_FOR_GO}\n")
    cluster.await_state(ours, "running")

    slurm.output("scancel --name cmq6001")

    cluster.await_state(ours, "cancelled")
    (slurm.folder / "go").touch()
    cluster.await_state(other, "succeeded")


@pytest.mark.parametrize(("ending", "status"), [("touch go", 5), ("scancel {id}", 1)])
def test_miniwdl_reads_the_id_at_once_and_then_gets_the_jobs_status(slurm, ending, status):
    (slurm.folder / "task").write_text(f'#!/bin/bash\n{WAIT_FOR_GO}\nexec "$@"\n')
    options = "--wait --parsable --job-name call-align --ntasks 1 --cpus-per-task 2 --mem 512M --time 5"
    command = ["sbatch", *options.split(), "task", "sh", "-c", "exit 5"]

    with subprocess.Popen(command, env=slurm.env, cwd=slurm.folder, stdout=subprocess.PIPE) as sbatch:
        slurm.output(ending.format(id=int(sbatch.stdout.readline())))

    assert sbatch.returncode == status


LIGHTNING_TASK = f"""
if [ -e checkpoint ]; then
    echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_NTASKS $SLURM_NTASKS_PER_NODE $SLURM_NNODES $SLURM_JOB_ID \\
        $(scontrol show hostnames $SLURM_NODELIST | head -1) > resumed.$SLURM_PROCID
    exit
fi
trap '[ $SLURM_PROCID != 0 ] || {{ touch checkpoint; scontrol requeue $SLURM_JOB_ID; }}' USR1
touch started.$SLURM_PROCID
{WAIT_FOR_GO}
"""


def test_lightning_gets_its_ranks_and_requeues_a_job_on_two_nodes(slurm):
    (slurm.folder / "task").write_text(LIGHTNING_TASK)
    id = slurm.submit("--nodes=2 --ntasks-per-node=2 --time=10 --signal=SIGUSR1@90 --wrap 'srun bash task'")
    wait_until(lambda: len(list(slurm.folder.glob("started.*"))) == 4, "the tasks to start")

    slurm.output(f"scancel --signal=USR1 {id}")

    slurm.await_output(f"sacct -XnP -j {id} -o State", "COMPLETED\n")
    for rank in range(4):
        *numbers, first_host = (slurm.folder / f"resumed.{rank}").read_text().split()
        assert list(map(int, numbers)) == [rank, rank % 2, rank // 2, 4, 2, 2, int(id)]
        assert socket.gethostbyname(first_host)


def test_snakemake_finds_the_state_of_each_job_of_an_array(slurm):
    script = f"[ $SLURM_ARRAY_TASK_ID != 1 ] || exit 1; {WAIT_FOR_GO}"
    id = slurm.submit(f"--job-name run-1 --array=1-4%1 --wrap '{script}'")
    poll = "sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State --endtime now --name run-1"

    slurm.await_output(poll, f"{id}_1|FAILED\n{id}_2|RUNNING\n{id}_3|PENDING\n{id}_4|PENDING\n")
    assert all(map(str.isdecimal, slurm.output("sacct -XnP -o JobIDRaw --name run-1").split()))
    slurm.output(f"scancel {id}")
