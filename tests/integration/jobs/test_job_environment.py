"""What every job gets from its submitter and its node: umask, limits, functions, TMPDIR and thread counts."""

import os
import resource
import signal
import stat
import sys
from pathlib import Path

import psutil
import pytest

from refab import BadInput
from support.batch_systems.slurm_commands import SlurmCommands
from support.cluster import LocalCluster
from support.waiting import wait_until

CLUSTER = "nodes: [{name: n1, cpus: 4, memory: 4G}]"
REFAB = f"{sys.executable} -P -m refab_cli"
REPORT = "echo $(umask) $(ulimit -Sn) $(ulimit -Ss) > report"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER, {"REFAB_STOP_GRACE": "300ms"}) as cluster:
        yield cluster


@pytest.fixture
def shell(local, tmp_path):
    return SlurmCommands.of_refab(local, tmp_path)


def output_of(local, script, **options):
    job = local.client.submit(["bash", "-c", script], **options).id
    local.client.wait(job, timeout=60)
    assert local.client.job(job).state == "succeeded", local.client.job(job).reason
    return local.client.logs(job).decode().strip()


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    "submit",
    [
        f"{REFAB} submit --wait --export none -- bash job.sh",
        f"{REFAB} submit --wait job.sh",
        f"{REFAB} submit --wait flow.dag",
        "sbatch --wait job.sh",
    ],
)
def test_the_umask_and_the_soft_limits_follow_the_submitter(shell, tmp_path, submit):
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n#SBATCH --mem=100M\n{REPORT}\n")
    (tmp_path / "job.sub").write_text("executable = /bin/bash\narguments = job.sh\nqueue\n")
    (tmp_path / "flow.dag").write_text("JOB a job.sub\n")
    shell.output(f"umask 027; ulimit -Sn 99; ulimit -Ss 4000; {submit}")
    assert (tmp_path / "report").read_text() == "0027 99 4000\n"


def test_limits_stay_within_the_nodes_and_do_not_outlast_their_job(local):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    assert output_of(local, "ulimit -Sn", env={"REFAB_SOFT_LIMITS": "nofile=unlimited"}) == str(hard)

    tight = {"REFAB_SOFT_LIMITS": "fsize=0,cpu=1,as=0,data=0,nofile=0,stack=0"}
    assert output_of(local, "echo $(ulimit -Sf) $(ulimit -St) $(ulimit -Sn)", env=tight) == "0 1 32"
    assert output_of(local, "ulimit -Sf", env={"REFAB_SOFT_LIMITS": ""}) == "unlimited"


@pytest.mark.parametrize("env", [{"REFAB_UMASK": "999"}, {"REFAB_SOFT_LIMITS": "files=3"}])
def test_a_bad_umask_or_limit_is_refused(local, env):
    with pytest.raises(BadInput, match="write it like"):
        local.client.submit(["true"], env=env)


@pytest.mark.parametrize("sandbox", [{}, {"sandbox": True, "new_files": "all"}])
@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_files_that_refab_writes_have_the_submitters_umask(local, tmp_path, umask, sandbox):
    before = os.umask(umask)
    try:
        output_of(local, "mkdir made; echo hi | tee made/result", folder=tmp_path, stdout="logs/out", **sandbox)
    finally:
        os.umask(before)
    assert [mode_of(tmp_path / name) for name in ("logs", "made")] == [0o777 & ~umask] * 2
    assert [mode_of(tmp_path / name) for name in ("logs/out", "made/result")] == [0o666 & ~umask] * 2


@pytest.mark.parametrize(
    "script",
    [
        '#!/bin/bash\n#SBATCH -J a\nhere=$(dirname "${BASH_SOURCE[0]}")\nmodule load tool\n',
        f"#!{sys.executable}\n#SBATCH -J a\nimport os\nos.execlp('bash', 'bash', '-c', 'module')\n",
    ],
)
def test_exported_functions_reach_a_script_that_runs_from_a_file(shell, tmp_path, script):
    shell.output("module() { echo hi; }; export -f module; sbatch --wait -o out", script)
    assert (tmp_path / "out").read_text() == "hi\n"


def test_each_job_has_a_private_short_tmpdir_that_is_removed(local, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "keep").touch()
    script = f"cd $TMPDIR; mkdir -p a/b; ln -s {tmp_path} a/link; chmod 0 a; echo $TMPDIR $(stat -c %a .)"
    folder, mode = output_of(local, script).split()
    assert (mode, len(folder) <= 40, os.path.lexists(folder)) == ("700", True, False)

    folder = output_of(local, f"rmdir $TMPDIR; ln -s {tmp_path} $TMPDIR; echo $TMPDIR")
    assert not os.path.lexists(folder)
    assert (tmp_path / "keep").exists()


def test_a_tmpdir_that_is_set_for_the_job_is_kept_if_it_exists(local, tmp_path):
    assert output_of(local, "echo $TMPDIR", env={"TMPDIR": str(tmp_path)}) == str(tmp_path)
    assert tmp_path.exists()
    output_of(local, "touch $TMPDIR/file", env={"TMPDIR": str(tmp_path / "missing")})


def start_job_with_tmpdir(local, folder):
    script = "touch $TMPDIR/file; echo $TMPDIR $PPID > new; mv new started; sleep 600"
    job = local.client.submit(script, folder=folder, rerun=False).id
    wait_until((folder / "started").exists, "the job to start")
    tmpdir, launcher = (folder / "started").read_text().split()
    return job, Path(tmpdir), int(launcher)


def test_the_tmpdir_is_removed_after_a_launcher_crash(local, tmp_path):
    job, tmpdir, launcher = start_job_with_tmpdir(local, tmp_path)
    psutil.Process(launcher).send_signal(signal.SIGKILL)
    local.await_state(job, "held")
    assert not tmpdir.exists()


def test_a_launcher_that_dies_between_jobs_leaves_no_tmpdir(local, tmp_path):
    job, tmpdir, launcher = start_job_with_tmpdir(local, tmp_path)
    (spare := Path(str(tmpdir)[:-8] + "0" * 8)).mkdir()
    worker = psutil.Process(launcher).parent()
    worker.suspend()  # It would end the allocation as soon as the job has ended.
    try:
        for process in psutil.Process(launcher).children(recursive=True):
            process.kill()
        wait_until(lambda: not tmpdir.exists(), "the job to end")
        wait_until(lambda: psutil.Process(launcher).status() == psutil.STATUS_SLEEPING, "its end to be recorded")
        psutil.Process(launcher).kill()
        wait_until(lambda: psutil.Process(launcher).status() == psutil.STATUS_ZOMBIE, "the launcher to die")
    finally:
        worker.resume()
    local.await_state(job, "failed")
    wait_until(lambda: not spare.exists(), "the spare folder to be removed")


def test_a_restarted_worker_removes_only_abandoned_tmpdirs(local, tmp_path):
    job, tmpdir, _ = start_job_with_tmpdir(local, tmp_path)
    (abandoned := Path(str(tmpdir)[:-16] + "0" * 16)).mkdir()
    local.kill("worker:n1")
    wait_until(lambda: not abandoned.exists(), "the abandoned folder to be removed")
    assert (tmpdir / "file").exists()
    local.client.cancel(job)
    wait_until(lambda: not tmpdir.exists(), "the cancelled job's folder to be removed")


@pytest.mark.parametrize(
    "variables",
    [
        "REFAB_TASKS=$(Process)",  # With a placeholder it is in the job's spec, where the worker itself reads it.
        "REFAB_GANG_RANK=0",
        "REFAB_GANG_RANK=1 REFAB_GANG_SIZE=1 REFAB_GANG_PEERS=127.0.0.1",
        "REFAB_GANG_RANK=first REFAB_TASKS=1",
    ],
)
def test_a_job_that_sets_some_of_refabs_own_variables_runs_like_any_other(local, tmp_path, variables):
    (tmp_path / "job.sub").write_text(f'executable = /bin/true\nenvironment = "{variables}"\nqueue 2\n')
    local.refab("submit", tmp_path / "job.sub")
    array = local.client.jobs()[-1].id.partition(".")[0]
    local.client.wait(array, timeout=20)
    assert [(job.state, job.attempt_count) for job in local.client.jobs(array)] == [("succeeded", 1)] * 2


def test_thread_counts_default_to_the_jobs_cpus_and_the_users_values_win(local):
    script = "echo $OMP_NUM_THREADS $MKL_NUM_THREADS $OPENBLAS_NUM_THREADS $GOMAXPROCS"
    assert output_of(local, script, cpus=2, export="none") == "2 2 2 2"
    assert output_of(local, script, cpus=0.5, export="none") == "1 1 1 1"
    env = {"OMP_NUM_THREADS": "7", "MKL_NUM_THREADS": "5"}
    assert output_of(local, script, cpus=2, export="none", env=env) == "7 5 7 2"


def test_a_job_does_not_pass_its_defaults_to_a_job_that_it_submits(local):
    inner = "echo $OMP_NUM_THREADS $GOMAXPROCS; test $TMPDIR != $OUTER"
    script = f"OUTER=$TMPDIR GOMAXPROCS=9 {REFAB} run --cpus 1 -- sh -c '{inner}'"
    assert output_of(local, script, cpus=3, export="none") == "1 9"


def test_the_tasks_of_srun_get_their_own_share_of_threads(shell, tmp_path):
    report = "printenv OMP_NUM_THREADS"
    script = f"#!/bin/bash\n{report}\nsrun {report}\nOMP_NUM_THREADS=3 srun -n1 printenv MKL_NUM_THREADS\n"
    shell.output("sbatch --wait --export=NONE -n2 -c2 --mem=1G -o out", script)
    assert (tmp_path / "out").read_text().split() == ["4", "2", "2", "3"]


@pytest.mark.heavy
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_pinned_jobs_share_no_core_also_after_a_restart_of_the_worker(tmp_path):
    def start(name, cpus):
        job = local.client.submit(f"echo $$ > new; mv new {name}; exec sleep 600", cpus=cpus, folder=tmp_path).id
        wait_until((tmp_path / name).exists, "the job to start")
        return job, int((tmp_path / name).read_text())

    everywhere = os.sched_getaffinity(0)
    with LocalCluster(tmp_path / "home", "nodes: [{name: n1, cpus: 2}]", {"REFAB_PIN_CORES": "true"}) as local:
        half_job, half = start("half", 0.5)
        assert os.sched_getaffinity(half) == everywhere
        _, first = start("first", 1)
        assert os.sched_getaffinity(half) == everywhere - os.sched_getaffinity(first)

        local.kill("worker:n1")
        local.client.cancel(half_job)
        _, second = start("second", 1)
        cores = [*os.sched_getaffinity(first), *os.sched_getaffinity(second)]
        assert len(cores) == len(set(cores)) == 2
