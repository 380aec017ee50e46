"""How `refab up` runs its NATS server."""

import os

import psutil

from support.cluster import LocalCluster


def test_it_gets_half_of_the_cpus(tmp_path, monkeypatch):
    monkeypatch.delenv("GOMAXPROCS", raising=False)
    with LocalCluster(tmp_path / "home", "nodes: [{name: n1, cpus: 1}]") as cluster:
        threads = int(psutil.Process(cluster.pid("nats")).environ()["GOMAXPROCS"])
    assert threads == max(1, len(os.sched_getaffinity(0)) // 2)
