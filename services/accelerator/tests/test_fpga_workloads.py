"""The planner on whole workloads, judged by the schedules that `refab simulate` writes."""

from statistics import geometric_mean

import pytest
from typer.testing import CliRunner

from refab_cli.main import app
from support.in_memory.schedules import check_schedule
from support.shared import shared_path

pytestmark = pytest.mark.heavy

FIRST_IDLE = {
    "kth-light": {"cluster": "2s", "mean_wait": 1.75, "longest_wait": 96.68, "loads": 259},
    "kth-busy": {"cluster": "2s", "mean_wait": 19.89, "longest_wait": 366.76, "loads": 253},
    "kth-slow": {"cluster": "20s", "mean_wait": 6.05, "longest_wait": 120.51, "loads": 291},
    "nasa": {"cluster": "2s", "mean_wait": 7.15, "longest_wait": 117.74, "loads": 321},
}
LONGEST_WAITS = {"kth-light": 47, "kth-busy": 103, "kth-slow": 49, "nasa": 115}
"""Those in docs/internals/planning.md, rounded up."""


def test_waits_are_about_a_fifth_of_first_idles_with_fewer_loads(tmp_path):
    folder, schedule, ratios, loads_saved = shared_path("data/fpga-workloads"), tmp_path / "schedule.jsonl", [], 0
    for name, baseline in FIRST_IDLE.items():
        cluster, jobs = folder / f"cluster-{baseline['cluster']}.yaml", folder / f"{name}.jsonl"
        arguments = ["simulate", f"--cluster={cluster}", f"--jobs={jobs}", f"--schedule={schedule}"]
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0

        figures = check_schedule(cluster, jobs, schedule)
        assert figures["longest_wait"] <= LONGEST_WAITS[name] < baseline["longest_wait"], name
        ratios.append(figures["mean_wait"] / baseline["mean_wait"])
        loads_saved += baseline["loads"] - figures["loads"]
    assert geometric_mean(ratios) <= 0.21
    assert loads_saved > 0
