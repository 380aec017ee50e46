"""The references of the planning benchmark, on cases whose answers are known."""

import importlib
import json
from pathlib import Path

import pytest
import yaml

from support.shared import shared_path

SINGLES = [{"A": 2}, {"B": 2}]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])
    return lambda name: importlib.import_module(f"benchmarks.workloads.planning_{name}")


def jobs(*rows):
    return [dict(zip(("id", "function", "submit", "runtime"), (at, *row), strict=True)) for at, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("workload", "images", "regions", "total_wait"),
    [
        # The region is better left blank for the short job, which is then followed by a second load.
        (jobs(("A", 0, 100), ("B", 1, 1)), SINGLES, 1, 1 + 5),
        (jobs(("A", 0, 100), ("B", 1, 1)), SINGLES, 2, 2 + 1),
        (jobs(("A", 0, 100), ("B", 1, 1)), [*SINGLES, {"A": 1, "B": 1}], 1, 2 + 1),
        # The third job takes the instance of the shortest, and needs no load.
        (jobs(("A", 0, 30), ("A", 0, 20), ("A", 0, 10)), SINGLES, 1, 2 + 2 + 12),
    ],
)
def test_the_solver_finds_the_optimum(load, workload, images, regions, total_wait):
    found = load("references").optimum(workload, images, regions, load_seconds=2, known=200, seconds=60)
    assert found == (pytest.approx(total_wait, abs=0.01), pytest.approx(total_wait, abs=0.01), True)


def test_the_lower_bound_counts_the_jobs_that_no_choice_of_images_serves(load):
    workload, lower_bound = jobs(("A", 0, 10), ("B", 4, 10)), load("references").lower_bound
    assert lower_bound(workload, SINGLES, regions=1) == 6 / 2
    assert lower_bound(workload, [*SINGLES, {"A": 1, "B": 1}], regions=1) == 0


def test_the_lower_bound_is_the_one_that_comes_with_the_workloads(load):
    folder = shared_path("data/fpga-workloads")
    images = [image["functions"] for image in yaml.safe_load((folder / "cluster-2s.yaml").read_text())["images"]]
    workload = [json.loads(line) for line in (folder / "kth-busy.jsonl").read_text().splitlines()]
    assert load("references").lower_bound(workload, images, regions=16) == pytest.approx(0.30, abs=0.005)


def test_each_second_of_waiting_has_one_cause(load):
    region = {"node": "n1", "device": "fpga0", "region": 0}
    schedule = [
        {"kind": "load", "image": "a", "start": 0, "end": 2, **region},
        {"kind": "run", "job": 0, "start": 2, "end": 12},
        {"kind": "run", "job": 1, "start": 12, "end": 22},
        {"kind": "load", "image": "b", "start": 22, "end": 24, **region},
        {"kind": "run", "job": 2, "start": 24, "end": 25},
    ]
    causes, workload = load("causes"), jobs(("A", 0, 10), ("A", 3, 10), ("B", 1, 1))
    parts = causes.wait_by_cause(workload, schedule, {"a": {"A": 1}, "b": {"B": 1}})
    assert parts == {causes.LOADING: 4 / 3, causes.BUSY: 9 / 3, causes.ABSENT: 21 / 3}
