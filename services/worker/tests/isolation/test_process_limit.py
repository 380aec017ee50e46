"""A real launcher holds its jobs to a limit on processes, with the pids controller and without it."""

import os
import sys
from pathlib import Path

import pytest

from refab_worker.isolation import cgroups
from refab_worker.isolation.process_limit import PidsCgroup
from support import launcher as launcher_support
from support.launcher import LauncherHarness

PIDS = cgroups.own_cgroup("pids")
WITHOUT_CGROUP = "refab_worker.isolation.process_limit.PidsCgroup.enter = lambda own_cgroups: None"
THREADS = "import threading, time; [threading.Thread(target=time.sleep, args=[600]).start() for _ in range(8)]"


@pytest.fixture(params=["cgroup", "sampling"])
def launcher(request, tmp_path, monkeypatch):
    if request.param == "sampling":
        before, _, start = launcher_support.LAUNCHER_CODE.rpartition(";")
        code = f"{before}; import refab_worker.isolation.process_limit; {WITHOUT_CGROUP};{start}"
        monkeypatch.setattr(launcher_support, "LAUNCHER_CODE", code)
    elif not (PIDS and os.access(PIDS, os.W_OK)):
        pytest.skip("this process may not make pids cgroups")
    harness = LauncherHarness(tmp_path)
    harness.has_cgroup = request.param == "cgroup"
    harness.serve()
    yield harness
    harness.close()
    assert not (PIDS and list(Path(PIDS).glob(f"{cgroups.LAUNCHER_PREFIX}{harness.process.pid}-*")))


def run(launcher, ticket, script, **more):
    launcher.run(script, ticket, **more)
    launcher.until(lambda: ticket in launcher.exits)
    return launcher.exits[ticket]


@pytest.mark.parametrize(
    "script", ["for i in 1 2 3 4; do sleep 600 & done; wait", f"exec {sys.executable} -c '{THREADS}'"]
)
def test_a_job_with_too_many_processes_or_threads_is_ended(launcher, script):
    ended = run(launcher, 1, script, max_processes=4)
    assert ended.outcome == "process-limit"
    assert ended.detail.startswith("tried to exceed" if launcher.has_cgroup else "exceeded")
    assert "limit of 4 processes and threads" in ended.detail


def test_a_job_at_the_limit_succeeds_and_no_job_inherits_anothers_limit(launcher):
    four = "sleep 0.2 & sleep 0.2 & sleep 0.2 & wait"
    assert run(launcher, 1, four, max_processes=3).outcome == "process-limit"
    assert run(launcher, 2, four, max_processes=4)[2:4] == ("exited", 0)
    assert run(launcher, 3, f"sleep 0.2 & {four}")[2:4] == ("exited", 0)


@pytest.mark.parametrize("launcher", ["cgroup"], indirect=True)
def test_a_job_that_ignores_a_refused_fork_does_not_succeed(launcher):
    code = "import os\ntry: os.fork()\nexcept OSError: os._exit(0)"
    assert run(launcher, 1, f"exec {sys.executable} -Sc '{code}'", max_processes=1).outcome == "process-limit"


def test_in_cgroup_v2_only_the_launchers_own_cgroup_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "own_cgroup", {cgroups.UNIFIED: str(tmp_path)}.get)
    assert PidsCgroup.enter([str(tmp_path)]) is None  # It lacks the controller.
    (tmp_path / "pids.max").write_text("max")
    assert PidsCgroup.enter([None]) is None  # It is the worker's.
    cgroup = PidsCgroup.enter([str(tmp_path)])
    cgroup.set_limit(5)
    assert (tmp_path / "pids.max").read_text() == "5"
    cgroup.close()
    assert (tmp_path / "pids.max").read_text() == "max"
