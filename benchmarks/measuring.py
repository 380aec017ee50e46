"""Taking samples, and waiting with a limit."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

TIMEOUT = 120.0
"""Seconds that any one wait may take."""

Sample = TypeVar("Sample")


class BenchmarkFailed(Exception):
    """The work did not succeed, so its time means nothing."""


FAILURES = (BenchmarkFailed, OSError, subprocess.SubprocessError)


class Options(NamedTuple):
    repeats: int
    peers: bool


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run_ms(*command: str | Path, **variables: str) -> float:
    # Output is captured because, without a pipe to wait on, a timeout is kept by coarse polling.
    env = os.environ | variables
    return 1000 * timed(lambda: subprocess.run(command, env=env, check=True, capture_output=True, timeout=60))


def wait_until(condition: Callable[[], object], what: str, interval: float = 0.1) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise BenchmarkFailed(f"waited {TIMEOUT:g} s for {what}")
        time.sleep(interval)


def in_turns(rounds: int, contenders: Mapping[str, Callable[[], Sample]]) -> dict[str, list[Sample]]:
    """Taking turns spreads a change in the machine's load over all contenders."""
    samples: dict[str, list[Sample]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, sample in contenders.items():
            samples[name].append(sample())
    return samples
