"""Jobs that need something of their worker which a worker of an earlier release lacks."""

import pytest

from refab_common.contracts.jobs.worker_features import WORKER_FEATURES, WorkerFeature, check_feature
from refab_common.contracts.resources import Node
from refab_common.errors import Refused


@pytest.fixture(autouse=True)
def feature(monkeypatch):
    monkeypatch.setitem(WORKER_FEATURES, "example", WorkerFeature("run examples", lambda spec: spec.name == "example"))


def test_only_the_job_that_needs_a_feature_waits_for_a_newer_worker(cluster):
    cluster.add_node("old", features=())
    needy, plain = cluster.submit(name="example"), cluster.submit()
    reason = cluster.job(needy).reason
    assert (cluster.job(plain).state, reason.code) == ("running", "worker-too-old")
    assert "cannot run examples" in reason.message

    cluster.add_node("new")
    assert cluster.job(needy).attempts[0].node == "new"


def test_a_command_is_refused_only_for_a_worker_that_lacks_the_feature():
    old = Node(name="n1", worker="a", cpus=1, memory_bytes=1)
    check_feature(old.model_copy(update={"features": ("example",)}), "example")
    with pytest.raises(Refused, match=r"n1 .* cannot run examples; upgrade"):
        check_feature(old, "example")
