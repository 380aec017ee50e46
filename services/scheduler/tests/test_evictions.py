"""Preemption, taints, drains and the descheduler."""

import pytest

from refab_common.contracts import events
from refab_common.contracts.matching import Taint
from refab_inventory.domain.core import WorkerSilent
from support.fixtures import cluster_with, fpga, starts


def evicted(cluster):
    return [event.job for event in cluster.published(events.JobEvictionRequested)]


def test_a_higher_priority_preempts_as_few_and_as_young_jobs_as_it_can(cluster):
    cluster.add_node("n1", cpus=4)
    old = cluster.submit(cpus=2)
    cluster.advance(100)
    cluster.submit(priority=1)
    young = cluster.submit()
    urgent = cluster.submit(cpus=2, priority=2)
    cluster.advance(9)
    assert not evicted(cluster)
    cluster.advance(1)

    assert (evicted(cluster), young in cluster.running(), starts(cluster)[urgent]) == ([old], True, 110)
    assert cluster.published(events.JobsRecallRequested)[0].grace == 30
    (attempt,) = cluster.job(old).attempts
    assert (attempt.outcome, attempt.reason.code) == ("evicted", "preempted")
    cluster.finish(urgent)
    cluster.finish(old)
    assert cluster.job(old).state == "succeeded"


@pytest.mark.parametrize(
    ("running", "waiting"),
    [({"rerun": False}, {}), ({"priority": 1}, {}), ({}, {"cpus": 3}), ({}, {"require": "gpu"}), ({}, {"gang": 2})],
)
def test_nothing_is_preempted_in_vain_or_against_the_rules(cluster, running, waiting):
    cluster.add_node("n1", cpus=2)
    cluster.submit(priority=5)
    cluster.submit(**running)
    cluster.submit(priority=1, **waiting)
    cluster.advance(1000)
    assert (evicted(cluster), cluster.running()) == ([], ["1", "2"])


@pytest.mark.parametrize("restart", [False, True])
def test_nobody_else_takes_the_room_while_a_victim_uses_its_grace(restart):
    cluster = cluster_with(plugins={"preemption": {"after": 0}}, disable=["backfill"])
    cluster.add_node("n1", cpus=3)
    victim = cluster.submit(cpus=2)
    cluster.parts["worker:n1"].paused = True
    urgent, small = cluster.submit(cpus=3, priority=1), cluster.submit()
    if restart:
        cluster.restart("scheduler")
    cluster.advance(20)
    assert [cluster.why(job).code for job in (victim, urgent, small)] == ["preempted", "evicting", "making-way"]
    cluster.parts["worker:n1"].paused = False
    cluster.settle()
    assert (evicted(cluster), cluster.running()) == ([victim], [urgent])


def test_a_gang_preempts_on_several_nodes_and_is_preempted_whole(cluster):
    cluster.add_node("n1", cpus=1)
    cluster.add_node("n2", cpus=1)
    cluster.submit(array="1-2")
    gang = cluster.submit(gang=2, priority=1)
    cluster.advance(10)
    assert sorted(cluster.running()) == [f"{gang}.0", f"{gang}.1"]
    urgent = cluster.submit(priority=2)
    cluster.advance(10)
    assert (cluster.job(gang).counts["pending"], urgent in cluster.running()) == (2, True)


def test_nothing_is_preempted_on_a_node_that_is_reserved_for_another(cluster):
    cluster.add_node("n1", cpus=4)
    cluster.submit(cpus=2, rerun=False, time_limit=3600)
    cluster.submit(cpus=2, time_limit=600)
    cluster.submit(cpus=4, priority=9)
    cluster.submit(cpus=2, priority=5)
    cluster.advance(500)
    assert not evicted(cluster)


def test_a_victim_does_not_move_to_the_other_node_that_a_gang_needs():
    cluster = cluster_with(disable=["backfill"])
    cluster.add_node("n1", cpus=4)
    cluster.add_node("n2", cpus=4)
    victim, gang = cluster.submit(cpus=4), cluster.submit(gang=2, cpus=4, priority=1)
    cluster.advance(100)
    assert (evicted(cluster), cluster.job(gang).state) == ([victim], "running")


@pytest.mark.parametrize("blocker", [{"cpus": 2}, {"functions": {"B": 1}}])
def test_a_job_that_needs_a_load_preempts_for_its_region_and_its_cpus(cluster, blocker):
    cluster.add_image("a", {"A": 1})
    cluster.add_image("b", {"B": 1})
    cluster.add_node("n1", cpus=2, devices=[fpga(loaded="b", load_time=1)])
    victim, job = cluster.submit(**blocker), cluster.submit(functions={"A": 1}, priority=1)
    cluster.advance(200)
    assert (evicted(cluster), cluster.running()) == ([victim], [job])


def test_a_job_preempts_on_a_node_that_is_at_its_cap(cluster):
    cluster.add_node("n1", labels={"max-jobs": "1"})
    victim, job = cluster.submit(), cluster.submit(priority=1)
    assert cluster.why(job).expected_start == 40
    cluster.advance(10)
    assert (evicted(cluster), cluster.running()) == ([victim], [job])


def test_preemption_stops_at_the_quota(cluster):
    cluster.add_node("n1", cpus=4)
    cluster.set_namespace("small", max_jobs=1)
    cluster.submit(array="1-4")
    cluster.submit(array="1-4", priority=1, namespace="small")
    cluster.advance(100)
    assert len(evicted(cluster)) == 1


def test_a_taint_keeps_off_all_but_jobs_that_tolerate_it(cluster):
    cluster.add_node("n1", taints=["gpu=old"])
    tolerations = [(), "gpu=new", "gpu:1h", "gpu=old", "gpu"]
    jobs = [cluster.submit(tolerate=one) for one in tolerations]
    assert cluster.running() == jobs[3:]
    assert cluster.why(jobs[0]).change == f"refab update {jobs[0]} --tolerate gpu"


def test_a_soft_taint_is_only_a_last_resort(cluster):
    cluster.add_node("n1", taints=["slow:prefer-no-schedule"])
    cluster.add_node("n2", cpus=1)
    assert [cluster.node_of(cluster.submit()) for _ in range(2)] == ["n2", "n1"]


@pytest.mark.parametrize("restart", [False, True])
def test_jobs_are_evicted_as_their_tolerations_end(cluster, restart):
    cluster.add_node("n1")
    jobs = [cluster.submit(tolerate=one) for one in ((), "hot:5m", "hot")]
    precious = cluster.submit(rerun=False)
    cluster.add_node("n2")
    cluster.advance(50)
    cluster.change_node("n1", taint=["hot:no-execute"])
    cluster.advance(100)
    if restart:
        cluster.restart("scheduler")
    cluster.advance(10_000)

    assert [(cluster.node_of(job), starts(cluster)[job]) for job in jobs] == [("n2", 50), ("n2", 350), ("n1", 0)]
    assert cluster.why(precious).message == "n1 has the taint hot:no-execute, and it may not be rerun unasked"


def test_a_taint_that_is_lifted_in_time_evicts_nothing(cluster):
    cluster.add_node("n1")
    job = cluster.submit()
    cluster.change_node("n1", taint=[Taint(key="draining", effect="no-execute", after=60)])
    cluster.advance(59)
    cluster.change_node("n1", untaint=["draining"])
    cluster.advance(1000)
    assert (evicted(cluster), cluster.running()) == ([], [job])


def test_a_cordon_stops_an_array_of_short_jobs_at_once(cluster):
    cluster.add_node("n1", cpus=2)
    array = cluster.submit(array="1-2000", runtime=0.001)
    cluster.advance(0.1005)
    cluster.change_node("n1", taint=["cordoned"])
    cluster.advance(10)
    assert max(starts(cluster).values()) < 0.1005
    assert cluster.why(array).advice == "it can start after an operator has run `refab nodes uncordon n1`"
    cluster.change_node("n1", untaint=["cordoned"])
    assert len(cluster.running()) == 2


def test_each_job_bears_a_silent_node_for_its_own_time(cluster):
    cluster.add_node("n1")
    jobs = [cluster.submit(tolerate=one) for one in ("unreachable:5s", (), "unreachable:10m", "unreachable")]
    cluster.add_node("n2")
    cluster.parts["worker:n1"].paused = True
    cluster.tell("inventory", WorkerSilent(node="n1"))
    cluster.advance(10_000)
    assert [starts(cluster)[job] for job in jobs] == [5, 60, 600, 0]


def scattered(cluster, **spec):
    cluster.add_node("n1", cpus=2)
    cluster.add_node("n2", cpus=2)
    cluster.submit(array="1-2", spread=True, **spec)
    wide = cluster.submit(cpus=2)
    cluster.advance(100)
    return wide


def test_the_descheduler_moves_a_job_to_free_a_node():
    cluster = cluster_with(plugins={"descheduler": {}})
    wide = scattered(cluster)
    assert (len(evicted(cluster)), len(cluster.running()), starts(cluster)[wide]) == (1, 3, 60)


@pytest.mark.parametrize(
    ("plugins", "spec"), [({}, {}), ({"descheduler": {}}, {"rerun": False}), ({"descheduler": {}}, {"cpus": 1.5})]
)
def test_it_is_off_by_default_and_moves_only_what_may_restart_and_fits_elsewhere(plugins, spec):
    cluster = cluster_with(plugins=plugins)
    wide = scattered(cluster, **spec)
    assert (evicted(cluster), cluster.job(wide).state) == ([], "pending")


def test_the_descheduler_frees_a_region_for_a_load():
    cluster = cluster_with(plugins={"descheduler": {"after": 1}})
    cluster.add_image("a", {"A": 2})
    cluster.add_image("b", {"B": 1})
    cluster.add_node("n1", devices=[fpga(regions=2, loaded="a", load_time=1)])
    array = cluster.submit(array="1-4", functions={"A": 1})
    for region in (0, 1):
        cluster.finish(next(run.job for run in cluster.executions if run.allocation.instances[0].region == region))
    job = cluster.submit(functions={"B": 1})
    cluster.advance(100)
    assert (len(evicted(cluster)), job in cluster.running(), cluster.job(array).counts["running"]) == (1, True, 2)
