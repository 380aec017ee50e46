"""A batch script fails where Slurm would fail it, although any other job is held there."""

import pytest

SCRIPT = {"tasks": {"count": 1}}


@pytest.fixture
def cluster(cluster):
    for name in ("n1", "n2"):
        cluster.add_node(name, cpus=1)
    return cluster


@pytest.mark.parametrize(("outcome", "rerun"), [("interrupted", False), ("missing-folder", True)])
def test_it_fails_and_can_be_rescued(cluster, outcome, rerun):
    script, other = cluster.submit(rerun=rerun, **SCRIPT), cluster.submit(rerun=rerun)

    for job in (script, other):
        cluster.finish(job, None, outcome)

    assert (cluster.job(script).state, cluster.job(script).reason.code) == ("failed", outcome)
    assert f"`refab rescue {script}`" in cluster.why(script).advice
    assert cluster.job(other).state == "held"


def test_it_runs_again_without_no_requeue(cluster):
    job = cluster.submit(**SCRIPT)
    cluster.finish(job, None, "interrupted")
    assert cluster.running() == [job]


def test_it_fails_on_all_of_its_nodes(cluster):
    job = cluster.submit(gang=2, tasks={"count": 2, "nodes": 2, "most_nodes": 2}, rerun=False)
    cluster.finish(f"{job}.1", None, "interrupted")
    assert (cluster.job(job).state, cluster.job(job).reason.code, cluster.running()) == ("failed", "interrupted", [])
