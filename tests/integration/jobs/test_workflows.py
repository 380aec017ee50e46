"""Workflows and other schedulers' job files, on one live cluster of two workers."""

import json
import os
import pty
import subprocess
import sys
from collections import Counter

import pytest

from refab import NotFound, Refused, Workflow
from support.cluster import LocalCluster
from support.waiting import wait_until

NODES = "nodes: [{name: n1, cpus: 4, memory: 4G}, {name: n2, cpus: 4, memory: 4G}]"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), NODES) as cluster:
        yield cluster


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)


def states(live, id):
    return {node.name: node.state for node in live.client.graph(id).nodes}


def test_a_nested_dag_is_held_released_corrected_and_rescued_and_no_finished_node_runs_twice(live, tmp_path):
    work, gate = tmp_path / "work", tmp_path / "gate"
    step = (
        "executable = step.sh\narguments = $(JOB) {}\ntransfer_input_files = $(from)\noutput = logs/$(JOB).$(Cluster)\n"
    )
    step += 'should_transfer_files = YES\nrequirements = Machine == "$(on)"\nqueue\n'
    files = {
        "step.sh": f'#!/bin/sh\necho $1 $REFAB_NODE $PWD >> {tmp_path}/runs\n[ "$2" = broken ] && exit 3\n'
        f"until [ -e {gate} ]; do sleep 0.02; done\n{{ cat *.txt; echo $1; }} > made && mv made $1.txt\n",
        "step.sub": step.format(""),
        "bad.sub": step.format("broken"),
        "seed.txt": "seed\n",
        "write-inner.sh": "#!/bin/sh\ncp inner.template inner.dag\n",
        "inner.template": """
            JOB good step.sub
            JOB bad bad.sub
            JOB never step.sub
            PARENT good CHILD bad
            PARENT bad CHILD never
            VARS good from="first.txt" on="n2"
            VARS bad from="good.txt" on="n1"
            VARS never from="bad.txt" on="n2"
            RETRY bad 1
        """,
        "middle.dag": "SUBDAG EXTERNAL inner inner.dag\n",
        "outer.dag": """
            JOB first step.sub
            SCRIPT POST first write-inner.sh
            SUBDAG EXTERNAL middle middle.dag
            JOB last step.sub
            PARENT first CHILD middle
            PARENT middle CHILD last
            VARS first from="seed.txt" on="n1"
            VARS last from="never.txt" on="n1"
        """,
    }
    write(work, files)
    id = live.refab("submit", "outer.dag", cwd=work).stdout.strip()
    wait_until((tmp_path / "runs").exists, "the first node to start")

    live.refab("hold", id)
    live.kill("accelerator")  # The workflow service shares its process.
    gate.touch()
    assert live.client.wait(id).jobs["held"]
    assert (work / "first.txt").exists()
    assert not (work / "inner.dag").exists()

    live.refab("release", id)
    failed = live.refab("wait", id, check=False)
    assert failed.returncode == 1
    assert "the node middle+inner+bad failed" in failed.stderr
    shown = live.refab("show", id).stdout
    assert "`- inner" in shown
    assert "   |- bad" in shown

    (work / "bad.sub").write_text(files["step.sub"])
    live.refab("rescue", id, "--wait")

    assert (work / "last.txt").read_text().split() == ["seed", "first", "good", "bad", "never", "last"]
    runs = [line.split() for line in (tmp_path / "runs").read_text().splitlines()]
    assert Counter(name for name, _, _ in runs) == {"first": 1, "good": 1, "bad": 3, "never": 1, "last": 1}
    assert all(f"worker.{node}/" in folder for _, node, folder in runs)
    assert {node for _, node, _ in runs} == {"n1", "n2"}
    assert set(states(live, id).values()) == {"succeeded"}
    assert len(list((work / "logs").iterdir())) == len(runs)


def test_a_workflows_id_stands_for_all_its_jobs(live, tmp_path):
    client, flow = live.client, Workflow("ids")
    flow.add("many", "echo $WORD$REFAB_ARRAY_INDEX", array="1-2", env={"WORD": "s3cret"}, folder=tmp_path)
    flow.add("stuck", "true", cpus=99, parents="many", folder=tmp_path)
    flow.add("after", "echo after", parents="stuck", folder=tmp_path)
    id = client.submit_workflow(flow).id
    wait_until(lambda: len(client.graph(id).nodes[1].jobs), "the second node to have a job")

    assert [(job.name, job.state) for job in client.jobs(id)] == [
        ("many", "succeeded"),
        ("many", "succeeded"),
        ("stuck", "pending"),
        ("after", "pending"),
    ]
    assert [job.id for job in client.jobs(id, state="pending", name="after")] == [f"{id}.2"]
    assert client.why(f"{id}.2").message == "it waits for its parent stuck"
    assert "CPU" in client.why(f"{id}.1").message
    assert client.logs(id) == b"s3cret1\ns3cret2\n"
    started = [event["data"]["job"] for event in client.events(job=id, types="job-started")]
    assert sorted(started) == [job.id for job in client.jobs(id, name="many")]
    assert "workflow-started" in [event["type"] for event in client.events(job=id)]
    assert live.refab("events", "story", id).stdout
    assert "allocation-failed" in [event["type"] for event in client.story(f"{id}.1")]
    assert [event["type"] for event in client.story(f"{id}.2")] == ["workflow-started"]
    assert all(event["text"] for event in client.story(id))
    assert "s3cret" not in json.dumps(list(client.events(types=["step-recorded", "node-job-requested"])))
    assert f'"{id}.1" -> "{id}.2"' in live.refab("workflows", "graph", id).stdout
    with pytest.raises(Refused, match="has no job under way"):
        client.cancel(f"{id}.2")
    with pytest.raises(NotFound, match="has no node"):
        client.job(f"{id}.3")

    client.cancel(id)
    plain = client.submit("true", folder=tmp_path, after=f"any:{id}").id
    assert {state: n for state, n in client.wait(id, plain).jobs.items() if n} == {"succeeded": 2, "cancelled": 2}

    corrected = Workflow()
    corrected.add("after", "echo after", parents=corrected.add("many", "false"), folder=tmp_path)
    client.rescue(id, corrected)
    assert b"".join(client.stream_logs(id, follow=True)).endswith(b"s3cret2\nafter\n")
    assert [(one.name, one.state) for one in client.workflows() if one.id == id] == [("ids", "succeeded")]


def test_a_bad_workflow_is_refused_before_anything_runs_and_a_dry_run_only_warns(live, tmp_path):
    write(tmp_path, {"a.dag": "JOB a a.sub\nJOB b b.sub\nPARENT a CHILD b", "a.sub": "executable = gone\nqueue"})
    before = len(live.client.jobs())
    refused = live.refab("submit", "a.dag", cwd=tmp_path, check=False)
    dry = live.refab("submit", "a.dag", "--dry-run", "--json", cwd=tmp_path)
    for problem in ("a.sub:1: the program gone does not exist", "a.dag:2: the file b.sub does not exist"):
        assert problem in refused.stderr
        assert f"warning: {problem}" in dry.stderr
    assert (refused.returncode, len(live.client.jobs()), json.loads(dry.stdout)["edges"]) == (2, before, [["a", "b"]])


def test_a_submit_file_knows_its_id_whether_it_is_an_array_or_not(live, tmp_path):
    head = "executable = /bin/echo\narguments = $(Process) $(word)\noutput = out.$(Cluster).$(Process)\n"
    write(tmp_path, {"array": f"{head}word = w\nqueue 2", "items": f"{head}queue word in (p q)"})
    for file, last in (("array", "1 w\n"), ("items", "1 q\n")):
        submitted = live.json("submit", file, "--wait", cwd=tmp_path)
        assert (submitted["jobs"], (tmp_path / f"out.{submitted['id']}.1").read_text()) == (2, last)


def test_a_rescue_knows_the_jobs_of_a_submit_file_by_their_items(live, tmp_path):
    head = "shell = echo $(word) >> runs; [ $(word) != typo ]\n"
    write(tmp_path, {"items": f"{head}queue word in (typo a)"})
    id = live.refab("submit", "items", cwd=tmp_path).stdout.strip()
    assert live.client.wait(id).jobs["failed"] == 1
    write(tmp_path, {"items": f"{head}queue word in ()"})
    with pytest.raises(Refused, match="now has no job"):
        live.client.rescue(id)
    write(tmp_path, {"items": f"{head}queue word in (a b)"})
    live.client.rescue(id)
    assert live.client.wait(id).jobs["succeeded"] == 2
    assert sorted((tmp_path / "runs").read_text().split()) == ["a", "b", "typo"]


def test_an_sbatch_array_waits_for_its_dependency_and_is_rescued_in_place(live, tmp_path):
    first = live.client.submit("true", folder=tmp_path, hold=True).id
    script = f"#!/bin/bash\r\n#SBATCH --array=1-3%2 -d afterok:{first}\r\necho $SLURM_ARRAY_TASK_ID\r\n"
    write(tmp_path, {"job": script + "[ $SLURM_ARRAY_TASK_ID != 2 -o -e mended ]\r\n"})
    id = live.refab("submit", "job", cwd=tmp_path).stdout.strip()
    assert live.client.why(id).code == "dependency"
    live.client.release(first)
    assert live.client.wait(id).jobs["failed"] == 1

    (tmp_path / "mended").touch()
    rescued = live.client.rescue(id)
    assert rescued.jobs == 1
    assert "as it was submitted" in rescued.warnings[0]

    assert live.client.wait(id).jobs["succeeded"] == 3
    assert [len(job.attempts) for job in live.client.jobs(id)] == [1, 2, 1]
    assert (tmp_path / f"slurm-{id}_3.out").read_text() == "3\n"
    with pytest.raises(Refused, match="nothing that failed"):
        live.client.rescue(id)


@pytest.mark.parametrize(("universe", "folder"), [("vanilla", "${_CONDOR_SCRATCH_DIR?}"), ("local", ".")])
def test_a_submit_file_that_is_given_a_sandbox_gets_its_new_files_back(live, tmp_path, universe, folder):
    write(tmp_path, {"run": f"#!/bin/sh\necho $1 > {folder}/made.$1\n"})
    write(tmp_path, {"job": f"universe = {universe}\nexecutable = run\narguments = $(Process)\nqueue 2"})
    live.refab("submit", "job", "--sandbox", "--wait", cwd=tmp_path)
    assert [(tmp_path / f"made.{n}").read_text() for n in (0, 1)] == ["0\n", "1\n"]


def test_a_submit_files_output_outlasts_its_checkpoints(live, tmp_path):
    write(tmp_path, {"run": "#!/bin/sh\n[ -e state ] && exec echo second\necho first | tee state\nexit 85\n"})
    write(tmp_path, {"job": "executable = run\ncheckpoint_exit_code = 85\noutput = out\nqueue", "out": "old\n"})
    live.refab("submit", "job", "--wait", cwd=tmp_path)
    assert (tmp_path / "out").read_text() == "first\nsecond\n"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ('#!/bin/sh\n#SBATCH -o out\necho "$2"', ["a", "{b} c"]),
        ("#!/usr/bin/env python3\n#SBATCH -o out\nimport sys\nprint(sys.argv[2])", ["--", "-a", "{b} c"]),
    ],
)
def test_a_batch_script_takes_arguments_and_keeps_its_options(live, tmp_path, script, words):
    write(tmp_path, {"job": script})
    live.refab("submit", "--wait", "job", *words, cwd=tmp_path)
    assert (tmp_path / "out").read_text() == "{b} c\n"


SPAWNING = """#!{python}
#SBATCH -o out -i in --mem=1G
import concurrent.futures, multiprocessing, os, sys
if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(abs, -7).result(), input(), oct(os.stat(sys.path[0]).st_mode), sys.path[0], flush=True)
    os.kill(os.getpid(), 9)
"""


def test_a_batch_script_runs_from_a_private_file_that_not_even_a_kill_leaves_behind(live, tmp_path):
    write(tmp_path, {"job": SPAWNING.format(python=sys.executable), "in": "typed\n"})
    id = live.refab("submit", "job", cwd=tmp_path).stdout.strip()
    live.client.wait(id)
    *printed, folder = (tmp_path / "out").read_text().split()
    assert (printed, live.client.job(id).exit_code) == (["7", "typed", "0o40700"], 137)
    assert not os.path.exists(folder)


def test_a_batch_script_that_is_given_a_sandbox_gets_its_new_files_back(live, tmp_path):
    script = '#!/bin/sh -e\n#SBATCH -n 1\ncd "$SLURM_SUBMIT_DIR"\n[ ! -e job ]\nmkdir d\necho 1 | tee top > d/deep'
    write(tmp_path, {"job": script})
    live.refab("submit", "job", "--sandbox", "--wait", cwd=tmp_path)
    assert [(tmp_path / name).read_text() for name in ("top", "d/deep")] == ["1\n", "1\n"]


def test_a_job_file_and_a_program_are_not_taken_for_each_other(live, tmp_path):
    (tmp_path / "job").write_text("executable = /bin/true\nqueue")
    write(tmp_path, {"run": "#!/bin/sh\nX=1\necho $X"})
    assert "takes no arguments" in live.refab("submit", "job", "x=1", cwd=tmp_path, check=False).stderr
    assert live.client.logs(live.refab("submit", "run", "--wait", cwd=tmp_path).stdout.strip()) == b"1\n"


def test_wait_draws_progress_on_a_terminal(live, tmp_path):
    flow = Workflow()
    flow.add("stuck", "true", cpus=99, parents=flow.add("done", done=True), folder=tmp_path)
    id = live.client.submit_workflow(flow).id
    ours, theirs = pty.openpty()
    with subprocess.Popen([sys.executable, "-m", "refab_cli", "wait", id], env=live.env, stderr=theirs) as waiting:
        os.close(theirs)
        drawn = b""
        while b"/2" not in drawn:  # After a slow first answer, it clears the line before it draws.
            drawn += os.read(ours, 1000)
        live.client.cancel(id)
    os.close(ours)
    assert b"[###############...............] 1/2" in drawn
    assert waiting.returncode == 1


def test_a_workflow_tells_of_a_reservation_that_it_waits_for(live, tmp_path):
    live.client.add_reservation("later", start="+1h", duration="1h", nodes="n1")
    flow = Workflow()
    flow.add("a", ["true"], reservation="later")
    id = live.client.submit_workflow(flow).id
    wait_until(lambda: "its reservation later starts at" in live.client.why(id).message, "the reason of the job")
    assert live.client.why(id).message.startswith("the node a: job ")
    live.client.remove_reservation("later")


def test_submit_prints_the_warnings_of_a_workflows_jobs_after_its_wait(live, tmp_path):
    live.client.set_namespace("timed", default_time="1h")
    write(tmp_path, {"flow.yaml": "nodes: {a: {command: 'true'}}"})
    printed = live.refab("submit", "--wait", "--namespace", "timed", "flow.yaml", cwd=tmp_path).stderr
    assert "warning: the node a: the job names no time limit, so the namespace timed gives it 1h" in printed
