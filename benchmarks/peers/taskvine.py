"""TaskVine with one manager and one worker. It keeps its state only in memory.

The manager listens on every address, so `runners.py` starts this module in a network namespace of its own.
"""

import fcntl
import os
import socket
import struct
from importlib import import_module
from typing import Any

from benchmarks.children import child
from benchmarks.measuring import TIMEOUT, BenchmarkFailed
from benchmarks.peers.serving import SLOTS, serve

SET_INTERFACE_FLAGS = 0x8914
SET_INTERFACE_ADDRESS = 0x8916
INTERFACE_IS_UP = 1


def bring_up_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", INTERFACE_IS_UP))
        # With no address but 127.0.0.1, `getaddrinfo` takes the machine for one that has no IPv4 at all.
        second_address = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
        fcntl.ioctl(any_socket, SET_INTERFACE_ADDRESS, second_address)


def run(vine: Any, manager: Any, count: int) -> None:
    for _ in range(count):
        manager.submit(vine.Task("/bin/true", cores=1))
    for _ in range(count):
        task = manager.wait(int(TIMEOUT))
        if not (task and task.successful()):
            raise BenchmarkFailed("a job failed, or took too long")


if __name__ == "__main__":
    bring_up_loopback()
    socket.sethostname("localhost")  # TaskVine looks its own name up, and the namespace has no name server.
    os.environ["CATALOG_HOST"] = "127.0.0.1:9097"
    vine = import_module("ndcctools.taskvine")
    manager = vine.Manager(port=9123)
    manager.tune("resource-submit-multiplier", 4)  # Jobs then wait at the worker, as Refab's and Parsl's do.
    sizes = [f"--cores={SLOTS}", "--memory=2000", "--disk=2000", "--transfer-port=9124"]
    with child(["vine_worker", *sizes, "--single-shot", "--workspace", os.getcwd(), "127.0.0.1", "9123"]):
        serve(lambda count: run(vine, manager, count))
