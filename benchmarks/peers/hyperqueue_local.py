"""HyperQueue from its Python package, which has the real server and worker but cannot turn the journal on."""

import multiprocessing
import os
import signal
import subprocess
from contextlib import suppress
from importlib import import_module
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

from benchmarks.measuring import TIMEOUT, wait_until
from benchmarks.peers.serving import SLOTS, serve


class Unfinished(Exception):
    pass


def host_cluster(ready: Event) -> None:
    del os.environ["LD_PRELOAD"]  # Jobs must not pay for loading it.
    module = import_module("hyperqueue.cluster")
    with module.LocalCluster(os.getcwd(), module.WorkerConfig(cores=SLOTS)):
        ready.set()
        signal.pause()


def run(count: int) -> None:
    job = hyperqueue.Job(default_workdir=os.getcwd())
    for _ in range(count):
        job.program(["/bin/true"], stdout=None, stderr=None)
    number = client.submit(job).id

    def give_up_if_unfinished(jobs: dict[int, Any]) -> None:
        if not jobs[number]["completed"]:
            raise Unfinished

    def has_succeeded() -> bool:
        # Its own wait looks only once a second, which would understate it.
        with suppress(Unfinished):
            if client.connection.wait_for_jobs([number], give_up_if_unfinished):
                raise RuntimeError("a job failed")
            return True
        return False

    wait_until(has_succeeded, "the jobs", interval=0.005)


if __name__ == "__main__":
    library = Path("loopback.so").absolute()
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("loopback.c")], check=True)
    context = multiprocessing.get_context("spawn")
    ready = context.Event()
    os.environ["LD_PRELOAD"] = str(library)
    context.Process(target=host_cluster, args=[ready], daemon=True).start()
    ready.wait(TIMEOUT)
    hyperqueue = import_module("hyperqueue")
    client = hyperqueue.Client(os.getcwd())
    serve(run)
