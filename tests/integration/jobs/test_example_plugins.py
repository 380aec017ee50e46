"""The example plugins, installed as their users would install them, and found by entry point."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from refab_common.errors import Refused
from support.cluster import LocalCluster
from support.fixtures import cluster_with, starts

pytestmark = pytest.mark.heavy

HOUR = 3600


@pytest.fixture(scope="module")
def site(tmp_path_factory, request):
    target = tmp_path_factory.mktemp("site")
    packages = sorted((request.config.rootpath / "examples/plugins").iterdir())
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], check=True)
    return target


@pytest.fixture(autouse=True)
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


@pytest.mark.parametrize(("opens", "closes", "start"), [(8, 18, 18), (22, 10, 10), (10, 18, 9)])
def test_office_hours_keep_a_job_off_a_desktop_until_closing_time(opens, closes, start):
    cluster = cluster_with(plugins={"office-hours": {"opens": opens, "closes": closes}})
    cluster.add_node("desk", traits=["desktop"])
    cluster.advance(9 * HOUR)
    job = cluster.submit()
    assert start == 9 or cluster.why(job).message.endswith(f"in use until {closes}:00 UTC")
    cluster.advance(24 * HOUR)
    assert starts(cluster) == {job: start * HOUR}


def test_warm_cache_remembers_each_users_node_over_a_restart():
    cluster = cluster_with(plugins={"warm-cache": {}})
    for name in "abc":
        cluster.add_node(name)
    cluster.finish(cluster.submit(owner="ann", require="node=c"))
    cluster.finish(cluster.submit(owner="bob", require="node=b"))
    cluster.restart("scheduler")
    assert [cluster.node_of(cluster.submit(owner=owner)) for owner in ("ann", "bob")] == ["c", "b"]


def test_the_power_budget_is_kept_by_every_rack():
    cluster = cluster_with(plugins={"power-budget": {"rack": 1000}})
    for number in range(32):
        cluster.add_node(f"n{number}", gpus=4, labels={"rack": str(number % 2)})
    with pytest.raises(Refused, match="would draw 1210 W"):
        cluster.submit(gpus=3)
    array = cluster.submit(gpus=1, array="1-100")
    cluster.restart("scheduler")
    assert cluster.why(f"{array}.5").message == "it draws 410 W, and no rack has over 180 W left"
    cluster.change("cancel", f"{array}.1")
    cluster.advance(1)
    assert Counter(int(cluster.node_of(job)[1:]) % 2 for job in cluster.running()) == {0: 2, 1: 2}


def test_a_live_scheduler_loads_an_installed_plugin(tmp_path):
    config = "nodes: [{name: n1, cpus: 4}]\npolicy: {plugins: {power-budget: {rack: 25}}}"
    with LocalCluster(tmp_path, config) as local:
        running = local.await_state(local.client.submit("sleep 600", cpus=2).id, "running")
        waiting = local.client.submit("true").id
        assert local.json("why", waiting)["code"] == "power-budget"
        local.client.cancel(running.id)
        assert local.client.wait(waiting, timeout=60).jobs["succeeded"] == 1
