"""The peer's end of its pipe to the benchmark. It runs in the peer's environment, which has no Refab."""

import os
import signal
import sys
from collections.abc import Callable
from functools import partial

from benchmarks.measuring import timed

SLOTS = int(sys.argv[1])

# Whatever the peer prints goes to its log, and not among the answers.
_ANSWERS = os.dup(1)
os.dup2(2, 1)

# Unwinding lets the peer stop its own workers.
signal.signal(signal.SIGTERM, lambda *_: sys.exit())


def serve(run: Callable[[int], object]) -> None:
    """For each count read, answer with the seconds taken. `run` returns once that many jobs have succeeded."""
    for line in sys.stdin:
        os.write(_ANSWERS, b"%f\n" % timed(partial(run, int(line))))
