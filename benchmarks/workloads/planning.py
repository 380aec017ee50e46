"""The planner in simulation, beside a rule that reprograms the first idle region, a lower bound and the optimum."""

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

import yaml

from benchmarks.measuring import Options, note
from benchmarks.report import Figure, Target
from benchmarks.workloads.planning_causes import Schedule, wait_by_cause
from benchmarks.workloads.planning_references import Jobs, lower_bound, optimum
from benchmarks.workloads.traces import TRACES, simulate
from refab_jobfiles.traces.swf import read_swf

WORKLOADS = TRACES.parent / "fpga-workloads"
JOBS, REGIONS, FUNCTIONS, INSTANCES, MEAN_RUNTIME = 4000, 16, 12, 4, 60
VARIANTS = 3
WINDOWS, WINDOW_JOBS, WINDOW_REGIONS, SOLVER_SECONDS = 3, 10, 3, 20

KINDS = {
    "kth-light": ("KTH-SP2-1996.swf", 2),
    "kth-busy": ("KTH-SP2-1996.swf", 2),
    "kth-slow": ("KTH-SP2-1996.swf", 20),
    "nasa": ("NASA-iPSC-1993-3.1-cln.swf", 2),
}
"""Each workload's log, and the seconds of a load."""


def planning(options: Options) -> Iterator[Figure]:
    """Waits and loads on the FPGA workloads and on fresh ones of their kind, beside first-idle and the optimum."""
    if not WORKLOADS.is_dir():
        note(f"there are no workloads in {WORKLOADS}")
        yield Figure("planning", (), "", target=Target(1, at_least=True))
        return
    given = {name: _read(WORKLOADS / f"{name}.jsonl") for name in KINDS}
    yield from _compare("given", [(name, name, jobs) for name, jobs in given.items()], target=0.19)
    seeds = range(1, VARIANTS + 1)
    fresh = [(f"{name} {seed}", name, _variant(name, jobs, seed)) for name, jobs in given.items() for seed in seeds]
    yield from _compare("variants", fresh, target=0.25)
    for name, jobs in given.items():
        yield from _compare_windows(name, jobs)


def _compare(group: str, workloads: list[tuple[str, str, Jobs]], target: float) -> Iterator[Figure]:
    ratios, loads, baseline_loads, slowest = [], 0, 0, 0.0
    for name, kind, jobs in workloads:
        cluster, before = _cluster(kind), _cpu_seconds()
        summary, schedule = _simulate(cluster, jobs)
        slowest = max(slowest, _cpu_seconds() - before)
        waits, its_loads = first_idle(jobs, KINDS[kind][1])
        yield Figure(f"{name}: mean wait", [summary["mean_wait"]], "s", "first-idle", [fmean(waits)])
        if group == "given":
            images = {image["name"]: image["functions"] for image in cluster["images"]}
            bound = lower_bound(jobs, list(images.values()), REGIONS)
            yield Figure(f"{name}: mean wait, against the bound", [summary["mean_wait"]], "s", "lower bound", [bound])
            for cause, seconds in wait_by_cause(jobs, schedule, images).items():
                yield Figure(f"{name}: mean wait while {cause}", [seconds], "s")
        longest = Figure(f"{name}: longest wait", [summary["longest_wait"]], "s")
        yield longest.beside("first-idle", [max(waits)], Target(1, at_least=False))
        ratios.append(summary["mean_wait"] / fmean(waits))
        loads, baseline_loads = loads + summary["loads"], baseline_loads + its_loads
    at_most = Target(target, at_least=False, on_ratio=False)
    yield Figure(f"{group}: mean wait, geometric mean", [geometric_mean(ratios)], "x", target=at_most)
    yield Figure(f"{group}: loads", [loads], "", "first-idle", [baseline_loads], Target(1, at_least=False))
    yield Figure(f"{group}: slowest run, CPU time", [slowest], "s", target=Target(20, at_least=False, on_ratio=False))


def _compare_windows(kind: str, jobs: Jobs) -> Iterator[Figure]:
    """Gives the planner and the solver the same few consecutive jobs, on one node whose regions start blank."""
    cluster = _cluster(kind)
    node = cluster["nodes"][0]
    cluster["nodes"] = [node | {"devices": node["devices"][:WINDOW_REGIONS]}]
    images = [image["functions"] for image in cluster["images"]]
    planned, best = [], []
    for number in range(1, WINDOWS + 1):
        first = number * len(jobs) // (WINDOWS + 1)
        window = [job | {"submit": job["submit"] - jobs[first]["submit"]} for job in jobs[first : first + WINDOW_JOBS]]
        planned.append(_simulate(cluster, window)[0]["mean_wait"])
        found = optimum(window, images, WINDOW_REGIONS, KINDS[kind][1], planned[-1] * WINDOW_JOBS, SOLVER_SECONDS)
        best.append(found)
        if not found.is_proven:
            between = f"between {found.at_least:.1f} and {found.at_most:.1f} s"
            note(f"{kind}: the window at job {first} was not solved in time; its least total wait is {between}")
    solved = sum(found.is_proven for found in best)
    peer = "optimum" if solved == WINDOWS else "optimum, at least"
    least = fmean(found.at_least for found in best) / WINDOW_JOBS
    yield Figure(f"{kind} windows: mean wait", [fmean(planned)], "s", peer, [least])
    yield Figure(f"{kind} windows: solved to optimality", [solved], f"of {WINDOWS}")


def _cluster(kind: str) -> dict[str, Any]:
    return dict(yaml.safe_load((WORKLOADS / f"cluster-{KINDS[kind][1]}s.yaml").read_text()))


def _simulate(cluster: dict[str, Any], jobs: Jobs) -> tuple[dict[str, Any], Schedule]:
    """Returns the summary and the schedule that `refab simulate` writes."""
    with tempfile.TemporaryDirectory() as folder:
        (cluster_file := Path(folder, "cluster.yaml")).write_text(yaml.safe_dump(cluster))
        (jobs_file := Path(folder, "jobs.jsonl")).write_text("\n".join(map(json.dumps, jobs)))
        schedule_file = Path(folder, "schedule.jsonl")
        summary, _ = simulate("--cluster", cluster_file, "--jobs", jobs_file, "--schedule", schedule_file)
        return summary, _read(schedule_file)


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
