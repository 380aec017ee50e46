"""Real submit files and DAGs, beside what HTCondor itself made of them."""

import json
import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from refab_cli.main import app
from refab_common.errors import BadInput
from refab_common.units import MIB
from support.shared import shared_path

FOLDERS = {path.parent: json.loads(path.read_text()) for path in shared_path("data/htcondor").glob("*/expected.json")}


def cases(kind):
    return [
        pytest.param(folder, name, expected, id=f"{folder.name}/{name}")
        for folder, kinds in sorted(FOLDERS.items())
        for name, expected in kinds[kind].items()
    ]


def dry_run(monkeypatch, folder, file):
    monkeypatch.chdir(folder)
    result = CliRunner().invoke(app, ["submit", os.path.relpath(file), "--dry-run", "--json"], catch_exceptions=False)
    return json.loads(result.stdout), result.stderr


def check(jobs, expected):
    first = jobs[0]
    assert len(jobs) == expected["jobs"]
    assert os.path.abspath(first["command"][0]) == os.path.abspath(expected["executable"])
    assert first["command"][1:] == expected["argv"]
    assert (first["cpus"], first["gpus"]) == (expected["cpus"], expected["gpus"])
    assert first["memory_bytes"] == (expected["memory_mb"] or 128) * MIB


@pytest.mark.parametrize(("folder", "name", "expected"), cases("submit"))
def test_a_submit_file(monkeypatch, folder, name, expected):
    if "error" in expected:
        with pytest.raises(BadInput, match=rf"{name}:\d+: .* does not exist"):
            dry_run(monkeypatch, (folder / name).parent, folder / name)
    else:
        check(dry_run(monkeypatch, (folder / name).parent, folder / name)[0]["jobs"], expected)


@pytest.mark.parametrize(("folder", "name", "expected"), cases("dag"))
def test_a_dag(monkeypatch, folder, name, expected):
    listed, warnings = dry_run(monkeypatch, folder / expected["cwd"], folder / name)
    jobs = listed["jobs"]
    assert len({job["name"] for job in jobs if not job["final"]}) == expected["nodes"]
    assert len({job["name"] for job in jobs if job["final"]}) == expected["final_nodes"]
    assert len({job["name"] for job in jobs if job["file"].endswith(".dag")}) == expected["subdag_nodes"]
    assert warnings.count("SERVICE has no meaning") == expected["service_nodes"]
    assert len(listed["edges"]) == expected["edges"]
    assert all(file in warnings for file in expected["missing_files"])
    assert {os.path.relpath(job["file"]) for job in jobs if not Path(job["file"]).exists()} <= {
        *expected["missing_files"]
    }
    for node, of_node in expected.get("nodes_with_vars", {}).items():
        check([job for job in jobs if job["name"] == node], of_node)
