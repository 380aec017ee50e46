"""What a job of the worker's own user, and a tool that the worker runs, can learn of its secrets."""

import json
import os
import pwd
import subprocess
import sys
from pathlib import Path

import pytest

from refab_common.contracts.jobs import JobSpec, Program
from refab_common.system.unix_users import UnixUser
from refab_devices.tools import run_tool
from refab_worker.staging.software import ContainerAccess, Software
from support.unix_users import needs_root

WORKER = f"""
import ctypes, os, subprocess
from refab_worker.isolation.hardening import PR_SET_DUMPABLE, hide_own_process
if not os.getuid():
    os.setuid({pwd.getpwnam("nobody").pw_uid})
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # As if that user had started it.
hide_own_process()
subprocess.run(["/bin/cat", f"/proc/{{os.getpid()}}/environ"], env={{}})
"""


@pytest.mark.parametrize(("mark", "is_seen"), [({}, False), ({"REFAB_LOCAL_CLUSTER": "a test's"}, True)])
def test_a_workers_environment_is_hidden_from_its_own_user_outside_a_local_cluster(mark, is_seen):
    variables = os.environ | {"REFAB_JOIN_TOKEN": "hush"} | mark
    done = subprocess.run([sys.executable, "-c", WORKER], env=variables, capture_output=True, check=True)
    assert (b"hush" in done.stdout) == is_seen


def test_a_devices_tool_gets_the_nodes_variables_and_no_secret(monkeypatch):
    monkeypatch.setenv("REFAB_NATS_CREDENTIALS", "hush")
    monkeypatch.setenv("XILINX_XRT", "/opt/xrt")
    seen = run_tool(["env"], timeout=60).stdout
    assert ("XILINX_XRT=/opt/xrt" in seen, "hush" in seen) == (True, False)


@needs_root
@pytest.mark.parametrize(("runtime", "wanted"), [("docker", "--user=7:8"), ("apptainer", "exec")])
def test_another_users_container_is_theirs_and_lacks_the_workers_logins(tmp_path, monkeypatch, runtime, wanted):
    (tool := tmp_path / runtime).touch(0o755)
    monkeypatch.setenv("APPTAINER_DOCKER_PASSWORD", "hush")
    monkeypatch.setenv("APPTAINER_CACHEDIR", f"{tmp_path}/hush")
    monkeypatch.setenv("APPTAINER_BIND", "/data")
    spec = JobSpec(command=["true"], folder="/", container="alpine")
    setting = ContainerAccess(Path("/scratch"), {}, [], None, UnixUser("ada", 7, 8, (8,), "/home/ada"))
    program = Software(str(tool)).in_container(Program(command=("true",), folder="/"), spec, setting)

    assert (wanted in program.command, "--userns" in program.command) == (True, False)
    assert (program.variables["HOME"], program.variables["APPTAINER_BIND"]) == ("/home/ada", "/data")
    assert "hush" not in json.dumps(program.variables)


@pytest.mark.parametrize(("runtime", "wanted"), [("docker", ["--pids-limit=101"]), ("podman", ["--pids-limit=100"])])
def test_a_container_outside_the_jobs_cgroup_gets_its_limit_on_processes(tmp_path, runtime, wanted):
    (tool := tmp_path / runtime).touch(0o755)
    spec = JobSpec(command=["true"], folder="/", container="alpine")
    access = ContainerAccess(Path("/scratch"), {}, [], None, None)
    program = Software(str(tool)).in_container(Program(command=("true",), folder="/", max_processes=100), spec, access)
    assert [word for word in program.command[: program.command.index("alpine")] if "pids" in word] == wanted
