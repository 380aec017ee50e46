"""Dask distributed, tuned for speed: a worker process per core, no profiler, and no limit on queueing ahead."""

import math
import os
import subprocess
from importlib import import_module

from benchmarks.peers.serving import SLOTS, serve

if __name__ == "__main__":
    dask, distributed = import_module("dask"), import_module("distributed")
    dask.config.set({"distributed.worker.profile.enabled": False, "distributed.scheduler.worker-saturation": math.inf})
    workers = math.gcd(SLOTS, len(os.sched_getaffinity(0)))
    cluster = distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=SLOTS // workers,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        local_directory=os.getcwd(),
    )
    with cluster, distributed.Client(cluster) as client:
        serve(lambda count: client.gather(client.map(subprocess.check_call, ["/bin/true"] * count, pure=False)))
