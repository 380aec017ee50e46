"""Operators' taints and labels, as the inventory keeps them."""

import pytest

from refab_common.contracts import events
from refab_common.errors import BadInput, NotFound, Refused
from refab_inventory.domain.core import WorkerHeard, WorkerSilent


def taints(cluster):
    (view,), announced = cluster.nodes(), cluster.published(events.NodeChanged)[-1].node
    assert (view.taints, view.labels) == (announced.taints, announced.labels)
    return {str(taint): taint.since for taint in view.taints}


def test_an_operator_wins_over_every_later_worker(cluster):
    reported = {"labels": {"zone": "a", "rack": "1"}, "traits": ["avx512"], "taints": ["old", "gpu=t4"]}
    cluster.add_node("n1", **reported)
    cluster.advance(5)
    view = cluster.change_node("n1", taint=["gpu=a10:no-execute"], untaint=["old"], labels={"zone": "b", "rack": None})
    assert cluster.nodes() == (view,)

    cluster.advance(5)
    cluster.restart("inventory")
    cluster.add_node("n1", **reported)
    assert (taints(cluster), cluster.nodes()[0].labels) == ({"gpu=a10:no-execute": 5}, {"avx512": "", "zone": "b"})


def test_removing_an_operators_own_does_not_hide_what_the_worker_reports_later(cluster):
    cluster.add_node("n1")
    cluster.change_node("n1", taint=["spot"], labels={"zone": "b"})
    assert cluster.change_node("n1", untaint=["spot"], labels={"zone": None}).labels == taints(cluster) == {}

    cluster.add_node("n1", taints=["spot"], labels={"zone": "a"})
    assert (taints(cluster), cluster.nodes()[0].labels) == ({"spot:no-schedule": 0}, {"zone": "a"})


def test_a_taint_keeps_its_time_until_it_changes(cluster):
    cluster.add_node("n1", taints=["spot"])
    cluster.advance(1)
    cluster.change_node("n1", taint=[{"key": "draining", "effect": "no-execute", "after": 60, "since": 99}])
    cluster.advance(1)
    cluster.restart("worker:n1")
    cluster.change_node("n1", taint=["spot", {"key": "draining", "effect": "no-execute", "after": 60}])
    assert taints(cluster) == {"draining:no-execute": 1, "spot:no-schedule": 0}

    cluster.change_node("n1", taint=["draining:no-execute"])
    assert taints(cluster) == {"draining:no-execute": 2, "spot:no-schedule": 0}


def test_a_silent_node_is_tainted_until_it_reports(cluster):
    cluster.add_node("n1")
    cluster.advance(7)
    cluster.tell("inventory", WorkerSilent(node="n1"))
    cluster.advance(1)
    cluster.change_node("n1", taint=["cordoned"])
    assert taints(cluster) == {"cordoned:no-schedule": 8, "unreachable:no-execute": 7}

    cluster.tell("inventory", WorkerHeard(node="n1"))
    cluster.settle()
    assert taints(cluster) == {"cordoned:no-schedule": 8}
    assert cluster.change_node("n1", untaint=["cordoned", "draining"]).taints == ()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"node": "n2"}, NotFound, "there is no node n2"),
        ({"untaint": ["spot", "sopt"]}, NotFound, "n1 has no taint sopt; its taints are: spot"),
        ({"untaint": ["cordoned", "draining"]}, NotFound, "n1 has no taint cordoned"),
        ({"taint": ["unreachable"]}, Refused, "Refab's own"),
        ({"taint": ["spot=1"], "untaint": ["spot"]}, BadInput, "named twice"),
        ({"taint": ["new"], "labels": {"zone": None}}, NotFound, "n1 has no label zone"),
        ({"labels": {"my zone": "a"}}, BadInput, "no selector could ask"),
        ({"labels": {"!zone": ""}}, BadInput, "no selector could ask"),
        ({"labels": {"zone": "a,b"}}, BadInput, "no selector could ask"),
        ({"labels": {f"k{at}": "" for at in range(300)}}, Refused, "256 labels and taints"),
    ],
)
def test_a_bad_change_is_refused_whole(cluster, change, error, message):
    cluster.add_node("n1", taints=["spot"])
    before = cluster.parts["inventory"].core.snapshot()
    with pytest.raises(error, match=message):
        cluster.change_node(**{"node": "n1"} | change)
    assert cluster.parts["inventory"].core.snapshot() == before
