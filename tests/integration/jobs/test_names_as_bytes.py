"""Arguments, paths and scripts that are not UTF-8, on a cluster whose services use PostgreSQL."""

import json
import os
import subprocess
import sys

import pytest

from refab_common.escaped_bytes import restore_bytes
from support.batch_systems.slurm_commands import SlurmCommands
from support.cluster import LocalCluster

NAME = os.fsdecode(b"caf\xe9")
REFAB = f"{sys.executable} -P -m refab_cli"


@pytest.fixture(scope="module")
def local(tmp_path_factory, postgres_server):
    settings = {"REFAB_DATABASE_URL": postgres_server.fresh_url()}
    with LocalCluster(tmp_path_factory.mktemp("home"), "nodes: [{name: n1, cpus: 2, memory: 4G}]", settings) as cluster:
        yield cluster


@pytest.fixture
def folder(tmp_path):
    (tmp_path / NAME).mkdir()
    return tmp_path / NAME


@pytest.fixture
def shell(local, folder):
    """Runs a line, in which $N is the name, and returns the bytes that it prints."""
    env = SlurmCommands.of_refab(local, folder).env | {"N": NAME}

    def run(line):
        done = subprocess.run(["bash", "-c", line], env=env, cwd=folder, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_a_command_keeps_its_bytes_and_they_come_back_everywhere(local, shell, folder, tmp_path):
    job = shell(f'{REFAB} submit --name "$N" --stdout "$N.out" -- echo "$N" é').decode().strip()
    local.await_state(job, "succeeded")
    assert (folder / f"{NAME}.out").read_bytes() == b"caf\xe9 \xc3\xa9\n"

    shown = local.json("show", job)
    assert shown["name"] == "caf\U0010fee9"
    assert list(map(restore_bytes, shown["spec"]["command"])) == ["echo", NAME, "é"]
    assert restore_bytes(shown["spec"]["folder"]) == str(folder)
    assert "caf\\xe9" in local.refab("show", job).stdout
    assert [one["id"] for one in local.json("jobs", "--name", NAME)] == [job]

    (export := tmp_path / "export").write_text(local.refab("events", "export").stdout)
    replayed = json.loads(local.refab("events", "replay", export, "--verify", "--json").stdout)
    assert shown["name"] in [one["name"] for one in replayed["jobs"]]


@pytest.mark.parametrize("submit", [f"{REFAB} submit", "sbatch"])
def test_a_batch_script_keeps_its_bytes(shell, folder, submit):
    script = b'#!/bin/bash\n#SBATCH -J b\xe9 -o %x.out\n# r\xe9sum\xe9\necho \xff "$1" $SLURM_JOB_NAME\n'
    (folder / NAME).write_bytes(script)
    shell(f'{submit} --wait "$N" "$N"')
    assert (folder / os.fsdecode(b"b\xe9.out")).read_bytes() == b"\xff caf\xe9 b\xe9\n"
    assert shell("sacct -X -n -P -o JobName | tail -1") == b"b\xe9\n"


@pytest.mark.parametrize("file", ["job.sub", "flow.dag"])
def test_htcondors_files_keep_their_bytes(shell, folder, file):
    (folder / f"{NAME}.in").write_text("data\n")
    submit = b"""# r\xe9sum\xe9
        executable = /bin/sh
        arguments = "-c 'cat $(item); printenv V'"
        environment = V=\xe9
        transfer_input_files = $(item)
        should_transfer_files = YES
        output = $(item).out
        queue item matching *.in
    """
    (folder / "job.sub").write_bytes(submit)
    (folder / "flow.dag").write_bytes(b"# \xe9\nJOB n\xe9 job.sub\nJOB last job.sub NOOP\nPARENT n\xe9 CHILD last\n")
    shell(f"{REFAB} submit --wait {file}")
    assert (folder / f"{NAME}.in.out").read_bytes() == b"data\n\xe9\n"


def test_a_workflow_is_named_after_its_file(local, shell, folder):
    (folder / f"{NAME}.yaml").write_text("nodes: {a: {command: [touch, made]}}")
    id = shell(f'{REFAB} submit --wait "$N.yaml"').decode().strip()
    assert restore_bytes(local.client.workflow(id).name) == f"{NAME}.yaml"
    assert (folder / "made").exists()


def test_inputs_and_outputs_keep_their_names(local, folder):
    (folder / "in").mkdir()
    (folder / "in" / NAME).write_text("data")
    command = ["sh", "-c", 'cp "in/$0" "$0.named"; cp "in/$0" "$0.new"', NAME]
    job = local.client.run(command, folder=folder, input="in", output=f"{NAME}.named", new_files="all")
    assert job.state == "succeeded", job.reason
    assert sorted(os.listdir(folder)) == [f"{NAME}.named", f"{NAME}.new", "in"]
    assert sorted(local.client.fetch(job, folder / "in")) == [f"{NAME}.named", f"{NAME}.new"]

    in_place = local.client.run(["touch", NAME], folder=folder, output=NAME)
    assert in_place.state == "succeeded", in_place.reason


@pytest.mark.parametrize(("command", "options"), [([f"./{NAME}"], {}), (["true"], {"output": NAME, "sandbox": True})])
def test_a_failure_quotes_the_name(local, folder, command, options):
    job = local.client.run(command, folder=folder, **options)
    assert (job.state, "caf\\xe9" in job.reason.message) == ("failed", True)


@pytest.mark.parametrize("line", [f'{REFAB} run -- echo "$P"', 'sbatch -WQ -o out --wrap "echo $P" && cat out'])
def test_an_argument_keeps_a_real_character_from_the_range_that_stands_for_bytes(shell, line):
    assert shell(f"P='\U0010fee9'; {line}") == "\U0010fee9\n".encode()
