"""Which node a job gets."""

import random
from collections import Counter

import pytest

from refab_simulator.machine import Behaviour
from support.fixtures import cluster_with, fpga, starts


def counts(cluster):
    return dict(Counter(map(cluster.node_of, cluster.running())))


def three_nodes(cluster, **options):
    for name in "abc":
        cluster.add_node(name, **options)
    return cluster


@pytest.mark.parametrize(
    ("spec", "node"),
    [
        ({"require": "zone=b,c"}, "b"),
        ({"require": ["zone!=a", "!avx512"]}, "c"),
        ({"require": "glibc>=2.28"}, "c"),
        ({"require": "node=c"}, "c"),
        ({"prefer": "avx512"}, "b"),
        ({"prefer": ["zone=a,c", "glibc>2.9", "fast"]}, "c"),
        ({"prefer": "zone=moon"}, "a"),
        ({"prefer": "zone=b", "require": "zone=c"}, "c"),
    ],
)
def test_labels_and_traits_are_required_or_preferred(cluster, spec, node):
    cluster.add_node("a", labels={"zone": "a", "glibc": "2.9"})
    cluster.add_node("b", labels={"zone": "b"}, traits=["avx512"])
    cluster.add_node("c", labels={"zone": "c", "glibc": "2.36"})
    cluster.submit()
    assert cluster.node_of(cluster.submit(**spec)) == node


def test_a_new_label_starts_the_job_that_waited_for_it(cluster):
    cluster.add_node("a")
    job = cluster.submit(require="ssd")
    cluster.change_node("a", labels={"ssd": ""})
    assert cluster.running() == [job]


def test_a_function_is_loaded_on_the_node_that_a_job_names(cluster):
    cluster.add_image("a", {"A": 1})
    three_nodes(cluster, devices=[fpga()])
    job = cluster.submit(functions={"A": 1}, require="node=b")
    cluster.advance(1)
    assert cluster.node_of(job) == "b"


@pytest.mark.parametrize(
    ("plugins", "spread", "expected"),
    [
        ({}, False, {"a": 8, "b": 1}),
        ({}, True, dict.fromkeys("abc", 3)),
        ({"spread": {}}, False, dict.fromkeys("abc", 3)),
    ],
)
def test_jobs_are_packed_unless_they_or_the_policy_spread_them(plugins, spread, expected):
    cluster = three_nodes(cluster_with(plugins=plugins))
    cluster.submit(array="1-9", spread=spread)
    assert counts(cluster) == expected


def test_the_cap_on_a_node_counts_every_users_jobs_and_a_label_overrides_it():
    cluster = cluster_with(plugins={"node-cap": {"jobs": 2}})
    cluster.add_node("a")
    cluster.add_node("b", labels={"max-jobs": "3"})
    jobs = [cluster.submit(owner=f"user{at}", cpus=1 + at % 2, array="1-2") for at in range(3)]
    assert counts(cluster) == {"a": 2, "b": 3}
    assert cluster.why(f"{jobs[2]}.2").code == "node-cap"
    cluster.finish(f"{jobs[0]}.1")
    cluster.advance(0)
    assert counts(cluster) == {"a": 2, "b": 3}


def test_attachments_are_balanced_over_all_jobs_that_have_them(cluster):
    three_nodes(cluster)
    heavy = cluster.node_of(cluster.submit(attach={"volume": 4}, owner="ann"))
    cluster.restart("scheduler")
    cluster.submit(attach={"volume": 1}, array="1-8")
    assert counts(cluster) == dict.fromkeys("abc", 4) | {heavy: 1}


def test_a_whole_region_is_taken_where_its_image_is_loaded(cluster):
    image = cluster.add_image("a", {"A": 1})
    cluster.add_node("blank", devices=[fpga()])
    cluster.add_node("loaded", devices=[fpga(loaded="a")])
    assert (cluster.node_of(cluster.submit(image=image)), cluster.loads) == ("loaded", [])


@pytest.mark.parametrize(("usual", "beside"), [(0.5, 0.7), (0.3, 0.5)])
def test_a_share_of_a_gpu_leaves_gaps_that_the_usual_jobs_can_use(cluster, usual, beside):
    """0.3 and 0.5 are free. Taking 0.2 from the first spares a half, and from the second it spares two of 0.3."""
    cluster.add_node("a", gpus=2)
    holders = {share: cluster.submit(gpus=share) for share in (0.7, 0.5)}
    cluster.submit(gpus=usual, array="1-100", hold=True)
    cluster.restart("scheduler")
    job = cluster.submit(gpus=0.2)
    gpus = {run.job: run.allocation.gpus[0].gpu for run in cluster.executions}
    assert gpus[job] == gpus[holders[beside]]


def test_gpu_packing_beats_best_fit_on_a_mix_that_it_learns():
    def allocated(policy):
        cluster, chance = cluster_with(extends=policy), random.Random(0)
        cluster._checked = False
        for number in range(40):
            cluster.add_node(f"n{number}", cpus=chance.choice([16, 48]), gpus=4, memory="1T")
        for _ in range(400):
            cpus, gpus = chance.choice([(2, 0.45), (2, 0.3), (12, 1), (2, 1), (8, 0), (4, 0.7)])
            if (job := cluster.submit(cpus=cpus, gpus=gpus)) not in cluster.running():
                cluster.change("cancel", job)
        return sum(node.gpus.used for node in cluster.nodes())

    assert allocated("default") > allocated("best-fit")


def sicken(cluster, node):
    """Every job on the node fails at once, for as long as the set that is returned names it."""
    sick, machine = {node}, cluster.machines[node]
    usual = machine._world

    class World:
        def __getattr__(self, name):
            return getattr(usual, name)

        def behaviour(self, job):
            return Behaviour(0.01, 1) if sick else usual.behaviour(job)

    machine._world = World()
    return sick


@pytest.mark.parametrize(("policy", "fewest", "most"), [("default", 3, 20), ("fifo", 290, 300)])
def test_a_node_that_fails_everything_stops_eating_the_queue(policy, fewest, most):
    cluster = cluster_with(extends=policy)
    cluster.add_node("bad", cpus=2)
    cluster.add_node("good", cpus=2)
    sicken(cluster, "bad")
    array = cluster.submit(array="1-300", runtime=5)
    cluster.advance(1000)
    assert fewest <= cluster.job(array).counts["failed"] <= most
    assert not cluster.job(array).counts["pending"]


@pytest.mark.parametrize("runtime", [5, None])
def test_a_node_that_is_mended_gets_its_full_load_back(cluster, runtime):
    cluster.add_node("bad", cpus=4)
    cluster.add_node("good", cpus=1)
    sick = sicken(cluster, "bad")
    array = cluster.submit(array="1-300", runtime=runtime)
    cluster.advance(20)
    cluster.restart("scheduler")
    assert (counts(cluster), cluster.why(f"{array}.300").nodes["node-failing"]) == ({"good": 1}, 1)
    sick.clear()
    cluster.advance(41)
    assert counts(cluster) == {"good": 1, "bad": 4}


@pytest.mark.parametrize("nodes", [1, 3])
def test_jobs_that_fail_everywhere_pause_nothing(cluster, nodes):
    for number in range(nodes):
        cluster.add_node(f"n{number}", cpus=2)
    array = cluster.submit(array="1-60", runtime=0.01, exit_code=1)
    cluster.advance(1)
    assert cluster.job(array).counts["failed"] == 60
    cluster.submit(array=f"1-{2 * nodes}")
    assert len(cluster.running()) == 2 * nodes


@pytest.mark.parametrize("spec", [{"gang": 8}, {"functions": {"A": 1}}])
def test_failures_do_not_keep_a_job_from_a_node_that_it_cannot_do_without(cluster, spec):
    cluster.add_image("a", {"A": 1})
    cluster.add_node("a", cpus=4, devices=[fpga(loaded="a")])
    cluster.add_node("b", cpus=4)
    cluster.submit(array="1-3", require="node=a", runtime=0.1, exit_code=1)
    cluster.advance(1)
    job = cluster.submit(**spec)
    cluster.advance(2)
    assert (cluster.job(job).state, starts(cluster).get(job, 1)) == ("running", 1)


def test_a_retry_goes_to_another_node(cluster):
    three_nodes(cluster)
    job = cluster.submit(retries=1)
    cluster.finish(job, exit_code=1)
    assert [attempt.node for attempt in cluster.job(job).attempts] == ["a", "b"]
