"""A worker starts jobs before its record of them is on the disk, and yet never starts an attempt twice."""

import pytest

from support.fixtures import fpga


def starts(cluster):
    return [(execution.job, execution.attempt) for execution in cluster.executions]


def run_until_the_first_start(cluster, **spec):
    """Returns the job, whose start the worker has not yet committed."""
    cluster.parts["worker:n1"].paused = True
    job = cluster.submit(**spec)
    cluster.deliver("worker:n1")
    cluster.parts["worker:n1"].paused = False
    assert cluster.running() == [job]
    return job


def test_an_attempt_whose_record_was_lost_with_the_power_is_reported_lost(cluster):
    cluster.add_node("n1")
    job = run_until_the_first_start(cluster)
    assert cluster.parts["worker:n1"].unsynced_inputs

    cluster.lose_power("n1")

    assert starts(cluster) == [(job, 1), (job, 2)]
    assert cluster.job(job).attempts[0].reason.message == "lost in a reboot on n1"


@pytest.mark.parametrize("spec", [{"rerun": False}, {"gpus": 1}, {"functions": {"A": 1}}], ids=str)
def test_the_assignment_of_a_job_that_has_devices_or_may_not_be_rerun_is_synced(cluster, spec):
    cluster.add_image("a", {"A": 1})
    cluster.add_node("n1", gpus=1, devices=[fpga(loaded="a")])
    run_until_the_first_start(cluster, **spec)
    assert not cluster.parts["worker:n1"].unsynced_inputs


def test_a_job_that_may_not_be_rerun_starts_if_it_was_assigned_while_the_node_was_off(cluster):
    cluster.add_node("n1")
    cluster.parts["worker:n1"].paused = True
    job = cluster.submit(rerun=False)
    cluster.parts["worker:n1"].paused = False

    cluster.lose_power("n1")

    assert starts(cluster) == [(job, 1)]


def test_a_close_that_was_lost_with_the_power_is_done_again(cluster):
    cluster.add_node("n1")
    cluster.finish(cluster.submit())
    worker = cluster.parts["worker:n1"]
    worker.paused = True
    cluster.advance(1)
    cluster.deliver(worker.name)
    worker.paused = False
    assert [given.body.type for given in worker.unsynced_inputs] == ["allocation-close-requested"]

    cluster.lose_power("n1")

    assert cluster.nodes()[0].cpus.used == 0
