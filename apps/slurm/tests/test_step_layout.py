"""Where the options of `srun` put a step's tasks, and under which names a job's nodes are listed."""

import pytest

from refab_common.errors import BadInput
from refab_slurm.steps import nodes
from refab_slurm.steps.layout import NodeShare, lay_out
from refab_slurm.steps.nodes import JobNode, with_listed_names
from refab_slurm.steps.srun_options import SrunOptions, make_request


def job_node(name, address="", gpus_per_task=None):
    return JobNode(name, name, address, 0, 2, 4, 2, 2, gpus_per_task, None)


def layout(line, in_use=(), gpus_per_task=None):
    """The job has three nodes, each with two tasks of 2 CPUs, and 2 GPUs."""
    job = [job_node(name, gpus_per_task=gpus_per_task) for name in "abc"]
    return lay_out(make_request(SrunOptions(line.split(), {}), {}, job), job, [NodeShare(*one) for one in in_use])


@pytest.mark.parametrize(
    ("line", "shares"),
    [
        ("x", [(0, 2, 4, [0, 1]), (1, 2, 4, [0, 1]), (2, 2, 4, [0, 1])]),
        ("-n1 --exact --gres=none x", [(0, 1, 2, [])]),
        ("-n3 -c1 -w b,c --gpus=2 x", [(1, 2, 2, [0]), (2, 1, 1, [0])]),
        ("-N1 -n4 -x a x", [(1, 4, 4, [0, 1])]),
        ("-N1-3 -n3 --gpus-per-task=1 --exclusive x", [(0, 2, 4, [0, 1]), (1, 1, 2, [0])]),
        ("-N1 -n5 x", None),
        ("-N1 -n5 -O x", [(0, 5, 4, [0, 1])]),
        ("-n1 --gpus=3 x", None),
    ],
)
def test_the_options_choose_nodes_cpus_and_gpus(line, shares):
    assert layout(line) == shares


def test_a_step_takes_what_the_others_have_left_unless_it_overlaps():
    in_use = [(0, 1, 4, []), (1, 1, 2, [0]), (2, 1, 1, [0, 1])]
    assert layout("-n1 --exact x", in_use, gpus_per_task=1) == [(1, 1, 2, [1])]
    assert layout("-n1 x", in_use) is None
    assert layout("-n1 --overlap x", in_use) == [(0, 1, 4, [0, 1])]


def test_the_daemon_of_mpirun_gets_all_gpus_of_its_node_for_the_ranks_that_it_starts():
    assert layout("-N1 -n1 /opt/bin/orted", gpus_per_task=1) == [(0, 1, 4, [0, 1])]


@pytest.mark.parametrize("line", ["-w d x", "-N4 x", "-n0 x", "-w a -x a x", "--bcast x", "x : y", "-n1 : -n2 y"])
def test_a_step_that_cannot_be_run_as_it_is_written_is_refused(line):
    with pytest.raises(BadInput):
        layout(line)


def test_a_node_is_listed_by_its_name_only_if_that_resolves_to_it(monkeypatch):
    known = {"a": "10.0.0.1", "a.lab": "10.0.0.1", "b": "192.0.2.9", "b.lab": "10.0.0.2"}
    monkeypatch.setattr(nodes, "resolve", lambda host: {known[host]} if host in known else set())
    job = [job_node("a", "a.lab"), job_node("b", "b.lab"), job_node("c", "unknown"), job_node("d", "b.lab")]
    listed = with_listed_names(job, ["10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.2"])
    assert [node.listed_name for node in listed] == ["a", "b.lab", "10.0.0.3", "10.0.0.2"]
