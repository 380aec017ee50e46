"""Slurm's commands as real programs on a local cluster. `make test-slurm` also compares them with the real ones."""

import re
import subprocess
import sys

import pytest

from refab_common.errors import Forbidden
from refab_slurm.gateway import Gateway
from support.batch_systems.slurm_commands import SlurmCommands
from support.cluster import LocalCluster
from support.waiting import wait_until

NODES = "nodes: [{name: n1, cpus: 4, memory: 4G}, {name: n2, cpus: 4, memory: 4G}]"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), NODES) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def slurm(cluster, tmp_path_factory):
    return SlurmCommands.of_refab(cluster, tmp_path_factory.mktemp("work"))


def test_options_override_variables_which_override_the_script(cluster, slurm):
    script = "#!/bin/sh\n#SBATCH -J script -t 5 --mem=1G -c 2 --hold\ntrue\n"

    printed = slurm.output("SBATCH_JOB_NAME=variable SBATCH_TIMELIMIT=6 sbatch -t 7 --mem-per-cpu 100", script)

    spec = cluster.client.job(re.fullmatch(r"Submitted batch job (\d+)\n", printed)[1]).spec
    assert (spec.name, spec.time_limit, spec.cpus, spec.memory_bytes) == ("variable", 420, 2, 200 * 2**20)


def test_a_script_is_copied_gets_its_arguments_and_finds_the_workers_commands(slurm):
    script = '#!/bin/bash -l\n# café\necho "$1|$2"; scontrol show hostnames "n[1-2]"; exit 3\n'
    (slurm.folder / "job.sh").write_text(script, encoding="latin-1")

    id = slurm.submit("--hold --export=NONE -o copied.txt job.sh --flag 'a {b}'")
    slurm.output(f"rm job.sh; scontrol release {id}")

    slurm.await_output(f"sacct -XnP -j {id} -o State,ExitCode", "FAILED|3:0\n")
    assert (slurm.folder / "copied.txt").read_text().endswith("--flag|a {b}\nn1\nn2\n")
    assert "Command=job.sh --flag a {b}\n" in slurm.output(f"scontrol show job {id}")


def test_waiting_gives_the_highest_exit_code_of_an_array_whose_jobs_have_integer_ids(slurm):
    done = slurm.run("sbatch --wait --parsable -a 1-3 --wrap 'exit $SLURM_ARRAY_TASK_ID'")
    id = done.stdout.strip()

    assert done.returncode == 3
    rows = [line.split("|") for line in slurm.output(f"sacct -XnP -j {id} -o JobID,JobIDRaw,ExitCode").splitlines()]
    assert [(name, code) for name, _, code in rows] == [(f"{id}_{index}", f"{index}:0") for index in (1, 2, 3)]
    assert slurm.output(f"squeue -h -t all -j {int(rows[1][1])} -o '%i %t'") == f"{id}_2 F\n"


def test_the_id_comes_before_any_warning_and_a_sites_own_words_are_accepted(slurm):
    printed = slurm.output("sbatch -H -p elsewhere -A elsewhere --qos high --wckey x -J foreign --wrap true 2>&1")

    assert printed.startswith("Submitted batch job ")
    assert "warning" in printed
    assert slurm.output("squeue -h -p elsewhere -n foreign -u $(id -un) -o %t") == "PD\n"
    # It could otherwise cancel the jobs that were meant for another partition.
    assert "Invalid partition name" in slurm.run("scancel -p elsewhere").stderr


def test_a_huge_array_that_has_not_started_is_one_line(slurm):
    id = slurm.submit("-H -a 1-1000000%5 --wrap true")

    slurm.output(f"scancel {id}_7")

    assert slurm.output(f"squeue -h -j {id} -o '%i %r'") == f"{id}_[1-6,8-1000000%5] JobHeldUser\n"
    assert slurm.output(f"sacct -nP -j {id} -o JobID") == f"{id}_[1-6,8-1000000%5]\n{id}_7\n"
    slurm.output(f"scancel {id}")
    assert len(slurm.output(f"sacct -nP -j {id} -o JobID").splitlines()) <= 2


@pytest.mark.parametrize("options", ["-n ''", "-u ''", "-u nosuchuser", "{id}.7", "-t CD", "-Qs USR1 {id} {id}.batch"])
def test_scancel_refuses_what_could_select_other_jobs_than_were_meant(cluster, slurm, options):
    id = cluster.client.submit(["true"], array="7", hold=True).id

    assert slurm.run(f"scancel {options.format(id=id)}").returncode == 1
    assert cluster.client.job(id).state == "held"


def test_a_running_job_is_signalled_extended_requeued_and_cancelled(slurm):
    script = "#!/bin/bash\ntrap 'echo warned' USR1; echo started; while :; do sleep 0.05; done\n"
    id = slurm.submit("-J running -t 10 -o running.txt --open-mode=append", script)
    log = slurm.folder / "running.txt"

    def await_log(text):
        wait_until(lambda: log.exists() and log.read_text().replace("Terminated\n", "") == text, text)

    await_log("started\n")
    slurm.output(f"scancel -b -s USR1 {id}")
    await_log("started\nwarned\n")
    slurm.output(f"scancel -s USR1 {id}.batch")
    await_log("started\nwarned\nwarned\n")
    slurm.output(f"scontrol update JobId={id} TimeLimit=+5; scontrol requeue {id}")
    await_log("started\nwarned\nwarned\nstarted\n")
    assert slurm.output(f"squeue -hj {id} -O timelimit:/,restartcnt:") == "15:00/1\n"
    assert slurm.run(f"scontrol update JobId={id} MinMemoryNode=1G").returncode == 1
    slurm.output("scancel --me -t R -n running")
    slurm.await_output(f"sacct -DXnP -j {id} -o State | cut -c1-8", "REQUEUED\nCANCELLE\n")


def test_sacct_selects_jobs_by_when_they_were_active(slurm):
    slurm.output("sbatch -W -J window --wrap true; sbatch -H -J window --wrap true")

    def states(options):
        return slurm.output(f"sacct -XnP --name window -o State {options}").split()

    assert states("-S now-1hour") == ["COMPLETED", "PENDING"]
    assert states("-S now+1minute") == ["PENDING"]
    assert states("-S now-2hours -E now-1hour") == []


def test_a_bad_option_is_reported_with_its_place(slurm):
    assert "sbatch:2: --time: " in slurm.run("sbatch", "#!/bin/sh\n#SBATCH -t soon\n").stderr
    assert "the command line: " in slurm.run("sbatch -a 1-9%x --wrap true").stderr
    assert "configuration is not available" in slurm.run("sbatch --test-only -c 5 --wrap true").stderr


def test_nodes_accounts_and_reservations_are_listed(cluster, slurm):
    cluster.refab("reservations", "add", "course", "--start", "+1d", "--duration", "2h", "--node", "n2")

    assert slurm.output("sinfo -h -o '%P %D %N %c %m'") == "main* 2 n[1-2] 4 4096\n"
    assert slurm.output("sacctmgr -nP -s list user $(id -un) format=account; sshare -UnP -o Account") == "default\n" * 2
    assert re.match(r"ReservationName=course .* Duration=02:00:00 Nodes=n2 ", slurm.output("scontrol -o show res"))


def test_no_command_imports_pydantic_or_heeds_a_jobs_python_settings(slurm):
    lines = ["sbatch -H --wrap true", "squeue -n x", "sacct --name x", "scancel 1", "sinfo", "scontrol show job 1"]
    folder = slurm.env["PATH"].partition(":")[0]
    for line in lines:
        command = [sys.executable, "-IS", "-X", "importtime", *f"{folder}/{line}".split()]
        imports = subprocess.run(command, env=slurm.env, cwd=slurm.folder, capture_output=True, text=True).stderr
        assert "refab_slurm.gateway" in imports
        assert not re.search("pydantic|asyncio|refab_common.contracts", imports), line
    assert slurm.output("PYTHONHOME=/nowhere PYTHONPATH=/nowhere sinfo -ho %D") == "2\n"


def test_a_user_whose_name_is_not_their_unix_name_sees_and_changes_only_their_own_jobs(cluster, slurm):
    cluster.client.add_user("ann")
    token = cluster.json("tokens", "create", "ann")["token"]
    ann = SlurmCommands(slurm.env | {"REFAB_TOKEN": token}, slurm.folder)
    other = slurm.submit("-H -J shared --wrap true")
    own = ann.submit("-H -J shared --wrap true")

    assert ann.output("squeue -h -u $(id -un) -o '%i %u'; sacct -XnP -o JobID") == f"{own} ann\n{own}\n"
    assert ann.run(f"scancel {other}").returncode == 1
    step = {"attempt": 1, "number": 0, "name": "x", "state": "failed", "nodes": ["n1"], "tasks": 1, "cpus": 1}
    with Gateway(cluster.client.url, token) as gateway, pytest.raises(Forbidden):
        gateway.post(f"/jobs/{other}/steps", step | {"started_at": 0})
    ann.output("scancel -n shared")
    assert slurm.output("squeue -h -n shared -o %i") == f"{other}\n"


def test_an_empty_list_of_ids_selects_no_job(slurm):
    id = slurm.submit("--hold --wrap true")

    assert slurm.output("squeue -h -j ''; squeue -h --jobs=") == ""
    assert id in slurm.output("squeue -h -o %i -j").split()
    slurm.output(f"scancel {id}")


def test_a_name_may_have_commas_and_equals_signs(cluster, slurm):
    named, other = (slurm.submit(f"--begin=now+1hour -J {name} --wrap true") for name in ("lr=1,seed", "seed"))

    slurm.output("scontrol hold JobName=lr=1,seed")
    assert cluster.client.job(named).state == "held"
    slurm.output("scancel -n lr=1,seed")

    assert [cluster.client.job(id).state for id in (named, other)] == ["cancelled", "pending"]
    slurm.output(f"scancel {other}")


def test_scontrol_changes_the_start_time_and_the_memory_for_each_cpu(cluster, slurm):
    id = slurm.submit("--begin=now+1hour --wrap true")

    slurm.output(f"scontrol update job {id} MinMemoryCPU=200 NumCPUs=2 StartTime=2099-01-02T03:04:05")
    assert slurm.output(f"squeue -h -j {id} -o '%m %S'") == "400M 2099-01-02T03:04:05\n"
    assert slurm.output(f"squeue -h -j {id} -O PendingTime:").strip().isdecimal()
    slurm.output(f"scontrol update JobId={id} StartTime=now")
    cluster.await_state(id, "succeeded")


def test_columns_for_limits_and_figures_that_refab_lacks_are_empty(slurm):
    id = slurm.submit("--wait --wrap true")

    assert slurm.output("sacctmgr -nP show qos format=name,priority,maxwall,maxtresperuser") == "normal|||\n"
    assert slurm.output(f"sacct -XnP -j {id} -o JobID,MaxPagesNode,ConsumedEnergyRaw") == f"{id}||\n"


def test_a_script_whose_folder_is_missing_fails(slurm, tmp_path):
    done = slurm.run(f"sbatch --parsable --wait -D {tmp_path}/missing -o /dev/null --wrap true")

    assert done.returncode == 1
    assert slurm.output(f"sacct -XnP -o State,Reason -j {done.stdout}") == "FAILED|JobLaunchFailure\n"


def test_a_script_waits_for_the_start_of_a_job_or_for_one_of_several(slurm):
    first, second = (slurm.submit("-H --wrap 'sleep 900'") for _ in range(2))
    id = slurm.submit(f"-d 'afterok:{second}?after:{first}' --wrap true")
    assert slurm.output(f"squeue -hj {id} -o %E") == f"afterok:{second}(unfulfilled)?after:{first}(unfulfilled)\n"

    slurm.output(f"scancel {second}; scontrol release {first}")
    slurm.await_output(f"squeue -t all -hj {first},{id} -S i -o %T", "RUNNING\nCOMPLETED\n")
    slurm.output(f"scancel {first}")
