import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from refab_cli.main import app


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refab_simulate():
    """Runs the command on files of the given content. Jobs may be a list of objects."""

    def run(cluster, jobs, *options):
        Path("jobs").write_text(jobs if isinstance(jobs, str) else "\n".join(map(json.dumps, jobs)))
        if cluster:
            Path("cluster").write_text(cluster)
            options = ("--cluster", "cluster", *options)
        return CliRunner().invoke(app, ["simulate", "--jobs", "jobs", *options], catch_exceptions=False)

    return run
