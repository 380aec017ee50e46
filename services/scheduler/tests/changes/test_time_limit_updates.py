"""Changes of the time limit of a job that is running."""

import pytest

from refab.plugins import Plugin, Rejection
from refab_common.contracts import events
from refab_common.contracts.policy import Policy
from refab_common.errors import Refused
from refab_simulator.cluster import MemoryCluster


@pytest.fixture
def cluster(cluster):
    cluster.add_node("n1", cpus=4)
    return cluster


def seconds_run(cluster, job):
    return [round(one.end - one.start) for one in cluster.executions if one.job == job]


@pytest.mark.parametrize("restarted", [None, "scheduler", "worker:n1"])
@pytest.mark.parametrize(("before", "after"), [(10, 30), (30, 10), (None, 10)])
def test_the_new_limit_counts_from_the_start_and_applies_to_a_retry_too(cluster, before, after, restarted):
    job = cluster.submit(time_limit=before, retries=1)
    cluster.advance(5)
    cluster.update(job, time_limit=after)
    if restarted:
        cluster.restart(restarted)
    cluster.advance(100)
    assert seconds_run(cluster, job) == [after, after]
    assert cluster.executions[-1].allocation.duration == after
    assert cluster.why(job).message == f"reached its time limit of {after}s on n1"


def test_a_limit_can_be_removed(cluster):
    job = cluster.submit(50, time_limit=10)
    cluster.update(job, time_limit=None)
    cluster.advance(100)
    assert (cluster.job(job).state, cluster.job(job).spec.time_limit) == ("succeeded", None)


def test_the_next_job_of_the_array_keeps_the_old_limit(cluster):
    array = cluster.submit(array="1-2", cpus=4, time_limit=10)
    cluster.update(f"{array}.1", time_limit=20)
    cluster.advance(100)
    assert [seconds_run(cluster, f"{array}.{index}") for index in (1, 2)] == [[20], [10]]


def test_all_members_of_a_gang_get_the_limit(cluster):
    gang = cluster.submit(30, gang=2, time_limit=10)
    cluster.update(f"{gang}.0", time_limit=40)
    cluster.advance(100)
    assert cluster.job(gang).state == "succeeded"


def test_a_limit_that_has_already_passed_is_refused(cluster):
    job = cluster.submit(time_limit=100)
    cluster.advance(20)
    with pytest.raises(Refused, match="has already run for 20s"):
        cluster.update(job, time_limit=15)


def test_a_limit_that_reaches_the_node_too_late_is_not_blamed(cluster):
    job = cluster.submit(time_limit=10)
    cluster.advance(9)
    cluster.eager = False
    cluster.update(job, time_limit=100)
    cluster.finish(job, 143, "time-limit")
    cluster.settle()
    assert "reached its earlier time limit" in cluster.why(job).message


@pytest.fixture
def backfilled(cluster):
    """A job of 30 s that runs ahead of a wide job, whose start is reserved for 100 s from now."""
    cluster.submit(cpus=2, time_limit=100)
    wide = cluster.submit(cpus=4)
    return cluster.submit(time_limit=30), wide


def test_an_extension_may_not_delay_a_reserved_start(cluster, backfilled):
    short, wide = backfilled
    start = cluster.why(wide).expected_start
    for limit in (101, None):
        with pytest.raises(Refused, match=f"would delay job {wide}, for which n1 is reserved; a limit of up to 1m40s"):
            cluster.update(short, time_limit=limit)
    with pytest.raises(Refused, match=f"would delay job {wide}"):
        cluster.update("1", time_limit=101)

    assert not cluster.update(short, time_limit=100).warnings
    assert cluster.why(wide).expected_start == start


def test_a_start_is_reserved_for_a_job_that_has_become_due_while_nothing_happened(cluster):
    cluster.submit(100)
    cluster.advance(101)
    job = cluster.submit(time_limit=100)
    wide = cluster.submit(cpus=4, time_limit=1)
    cluster.advance(20)
    with pytest.raises(Refused, match=f"would delay job {wide}"):
        cluster.update(job, time_limit=200)


def test_an_operator_may_delay_it_and_backfill_then_plans_with_the_new_end(cluster, backfilled):
    short, wide = backfilled
    start = cluster.why(wide).expected_start
    filler = cluster.submit(time_limit=200)
    assert cluster.why(filler).code == "reserved"

    assert f"would delay job {wide}" in cluster.update(short, time_limit=300, by_operator=True).warnings[0]

    assert cluster.job(filler).state == "running"
    cluster.restart("scheduler")
    cluster.settle()
    assert cluster.why(wide).expected_start == pytest.approx(start + 200)


def test_jobs_that_fit_beside_the_reserved_one_may_be_extended_but_not_all_together(cluster):
    cluster.submit(cpus=2, time_limit=100)
    cluster.submit(cpus=3)
    array = cluster.submit(array="1-2", time_limit=100)
    with pytest.raises(Refused, match="would delay"):
        cluster.update(array, time_limit=500)
    cluster.update(f"{array}.1", time_limit=500)
    with pytest.raises(Refused, match="would delay"):
        cluster.update(f"{array}.2", time_limit=500)


def test_an_array_may_delay_its_own_jobs_and_can_leave_the_running_ones_alone(cluster):
    array = cluster.submit(array="1-8", time_limit=10)
    assert cluster.update(array, time_limit=20).jobs == 8
    assert cluster.update(array, time_limit=30, waiting_only=True).jobs == 4
    cluster.advance(100)
    assert [seconds_run(cluster, f"{array}.{index}") for index in (4, 5)] == [[20], [30]]


def test_nobody_can_extend_a_job_past_the_wall_time_of_its_worker(cluster):
    cluster.add_node("pilot", labels={"site": "x"}, ends_at=cluster.now + 60)
    job = cluster.submit(time_limit=10, require="site=x")
    with pytest.raises(Refused, match="cannot run for over 1m, because the worker on pilot then has to leave"):
        cluster.update(job, time_limit=61, by_operator=True)
    cluster.update(job, time_limit=60)


def test_pools_are_told_the_new_limit_of_a_waiting_job(cluster):
    job = cluster.submit(cpus=8, time_limit=10)
    cluster.update(job, time_limit=500)
    cluster.advance(2)
    demands = cluster.published(events.AllocationFailed) + cluster.published(events.DemandChanged)
    assert {one.needs.time_limit: one.waiting for one in demands} == {10: 0, 500: 1}


def test_an_old_worker_and_a_launcher_from_before_an_upgrade_are_not_asked(cluster):
    cluster.add_node("old", labels={"site": "x"}, features=())
    job = cluster.submit(time_limit=10, require="site=x")
    with pytest.raises(Refused, match="upgrade that worker"):
        cluster.update(job, time_limit=20)

    machine = cluster.machines["old"]
    probed = machine.probe()
    upgraded = probed.node.model_copy(update={"features": ("change-time-limit",)})
    machine.probe = lambda: probed.model_copy(update={"node": upgraded})
    cluster.restart("worker:old")
    cluster.settle()
    with pytest.raises(Refused, match="started before its worker was upgraded"):
        cluster.update(job, time_limit=20)
    cluster.update(cluster.submit(time_limit=10, require="site=x"), time_limit=20)


class Curfew(Plugin):
    def extend(self, extension):
        if any(one.ends_at > self.cluster.now + 60 for one in extension.jobs):
            return Rejection("no job may be extended by over a minute")
        return None


def test_a_plugin_can_refuse_an_extension_but_is_not_asked_about_a_shorter_limit():
    cluster = MemoryCluster(policy=Policy(plugins={f"{__name__}:Curfew": {}}))
    cluster.add_node("n1")
    job = cluster.submit(time_limit=200)
    cluster.update(job, time_limit=100)
    with pytest.raises(Refused, match="by over a minute; ask for less time, or ask an operator"):
        cluster.update(job, time_limit=150)
