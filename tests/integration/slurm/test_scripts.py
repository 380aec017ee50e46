"""Batch scripts and HTCondor submit files, with real workers."""

import getpass
import json
import shutil
import sys

import pytest

from support.cluster import LocalCluster
from support.waiting import wait_until


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    settings = {"REFAB_DEFAULT_MEMORY_PER_CPU": "200M"}
    with LocalCluster(tmp_path_factory.mktemp("home"), "nodes: [{name: n1, cpus: 4, gpus: 1}]", settings) as cluster:
        yield cluster


@pytest.fixture
def run(live, tmp_path):
    def run(text, *options):
        (tmp_path / "job").write_text(text)
        return live.refab("submit", "job", "--wait", *options, cwd=tmp_path)

    return run


@pytest.mark.parametrize(("mode", "kept"), [("", ["1"]), ("--open-mode=append", ["never", "1"])])
def test_a_requeued_job_truncates_its_output_unless_it_appends(live, tmp_path, mode, kept):
    (tmp_path / "job").write_text(
        f"#!/bin/sh\n#SBATCH -a 7 -o %j.out {mode}\necho ${{SLURM_RESTART_COUNT-never}}\n"
        '[ "$SLURM_RESTART_COUNT" ] || exec sleep 100\n'
    )
    job = f"{live.json('submit', 'job', cwd=tmp_path)['id']}.7"
    wait_until(lambda: live.client.logs(job), "the output of the first attempt")
    live.client.requeue(job)
    live.client.wait(job, timeout=60)
    assert (tmp_path / f"{live.client.job(job).slurm_id}.out").read_text().split() == kept


def test_a_task_hands_none_of_its_slurm_variables_to_a_job_that_it_submits(run, tmp_path):
    (tmp_path / "report.py").write_text(
        "import json, os\nfrom refab.environment import make_environment\n"
        "json.dump([dict(os.environ), make_environment(None, 'all')], open('report.json', 'w'))"
    )
    directives = "-a 3 -n 1 -c 2 --gpus-per-task=1 -t 5 -m block --open-mode=append -O --ntasks-per-core=1"
    result = run(f"#!/bin/bash\n#SBATCH {directives}\nsrun {sys.executable} report.py", "--time", "60")
    own, inherited = json.loads((tmp_path / "report.json").read_text())
    expected = {"JOB_USER": getpass.getuser(), "NTASKS_PER_CORE": "1", "MEM_PER_CPU": "200", "JOB_NAME": "job"}
    assert {name: own[f"SLURM_{name}"] for name in expected} == expected
    assert [name for name in inherited if name.startswith(("SLURM", "PMI"))] == []
    assert "--time 60 means seconds here, and minutes to Slurm" in result.stderr


def test_get_user_env_reads_the_login_profile(run, tmp_path):
    (tmp_path / ".bash_profile").write_text("export COLOUR=red")
    run(f"#!/bin/sh\n#SBATCH --export=HOME={tmp_path} --get-user-env -o out\necho $COLOUR $1", "--", "it's")
    assert (tmp_path / "out").read_text() == "red it's\n"


@pytest.mark.parametrize("is_shared", [True, False])
def test_files_are_transferred_only_to_a_node_that_does_not_share_the_folder(live, tmp_path, is_shared):
    (folder := tmp_path / "work").mkdir()
    (folder / "data").write_text("listed\n")
    (folder / "other").write_text("not listed\n")
    (folder / "job").write_text(
        "shell = cat data other > copy; echo done\ntransfer_input_files = data\noutput = out\n"
        "should_transfer_files = IF_NEEDED\nqueue"
    )
    job = live.json("submit", "job", "--hold", cwd=folder)["id"]
    if not is_shared:  # The node now sees another folder of the same name.
        shutil.copytree(folder.rename(tmp_path / "submitted"), folder)
    live.client.release(job)
    live.client.wait(job, timeout=60)
    assert (live.client.job(job).state, (folder / "out").read_text()) == ("succeeded", "done\n")
    assert (folder / "copy").read_text() == "listed\n" + "not listed\n" * is_shared


def test_waiting_outlasts_a_hold_that_is_released(run, tmp_path):
    policy = "on_exit_hold = ExitBySignal\nperiodic_release = NumJobStarts < 2"
    run(f"shell = echo try >> tries; [ -e tried ] || {{ touch tried; kill -TERM 0; }}\n{policy}\nqueue")
    assert (tmp_path / "tries").read_text() == "try\ntry\n"
