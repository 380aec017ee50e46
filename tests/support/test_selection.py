"""A fast run leaves out the marked tests, and fails an unmarked one that starts a server."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest
from refab_ops.programs.nats_binary import find_nats_server
from support.cluster import LocalCluster
from support.servers import NatsServer

def test_plain(): pass
def test_database(database_url): pass
def test_fixture(nats_server): pass

@pytest.mark.slow
def test_slow(): pass

@pytest.mark.heavy
def test_heavy(): pass

def test_nats(tmp_path): NatsServer(tmp_path).start()
def test_postgres(request): request.getfixturevalue("postgres_server")
def test_cluster(tmp_path): LocalCluster(tmp_path).up()
def test_program(): find_nats_server()
"""


def test_a_fast_run_starts_no_server(tmp_path):
    (tmp_path / "test_sample.py").write_text(TESTS)
    plugins = ["-p", "support.selection", "-p", "support.servers"]
    command = [sys.executable, "-m", "pytest", *plugins, "--fast", "--tb=line", "--basetemp", tmp_path / "tmp"]
    variables = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)

    assert "4 failed, 2 passed, 4 deselected" in done.stdout, done.stdout + done.stderr
    for needed in ("needs NATS", "needs PostgreSQL", "needs a local cluster", "forbidden-in-make-test-fast"):
        assert needed in done.stdout
