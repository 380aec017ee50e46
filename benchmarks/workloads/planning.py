"""The planner in simulation, beside a rule that reprograms the first idle region."""

import heapq
import json
import os
import random
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

from benchmarks.measuring import Options, note
from benchmarks.report import Figure, Target
from benchmarks.workloads.traces import TRACES, simulate
from refab_jobfiles.swf import read_swf

WORKLOADS = TRACES.parent / "fpga-workloads"
JOBS, REGIONS, FUNCTIONS, INSTANCES, MEAN_RUNTIME = 4000, 16, 12, 4, 60
VARIANTS = 3

KINDS = {
    "kth-light": ("KTH-SP2-1996.swf", 2),
    "kth-busy": ("KTH-SP2-1996.swf", 2),
    "kth-slow": ("KTH-SP2-1996.swf", 20),
    "nasa": ("NASA-iPSC-1993-3.1-cln.swf", 2),
}
"""Each workload's log, and the seconds of a load."""

Jobs = list[dict[str, Any]]


def planning(options: Options) -> Iterator[Figure]:
    """Waits and loads on the FPGA workloads and on fresh ones of their kind, beside the first-idle rule."""
    if not WORKLOADS.is_dir():
        note(f"there are no workloads in {WORKLOADS}")
        yield Figure("planning", (), "", target=Target(1, at_least=True))
        return
    given = {name: _read(WORKLOADS / f"{name}.jsonl") for name in KINDS}
    yield from _compare("given", [(name, name, jobs) for name, jobs in given.items()])
    seeds = range(1, VARIANTS + 1)
    fresh = [(f"{name} {seed}", name, _variant(name, jobs, seed)) for name, jobs in given.items() for seed in seeds]
    yield from _compare("variants", fresh)


def _compare(group: str, workloads: list[tuple[str, str, Jobs]]) -> Iterator[Figure]:
    ratios, loads, baseline_loads, slowest = [], 0, 0, 0.0
    for name, kind, jobs in workloads:
        seconds = KINDS[kind][1]
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "jobs.jsonl")).write_text("\n".join(map(json.dumps, jobs)))
            before = _cpu_seconds()
            summary, _ = simulate("--cluster", WORKLOADS / f"cluster-{seconds}s.yaml", "--jobs", path)
        waits, its_loads = first_idle(jobs, seconds)
        yield Figure(f"{name}: mean wait", [summary["mean_wait"]], "s", "first-idle", [fmean(waits)])
        longest = Figure(f"{name}: longest wait", [summary["longest_wait"]], "s")
        yield longest.beside("first-idle", [max(waits)], Target(1, at_least=False))
        ratios.append(summary["mean_wait"] / fmean(waits))
        loads, baseline_loads = loads + summary["loads"], baseline_loads + its_loads
        slowest = max(slowest, _cpu_seconds() - before)
    yield Figure(
        f"{group}: mean wait, geometric mean", [geometric_mean(ratios)], "x", target=Target(0.25, False, False)
    )
    yield Figure(f"{group}: loads", [loads], "", "first-idle", [baseline_loads], Target(1, at_least=False))
    yield Figure(f"{group}: slowest run, CPU time", [slowest], "s", target=Target(20, at_least=False, on_ratio=False))


def _cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _read(path: Path) -> Jobs:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _variant(kind: str, like: Jobs, seed: int) -> Jobs:
    """Another stretch of the same log at the same load, with the users' functions drawn anew."""
    path, chance = TRACES / "swf" / KINDS[kind][0], random.Random(f"{kind} {seed}")
    log = read_swf(path, path.read_text().splitlines()).jobs
    start = chance.randrange(len(log) - JOBS)
    jobs = sorted(log, key=lambda job: job.submit)[start : start + JOBS]
    scale, pace = (
        MEAN_RUNTIME / fmean(job.runtime for job in jobs),
        like[-1]["submit"] / (jobs[-1].submit - jobs[0].submit),
    )
    functions = {owner: f"f{chance.randrange(FUNCTIONS):02}" for owner in sorted({job.owner for job in jobs})}
    return [
        {
            "id": job.id,
            "submit": round((job.submit - jobs[0].submit) * pace, 3),
            "runtime": max(0.001, round(job.runtime * scale, 3)),
            "estimate": round((job.time_limit or job.runtime) * scale, 3),
            "function": functions[job.owner],
        }
        for job in jobs
    ]


@dataclass(eq=False)
class _Region:
    function: str | None = None
    jobs: int = 0
    ready_at: float = 0


def first_idle(jobs: Jobs, load_seconds: float) -> tuple[list[float], int]:
    """The waits and the number of loads, when jobs go in arrival order and take the first region that will do."""
    regions, loads = [_Region() for _ in range(REGIONS)], 0
    waiting: list[int] = []
    waits: list[float] = []
    events = [(job["submit"], True, at) for at, job in enumerate(jobs)]
    heapq.heapify(events)
    while events:
        now, is_arrival, at = heapq.heappop(events)
        if is_arrival:
            waiting.append(at)
        else:
            regions[at].jobs -= 1
        for at in list(waiting):
            job = jobs[at]
            offering = [region for region in regions if region.function == job["function"] and region.jobs < INSTANCES]
            if offering:
                region = min(offering, key=lambda region: region.ready_at > now)
            elif idle := [region for region in regions if not region.jobs]:
                region = min(idle, key=lambda region: region.function is not None)
                region.function, region.ready_at, loads = job["function"], now + load_seconds, loads + 1
            else:
                continue
            waiting.remove(at)
            region.jobs, start = region.jobs + 1, max(now, region.ready_at)
            waits.append(start - job["submit"])
            heapq.heappush(events, (start + job["runtime"], False, regions.index(region)))
    return waits, loads
