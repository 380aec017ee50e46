"""Exports of runs with pools, workflows and dependencies: as workloads, and as regression tests."""

import pytest

from refab import BadInput, Workflow
from refab_cli.commands.simulate import simulate as simulate_command
from refab_jobfiles.traces.detection import read_workload
from refab_replay.testing import replayed
from refab_simulator.machine import Behaviour
from refab_simulator.recorded import recorded_history
from refab_simulator.simulation import simulate
from refab_simulator.summary import summarise
from support.in_memory.memory_site import MemorySite
from support.in_memory.recording import RecordedCluster, write_export


@pytest.fixture
def export(tmp_path):
    return tmp_path / "events.jsonl"


def test_a_pool_is_simulated_with_as_many_workers_as_it_had_at_once(export):
    site = MemorySite(cluster := RecordedCluster())
    site.add(max_workers=2)
    for workers in (1, 2, 1):
        cluster.submit(100, array=f"1-{workers}")
        cluster.advance(30)
        nodes = [node for _ in range(workers) for node in site.start()]
        cluster.advance(200)
        for node in nodes:
            site.drain(node)
            site.end(node)
        cluster.advance(30)

    history = recorded_history(read_workload(write_export(export, cluster.stream)))

    assert (len(history.runs), history.cpus) == (4, 2)
    assert {run.node for run in history.runs} == {node.name for node in history.config.nodes}


def test_a_job_that_waited_for_others_arrives_when_they_ended(export):
    cluster = RecordedCluster()
    cluster.add_node("n1")
    first = cluster.submit(100)
    cluster.submit(5, after=[f"ok:{first}"])
    cluster.submit(10, array="1-5%2")
    cluster.advance(200)

    workload = read_workload(write_export(export, cluster.stream))

    history = recorded_history(workload)
    assert [round(job.submit) for job in workload.jobs] == [0, 100, 0, 0, 10, 10, 20]
    assert summarise(simulate(history.config, workload.jobs)).makespan == summarise(history).makespan == 105


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda lines: lines[:-1], "the file is cut off after this line; export again$"),
        (lambda lines: lines[:4] + lines[5:], ":5: this line was edited"),
    ],
)
def test_a_damaged_export_is_not_simulated(export, damage, complaint):
    cluster = RecordedCluster()
    cluster.add_node("n1")
    cluster.submit(1)
    cluster.advance(10)
    export.write_text("".join(damage(write_export(export, cluster.stream).read_text().splitlines(keepends=True))))

    with pytest.raises(BadInput, match=complaint):
        simulate_command(export)


def test_a_replay_knows_workflows_and_their_nodes(export):
    cluster, flow = RecordedCluster(), Workflow("flow")
    flow.add("first", ["false"])
    flow.add("second", ["true"], parents="first")
    cluster.workflows.behaviours["first"] = Behaviour(1, 1)
    cluster.add_node("n1")
    id = cluster.workflows.submit(flow.describe())
    cluster.advance(10)

    outcome = replayed(write_export(export, cluster.stream))

    assert [outcome.job(one).state for one in (id, f"{id}.0", f"{id}.1")] == ["failed", "failed", "cancelled"]
