"""A local cluster whose nodes are stand-ins."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from benchmarks.children import CHECKOUT, child
from benchmarks.cluster import TRUE, Cluster, local_cluster
from benchmarks.measuring import BenchmarkFailed, wait_until


@contextmanager
def stand_in_cluster(count: int, cpus: int, takes_jobs: bool) -> Iterator[tuple[Cluster, psutil.Process]]:
    """Yields the cluster and the stand-ins' process, once the scheduler knows every node."""
    # A local cluster always has a real worker. This one is too small for any job.
    with local_cluster(cpus=0.5) as cluster:
        client = cluster.client
        command = [sys.executable, "-m", "benchmarks.stand_in", json.dumps([count, cpus, takes_jobs])]
        bus = {"REFAB_NATS_URL": cluster.bus.nats_url, "REFAB_NATS_CREDENTIALS": str(cluster.bus.nats_credentials)}
        with child(command, cwd=CHECKOUT, env=os.environ | bus) as process:
            # A job that fits nowhere is explained by the scheduler, which counts the nodes that it has ruled out.
            probe = client.submit(TRUE, cpus=cpus + 1).id
            wait_until(lambda: sum(client.why(probe).nodes.values()) > count, f"{count} stand-ins to join", 0.25)
            client.cancel(probe)
            yield cluster, psutil.Process(process.pid)
            if process.poll() is not None:
                raise BenchmarkFailed(f"the stand-ins exited with {process.returncode}")
