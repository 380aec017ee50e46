"""Starts podman's Docker-compatible service, with settings and storage of its own in a temporary folder."""

import os
import resource
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import docker

from support.containers.namespaces import running_in_namespaces
from support.programs.debian_packages import install_packages
from support.waiting import wait_until

# crun, the default runtime, refuses a machine that has both versions of cgroups.
PACKAGES = ("podman", "runc", "netavark", "aardvark-dns", "catatonit", "iptables", "iproute2")

_SETTINGS = """
[containers]
log_driver = "k8s-file"
init_path = "{init}"
pids_limit = 0
default_ulimits = ["nofile={files}:{files}", "nproc=32768:32768"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
pull_policy = "never"
lock_type = "file"
tmp_dir = "/run/libpod"
image_copy_tmp_dir = "{folder}"
[network]
network_backend = "netavark"
network_config_dir = "{folder}/networks"
"""
_STORAGE = """
[storage]
driver = "overlay"
graphroot = "{folder}/storage"
runroot = "/run/containers"
"""


@dataclass(frozen=True)
class Podman:
    socket: Path
    pid: int
    """A process in podman's network namespace."""


@contextmanager
def running_podman(folder: Path) -> Iterator[Podman]:
    assert os.geteuid() == 0, "no Docker engine answers, and the tests need root to run podman instead"
    install_packages(*PACKAGES)
    values = {"folder": folder, "init": shutil.which("catatonit")}
    values["files"] = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    variables = {"BUILDAH_ISOLATION": "chroot"}
    for name, text in {"CONF": _SETTINGS, "STORAGE_CONF": _STORAGE, "REGISTRIES_CONF": ""}.items():
        (path := folder / name.lower()).write_text(text.format(**values))
        variables[f"CONTAINERS_{name}"] = str(path)
    socket, log = folder / "podman.sock", folder / "podman.log"
    command = ["podman", "system", "service", "--time=0", f"unix://{socket}"]
    with (
        log.open("wb") as output,
        running_in_namespaces(command, env=os.environ | variables, stdout=output, stderr=subprocess.STDOUT) as process,
    ):
        wait_until(lambda: socket.exists() or process.poll() is not None, "podman to listen")
        assert process.poll() is None, log.read_text()
        stopping = threading.Event()
        threading.Thread(target=_run_health_checks, args=(socket, stopping), daemon=True).start()
        try:
            yield Podman(socket, process.pid)
        finally:
            stopping.set()


def _run_health_checks(socket: Path, stopping: threading.Event) -> None:
    """podman leaves the timing of health checks to systemd, which does not run in the namespaces."""
    due: dict[tuple[str, int], float] = {}
    with closing(docker.APIClient(f"unix://{socket}", version="1.41")) as api:
        libpod = f"{api.base_url}/v4.0.0/libpod/containers"
        while not stopping.wait(1):
            with suppress(OSError, docker.errors.DockerException):  # A container can go away at any moment.
                for container in api.get(f"{libpod}/json").json():
                    if time.monotonic() >= due.get(run := (container["Id"], container["Pid"]), 0):
                        status = api.get(f"{libpod}/{container['Id']}/healthcheck").json().get("Status")
                        # Each check starts several processes, so a healthy container is not checked often.
                        due[run] = time.monotonic() + (20 if status in ("healthy", None) else 1)
