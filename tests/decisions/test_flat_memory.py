"""What the cores hold does not grow with the jobs that have passed through them."""

import gc
import types

import pytest

from refab import NotFound, Workflow
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.scheduler import FindRescuable, SubmitJob
from refab_common.contracts.workflows import GetGraph, WorkflowView
from refab_scheduler.domain import book, rescues, runtimes
from refab_simulator.cluster import MemoryCluster
from refab_simulator.machine import Behaviour
from refab_workflow import archive
from refab_workflow.domain import core as workflow_core
from refab_workflow.domain.views import Views


def objects_in(root):
    """The entries of every container that can be reached from it."""
    seen, reached, count = {id(root)}, [root], 0
    for one in reached:
        count += 1 + (len(one) if isinstance(one, dict | set | list) else 0)
        for inner in gc.get_referents(one):
            is_code = isinstance(inner, type | types.ModuleType | types.FunctionType)
            if id(inner) not in seen and not (is_code or isinstance(inner, str | int | float)):
                seen.add(id(inner))
                reached.append(inner)
    return count


def chain(cluster, name, exit_code=0):
    flow = Workflow(name)
    flow.add(f"{name}-b", "true", parents=flow.add(f"{name}-a", "true"))
    cluster.workflows.behaviours |= {f"{name}-a": Behaviour(1, exit_code), f"{name}-b": Behaviour(1, 0)}
    return cluster.workflows.submit(flow.describe())


def test_no_core_grows_with_the_jobs_that_have_ended(monkeypatch):
    for module, bound, small in (
        (book, "MOST_KEYS", 10),
        (runtimes, "REMEMBERED", 4),
        (rescues, "ROUND_SECONDS", 200),
        (workflow_core, "SUCCEEDED_NODES", 6),
    ):
        monkeypatch.setattr(module, bound, small)
    cluster = MemoryCluster(checked=False)
    cluster.add_node("n1")

    def sizes_after(rounds):
        for number in rounds:
            cluster.submit(runtime=1, name=f"job-{number}", time_limit=1000 + number, owner=f"user{number % 3}")
            failed = cluster.submit(runtime=1, exit_code=1, array="0-3", retries=1)
            cluster.submit(runtime=1, after=f"any:{failed}", require=f"zone!=z{number % 3}")
            cluster.change("cancel", cluster.submit(cpus=100 + number))
            chain(cluster, f"flow-{number}")
            cluster.advance(50)
            cluster.ask(cluster.views.rescuable(FindRescuable(job=failed)))
            cluster.advance(50)
        return {name: objects_in(part.core) for name, part in cluster.parts.items()}

    warm, late = sizes_after(range(10)), sizes_after(range(10, 50))

    assert {name: late[name] - size for name, size in warm.items() if late[name] - size >= 40} == {}


def test_a_repeated_submission_gets_the_same_job_however_many_came_between(monkeypatch):
    monkeypatch.setattr(book, "MOST_KEYS", 3)
    cluster, request = MemoryCluster(), SubmitJob(spec=JobSpec(command=["x"], folder="/"), owner="ada", key="mine")
    first = cluster.ask(request).id
    for _ in range(10):
        cluster.submit()
    cluster.advance(book.CROWDED_KEY_SECONDS - 1)

    assert cluster.ask(request).id == first


@pytest.mark.parametrize("exit_code", [0, 1])
def test_a_workflow_reads_the_same_from_the_archive(monkeypatch, exit_code):
    monkeypatch.setattr(workflow_core, "SUCCEEDED_NODES", 0)
    cluster = MemoryCluster()
    cluster.add_node("n1")
    flows, part = cluster.workflows, cluster.parts["workflow"]
    part.make = lambda: workflow_core.WorkflowCore(workflow_core.WorkflowSettings(workflow_rescue_nodes=0))
    cluster.restart("workflow")
    id = chain(cluster, "flow", exit_code)
    cluster.advance(10)
    before = flows.views.graph(GetGraph(id=id)), flows.views.describe(f"{id}.1"), flows.views.workflows(0)

    cluster.advance(60)

    assert part.stored == {}
    [row] = part.rows["ended_workflows"]
    views = Views(part.core, cluster.now, {id: archive.rebuilt(id, row["records"])})
    listed = views.workflows(0, [WorkflowView.model_validate_json(row["summary"])])
    assert (views.graph(GetGraph(id=id)), views.describe(f"{id}.1"), listed) == before
    with pytest.raises(NotFound, match="too long ago"):
        flows.rescue(id)


def test_a_failed_workflow_can_be_rescued_after_many_have_succeeded(monkeypatch):
    monkeypatch.setattr(workflow_core, "SUCCEEDED_NODES", 0)
    cluster = MemoryCluster()
    cluster.add_node("n1")
    failed, _ = chain(cluster, "bad", exit_code=1), chain(cluster, "good")
    cluster.advance(3600)
    cluster.workflows.behaviours["bad-a"] = Behaviour(1, 0)

    cluster.workflows.rescue(failed)
    cluster.advance(10)

    assert cluster.workflows.views.describe(failed).job.state == "succeeded"
