"""The policies in simulation, beside what was published for the same traces by the same methods."""

import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.cluster import REFAB
from benchmarks.measuring import BenchmarkFailed, Options, note
from benchmarks.report import Figure, Target

TRACES = Path(__file__).resolve().parents[3] / "shared/data/traces"
"""Beside the checkout, because the traces' licences keep them out of it."""

EASY_SLOWDOWN, EASY_PLUS_PLUS_SLOWDOWN = 92.58, 63.50
FGD_ALLOCATION = {"default": 95.39, "gpushare60": 91.40, "gpuspec33": 94.55}
SEEDS = range(42, 52)
_TIMEOUT = 600


def traces(options: Options) -> Iterator[Figure]:
    """Slowdown on the KTH-SP2 log and GPU allocation on Alibaba's lists, beside the published figures."""
    if not TRACES.is_dir():
        note(f"there are no traces in {TRACES}; docs/guides/simulation.md says where to get them")
        yield Figure("traces", (), "", target=Target(1, at_least=True))
        return
    yield from _backfilling()
    for name, published in FGD_ALLOCATION.items():
        yield from _packing(name, published)


def _backfilling() -> Iterator[Figure]:
    log = TRACES / "swf/KTH-SP2-1996.swf"
    easy, easy_seconds = simulate("--jobs", log, "--policy", "easy")
    default, seconds = simulate("--jobs", log)
    slowdown, days = easy["mean_bounded_slowdown"], [one["longest_wait"] / 86_400 for one in (default, easy)]
    yield Figure("KTH-SP2 easy: slowdown", [slowdown], "", "EASY, published", [EASY_SLOWDOWN])
    yield Figure("KTH-SP2 easy: off by", [100 * abs(slowdown / EASY_SLOWDOWN - 1)], "%", target=_at_most(1))
    yield Figure("KTH-SP2 easy: run", [easy_seconds], "s", target=_at_most(45))
    figure = Figure("KTH-SP2 default: slowdown", [default["mean_bounded_slowdown"]], "")
    yield figure.beside("EASY++, published", [EASY_PLUS_PLUS_SLOWDOWN], _at_most(45))
    yield Figure("KTH-SP2 default: longest wait", days[:1], "days", "easy", days[1:], Target(1.5, at_least=False))
    yield Figure("KTH-SP2 default: run", [seconds], "s", target=_at_most(45))


def _packing(name: str, published: float) -> Iterator[Figure]:
    folder = TRACES / "alibaba-gpu-2023"
    lists = "--cluster", folder / "openb_node_list_gpu_node.csv", "--jobs", folder / f"openb_pod_list_{name}.csv"
    runs = [simulate(*lists, "--fill", "--demand", "130%", "--seed", seed) for seed in SEEDS]
    mean = fmean(summary["gpu_allocation"] for summary, _ in runs)
    yield Figure(f"Alibaba {name}: allocated", [mean], "%", "FGD, published", [published], Target(1, at_least=True))
    yield Figure(f"Alibaba {name}: slowest run", [max(seconds for _, seconds in runs)], "s", target=_at_most(30))


def _at_most(bound: float) -> Target:
    return Target(bound, at_least=False, on_ratio=False)


def simulate(*arguments: object) -> tuple[dict[str, Any], float]:
    """The summary, and the seconds that the whole command took."""
    command, start = [str(word) for word in (REFAB, "simulate", "--json", *arguments)], time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT)
    if result.returncode:
        raise BenchmarkFailed(f"{' '.join(command)} gave status {result.returncode}: {result.stderr.strip()}")
    return json.loads(result.stdout), time.perf_counter() - start
