"""How closely `refab simulate` foretells a live cluster."""

import json
import random
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.cluster import REFAB, cluster_of
from benchmarks.measuring import TIMEOUT, Options
from benchmarks.report import Figure

JOBS, ARRIVALS_PER_SECOND = 60, 2
IMAGES = {"zip": {"gzip": 2}, "mixed": {"gzip": 1, "sha256": 2}, "signal": {"fft": 1, "fir": 1}, "rank": {"sort": 2}}
POPULARITY = {"gzip": 5, "sha256": 4, "fft": 2, "fir": 1, "sort": 2}

CARDS = [{"name": f"fpga{number}", "driver": "emulated", "type": "emu", "load_time": "2s"} for number in range(3)]
CLUSTER = {
    "nodes": [{"name": "n1", "cpus": 16, "memory": "16G", "devices": CARDS}],
    "images": [{"name": name, "type": "emu", "functions": functions} for name, functions in IMAGES.items()],
}


class Outcome(NamedTuple):
    waits: list[float]
    """In the order of the workload's jobs."""
    loads: int
    """Those that ended before the last job did."""
    makespan: float


def agreement(options: Options) -> Iterator[Figure]:
    """60 jobs on three emulated FPGAs, live and simulated. Each repeat draws another workload."""
    pairs = [(_run_live(jobs), _simulate(jobs)) for jobs in map(_workload, range(options.repeats))]
    for name, unit, of in (
        ("mean wait", "s", lambda outcome: fmean(outcome.waits)),
        ("longest wait", "s", lambda outcome: max(outcome.waits)),
        ("loads", "", lambda outcome: outcome.loads),
        ("makespan", "s", lambda outcome: outcome.makespan),
    ):
        yield Figure(f"live {name}", [of(live) for live, _ in pairs], unit, "simulated", [of(sim) for _, sim in pairs])
    errors = [median(abs(a - b) for a, b in zip(live.waits, sim.waits, strict=True)) for live, sim in pairs]
    yield Figure("median error in one job's wait", errors, "s")


def _workload(seed: int) -> list[dict[str, Any]]:
    dice, jobs, now = random.Random(seed), [], 0.0
    for number in range(JOBS):
        (function,) = dice.choices(list(POPULARITY), list(POPULARITY.values()))
        runtime = round(dice.uniform(0.5, 3), 3)
        jobs.append({"id": str(number), "submit": now, "runtime": runtime, "estimate": 3, "function": function})
        now = round(now + dice.expovariate(ARRIVALS_PER_SECOND), 3)
    return jobs


def _run_live(jobs: list[dict[str, Any]]) -> Outcome:
    with cluster_of(CLUSTER) as cluster:
        client, began, ids = cluster.client, time.monotonic(), []
        for job in jobs:
            time.sleep(max(0, began + job["submit"] - time.monotonic()))
            command = ["sleep", str(job["runtime"])]
            ids.append(client.submit(command, function=job["function"], estimate=job["estimate"]).id)
        cluster.await_success(len(ids), *ids)
        loads = len(list(client.events(types="device-reprogrammed")))
        done = client.jobs()
    waits = [(job.attempts[-1].started_at or 0) - job.submitted_at for job in done]
    return Outcome(waits, loads, max(job.attempts[-1].ended_at or 0 for job in done) - done[0].submitted_at)


def _simulate(jobs: list[dict[str, Any]]) -> Outcome:
    with TemporaryDirectory(prefix="refab-bench-") as name:
        (Path(name) / "cluster.yaml").write_text(json.dumps(CLUSTER))
        (Path(name) / "jobs.jsonl").write_text("".join(json.dumps(job) + "\n" for job in jobs))
        options = ["--cluster", "cluster.yaml", "--jobs", "jobs.jsonl", "--schedule", "schedule.jsonl"]
        subprocess.run([REFAB, "simulate", *options], cwd=name, check=True, capture_output=True, timeout=TIMEOUT)
        lines = [json.loads(line) for line in (Path(name) / "schedule.jsonl").read_text().splitlines()]
    runs = {line["job"]: line for line in lines if line["kind"] == "run"}
    end = max(run["end"] for run in runs.values())
    loads = sum(line["kind"] == "load" and line["end"] <= end for line in lines)
    return Outcome([runs[job["id"]]["start"] - job["submit"] for job in jobs], loads, end)
