"""The forks of the supervisor, with a stand-in for the `refab` command that reports on its own process."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from refab_ops.local_cluster.cluster import processes
from refab_ops.local_cluster.identity import ClusterIdentity
from refab_ops.local_cluster.supervision import control
from refab_ops.local_cluster.supervision.process_records import REFAB_COMMAND, SERVICES, ProcessSpec
from support.waiting import wait_until

pytestmark = pytest.mark.slow

COMMAND = """
import logging, os, signal, sys
from refab_cli.main import RELEASE
from refab_common.system.service_log import start_logging

if sys.argv[1] == "crash":
    raise ValueError("no such device")
start_logging()
report = {
    "release": RELEASE,
    "is_fork": "sqlalchemy" in sys.modules,
    "arguments": sys.argv[1:],
    "secrets": sorted(variable for variable in os.environ if variable.startswith("SECRET_")),
    "descriptors": sorted(os.listdir("/proc/self/fd")),
    "handlers": [str(signal.getsignal(number)) for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT)],
    "blocked_signals": list(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
    "wakeup_descriptor": signal.set_wakeup_fd(-1),
    "leads_session": os.getsid(0) == os.getpid(),
}
logging.info("started", extra={"report": report})
signal.pause()
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (package := tmp_path / "refab_cli").mkdir()
    (package / "__init__.py").touch()
    (package / "main.py").write_text("RELEASE = 'old'")
    (package / "__main__.py").write_text(COMMAND)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return package


def start(home, *names):
    plan = [ProcessSpec(name, SERVICES, [*REFAB_COMMAND, name, "é" * 200], {f"SECRET_{name}": "1"}) for name in names]
    control.start(home, ClusterIdentity.load(home).mark(home), lambda: plan)
    return plan


def report(home, name, starts=1):
    def lines():
        return home.log(name).read_text().splitlines() if home.log(name).exists() else []

    wait_until(lambda: len(lines()) >= starts, f"start number {starts} of {name}")
    return json.loads(lines()[-1])["report"]


def status(home, name, condition):
    return wait_until(
        lambda: next((one for one in processes(home.root) if one.name == name and condition(one)), None), name
    )


def test_a_fork_is_like_a_new_process_and_a_restart_runs_the_upgraded_files(home, package):
    plan = start(home, "gateway", "worker", "crash")
    assert report(home, "gateway")["secrets"] == ["SECRET_gateway"]
    forked = report(home, "worker")
    assert (forked["is_fork"], forked["release"], forked["secrets"]) == (True, "old", ["SECRET_worker"])
    pid = status(home, "worker", lambda one: one.pid).pid
    assert list(filter(None, psutil.Process(pid).cmdline())) == plan[1].command

    (package / "main.py").write_text("RELEASE = 'upgraded'")
    os.kill(pid, signal.SIGTERM)

    assert report(home, "worker", starts=2) == forked | {"is_fork": False, "release": "upgraded"}
    assert status(home, "worker", lambda one: one.restarts).last_error.startswith("was ended by signal 15")
    assert status(home, "gateway", lambda one: one.pid).restarts == 0
    crashed = status(home, "crash", lambda one: one.state == "backing-off")
    assert home.log("crash").read_text().count("ValueError: no such device\n") > crashed.restarts


def test_a_broken_installation_is_reported_by_the_process_that_needs_it(home, package):
    (package / "main.py").write_text("import a_missing_library")
    start(home, "worker")
    assert "No module named 'a_missing_library'" in status(home, "worker", lambda one: one.last_error).last_error
    assert processes(home.root)[0].state == "running"


INSPECT_IMPORTS = """
import json, os
from refab_ops.local_cluster.supervision.forking import LATE_MODULES, SHARED_MODULES, import_for_forks

class RecordingEnvironment(dict):
    def get(self, name, default=None):
        read.append(name)
        return super().get(name, default)

    def __getitem__(self, name):
        read.append(name)
        return super().__getitem__(name)

read = []
os.environ = RecordingEnvironment(os.environ)
descriptors = set(os.listdir("/proc/self/fd"))
assert import_for_forks(SHARED_MODULES + LATE_MODULES)
print(json.dumps({
    "threads": len(os.listdir("/proc/self/task")),
    "opened": sorted(set(os.listdir("/proc/self/fd")) - descriptors),
    "settings": [name for name in read if name.startswith("REFAB_")],
}))
"""


def test_the_modules_that_forks_share_start_no_thread_keep_no_file_open_and_read_no_setting():
    found = json.loads(subprocess.check_output([sys.executable, "-c", INSPECT_IMPORTS]))
    assert found == {"threads": 1, "opened": [], "settings": []}
