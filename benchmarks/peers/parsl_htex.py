"""Parsl's HighThroughputExecutor, tuned for speed: prefetching on; encryption and the main log off."""

import time
from collections.abc import Callable
from importlib import import_module

from benchmarks.measuring import TIMEOUT
from benchmarks.peers.serving import SLOTS, serve


def job() -> None:
    import subprocess  # Parsl sends the function without its module.

    subprocess.check_call("/bin/true")


def serve_calls_of(function: Callable[[], object]) -> None:
    parsl = import_module("parsl")
    executor = parsl.HighThroughputExecutor(
        address="127.0.0.1",
        max_workers_per_node=SLOTS,
        cores_per_worker=0.001,  # Allows more workers than cores.
        prefetch_capacity=64,
        encrypted=False,
    )
    app = parsl.python_app(function)
    with parsl.load(parsl.Config(executors=[executor], usage_tracking=0, initialize_logging=False)):
        app().result(TIMEOUT)
        time.sleep(0.4 * SLOTS)  # The other workers are still importing Parsl.
        serve(lambda count: [future.result(TIMEOUT) for future in [app() for _ in range(count)]])


if __name__ == "__main__":
    serve_calls_of(job)
