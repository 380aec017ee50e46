"""Queueing jobs ahead on a worker must not cost fairness or truth."""

import pytest

from refab_common.contracts import events
from refab_simulator.machine import Behaviour

FOREVER = float("inf")
SHORT = 0.001


def queued(cluster):
    launchers = (launcher for machine in cluster.machines.values() for launcher in machine.launchers.values())
    return [run.job for launcher in launchers for run, _ in launcher.queue]


def stuck_behind_a_long_job(cluster, cpus=1, size=50, **spec):
    """Job 1.2 never ends by itself. The first was short, so others have been queued behind it."""
    cluster.add_node("n1", cpus=cpus)
    cluster.behaviours["1.2"] = Behaviour()
    cluster.submit(array=f"1-{size}", runtime=SHORT, **spec)
    cluster.advance(SHORT)


def test_short_jobs_do_not_pay_a_trip_each(cluster):
    cluster.add_node("n1", cpus=2)
    array = cluster.submit(array="1-500", runtime=SHORT)
    cluster.advance(FOREVER)

    assert cluster.job(array).counts["succeeded"] == len(cluster.executions) == 500
    assert len(cluster.published(events.AllocationGranted)) == 1
    assert len(cluster.published(events.JobsAssigned)) < 25


@pytest.mark.parametrize("spec", [{"runtime": 5}, {"runtime": SHORT, "rerun": False}])
def test_long_jobs_and_those_that_may_not_rerun_are_never_queued_ahead(cluster, spec):
    cluster.add_node("n1", cpus=2)
    cluster.submit(array="1-20", **spec)
    cluster.advance(FOREVER)
    assert [len(sent.batches[0].runs) for sent in cluster.published(events.JobsAssigned)] == [1] * 20


def test_a_long_job_holds_back_no_other_while_a_slot_is_idle(cluster):
    cluster.add_node("n1", cpus=2)
    cluster.behaviours["1.10"] = Behaviour()
    array = cluster.submit(array="1-60", runtime=SHORT)
    cluster.advance(58 * SHORT)  # Were the other CPU ever idle, it would need longer.

    assert cluster.published(events.JobsReturned)
    assert (cluster.job(array).counts["succeeded"], cluster.running()) == (59, ["1.10"])


def test_a_new_node_takes_over_queued_jobs_at_once(cluster):
    stuck_behind_a_long_job(cluster, size=4)
    assert queued(cluster) == ["1.3", "1.4"]
    cluster.add_node("n2", cpus=2)
    assert (sorted(cluster.running()), queued(cluster)) == (["1.2", "1.3", "1.4"], [])


def test_jobs_behind_a_long_one_go_back_to_the_front_of_the_queue(cluster):
    stuck_behind_a_long_job(cluster)
    assert cluster.why("1.3").message == "queued on n1 behind 1 short job"
    cluster.advance(1)
    assert (queued(cluster), cluster.why("1.3").code) == ([], "cpus-busy")
    cluster.finish("1.2")
    assert cluster.running() == ["1.3"]


@pytest.mark.parametrize(("action", "state"), [("cancel", "cancelled"), ("hold", "held")])
def test_cancel_and_hold_reach_a_job_that_is_queued_on_a_worker(cluster, action, state):
    stuck_behind_a_long_job(cluster)
    assert "1.7" in queued(cluster)
    cluster.change(action, "1.7")
    assert (cluster.job("1.7").state, cluster.job("1.7").attempts) == (state, ())

    cluster.finish("1.2")
    cluster.advance(FOREVER)
    assert [run.job for run in cluster.executions] == [f"1.{index}" for index in range(1, 51) if index != 7]


def test_a_higher_priority_goes_before_jobs_that_are_queued_on_a_worker(cluster):
    stuck_behind_a_long_job(cluster)
    assert queued(cluster)
    urgent = cluster.submit(priority=1)
    cluster.finish("1.2")
    assert cluster.running() == [urgent]


def test_a_wide_job_of_higher_priority_starts_amid_a_stream_of_small_ones(cluster):
    cluster.add_node("n1", cpus=3)
    for at in range(3):
        cluster.behaviours[f"1.{at}"] = Behaviour(runtime=1 + at)
    cluster.submit(array="0-999", runtime=3)
    wide = cluster.submit(cpus=3, priority=1, runtime=1)
    cluster.advance(3)
    assert cluster.running() == [wide]
    cluster.advance(1)
    assert len(cluster.running()) == 3


def test_one_users_shapes_of_one_priority_run_in_the_order_submitted(cluster):
    cluster.add_node("n1", cpus=1)
    jobs = [cluster.submit(runtime=SHORT, memory_bytes=ord(shape)) for shape in "aaabbaba"]
    cluster.advance(FOREVER)
    assert [run.job for run in cluster.executions] == jobs


def test_a_job_that_starts_before_its_recall_arrives_runs_only_there(cluster):
    stuck_behind_a_long_job(cluster, size=3)
    cluster.behaviours["1.3"] = Behaviour()
    cluster.parts["worker:n1"].paused = True
    cluster.add_node("n2", cpus=1)
    assert [run.job for run in cluster.published(events.JobsRecallRequested)[0].runs] == ["1.3"]
    cluster.finish("1.2")
    cluster.parts["worker:n1"].paused = False
    cluster.settle()

    assert [(run.job, run.allocation.node) for run in cluster.executions[2:]] == [("1.3", "n1")]
    assert cluster.parts["inventory"].core.node_infos["n2"].allocations == {}


def test_an_allocation_waits_briefly_for_its_shapes_next_job_but_not_if_another_needs_it(cluster):
    cluster.add_node("n1", cpus=1)
    cluster.finish(cluster.submit())
    cluster.finish(cluster.submit())
    assert len(cluster.published(events.AllocationGranted)) == 1

    other = cluster.submit(owner="other")
    assert cluster.running() == [other]
