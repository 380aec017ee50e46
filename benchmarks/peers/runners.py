"""Peers that run jobs. Each is a process that is asked, over a pipe, to time a number of /bin/true."""

import os
import select
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.children import CHECKOUT, child
from benchmarks.measuring import FAILURES, TIMEOUT, BenchmarkFailed, note
from benchmarks.peers.installing import from_conda_forge, from_pypi

Runner = Callable[[int], float]
"""Runs that many jobs, and returns the seconds from their submission to their success."""


class Peer(NamedTuple):
    name: str
    module: str
    install: Callable[[], Path] = lambda: Path(sys.executable).parent
    """Returns the folder that holds the peer's programs, and its Python."""
    wrapper: tuple[str, ...] = ()
    """A command through which the peer is started."""


SPAWN_LOOP = Peer("a bare spawn loop", "spawn_loop")
PARSL = Peer("Parsl", "parsl_htex", partial(from_pypi, "parsl==2026.10.26"))
PARSL_CALLS = PARSL._replace(module="parsl_calls")
DASK = Peer("Dask", "dask_distributed", partial(from_pypi, "distributed==2026.11.0"))
HYPERQUEUE = Peer("HyperQueue", "hyperqueue_local", partial(from_pypi, "hyperqueue==0.27.0"))
HUEY = Peer("Huey", "huey_sqlite", partial(from_pypi, "huey==3.5.4"))
TASKVINE = Peer(
    "TaskVine",
    "taskvine",
    partial(from_conda_forge, "ndcctools==7.16.4", "python=3.11"),
    wrapper=("unshare", "--map-root-user", "--net", "--uts"),
)


def start_peers(stack: ExitStack, peers: list[Peer], slots: int) -> dict[str, Runner]:
    """One that cannot be installed or started is left out, with a note."""
    runners = {}
    for peer in peers:
        try:
            runners[peer.name] = stack.enter_context(_running(peer, slots))
        except FAILURES as error:
            note(f"  {peer.name} is not measured: {error}")
    return runners


@contextmanager
def _running(peer: Peer, slots: int) -> Iterator[Runner]:
    programs = peer.install()
    # Parsl finds its programs by name.
    env = os.environ | {"PYTHONPATH": str(CHECKOUT), "PATH": f"{programs}:{os.environ['PATH']}"}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="refab-bench-", ignore_cleanup_errors=True)))
        log = stack.enter_context((folder / "log").open("w"))
        command = [*peer.wrapper, str(programs / "python"), "-m", f"benchmarks.peers.{peer.module}", str(slots)]
        pipe = subprocess.PIPE
        process = stack.enter_context(child(command, cwd=folder, env=env, stdin=pipe, stdout=pipe, stderr=log))

        def run(count: int) -> float:
            assert process.stdin
            assert process.stdout
            print(count, file=process.stdin, flush=True)
            if select.select([process.stdout], [], [], TIMEOUT)[0] and (answer := process.stdout.readline()):
                return float(answer)
            raise BenchmarkFailed(f"{peer.name} gave no result:\n{(folder / 'log').read_text()[-1000:]}")

        run(1)
        yield run
