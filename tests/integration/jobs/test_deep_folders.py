"""Jobs whose folders nest more deeply than Python's limit on recursion, and faults of staging under a running job."""

import os
import sys

import psutil
import pytest

from refab import BadInput
from refab_common.system.folders import remove_tree
from support.cluster import LocalCluster
from support.jobs import folders
from support.waiting import wait_until

DEEP_FILE = "d/" * 1500 + "file"
# The cluster's processes load this at their start. A job can then make the measuring of its sandbox fail once.
FAULT = """
import os
real_lstat = os.lstat
def lstat(path, *, dir_fd=None):
    if path == "cause-a-fault":
        os.unlink(path, dir_fd=dir_fd)
        raise RuntimeError("a fault")
    return real_lstat(path, dir_fd=dir_fd)
os.lstat = lstat
"""


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    (modules := tmp_path_factory.mktemp("modules")).joinpath("sitecustomize.py").write_text(FAULT)
    nodes = "nodes: [{name: n1, cpus: 2, memory: 4G}]"
    with LocalCluster(tmp_path_factory.mktemp("home"), nodes, {"PYTHONPATH": str(modules)}) as cluster:
        yield cluster


@pytest.fixture
def folder(local, tmp_path):
    yield tmp_path
    remove_tree(tmp_path)  # pytest's own removal would exceed the limit on recursion.
    wait_until(lambda: not os.listdir(local.home / "data/worker.n1/scratch"), "the sandbox to be removed")


def run(local, folder, script, **options):
    """In the script, `nest DEPTH` makes a deep tree."""
    script = f'nest() {{ "{sys.executable}" "{folders.__file__}" "$1"; }}; {script}'
    id = local.client.submit(["sh", "-c", script], folder=folder, sandbox=True, **options).id
    assert local.client.wait(id, timeout=60).settled
    return local.client.job(id)


@pytest.mark.parametrize("options", [{"new_files": "all"}, {"output": "d"}], ids=["new", "named"])
def test_a_deep_tree_of_outputs_is_delivered(local, folder, options):
    assert run(local, folder, "nest 1500", **options).state == "succeeded"
    assert (folder / DEEP_FILE).read_text() == "deep"


def test_a_deep_tree_of_inputs_reaches_the_sandbox(local, folder):
    folders.nest(folder, 1500)
    assert run(local, folder, f"grep -q deep {DEEP_FILE}", input="d").state == "succeeded"


@pytest.mark.heavy
def test_a_tree_of_any_depth_may_stay_in_the_sandbox(local, folder):
    assert run(local, folder, "nest 2500; echo 1 > out", new_files="top").state == "succeeded"
    assert os.listdir(folder) == ["out"]


@pytest.mark.heavy
@pytest.mark.parametrize("options", [{"new_files": "all"}, {"output": "d"}], ids=["new", "named"])
def test_an_output_beyond_the_longest_path_is_reported_with_advice(local, folder, options):
    job = run(local, folder, "nest 2500", **options)
    assert job.state != "succeeded"
    assert "put the folder in an archive" in job.reason.message


@pytest.mark.heavy
def test_an_input_beyond_the_longest_path_is_refused(local, folder):
    folders.nest(folder, 2500)
    with pytest.raises(BadInput, match="put the folder in an archive"):
        run(local, folder, "true", input="d")


def test_the_command_is_stopped_when_staging_fails_under_it(local, folder):
    job = run(local, folder, f"echo $$ > {folder}/pid; touch cause-a-fault; exec sleep 600", disk="10M")
    assert job.state == "held"
    assert "it was stopped, since the worker could not go on watching its files" in job.reason.message
    assert not psutil.pid_exists(int((folder / "pid").read_text()))
