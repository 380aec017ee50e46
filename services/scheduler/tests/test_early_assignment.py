"""Jobs without devices go to their worker before the inventory has granted their allocation."""

import pytest

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.requests.inventory import RemoveNode
from refab_common.contracts.requests.scheduler import ExpectNodeChange
from refab_inventory.domain.core import WorkerHeard, WorkerSilent
from refab_scheduler.domain.allocations.early import BusDisconnected
from refab_worker.domain.notices import Leave
from support.fixtures import fpga


@pytest.fixture
def cluster(cluster):
    """One node, on which a job has already run. The scheduler's first allocation always waits for its grant."""
    cluster.add_image("a", {"A": 1})
    cluster.add_node("n1", cpus=4, gpus=1, devices=[fpga(loaded="a")])
    cluster.submit(runtime=1)
    cluster.advance(2)
    return cluster


def set_paused(cluster, name, paused):
    cluster.parts[name].paused = paused
    cluster.settle()


def outcomes(cluster, job):
    return [attempt.outcome for attempt in cluster.job(job).attempts]


def assert_nothing_is_allocated(cluster):
    cluster.advance(5)
    assert not cluster.parts["inventory"].core.allocations
    assert not cluster.parts["scheduler"].core.allocations.by_id


def test_plain_jobs_fill_the_node_without_the_inventory_and_are_recorded_later(cluster):
    set_paused(cluster, "inventory", True)
    cluster.submit(array="1-6")
    assert len(cluster.running()) == 4

    set_paused(cluster, "inventory", False)
    assert cluster.nodes()[0].cpus.used == len(cluster.running()) == 4


@pytest.mark.parametrize("spec", [{"gpus": 1}, {"functions": {"A": 1}}, {"device_type": "emu"}, {"gang": 2}], ids=str)
def test_jobs_with_devices_and_gangs_wait_for_the_grant(cluster, spec):
    cluster.add_node("n2")
    set_paused(cluster, "inventory", True)
    cluster.submit(**spec)
    cluster.advance(20)
    assert not cluster.running()

    set_paused(cluster, "inventory", False)
    cluster.advance(20)
    assert cluster.running()


@pytest.mark.parametrize(
    "cause_doubt",
    [
        lambda cluster: cluster.restart("scheduler"),
        lambda cluster: cluster.tell("scheduler", BusDisconnected()),
        lambda cluster: cluster.ask(ExpectNodeChange(node="n1")),
    ],
    ids=["restart", "disconnection", "node change"],
)
def test_a_scheduler_that_may_have_missed_a_change_waits_for_one_grant(cluster, cause_doubt):
    cause_doubt(cluster)
    set_paused(cluster, "inventory", True)
    first = cluster.submit()
    assert not cluster.running()

    set_paused(cluster, "inventory", False)
    set_paused(cluster, "inventory", True)
    second = cluster.submit()
    assert cluster.running() == [first, second]


def test_a_job_that_follows_a_cordon_avoids_the_node_though_the_event_is_unread(cluster):
    set_paused(cluster, "scheduler", True)
    cluster.change_node("n1", taint=["cordoned"])
    cluster.ask(ExpectNodeChange(node="n1"))
    job = cluster.submit()

    set_paused(cluster, "scheduler", False)
    assert not cluster.running()
    assert outcomes(cluster, job) == []
    assert_nothing_is_allocated(cluster)


def test_a_job_that_overtakes_a_drain_is_evicted(cluster):
    set_paused(cluster, "scheduler", True)
    cluster.change_node("n1", taint=["draining:no-execute"])
    job = cluster.submit()
    assert cluster.running() == [job]

    set_paused(cluster, "scheduler", False)
    assert_nothing_is_allocated(cluster)
    assert (cluster.job(job).state, outcomes(cluster, job)) == ("pending", ["evicted"])


def test_a_worker_that_has_shrunk_returns_jobs_that_were_placed_by_its_old_size(cluster):
    set_paused(cluster, "scheduler", True)
    cluster.machines["n1"].resize(cpus=1)
    cluster.restart("worker:n1")
    array = cluster.submit(array="1-4")
    assert not cluster.running()

    set_paused(cluster, "scheduler", False)
    cluster.advance(5)
    assert cluster.nodes()[0].cpus.used == len(cluster.running()) == 1
    assert sum(len(outcomes(cluster, f"{array}.{index}")) for index in range(1, 5)) == 1


def test_a_worker_that_is_leaving_is_dismissed_only_after_it_has_returned_the_job(cluster):
    set_paused(cluster, "scheduler", True)
    cluster.tell("worker:n1", Leave())
    cluster.settle()
    assert cluster.nodes()[0].state == "stopped"
    job = cluster.submit()

    set_paused(cluster, "scheduler", False)
    order = [sent.event.type for sent in cluster.events]
    assert order.index("jobs-returned") < order.index("worker-dismissed")
    assert cluster.machines["n1"].quit
    assert (cluster.nodes()[0].state, outcomes(cluster, job)) == ("stopped", [])
    assert_nothing_is_allocated(cluster)


def test_a_job_that_was_sent_to_an_unreachable_node_counts_there_and_runs_once_it_is_back(cluster):
    set_paused(cluster, "scheduler", True)
    set_paused(cluster, "worker:n1", True)
    cluster.tell("inventory", WorkerSilent(node="n1"))
    cluster.settle()
    job = cluster.submit()
    set_paused(cluster, "scheduler", False)
    assert cluster.nodes()[0].cpus.used == 1

    cluster.advance(600)
    cluster.tell("inventory", WorkerHeard(node="n1"))
    set_paused(cluster, "worker:n1", False)
    cluster.finish(job)
    assert outcomes(cluster, job) == ["lost", "exited"]
    assert_nothing_is_allocated(cluster)


def test_a_job_that_was_sent_to_a_removed_node_runs_elsewhere(cluster):
    set_paused(cluster, "scheduler", True)
    set_paused(cluster, "worker:n1", True)
    cluster.ask(RemoveNode(node="n1"))
    job = cluster.submit(runtime=1)
    set_paused(cluster, "scheduler", False)

    cluster.add_node("n2")
    assert_nothing_is_allocated(cluster)
    assert (outcomes(cluster, job), cluster.node_of(job)) == (["lost", "exited"], "n2")


def test_an_allocation_whose_close_reaches_the_inventory_before_its_request_is_released(cluster):
    set_paused(cluster, "inventory", True)
    cluster.submit(runtime=1)
    cluster.advance(2)
    inbox = cluster.parts["inventory"].inbox
    inbox.reverse()
    assert [given.body.type for given in inbox] == ["allocation-closed", "allocation-requested"]

    set_paused(cluster, "inventory", False)
    assert_nothing_is_allocated(cluster)


def test_a_job_whose_request_was_set_aside_goes_on_and_is_counted(cluster):
    set_paused(cluster, "inventory", True)
    job = cluster.submit()
    (allocation,) = cluster.parts["inventory"].inbox.pop().body.allocations
    reason = Reason(code="set-aside", message="the step raised")
    cluster.tell("scheduler", events.AllocationRefused(allocations=(allocation.id,), reason=reason))

    set_paused(cluster, "inventory", False)
    assert cluster.nodes()[0].cpus.used == 1
    cluster.finish(job)
    assert outcomes(cluster, job) == ["exited"]
    assert_nothing_is_allocated(cluster)


def test_a_node_that_was_removed_while_a_job_was_sent_to_it_is_not_counted_after_a_restart(cluster):
    set_paused(cluster, "scheduler", True)
    set_paused(cluster, "worker:n1", True)
    cluster.ask(RemoveNode(node="n1"))
    job = cluster.submit()
    set_paused(cluster, "scheduler", False)
    cluster.restart("scheduler")
    cluster.settle()
    assert (cluster.why(job).nodes, cluster.why(job).message) == ({}, "the cluster has no nodes")
