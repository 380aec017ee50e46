"""With many distinct shapes waiting, the scheduler decides as it does with few, and does no more work for each job."""

import random
from collections import Counter
from contextlib import suppress

import pytest

from refab_common.contracts.events import PluginRaised
from refab_common.contracts.policy import Policy
from refab_common.errors import Refused
from refab_common.units import GIB, MIB
from refab_scheduler.domain.placement import retries, scheduling_pass
from refab_scheduler.domain.queries.explain import NOT_DUE
from refab_scheduler.domain.queues import order
from refab_simulator.cluster import MemoryCluster
from support.counting import calls_made_by
from support.fixtures import fpga

POLICIES = [{}, {"plugins": {"preemption": {"after": 1}}}, {"extends": "easy"}, {"extends": "fifo"}]
QUOTAS = [{"max_jobs": 1}, {"max_jobs": 3}, {"max_cpus": 4}, {"max_memory_bytes": 5 * GIB, "max_gpus": 1}, {}]


def random_run(seed, after_action=lambda cluster: None):
    """All the events of a small cluster that gets more jobs than it can run, nearly each of a shape of its own."""
    chance = random.Random(seed)
    pick = chance.choice
    cluster = MemoryCluster(checked=False, policy=Policy.model_validate(POLICIES[seed % len(POLICIES)]))
    cluster.add_image("a", {"A": 2})
    cluster.add_image("b", {"B": 1})
    cluster.add_node("n1", cpus=4, memory="8G", gpus=2, labels={"zone": "a"})
    cluster.add_node("n2", cpus=3, memory="4G", devices=[fpga(load_time=0.5)])
    for name in ("lab", "class"):
        cluster.set_namespace(name, **pick(QUOTAS))
    kinds = [{}, {}, {}, {"gpus": 0.5}, {"gang": 2}, {"array": "1-6"}, {"require": "zone=a"}, {"disk_bytes": 60 * GIB}]
    kinds += [{"functions": {"A": 1}}, {"functions": {"B": 1}}]
    jobs = []
    for step in range(150):
        with suppress(Refused):
            options = {
                "cpus": pick([1, 1, 1.25, 1.5, 3]),
                "memory_bytes": chance.randrange(512, 3000) * MIB,
                "time_limit": pick([None, 5, 30]),
                "priority": pick([0, 0, 0, 1]),
                "owner": pick(["ann", "bob"]),
                "namespace": pick(["lab", "lab", "class", "default"]),
            }
            jobs.append(cluster.submit(pick([0.01, 1, 4]), **options, **pick(kinds)))
            if step % 7 == 6:
                cluster.change(pick(["cancel", "hold", "release"]), pick(jobs))
        if step % 50 == 49:
            cluster.set_namespace("lab", **pick(QUOTAS))
        cluster.advance(pick([0, 0, 0.1, 1]))
        after_action(cluster)
    cluster.advance(30)
    return [(sent.at, sent.event) for sent in cluster.events]


@pytest.mark.parametrize("seed", [104, 115, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in range(16))])
def test_the_search_by_groups_publishes_the_same_events_as_looking_at_every_queue(monkeypatch, seed):
    monkeypatch.setattr(scheduling_pass, "FEW_BLOCKED", 10**9)
    plain = random_run(seed)
    monkeypatch.setattr(scheduling_pass, "FEW_BLOCKED", 0)
    assert random_run(seed) == plain


@pytest.mark.parametrize("seed", [0, 2])
def test_the_lists_of_blocked_queues_agree_with_a_scan(seed):
    def check(cluster):
        core = cluster.parts["scheduler"].core
        index = core._order.index
        queues = sorted((one for one in core.queues.by_id.values() if one.unplaced), key=lambda one: one.blocked_rank)
        competing = [one for one in queues if one.obstacle.suitable is not None or one.obstacle.watches]
        assert index.all == queues
        assert index.not_due == [one for one in queues if float("inf") in one.blocked_rank]
        assert index.crowded == [one for one in queues if one.obstacle.suitable is not None]
        assert index.competing == competing
        assert index.competing_in["lab"] == [one for one in competing if one.shape.namespace == "lab"]
        assert sum(map(len, index.groups.values())) == len(queues)
        for group in index.groups.values():
            assert group == [one for one in queues if one in group]
            assert group.smallest.cpus == min(one.shape.cpus for one in group)
            assert group.smallest.memory_bytes == min(one.shape.memory_bytes for one in group)

    random_run(seed, check)


@pytest.fixture
def low_limits(monkeypatch):
    """Makes 70 blocked queues a large backlog, so that the tests need not submit thousands of jobs."""
    monkeypatch.setattr(order, "LARGE_BACKLOG", 70)
    monkeypatch.setattr(retries, "LARGE_BACKLOG", 70)


def own_memory(number):
    return {"memory_bytes": 100 * MIB + 4096 * number}


def backlog(size, quota, options):
    cluster = MemoryCluster(checked=False)
    cluster.add_node("n1", cpus=4, memory="16G")
    cluster.set_namespace("lab", **quota)
    for number in range(size):
        cluster.submit(namespace="lab", **options(number))
    return cluster


BACKLOGS = {
    "memory": ({}, own_memory),
    "memory under a quota of jobs": ({"max_jobs": 1}, own_memory),
    "memory under a quota of memory": ({"max_memory_bytes": 350 * MIB}, own_memory),
    "cpus under a quota of cpus": ({"max_cpus": 3}, lambda number: {"cpus": 1 + number % 997 / 1000}),
    "behind a reservation": ({}, lambda number: {"memory_bytes": 4 * GIB + number * 37 % 100 * 40 * MIB + number}),
    "time limit": ({}, lambda number: {"time_limit": 5000 - number}),
    "priority": ({}, lambda number: {"priority": -number}),
    "user": ({"max_jobs": 1}, lambda number: {"owner": f"user{number}"}),
    "selector": ({}, lambda number: {"require": f"rack!={number}"}),
    "throttled arrays": ({}, lambda number: own_memory(number) | {"array": "1-3%1"}),
}


@pytest.mark.parametrize("name", BACKLOGS)
@pytest.mark.usefixtures("low_limits")
def test_five_times_the_shapes_make_little_more_work_for_a_job(name):
    quota, options = BACKLOGS[name]

    def calls(size):
        cluster = backlog(size, quota, options)

        def replace_jobs():
            for number in range(size, size + 10):
                cluster.submit(namespace="lab", **options(number))
                cluster.finish(cluster.running()[0])

        return calls_made_by(replace_jobs)

    assert calls(500) < 1.5 * calls(100)


@pytest.mark.parametrize(
    ("quota", "options"), [({"max_jobs": 0}, {}), ({}, {"hold": True}), ({}, {"cpus": 64})], ids=str
)
def test_shapes_that_cannot_start_make_no_work_for_the_jobs_of_others(quota, options):
    def calls(size):
        cluster = backlog(size, quota, lambda number: own_memory(number) | options)
        cluster.set_namespace("other", max_jobs=2)
        return calls_made_by(lambda: (cluster.finish(cluster.submit(namespace="other")), cluster.advance(0.5)))

    assert calls(500) < 1.2 * calls(100)


@pytest.mark.usefixtures("low_limits")
def test_a_large_backlog_is_ranked_at_a_bounded_rate():
    def calls(size):
        cluster = backlog(size, {"max_jobs": 1}, own_memory)

        def finish_jobs():
            for _ in range(24):
                cluster.advance(1)
                cluster.finish(cluster.running()[0])

        return calls_made_by(finish_jobs)

    assert calls(500) < 1.5 * calls(100)


@pytest.mark.usefixtures("low_limits")
def test_a_job_beyond_the_search_depth_still_starts_in_a_gap_that_only_it_fits():
    cluster = MemoryCluster(checked=False)
    cluster.add_node("n1", cpus=2)
    long, short = cluster.submit(time_limit=1000), cluster.submit(time_limit=999)
    large = cluster.submit(cpus=2)
    for number in range(200):  # Each of these would delay the large job.
        cluster.submit(time_limit=2000 + number)
    cluster.advance(1)
    brief = cluster.submit(time_limit=10)
    cluster.finish(short)
    assert cluster.running() == [long]
    assert cluster.why("150").ahead == large
    cluster.advance(2)
    assert cluster.running() == [long, brief]


def test_ranking_a_job_that_is_not_due_does_not_look_at_every_waiting_user():
    class Owners(Counter):
        def keys(self):
            return self

        def __iter__(self):
            raise AssertionError("it went through all the users")

    cluster = MemoryCluster(checked=False)
    cluster.add_node("n1", cpus=1)
    cluster.submit(1000)
    cluster.advance(1001)  # After a run of this length, new jobs are not due for a while.
    cluster.submit()
    cluster.parts["scheduler"].core.queues.waiting_owners = Owners()
    job = cluster.submit(owner="bob")
    assert cluster.why(job).advice == NOT_DUE
    assert not cluster.published(PluginRaised)
