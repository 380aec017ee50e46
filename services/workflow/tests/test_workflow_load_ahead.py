"""Images are loaded for a workflow's next nodes while their parents run."""

import json

import pytest

from refab import Workflow
from refab_accelerator.domain.settings import AcceleratorSettings
from refab_common.contracts.restoring import RESTORATION, Restoration
from refab_common.contracts.workflows import UpcomingJobsChanged
from refab_replay.redaction import redact
from refab_replay.testing import replayed
from refab_simulator.cluster import MemoryCluster
from support.fixtures import fpga
from support.in_memory.recording import RecordedCluster, write_export
from support.in_memory.workflows import WorkflowHarness

A, B, C = {"A": 1}, {"B": 1}, {"C": 1}
LOAD_TIME = 4


def with_regions(cluster, regions=1):
    for name in "ABC":
        cluster.add_image(name.lower(), {name: 1})
    harness = WorkflowHarness(cluster)
    cluster.add_node("n2", traits=["cards"], devices=[fpga(f"fpga{n}", load_time=LOAD_TIME) for n in range(regions)])
    return harness


def family(*children, parent=None, **options):
    flow = Workflow(**options)
    flow.add("parent", "job", **(parent or {}))
    for number, functions in enumerate(children):
        flow.add(f"child{number}", "job", parents="parent", functions=functions)
    return flow


def loaded(cluster):
    return [load.image for load in cluster.loads]


def announced(cluster):
    events = cluster.published(UpcomingJobsChanged)
    return [(one.needs.functions, one.jobs) for one in events[-1].upcoming] if events else []


@pytest.mark.parametrize(("load_ahead", "running"), [(True, ["child0"]), (False, [])])
def test_a_child_starts_without_waiting_for_a_load(load_ahead, running):
    cluster = MemoryCluster(accelerator=AcceleratorSettings(load_ahead=load_ahead))
    harness = with_regions(cluster)
    harness.start(family(A))
    cluster.advance(60)

    harness.end("parent")

    assert (harness.running(), loaded(cluster), announced(cluster)) == (running, ["a"], [])


def test_a_child_that_names_an_image_starts_without_waiting_for_a_load(cluster):
    harness = with_regions(cluster, 2)
    described = family(A).describe()
    task = described.nodes[1].job
    spec = task.spec.model_copy(update={"functions": {}, "image": cluster.add_image("whole", {})})
    described.nodes[1] = described.nodes[1].model_copy(update={"job": task.model_copy(update={"spec": spec})})
    harness.flows.submit(described)
    cluster.advance(60)

    harness.end("parent")

    assert (harness.running(), loaded(cluster)) == (["child0"], ["whole"])


def test_a_node_is_announced_only_once_all_its_unfinished_parents_run(cluster):
    harness, flow = with_regions(cluster, 2), Workflow()
    flow.add("early", "job")
    flow.add("first", "job")
    flow.add("second", "job", parents="first")
    flow.add("join", parents=["early", "second"])
    flow.add("child", "job", parents="join", functions=A)
    flow.add("grandchild", "job", parents="child", functions=B)
    harness.start(flow)
    assert announced(cluster) == []
    harness.end("first")
    assert announced(cluster) == [(A, 1)]
    cluster.advance(60)
    harness.end("early", "second")
    assert (harness.running(), announced(cluster)) == (["child"], [(B, 1)])


def test_the_first_nodes_of_an_included_workflow_are_loaded_for(cluster):
    inner = Workflow()
    inner.add("two", "job", parents=inner.add("one", "job", functions=A), functions=B)
    harness, flow = with_regions(cluster, 2), family()
    flow.add("inner", include=inner, parents="parent")
    harness.start(flow)
    cluster.advance(60)
    assert loaded(cluster) == ["a"]
    harness.end("parent")
    assert (harness.running(), announced(cluster)) == (["inner+one"], [(B, 1)])


def test_a_workflow_without_fpga_nodes_announces_nothing(cluster):
    harness = with_regions(cluster)
    harness.start(family({}, {}))
    harness.end("parent", "child0", "child1")
    assert cluster.published(UpcomingJobsChanged) == []


@pytest.mark.parametrize("ending", ["failure", "cancel", "hold", "restore"])
def test_a_node_that_will_not_start_is_withdrawn(cluster, ending):
    harness = with_regions(cluster)
    other = cluster.submit(functions=B)
    cluster.advance(10)
    flow = family(A)
    flow.add("unrelated", "job")
    harness.start(flow)
    assert announced(cluster) == [(A, 1)]

    if ending == "failure":
        harness.end("parent", code=1)
    elif ending == "restore":
        mark = Restoration(id="restore", seconds=60, next_job=100).model_dump_json()
        for name in ("accelerator", "workflow"):
            cluster.parts[name].stored[RESTORATION] = {RESTORATION: mark}
            cluster.restart(name)
        cluster.settle()
    else:
        harness.flows.change(ending, harness.id)
    cluster.finish(other)
    cluster.advance(60)

    assert (announced(cluster), loaded(cluster)) == ([], ["b"])


def test_a_release_and_a_rescue_announce_the_node_again(cluster):
    harness = with_regions(cluster)
    harness.start(family(A))
    harness.flows.change("hold", harness.id)
    harness.flows.change("release", harness.id)
    assert announced(cluster) == [(A, 1)]
    harness.end("parent", code=1)
    harness.flows.rescue(harness.id, family(B).describe())
    assert announced(cluster) == [(B, 1)]


def test_no_busy_region_is_drained_for_it(cluster):
    harness = with_regions(cluster)
    cluster.submit(functions=B)
    cluster.advance(10)
    harness.start(family(A))
    cluster.advance(3600)
    assert [event.event.type for event in cluster.events].count("region-lock-requested") == 1


def test_a_region_is_left_to_a_job_that_only_waits_for_cpus(cluster):
    harness = with_regions(cluster)
    cluster.submit(cpus=8, require=["cards"])
    waiting = cluster.submit(functions=B)
    harness.start(family(A))
    cluster.advance(5)
    assert (loaded(cluster), cluster.why(waiting).code) == ([], "cpus-busy")


def test_other_jobs_take_the_region_and_it_is_not_taken_back_in_their_pauses(cluster):
    harness = with_regions(cluster)
    harness.start(family(A))
    for _ in range(5):
        cluster.advance(60)
        job = cluster.submit(runtime=1, functions=B)
    assert (loaded(cluster), cluster.job(job).state) == (["a", "b"], "running")


def test_two_nodes_do_not_take_one_region_from_each_other(cluster):
    harness = with_regions(cluster)
    harness.start(family(A))
    harness.start(family(B))
    cluster.advance(3600)
    cluster.restart("accelerator")
    cluster.restart("workflow")
    cluster.advance(3600)
    assert loaded(cluster) == ["a"]

    harness.end("parent")
    assert (harness.running(), loaded(cluster)) == (["child0", "parent"], ["a"])


def test_the_forecast_does_not_replace_the_image(cluster):
    harness = with_regions(cluster)
    for _ in range(80):
        cluster.submit(runtime=1, functions=B)
        cluster.advance(10)
    harness.start(family(A))
    for _ in range(5):
        cluster.advance(600)
        cluster.submit(runtime=1, require=["cards"])
    assert loaded(cluster) == ["b", "a"]

    harness.end("parent")
    assert "child0" in harness.running()


def test_nothing_is_loaded_if_the_parent_holds_the_function(cluster):
    harness = with_regions(cluster, 2)
    harness.start(family(A, parent={"functions": A}))
    cluster.advance(60)
    assert loaded(cluster) == ["a"]


@pytest.mark.parametrize(("max_jobs", "loads"), [(None, 3), (2, 2)])
def test_regions_are_loaded_for_as_many_children_as_may_start(cluster, max_jobs, loads):
    harness = with_regions(cluster, 4)
    harness.start(family(A, A, A, max_jobs=max_jobs))
    cluster.advance(60)
    harness.end("parent")
    assert (len(harness.running()), loaded(cluster)) == (loads, ["a"] * loads)


def test_the_run_replays_and_so_does_its_redacted_export(tmp_path):
    cluster = RecordedCluster()
    harness = with_regions(cluster, 2)
    harness.start(family(A, B, C))
    cluster.advance(60)
    cluster.restart("workflow")
    harness.end("parent")
    redacted = list(redact(cluster.stream))

    for name, events in (("whole", cluster.stream), ("redacted", redacted)):
        assert replayed(write_export(tmp_path / name, events)).job("3").state == "running"
    announcements = json.dumps([event for event in redacted if event["type"] == UpcomingJobsChanged.type])
    assert ('"owner": "user-1"' in announcements, '"owner": "user"' in announcements) == (True, False)
