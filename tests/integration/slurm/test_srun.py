"""`srun` and `salloc`, on one node and on several, with real workers."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from refab_common.units import MIB
from refab_slurm.steps.channel import connect
from support.batch_systems.slurm_commands import SlurmCommands
from support.cluster import LocalCluster
from support.waiting import wait_until

NODES = "nodes: [{name: n1, cpus: 4, memory: 4G, gpus: 2}, {name: n2, cpus: 4, memory: 4G, gpus: 2}]"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    # Refab's own programs are not on this PATH, and `srun` must not need them there.
    with LocalCluster(tmp_path_factory.mktemp("home"), NODES, env={"PATH": "/usr/bin:/bin"}) as cluster:
        yield cluster


@pytest.fixture
def submit(live, tmp_path):
    def submit(directives, body, *options):
        (tmp_path / "job").write_text(f"#!/bin/bash\n#SBATCH {directives}\n{body}\n")
        return live.json("submit", "job", *options, cwd=tmp_path)["id"]

    return submit


@pytest.fixture
def run(live, submit, tmp_path):
    """Runs a script to its end, and returns the lines of its output without those of `srun` itself."""

    def run(directives, body, *options, state="succeeded"):
        live.client.wait(job := submit(directives, body, *options), timeout=120)
        output = (tmp_path / f"slurm-{job}.out").read_bytes().decode()
        assert live.client.job(job).state == state, output
        assert live.client.logs(job).decode() == output
        return [line for line in output.splitlines() if not line.startswith("srun: ")]

    return run


def lines(path):
    return sorted(path.read_text().splitlines()) if path.exists() else []


def test_the_script_runs_once_and_its_tasks_run_on_distinct_nodes_that_can_be_reached(live, run):
    body = """
        echo $SLURM_JOB_ID $SLURM_NNODES $SLURM_NTASKS $SLURM_TASKS_PER_NODE $SLURM_JOB_CPUS_PER_NODE
        echo $SLURM_JOB_NODELIST
        srun sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $REFAB_NODE $CUDA_VISIBLE_DEVICES' | sort
        srun -m cyclic -l printenv REFAB_NODE | sort
        srun -n1 -w ${SLURM_JOB_NODELIST#*,} printenv REFAB_NODE
        srun --ntasks-per-node=1 printenv SLURM_NTASKS
        exit 3
    """
    first, hosts, *tasks = run("--nodes=2 --ntasks=3 --gpus-per-task=1", body, state="failed")
    job = live.client.job(first.split()[0])
    assert (first, job.exit_code, job.attempts[0].nodes) == (f"{job.id} 2 3 2,1 2(x2)", 3, ("n1", "n2"))
    assert len({socket.gethostbyname(host) for host in hosts.split(",")}) == 2
    assert tasks == ["0 0 0 n1 0", "1 1 0 n1 1", "2 0 1 n2 0", "0: n1", "1: n2", "2: n1", "n2", "2", "2"]


def test_more_tasks_than_any_node_holds_span_nodes_and_the_peak_covers_them_all(live, run):
    fill = f"{sys.executable} -c 'data = b\"x\" * (200 << 20); import time; time.sleep(0.3)'"
    job, nodes = run("-n 6 --mem=1G", f"echo $SLURM_JOB_ID; echo $SLURM_NNODES; srun -n1 -r1 {fill}")
    assert nodes == "2"
    assert live.client.job(job).peak_memory_bytes > 200 * MIB


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_options_for_streams_folders_and_variables_are_heeded(run, nodes):
    body = """
        srun --output=task-%2t.log --error=none sh -c 'echo rank $SLURM_PROCID; echo lost >&2'; cat task-0[01].log
        srun -n1 --chdir=/usr --export=NONE,COLOUR=red sh -c 'echo $PWD $COLOUR [$HOME] $SLURM_NTASKS'
        srun cat <&-; srun yes | head -0
        head -c 3000000 /dev/zero | srun wc -c
        echo text | srun -l --input=1 sh -c 'printf "[$(cat)]"' | sort
        printf '0 echo first %%t\\n* echo other %%t %%o\\n' > commands; srun --multi-prog commands | sort
        echo typed | srun -n1 --pty sh -c 'read line; [ -t 1 ] && echo $line on a terminal' | tail -1
        unset ${!SLURM_*}; srun -n1 printf '%s\\n' $'\\xff' | od -An -tx1
    """
    assert run(f"-N {nodes} -n 2", body) == [
        *("rank 0", "rank 1", "/usr red [] 1", "3000000", "3000000", "0: []", "1: [text]", "first 0", "other 1 0"),
        *("typed on a terminal", " ff 0a"),
    ]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_step_that_fails_or_cannot_run_has_a_bad_status(run, nodes):
    body = """
        srun sh -c 'exit $((SLURM_PROCID + 3))'; echo $?
        srun --kill-on-bad-exit=1 sh -c '[ $SLURM_PROCID = 1 ] && exit 9; sleep 600'; echo $?
        srun -n1 sh -c 'kill -USR1 $$'; echo $?
        srun -n1 no-such-program 2>/dev/null; echo $?
        srun -n3 echo ran; echo $?
        srun -n1 --gpus=1 echo ran; echo $?
        srun --task-prolog=x echo ran; echo $?
        srun -n1 sh -c 'setsid sleep 600 & echo $! > pid'; kill -0 $(cat pid) 2>/dev/null; echo $?
    """
    assert run(f"-N {nodes} -n 2", body) == ["4", "143", "138", "2", "1", "1", "1", "1"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_steps_wait_for_free_cpus_and_a_killed_srun_frees_its_own(run, nodes):
    body = """
        hold() { exec srun --exclusive -n1 sh -c "echo \\$\\$ > $1; exec sleep 600"; }
        until_exists() { until [ -s $1 ]; do sleep 0.02; done; }
        hold a & first=$!; until_exists a; hold b & until_exists b
        srun --exact -n1 sh -c 'echo waited > c' 2> said & until_exists said
        srun --overlap -n1 echo overlapped; ls c 2>/dev/null
        exec 2>/dev/null; kill -9 $first; until_exists c; cat c
        kill -0 $(cat a); echo $?
    """
    assert run(f"-N {nodes} -n 2", body) == ["overlapped", "waited", "1"]


TRAPPING_TASKS = """
    trap 'echo script got USR1 >> seen' USR1
    cat > task <<'END'
    trap 'echo $SLURM_PROCID got USR1 >> seen' USR1
    trap 'echo $SLURM_PROCID saved; exit' TERM
    echo $REFAB_ATTEMPT $$ >> started
    while :; do sleep 1 & wait; done
END
    echo $REFAB_STEP_DAEMON > daemon
    srun sh task & while :; do wait; done
"""


def test_signals_a_requeue_and_a_cancel_reach_the_tasks_on_every_node(live, submit, tmp_path):
    job = submit("-N 2 --open-mode=append", TRAPPING_TASKS)
    wait_until(lambda: len(lines(tmp_path / "started")) == 2, "both tasks")
    assert [(one.jobs, one.nodes) for one in live.client.queue() if one.id == job] == [(1, ("n1", "n2"))]
    live.refab("signal", job, "USR1", "--to", "tasks")
    wait_until(lambda: lines(tmp_path / "seen") == ["0 got USR1", "1 got USR1"], "the signal")
    live.refab("signal", job, "USR1")
    wait_until(lambda: lines(tmp_path / "seen")[2:] == ["script got USR1"], "the script's signal")

    address, port = (tmp_path / "daemon").read_text().split()
    with socket.create_connection((address, int(port))), pytest.raises(ConnectionError):
        connect(address, int(port), key="that of another job")

    live.refab("requeue", job)
    wait_until(lambda: len(lines(tmp_path / "started")) == 4, "the second attempt")
    live.refab("cancel", job)
    live.await_state(job, "cancelled")
    saved = [line for line in lines(tmp_path / f"slurm-{job}.out") if line.endswith("saved")]
    assert saved == ["0 saved", "0 saved", "1 saved", "1 saved"]
    assert not [line for line in lines(tmp_path / "started") if Path("/proc", line.split()[1]).exists()]


def test_the_warning_of_the_time_limit_goes_to_the_tasks_and_not_to_the_script(live, submit, tmp_path):
    job = submit("-N 2 --time=60 --signal=USR1@600", TRAPPING_TASKS)
    wait_until(lambda: len(lines(tmp_path / "started")) == 2, "both tasks")
    live.refab("update", job, "--time", "601s")
    wait_until(lambda: len(lines(tmp_path / "seen")) == 2, "the warning")
    live.refab("update", job, "--time", f"{time.time() - live.client.job(job).attempts[0].started_at + 1.5:.1f}s")
    assert live.await_state(job, "failed").reason.code == "time-limit"
    assert set(lines(tmp_path / "seen")) == {"0 got USR1", "1 got USR1"}


def test_a_job_fails_if_one_of_its_nodes_drops_out(live, submit, tmp_path):
    # The parent of a task is its runner, whose parent is the node's step daemon.
    job = submit("-N 2", "srun -n1 -r1 sh -c 'cut -d\" \" -f4 /proc/$PPID/stat > daemon'; sleep 600")
    wait_until(lambda: lines(tmp_path / "daemon"), "the daemon's pid")
    os.kill(int(lines(tmp_path / "daemon")[0]), 9)
    assert live.await_state(job, "failed").reason.message == "ended by SIGKILL on n2"
    assert "(1 job to run)" in live.refab("rescue", job).stdout
    live.refab("cancel", job)
    live.await_state(job, "cancelled")


def test_a_job_fails_if_a_step_loses_its_tasks_although_the_script_ignores_that(live, run, tmp_path):
    # The parent of a task is its runner.
    body = "srun -n1 -r1 sh -c 'echo $$ > task; kill -9 $PPID; exec sleep 600'; exit 0"
    job, *_ = run("-N 2", f"echo $SLURM_JOB_ID; {body}", state="failed")
    assert b"a step has lost its connection" in live.client.logs(f"{job}.1", stderr=True)
    assert not Path("/proc", *lines(tmp_path / "task")).exists()


def test_srun_works_in_a_command_of_refab_exec_on_any_node(live, submit, tmp_path):
    job = submit("-N 2", "srun sh -c 'echo started >> started; exec sleep 600'")
    wait_until(lambda: len(lines(tmp_path / "started")) == 2, "both tasks")
    for entered in (job, f"{job}.1"):
        done = live.client.exec(entered, "srun --overlap sh -c 'echo $REFAB_NODE $REFAB_JOB_ID $REFAB_GANG_RANK'")
        assert sorted(done.stdout.decode().splitlines()) == [f"n1 {job}", f"n2 {job}"]
    live.refab("cancel", job)
    live.await_state(job, "cancelled")


def test_the_variables_follow_an_override(run):
    assert run("-c 4", "echo $SLURM_CPUS_PER_TASK $SLURM_CPUS_ON_NODE", "--cpus", "1") == ["1 1"]


def test_each_nodes_tasks_get_that_nodes_job_token_and_can_use_it(run):
    lines = run(
        "-N 2 --mem=300M", "srun sh -c 'REFAB_HOME=/nonexistent squeue -h -j $SLURM_JOB_ID -o $REFAB_JOB_TOKEN'"
    )

    assert len({line for line in lines if line.startswith("refabjob_")}) == 2


def test_srun_outside_a_job_gets_one_which_ends_with_the_tasks_status(live, tmp_path):
    slurm = SlurmCommands.of_refab(live, tmp_path)
    line = "REFAB_SOME_TOKEN=x srun -J alone -N 2 -l sh -c 'echo $REFAB_NODE $(cat) $REFAB_SOME_TOKEN; exit 3'"
    done = slurm.run(line, "text")
    assert (sorted(done.stdout.splitlines()), done.returncode) == (["0: n1 text", "1: n2 text"], 3)
    assert [(job.state, job.exit_code) for job in live.client.jobs(name="alone")] == [("failed", 3)]
    assert slurm.run("srun -J never -N 3 --immediate=0 true").returncode == 1
    assert [job.state for job in live.client.jobs(name="never")] == ["cancelled"]


def test_the_job_of_salloc_runs_steps_and_ends_if_salloc_is_killed(live, tmp_path):
    slurm = SlurmCommands.of_refab(live, tmp_path)
    command = ["salloc", "-n2", "sh", "-c", "srun printenv SLURM_JOB_ID; read line"]
    with subprocess.Popen(
        command, env=slurm.env, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as salloc:
        (job,) = {salloc.stdout.readline().decode().strip() for _ in range(2)}
        assert live.client.job(job).state == "running"
        salloc.kill()
        live.await_state(job, "failed")


def test_a_plain_gang_gets_the_variables_of_pytorch_unless_they_are_set(live):
    command = ["sh", "-c", "echo $MASTER_ADDR $MASTER_PORT $RANK $NODE_RANK $WORLD_SIZE; ! env | grep ^PET_"]
    printed = live.refab("run", "--gang", 2, "--env", "WORLD_SIZE=8", "--", *command).stdout
    port = printed.split()[1]
    assert printed == f"127.0.0.1 {int(port)} 0 0 8\n127.0.0.1 {port} 1 1 8\n"


def test_sacct_lists_each_step_with_its_own_result_and_usage(live, tmp_path):
    slurm = SlurmCommands.of_refab(live, tmp_path)
    (tmp_path / "work.py").write_text("import time\nheld = b'x' * (60 << 20)\nwhile time.process_time() < 0.3: pass")
    script = f"""#!/bin/bash
        srun -J work {sys.executable} work.py
        srun -N1 -n1 --exact -r1 /bin/sh -c 'exit 3'
        srun -N1 -n1 --gres=gpu:1 sh -c 'kill -USR1 $$'
        true
    """
    id = slurm.submit("--wait -J job -N2 -n2 --gres=gpu:2", script)

    assert slurm.output(f"sacct -nP -j {id} -o JobID,JobName,State,ExitCode,NCPUS,NTasks,NodeList").split() == [
        f"{id}|job|COMPLETED|0:0|2||n[1-2]",
        f"{id}.batch|batch|COMPLETED|0:0|1|1|n1",
        f"{id}.0|work|COMPLETED|0:0|2|2|n[1-2]",
        f"{id}.1|sh|FAILED|3:0|1|1|n2",
        f"{id}.2|sh|CANCELLED|0:10|1|1|n1",
    ]
    assert slurm.output(f"sacct -nPX -j {id} -o JobID,DerivedExitCode") == f"{id}|3:0\n"
    work, small, last = live.client.steps(id)
    assert (work.gpus, last.gpus) == (4, 1)
    assert 60 * MIB < work.peak_memory_bytes < 100 * MIB
    assert small.peak_memory_bytes < 10 * MIB
    assert work.cpu_seconds >= 0.6 > small.cpu_seconds
    assert work.started_at + 0.3 < work.ended_at < small.started_at
    usage = f"{work.peak_memory_bytes // 1024}K|00:{work.cpu_seconds:04.1f}"
    assert slurm.output(f"sacct -nP -j {work.id} -o MaxRSS,TotalCPU")[: len(usage) - 1] == usage[:-1]


@pytest.mark.heavy
def test_scancel_signals_or_ends_one_step_on_all_its_nodes(live, tmp_path):
    slurm = SlurmCommands.of_refab(live, tmp_path)
    script = """#!/bin/bash
        export WORK='trap "echo $SLURM_STEP_ID >> signalled" USR1; echo >> ready; while :; do sleep 0.1; done'
        srun --overlap -J first sh -c "$WORK" &
        until [ -e ready ]; do sleep 0.1; done
        srun --overlap -J second env -i SLURM_STEP_ID=1 /bin/sh -c "$WORK"
        echo $? > status
        until [ -e go ]; do sleep 0.1; done
    """
    id = slurm.submit("-N2", script)
    slurm.await_output(f"squeue -hs -j {id} -o '%i %j %A'", f"{id}.0 first 2\n{id}.1 second 2\n{id}.batch batch 1\n")
    wait_until(lambda: len(lines(tmp_path / "ready")) == 4, "all tasks")
    assert "Tasks=2 Name=second" in slurm.output(f"scontrol show step {id}.1")

    slurm.output(f"scancel --signal=USR1 {id}.1")
    wait_until(lambda: len(lines(tmp_path / "signalled")) >= 2, "the signal")
    slurm.output(f"scancel {id}.1")
    wait_until(lambda: lines(tmp_path / "status") == ["137"], "the end of the step")

    assert lines(tmp_path / "signalled") == ["1", "1"]
    assert slurm.output(f"sacct -nP -j {id}.0,{id}.1 -o State,ExitCode") == "RUNNING|0:0\nCANCELLED|0:9\n"
    assert "it is not running" in slurm.run(f"scancel {id}.1").stderr
    (tmp_path / "go").touch()
    live.client.wait(id, timeout=60)
    assert live.client.job(id).state == "succeeded"
    assert [step.state for step in live.client.steps(id)] == ["cancelled", "cancelled"]


@pytest.mark.heavy
def test_a_step_whose_srun_is_killed_ends_with_its_attempt_and_an_array_has_steps(live, tmp_path):
    slurm = SlurmCommands.of_refab(live, tmp_path)
    id = slurm.submit("--array=7 --wrap 'srun sleep 100 & until [ -e go ]; do sleep 0.1; done; kill -9 $!'")
    slurm.await_output(f"squeue -h --steps={id}_7.0 -o %i", f"{id}_7.0\n")
    assert f"write {id}_7 for a job of the array" in slurm.run(f"scancel {id}.7").stderr
    (tmp_path / "go").touch()
    live.client.wait(id, timeout=60)

    (step,) = live.client.steps(f"{id}.7")
    assert (step.state, step.ended_at) == ("cancelled", live.client.job(f"{id}.7").attempts[0].ended_at)


@pytest.mark.heavy
def test_steps_outlast_a_crash_of_the_monitor_and_srun_outside_a_job_has_one(live, tmp_path):
    slurm = SlurmCommands.of_refab(live, tmp_path)
    id = slurm.output("srun --mem=100 printenv SLURM_JOB_ID").strip()
    live.kill("monitor")

    slurm.await_output(f"sacct -nP -j {id} -o JobID,JobName", f"{id}|printenv\n{id}.0|printenv\n")


@pytest.mark.heavy
def test_a_step_runs_without_the_gateway_and_the_next_one_delivers_its_record(live, tmp_path):
    slurm = SlurmCommands.of_refab(live, tmp_path)
    id = slurm.submit("--wait -o out --wrap 'for n in 1 2; do REFAB_JOB_GATEWAY= srun echo $n; done; srun false; true'")

    warning = f"srun: warning: the gateway has not recorded step {id}.0, so sacct may not list it"
    assert (tmp_path / "out").read_text().splitlines()[:3] == ["1", warning, "2"]
    assert [step.state for step in live.client.steps(id)] == ["succeeded", "succeeded", "failed"]
