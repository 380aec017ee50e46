"""What software the node has, and the command that runs a job within a conda environment or a container."""

import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from refab_common.contracts.files import CONDA, CONTAINER, is_image_path
from refab_common.contracts.jobs import JobSpec, Program
from refab_common.errors import BadInput
from refab_common.system.secret_variables import without_secrets
from refab_common.system.unix_users import UnixUser, acting_as
from refab_devices.hdl.tools import tool_labels
from refab_worker.launcher.attempt import Variables

FOUND_UNASKED = ("apptainer", "singularity", "podman")
"""Docker has to be named, since whoever may use its daemon is root."""

TOOL_SECONDS = 60
NODES_OWN = ("PATH", "XDG_RUNTIME_DIR", "CONTAINERS_", "PODMAN_", "APPTAINER_", "SINGULARITY_", "DOCKER_")
NOT_FOR_A_CONTAINER = (*NODES_OWN, "HOME", "PWD", "TMPDIR", "LD_", "BASH_FUNC_")
LOGIN = re.compile(r"PASSWORD|PASSPHRASE|TOKEN|SECRET|AUTH|USERNAME|DOCKER_CONFIG|DOCKER_CERT")
"""In the name of a variable with which the worker's account logs in to a registry."""

# The submitter's own active environment means nothing here.
ACTIVATE = """
unset CONDA_PREFIX CONDA_SHLVL CONDA_DEFAULT_ENV
activation=$("$0" {words} "$1") || exit 127
shift
eval "$activation"
exec "$@"
"""


class ContainerAccess(NamedTuple):
    """What a container must be given of the node."""

    folder: Path
    """Its attempt's own."""
    variables: Variables
    device_files: Sequence[Path]
    environment: Path | None
    user: UnixUser | None


class Software:
    def __init__(self, runtime: str | None) -> None:
        self._runtime = _first([runtime] if runtime else FOUND_UNASKED) if runtime != "none" else None
        self._kind = os.path.basename(self._runtime or "").replace("singularity", "apptainer")
        if runtime not in (None, "none") and self._kind not in ("apptainer", "podman", "docker"):
            raise BadInput(f"REFAB_CONTAINER_RUNTIME: {runtime!r} is no apptainer, podman or docker that can be run")
        self._conda = _first([os.environ.get("CONDA_EXE"), "conda", os.environ.get("MAMBA_EXE"), "micromamba"])

    def labels(self) -> dict[str, str]:
        library, version = platform.libc_ver()
        found = {"arch": platform.machine(), "os": platform.system().lower(), library: version, CONTAINER: self._kind}
        found |= tool_labels()
        return {key: value for key, value in found.items() if value} | ({CONDA: ""} if self._conda else {})

    def in_conda(self, program: Program, environment: str, user: UnixUser | None) -> Program:
        if not self._conda:
            raise BadInput("the node has no conda")
        words = "shell activate --shell posix" if "mamba" in os.path.basename(self._conda) else "shell.posix activate"
        shell = shutil.which("bash") or "/bin/sh"  # Many packages' activation scripts need it.
        command = (shell, "-c", ACTIVATE.format(words=words), self._conda, environment, *program.command)
        own = _own(user, "MAMBA_", "CONDA_ENVS_", "CONDARC", "CONDA_EXE")
        return program.model_copy(update={"command": command, "variables": program.variables | own})

    def in_container(self, program: Program, spec: JobSpec, setting: ContainerAccess) -> Program:
        if not (self._runtime and (image := spec.container)):
            raise BadInput("the node has no container runtime")
        if is_path := is_image_path(image):
            image = os.path.join(program.folder, sent.target.format() if (sent := spec.image_file) else image)
        devices = json.loads(setting.variables.get("REFAB_DEVICES") or "[]")
        sockets = (Path(one["address"]) for one in devices if str(one["address"]).startswith("/"))
        folders = {str(setting.folder), program.folder, *(str(path.parent) for path in sockets if path.is_socket())}
        mounts = [word for folder in sorted(folders) for word in ("--mount", _mount(folder))]
        gpus = [one["address"] for one in devices if one["address"].startswith(("GPU-", "MIG-"))]
        uid, gid = (setting.user.uid, setting.user.gid) if setting.user else (os.getuid(), os.getgid())
        if self._kind == "apptainer":
            # As root it would ask for every capability, which a worker that is itself in a container lacks.
            options = ["--quiet", "exec", "--no-eval", "--pwd", program.folder, *["--userns"] * (not uid)]
            options += [*["--nv"] * bool(gpus), *mounts, image if is_path or "://" in image else f"docker://{image}"]
        else:
            options = ["run", "--rm", "--interactive", "--name", _name(setting.folder), "--network=host"]
            options += [*["--tty"] * bool(program.terminal), "--entrypoint=", "--workdir", program.folder, *mounts]
            options += [f"--device={file}" for file in setting.device_files]
            options += [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]
            options += [f"--env={name}" for name in _names(program, setting)]
            options += ["--init", f"--user={uid}:{gid}"] if self._kind == "docker" else []
            options += ["--rootfs", f"{image}:O"] if is_path else [image.removeprefix("docker://")]
        variables = program.variables | _for_runtime(setting.user)
        command = (self._runtime, *options, *program.command)
        return program.model_copy(update={"command": command, "variables": variables})

    @property
    def detaches(self) -> bool:
        """Whether a container can leave its launcher's processes or cgroup, and so needs the calls below."""
        return self._kind in ("podman", "docker")

    def find_container(self, folder: Path, user: UnixUser | None) -> int | None:
        pid = self._ask(user, "inspect", "--format", "{{.State.Pid}}", _name(folder))
        return int(pid) or None if pid.isdecimal() else None

    def remove_container(self, folder: Path, user: UnixUser | None) -> None:
        self._ask(user, "kill", _name(folder))
        self._ask(user, "rm", "--force", _name(folder))

    def _ask(self, user: UnixUser | None, *words: str) -> str:
        """As the job's user, since each has containers of their own."""
        options: dict[str, Any] = {"env": without_secrets(), "cwd": "/", "timeout": TOOL_SECONDS}
        if user:
            options |= {"env": _for_runtime(user), "user": user.uid, "group": user.gid, "extra_groups": user.groups}
        with suppress(OSError, subprocess.TimeoutExpired):
            command = [self._runtime or "", *words]
            return str(subprocess.run(command, capture_output=True, errors="replace", **options).stdout.strip())
        return ""


def memory_of(pid: int) -> int:
    """With its descendants'. Another user's processes show only their RSS."""
    total = 0
    with suppress(psutil.Error):
        for process in (first := psutil.Process(pid), *first.children(recursive=True)):
            try:
                total += process.memory_full_info().pss
            except psutil.AccessDenied:
                total += process.memory_info().rss
    return total


def _first(names: Sequence[str | None]) -> str | None:
    return next(filter(None, (shutil.which(name) for name in names if name)), None)


def _own(user: UnixUser | None, *prefixes: str) -> dict[str, str]:
    found = {name: value for name, value in without_secrets().items() if name.startswith(prefixes)}
    if not user:
        return found
    with acting_as(user):
        return {name: value for name, value in found.items() if not (LOGIN.search(name) or _is_barred(value))}


def _is_barred(value: str) -> bool:
    """Root's own cache or prefix would only make another user's tool fail."""
    try:
        if value.startswith("/") and ":" not in value:
            os.stat(value)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _for_runtime(user: UnixUser | None) -> dict[str, str]:
    variables = {"DOCKER_HOST": "", "DOCKER_CONTEXT": ""} | _own(user, *NODES_OWN, "HOME")
    if user:
        session = f"/run/user/{user.uid}"
        variables |= {"HOME": user.home, "XDG_RUNTIME_DIR": session if os.path.isdir(session) else ""}
    return variables


def _name(folder: Path) -> str:
    return f"refab-{hashlib.sha256(bytes(folder)).hexdigest()[:16]}"


def _mount(folder: str) -> str:
    quoted = folder.replace('"', '""')
    return f'type=bind,"source={quoted}","destination={quoted}"'


def _names(program: Program, setting: ContainerAccess) -> list[str]:
    """Only names, so that no value shows in a list of processes."""
    names = {"REFAB_JOB_ID", "REFAB_ATTEMPT", "REFAB_ARRAY_INDEX", "REFAB_SCRIPT_FOLDER"}
    names.update(program.variables, setting.variables)
    if setting.environment:
        names.update(json.loads(setting.environment.read_bytes()))
    return sorted(name for name in names if name.isidentifier() and not name.startswith(NOT_FOR_A_CONTAINER))
