"""Huey on SQLite with synced commits. It is a durable queue that takes one call for each job, and does no placement."""

import subprocess
import sys
from importlib import import_module

from benchmarks.children import child
from benchmarks.measuring import TIMEOUT, BenchmarkFailed, wait_until

MODULE = "benchmarks.peers.huey_sqlite"
POLL_SECONDS = "0.002"

queue = import_module("huey").SqliteHuey(filename="queue.db", fsync=True, timeout=TIMEOUT)


def run_true() -> bool:
    return subprocess.call("/bin/true") == 0


job = queue.task()(run_true)


def run(count: int) -> None:
    results = [job() for _ in range(count)]
    wait_until(lambda: queue.result_count() >= count, "Huey's jobs", interval=0.0005 if count == 1 else 0.01)
    if not results[-1].get():
        raise BenchmarkFailed("a job failed")
    queue.storage.flush_results()


if __name__ == "__main__":
    # Only here, because Huey's consumer imports this module too, and it has no pipe to the benchmark.
    from benchmarks.peers.serving import SLOTS, serve

    consumer = [sys.executable, "-m", "huey.bin.huey_consumer", f"{MODULE}.queue", f"--workers={SLOTS}"]
    with child([*consumer, "--delay", POLL_SECONDS, "--max-delay", POLL_SECONDS, "--no-periodic", "--quiet"]):
        # Huey names a task after its module, so the name must be the one that the consumer imports.
        serve(import_module(MODULE).run)
