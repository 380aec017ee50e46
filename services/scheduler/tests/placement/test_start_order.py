"""The list behind `refab queue`."""

import random

from refab_common.contracts.requests.queue import ListQueue
from support.fixtures import cluster_with


def listed(cluster, **query):
    return cluster.parts["scheduler"].core.start_order(cluster.views).page(ListQueue(**query))


def test_it_has_running_then_waiting_then_deferred_then_held_jobs_with_arrays_folded(cluster):
    cluster.add_node("n1", cpus=2)
    cluster.finish(cluster.submit())
    cluster.advance(5)
    held = cluster.submit(hold=True)
    later = cluster.submit(begin=cluster.now + 3600)
    child = cluster.submit(after=later)
    too_large = cluster.submit(cpus=9, priority=9)
    array = cluster.submit(array="1-1000000%10", time_limit=60, rerun=False)
    urgent = cluster.submit(cpus=2, priority=1, owner="bo")

    entries = listed(cluster).entries

    assert [(one.id, one.indexes, one.jobs, one.state, one.reason and one.reason.code) for one in entries] == [
        (array, "1-2", 2, "running", None),
        (urgent, None, 1, "pending", "cpus-busy"),
        (array, "3-10", 8, "pending", "cpus-busy"),
        (too_large, None, 1, "pending", "too-large"),
        (array, "11-1000000", 999_990, "pending", "array-throttle"),
        (later, None, 1, "pending", "begin-time"),
        (child, None, 1, "pending", "dependency"),
        (held, None, 1, "held", "held-by-user"),
    ]
    assert (entries[0].nodes, entries[1].expected_start) == (("n1",), entries[0].started_at + 60)
    assert [one.id for one in listed(cluster, user="bo").entries] == [urgent]
    page = listed(cluster, after=2, limit=3)
    assert (page.entries, page.next) == (entries[2:5], 5)


def test_waiting_jobs_then_start_in_the_listed_order():
    cluster = cluster_with()
    cluster.add_node("n1", cpus=1)
    blocker = cluster.submit(rerun=False)
    chance = random.Random(1)
    for _ in range(30):
        cluster.submit(priority=chance.randrange(3), time_limit=chance.choice([60, 600]), rerun=False)
        cluster.advance(1)
    expected = [one.id for one in listed(cluster).entries]

    started = []
    while running := cluster.running():
        started += running
        cluster.finish(*running)
        cluster.advance(0.5)

    assert started == expected != sorted(expected, key=int)
    assert expected[0] == blocker
