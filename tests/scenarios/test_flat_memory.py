"""What the cores hold does not grow with the jobs that have passed through them."""

import asyncio
import gc
import types

import pytest

from refab import NotFound, Workflow
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.scheduler import FindRescuable, SubmitJob
from refab_common.contracts.workflows import AwaitWorkflows, Describe, GetGraph, ListMembers, ListWorkflows
from refab_common.settings import RuntimeSettings
from refab_scheduler.domain.jobs import idempotency, rescue
from refab_scheduler.domain.queues import runtimes
from refab_simulator.cluster import MemoryCluster
from refab_simulator.machine import Behaviour
from refab_workflow import archive
from refab_workflow.app import Workflows
from refab_workflow.domain import core as workflow_core
from refab_workflow.domain import plans
from refab_workflow.domain.graph import Vertex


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
        (idempotency, "MOST_KEYS", 10),
        (runtimes, "REMEMBERED", 4),
        (rescue, "ROUND_SECONDS", 200),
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
    monkeypatch.setattr(idempotency, "MOST_KEYS", 3)
    cluster, request = MemoryCluster(), SubmitJob(spec=JobSpec(command=["x"], folder="/"), owner="ada", key="mine")
    first = cluster.ask(request).id
    for _ in range(10):
        cluster.submit()
    cluster.advance(idempotency.CROWDED_KEY_SECONDS - 1)

    assert cluster.ask(request).id == first


@pytest.mark.parametrize("exit_code", [0, 1])
def test_a_workflow_reads_the_same_from_the_archive(monkeypatch, tmp_path, exit_code):
    monkeypatch.setattr(workflow_core, "SUCCEEDED_NODES", 0)
    cluster = MemoryCluster()
    cluster.add_node("n1")
    flows, part = cluster.workflows, cluster.parts["workflow"]
    part.make = lambda: workflow_core.WorkflowCore(workflow_core.WorkflowSettings(workflow_rescue_nodes=0))
    cluster.restart("workflow")
    id = chain(cluster, "flow", exit_code)
    cluster.advance(10)

    async def answers():
        service = Workflows(part.core, RuntimeSettings(data_dir=tmp_path))
        try:
            await service.database.migrate(service.migrations, service.archive_tables, part.core.kinds)
            for row in part.rows.get("ended_workflows", ()):
                await service.database.run(lambda database, row=row: database.execute(archive.ended.insert(), row))
            return [
                await service.get_graph(GetGraph(id=id)),
                await service.describe(Describe(id=f"{id}.1")),
                await service.list_workflows(ListWorkflows()),
                await service.list_members(ListMembers(id=id)),
                await service.await_workflows(AwaitWorkflows(ids=(id, "999"))),
            ]
        finally:
            await service.database.close()

    before = asyncio.run(answers())
    cluster.advance(60)

    assert part.stored == {}
    assert asyncio.run(answers()) == before
    with pytest.raises(NotFound, match="too long ago"):
        flows.rescue(id)


def test_a_graph_that_has_left_is_freed_without_the_collector(monkeypatch):
    """A service seldom runs it on old objects."""
    monkeypatch.setattr(workflow_core, "SUCCEEDED_NODES", 0)
    cluster = MemoryCluster()
    cluster.add_node("n1")
    gc.disable()
    try:
        id = chain(cluster, "freed")
        cluster.advance(100)
        [row] = cluster.parts["workflow"].rows["ended_workflows"]
        archive.rebuilt(id, row["records"])
        left = [one.name for one in gc.get_objects() if type(one) is Vertex and one.name.startswith("freed")]
    finally:
        gc.enable()

    assert left == []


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


def test_sub_workflows_that_double_fail_at_the_limit_on_nodes(monkeypatch, tmp_path):
    monkeypatch.setattr(plans, "MOST_NODES", 20)
    monkeypatch.chdir(tmp_path)
    for at in range(6):
        (tmp_path / f"f{at}").write_text("".join(f"SUBDAG EXTERNAL {name} f{at + 1}\n" for name in "ab"))
    (tmp_path / "f6").write_text("")
    (flow := Workflow()).add("top", file="f0")
    flows = MemoryCluster(checked=False).workflows

    nodes = flows.nodes(flows.submit(flow.describe())).values()

    assert len(nodes) == 19
    assert any(node.reason and "more than 20 nodes in the workflow" in node.reason.message for node in nodes)
