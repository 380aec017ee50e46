"""How long `refab up`, `refab submit` and Slurm's commands take as whole processes, and an idle cluster's memory."""

import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.cluster import REFAB, local_cluster, run_refab
from benchmarks.measuring import Options, in_turns, note, run_ms, timed
from benchmarks.report import Figure, Target
from refab_common.system.slurm_programs import write_slurm_programs
from tests.compatibility import released

SUBMITS_PER_REPEAT = 7


def startup(options: Options) -> Iterator[Figure]:
    """The times of `refab up --detach` and `refab submit`, and an idle cluster's memory."""
    yield _up(options)
    with local_cluster() as cluster:
        cluster.run(1)
        time.sleep(3)
        memory = [process.memory_full_info() for process in cluster.all_processes()]
        # The processes share libraries. PSS divides a shared page among them, and RSS counts it once for each.
        limit = Target(400, at_least=False, on_ratio=False)
        yield Figure("idle cluster, summed PSS", [sum(one.pss for one in memory) / 1e6], "MB", target=limit)
        yield Figure("idle cluster, summed RSS", [sum(one.rss for one in memory) / 1e6], "MB")

        def submit_ms() -> float:
            milliseconds = run_ms(REFAB, "submit", "--", "/bin/true", REFAB_HOME=str(cluster.home))
            cluster.await_success(1, cluster.client.jobs()[-1].id)  # The job must not slow the next sample.
            return milliseconds

        commands = {"submit": submit_ms, "bare": lambda: run_ms(sys.executable, "-c", "pass")}
        in_turns(1, commands)  # Caches the bytecode.
        times = in_turns(options.repeats * SUBMITS_PER_REPEAT, commands)
    yield Figure("refab submit", times["submit"], "ms", "python -c pass", times["bare"], Target(12, at_least=False))


def slurm_commands(options: Options) -> Iterator[Figure]:
    """The times of `sbatch`, `squeue` and the rest, beside that of `refab submit`."""
    with local_cluster() as cluster:
        cluster.run(1)
        home = str(cluster.home)
        folder = write_slurm_programs(cluster.home)
        # The jobs are held, so that none of them slows the next sample.
        script = cluster.home / "job.sh"
        script.write_text("#!/bin/sh\n#SBATCH --hold --mem=100M --time=5\ntrue\n")
        held = cluster.client.submit(["/bin/true"], hold=True).id
        lines = [f"sbatch {script}", f"squeue -j {held}", "sacct -j 1", "scancel 1", "sinfo", "scontrol show job 1"]
        commands = {
            name: partial(run_ms, folder / name, *arguments, REFAB_HOME=home)
            for name, *arguments in map(str.split, lines)
        }
        commands["submit"] = partial(run_ms, REFAB, "submit", "--hold", "--", "/bin/true", REFAB_HOME=home)
        in_turns(1, commands)  # Caches the bytecode.
        times = in_turns(options.repeats * SUBMITS_PER_REPEAT, commands)
    submit = times.pop("submit")
    for name, samples in times.items():
        yield Figure(name, samples, "ms", "refab submit", submit, Target(1, at_least=False))


def _up(options: Options) -> Figure:
    with TemporaryDirectory(prefix="refab-bench-") as source:
        starts = {"now": partial(_up_ms, {})}
        if released.is_in_history():
            starts["baseline"] = partial(_up_ms, released.unpack(Path(source)))
        else:
            note(f"  git's history lacks the release {released.COMMIT}, so `refab up` is compared with nothing")
        in_turns(1, starts)  # Caches the bytecode.
        times = in_turns(options.repeats, starts)
    target = Target(0.5, at_least=False)
    return Figure("refab up --detach", times["now"], "ms", "the first release", times.get("baseline", ()), target)


def _up_ms(variables: dict[str, str]) -> float:
    with TemporaryDirectory(prefix="refab-bench-") as home:
        try:
            return 1000 * timed(lambda: run_refab(Path(home), "up", "--detach", variables=variables))
        finally:
            run_refab(Path(home), "down", variables=variables)
