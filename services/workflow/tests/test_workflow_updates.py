"""Updates of a workflow's jobs, on a cluster in memory."""

import pytest

from refab import BadInput, Refused, Workflow
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.workflows import UpdateWorkflow
from support.in_memory.workflows import WorkflowHarness


@pytest.fixture
def harness(cluster):
    """`first` runs, `wide` fits on no node, and `last` waits for both."""
    harness = WorkflowHarness(cluster)
    flow = Workflow()
    parents = [flow.add("first", "job", time=10), flow.add("wide", "job", cpus=64)]
    flow.add("last", "job", parents=parents, pre="prepare")
    harness.start(flow)
    return harness


def node(harness, name):
    return harness.flows.nodes(harness.id)[name].id


def test_an_update_reaches_waiting_running_and_unsubmitted_jobs_but_no_pre_step(harness, cluster):
    updated = harness.flows.update(harness.id, cpus=2, time_limit=100)

    assert [(group.result, group.jobs) for group in updated.groups] == [
        ("changed", 1),
        ("unsubmitted", 1),
        ("running-changed", 1),
    ]
    assert harness.flows.views.describe(node(harness, "last")).job.spec.cpus == 2
    cluster.restart("workflow")
    cluster.advance(50)
    harness.end("first", "wide", "last (pre)")
    assert [(harness.spec(name).cpus, harness.spec(name).time_limit) for name in ("last (pre)", "last")] == [
        (1, None),
        (2, 100),
    ]


def test_a_node_is_updated_alone_and_the_later_update_of_an_option_counts(harness):
    harness.flows.update(node(harness, "last"), cpus=3, retries=4)
    assert harness.running() == ["first"]
    harness.flows.update(harness.id, cpus=2)
    harness.end("first", "wide", "last (pre)")
    assert (harness.spec("last").cpus, harness.spec("last").retries) == (2, 4)


@pytest.mark.parametrize(("changes", "error"), [({"priority": 6}, Refused), ({"gpu_model": "A100"}, BadInput)])
def test_a_node_without_a_job_is_checked_too_and_a_refusal_changes_nothing(harness, cluster, changes, error):
    cluster.set_namespace("default", max_priority=5)
    before = cluster.parts["workflow"].core.snapshot()
    with pytest.raises(error):
        harness.flows.update(node(harness, "last"), **changes)
    assert cluster.parts["workflow"].core.snapshot() == before


def test_a_job_that_was_requested_during_the_update_is_updated_too(harness, cluster):
    cluster.ask(UpdateWorkflow(id=harness.id, changes=SpecChanges(cpus=2), user="user", updated_jobs=()))
    cluster.settle()
    assert harness.running() == ["first", "wide"]


def test_a_repeated_request_does_not_undo_a_later_update(harness, cluster):
    request = UpdateWorkflow(id=node(harness, "last"), changes=SpecChanges(cpus=2), user="user", key="once")
    cluster.ask(request)
    harness.flows.update(node(harness, "last"), cpus=3)
    cluster.ask(request)
    assert harness.flows.views.describe(node(harness, "last")).job.spec.cpus == 3


def test_changes_that_do_not_suit_a_job_from_a_file_fail_its_node(cluster, tmp_path):
    (tmp_path / "job.yaml").write_text("command: job\n")
    harness, flow = WorkflowHarness(cluster), Workflow()
    flow.add("read", file=tmp_path / "job.yaml")
    harness.start(flow, hold=True)
    harness.flows.update(harness.id, gpu_model="A100")
    harness.flows.change("release", harness.id)
    assert "a GPU model needs a number of GPUs" in harness.why("read").message
