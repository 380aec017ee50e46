"""Records which CPUs and GPUs the running steps of a job have taken, and makes a new step wait for its own.

The table is a folder on the job's first node. Each running step has a file there, which its process keeps locked. The
kernel drops that lock when the process ends in any way, so a step that was killed cannot keep its CPUs.
"""

import fcntl
import json
import os
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from refab_slurm.steps.layout import NodeShare, StepRequest, lay_out
from refab_slurm.steps.nodes import JobNode

RETRY_SECONDS = 0.05


class Step(NamedTuple):
    number: int
    shares: list[NodeShare]


def start_step(folder: str, request: StepRequest, nodes: Sequence[JobNode], on_wait: Callable[[], None]) -> Step:
    """Enters a step in the table, where it stays until this process and its forks have ended.

    If the step must wait, `on_wait` is called once.
    """
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    if step := _try_to_start(folder, request, nodes):
        return step
    on_wait()
    # Of the waiting steps that ask for the same, only the first one polls. The others sleep on this lock.
    with open(f"{folder}/queue-{zlib.crc32(json.dumps(request).encode())}", "w") as queue:
        fcntl.flock(queue, fcntl.LOCK_EX)
        while not (step := _try_to_start(folder, request, nodes)):
            time.sleep(RETRY_SECONDS)
    return step


def _try_to_start(folder: str, request: StepRequest, nodes: Sequence[JobNode]) -> Step | None:
    with open(f"{folder}/step-count", "ab") as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        if (shares := lay_out(request, nodes, _shares_in_use(folder))) is None:
            return None
        number = os.fstat(counter.fileno()).st_size  # The file has one byte for each step so far.
        counter.write(b".")
        if not request.overlaps:
            record = os.open(f"{folder}/running-{number}", os.O_WRONLY | os.O_CREAT, 0o600)
            fcntl.flock(record, fcntl.LOCK_EX)
            os.write(record, json.dumps(shares).encode())
        return Step(number, shares)


def _shares_in_use(folder: str) -> list[NodeShare]:
    shares = []
    for name in os.listdir(folder):
        if name.startswith("running-"):
            with open(f"{folder}/{name}") as record:
                try:
                    fcntl.flock(record, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(record.name)
                except BlockingIOError:
                    shares += [NodeShare(*share) for share in json.load(record)]
    return shares
