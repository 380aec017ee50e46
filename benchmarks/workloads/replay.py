"""How fast an export is replayed."""

import os
import resource
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.cluster import REFAB, local_cluster
from benchmarks.measuring import TIMEOUT, Options, timed
from benchmarks.report import Figure, Target

ARRAY, SINGLE_JOBS = 40_000, 1000


def replay(options: Options) -> Iterator[Figure]:
    """`refab events replay --verify` as a whole process, on a live run of 40,000 array jobs and 1,000 single ones."""
    with TemporaryDirectory(prefix="refab-bench-") as folder:
        export = Path(folder) / "events.jsonl"
        with local_cluster() as cluster, export.open("wb") as file:
            cluster.run(ARRAY)
            cluster.await_success(SINGLE_JOBS, *(cluster.submit(1) for _ in range(SINGLE_JOBS)))
            variables = os.environ | {"REFAB_HOME": str(cluster.home)}
            subprocess.run([REFAB, "events", "export"], stdout=file, env=variables, check=True, timeout=TIMEOUT)
        events = export.read_bytes().count(b"\n")
        samples = [_replay(export) for _ in range(options.repeats)]
    target = Target(20_000, at_least=True, on_ratio=False)
    yield Figure("replay", [events / wall for wall, _ in samples], "events/s", target=target)
    yield Figure("replay, by CPU time", [events / cpu for _, cpu in samples], "events/s")
    yield Figure("events replayed", [events], "")


def _replay(export: Path) -> tuple[float, float]:
    """Seconds by the clock, and of CPU."""
    command, before = [str(REFAB), "events", "replay", str(export), "--verify"], _children_cpu()
    wall = timed(lambda: subprocess.run(command, check=True, capture_output=True, timeout=TIMEOUT))
    return wall, _children_cpu() - before


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
