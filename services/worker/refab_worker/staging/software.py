"""Finds the node's software, and wraps a job's command so that it runs in a conda environment or a container."""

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
from refab_common.job_environment.defaults import SUBMITTER_TMPDIR, THREAD_DEFAULTS, THREAD_VARIABLES
from refab_common.names import TORCH_VARIABLES
from refab_common.system.secret_variables import without_secrets
from refab_common.system.unix_users import UnixUser, acting_as
from refab_devices.hdl.tools import tool_labels
from refab_worker.launcher.program import Variables

DETECTED_RUNTIMES = ("apptainer", "singularity", "podman")
"""Docker is used only if the operator names it, because whoever may use its daemon is in effect root."""

TOOL_SECONDS = 60
RUNTIME_VARIABLES = ("PATH", "XDG_RUNTIME_DIR", "CONTAINERS_", "PODMAN_", "APPTAINER_", "SINGULARITY_", "DOCKER_")
"""The prefixes of the variables that a container runtime gets from the worker, and not from the submitter."""
NOT_FOR_A_CONTAINER = (*RUNTIME_VARIABLES, "HOME", "PWD", "TMPDIR", "LD_", "BASH_FUNC_")
LOGIN = re.compile(r"PASSWORD|PASSPHRASE|TOKEN|SECRET|AUTH|USERNAME|DOCKER_CONFIG|DOCKER_CERT")
"""Matches the names of variables with which the worker's account logs in to a registry. Other users never get those."""

# The first line forgets the conda environment that was active on the submitter's machine.
ACTIVATE = """
unset CONDA_PREFIX CONDA_SHLVL CONDA_DEFAULT_ENV
activation=$("$0" {words} "$1") || exit 127
shift
eval "$activation"
exec "$@"
"""


class ContainerAccess(NamedTuple):
    """The folders, devices and variables of the node that a container needs."""

    folder: Path
    """The attempt's directory."""
    variables: Variables
    device_files: Sequence[Path]
    environment: Path | None
    """The JSON file with the submitter's environment variables."""
    user: UnixUser | None
    temporary_parent: Path = Path("/tmp")
    """The folder in which the launcher makes the job's TMPDIR."""


class Software:
    """The node's conda and container runtime, as found when the worker started. Calls that run them block."""

    def __init__(self, runtime: str | None) -> None:
        self._runtime = _first_installed([runtime] if runtime else DETECTED_RUNTIMES) if runtime != "none" else None
        self._kind = os.path.basename(self._runtime or "").replace("singularity", "apptainer")
        if runtime not in (None, "none") and self._kind not in ("apptainer", "podman", "docker"):
            raise BadInput(f"REFAB_CONTAINER_RUNTIME: {runtime!r} is no apptainer, podman or docker that can be run")
        self._conda = _first_installed([os.getenv("CONDA_EXE"), "conda", os.getenv("MAMBA_EXE"), "micromamba"])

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
        own = _worker_variables(user, "MAMBA_", "CONDA_ENVS_", "CONDARC", "CONDA_EXE")
        return program.model_copy(update={"command": command, "variables": program.variables | own})

    def in_container(self, program: Program, spec: JobSpec, access: ContainerAccess) -> Program:
        if not (self._runtime and (image := spec.container)):
            raise BadInput("the node has no container runtime")
        is_path = is_image_path(image)
        if is_path:
            image = os.path.join(program.folder, spec.image_file.target.format() if spec.image_file else image)
        devices = json.loads(access.variables.get("REFAB_DEVICES") or "[]")
        sockets = (Path(one["address"]) for one in devices if str(one["address"]).startswith("/"))
        folders = {str(access.folder), program.folder, *(str(path.parent) for path in sockets if path.is_socket())}
        mounts = [word for folder in sorted(folders) for word in ("--mount", _mount(folder))]
        gpus = [one["address"] for one in devices if one["address"].startswith(("GPU-", "MIG-"))]
        uid, gid = (access.user.uid, access.user.gid) if access.user else (os.getuid(), os.getgid())
        if self._kind == "apptainer":
            options = ["--quiet", "exec", "--no-eval", "--pwd", program.folder]
            # Without this, root's apptainer asks for every capability, which a worker in a container lacks.
            options += ["--userns"] if uid == 0 else []
            options += ["--nv"] if gpus else []
            if access.temporary_parent != Path("/tmp"):  # Apptainer mounts /tmp by itself.
                options += ["--mount", _mount(str(access.temporary_parent))]
            options += [*mounts, image if is_path or "://" in image else f"docker://{image}"]
        else:
            options = ["run", "--rm", "--interactive", "--name", _container_name(access.folder), "--network=host"]
            options += ["--tty"] if program.terminal else []
            options += ["--entrypoint=", "--workdir", program.folder, *mounts]
            options += [f"--device={file}" for file in access.device_files]
            options += [f"--device=nvidia.com/gpu={gpu}" for gpu in gpus]
            options += [f"--env={name}" for name in _variable_names(program, access)]
            options += ["--init", f"--user={uid}:{gid}"] if self._kind == "docker" else []
            if program.max_processes:  # The launcher cannot count the container's processes. Docker's init is one more.
                options += [f"--pids-limit={program.max_processes + (self._kind == 'docker')}"]
            options += ["--rootfs", f"{image}:O"] if is_path else [image.removeprefix("docker://")]
        variables = program.variables | _runtime_variables(access.user)
        if self.detaches:  # The container has its own /tmp, and Podman keeps state that outlives the job in TMPDIR.
            variables["TMPDIR"] = "/tmp" if access.user else os.environ.get("TMPDIR", "/tmp")
            variables[SUBMITTER_TMPDIR] = ""
        command = (self._runtime, *options, *program.command)
        return program.model_copy(update={"command": command, "variables": variables})

    @property
    def detaches(self) -> bool:
        """Whether containers run outside the launcher's process tree, so that the worker must measure and end them."""
        return self._kind in ("podman", "docker")

    def find_container(self, folder: Path, user: UnixUser | None) -> int | None:
        """The pid of the container's first process, once it runs."""
        pid = self._run_runtime(user, "inspect", "--format", "{{.State.Pid}}", _container_name(folder))
        return int(pid) if pid.isdecimal() and pid != "0" else None

    def remove_container(self, folder: Path, user: UnixUser | None) -> None:
        self._run_runtime(user, "kill", _container_name(folder))
        self._run_runtime(user, "rm", "--force", _container_name(folder))

    def _run_runtime(self, user: UnixUser | None, *words: str) -> str:
        """Runs as the job's user, since each user has containers of their own. Returns the output, or nothing."""
        options: dict[str, Any] = {"env": without_secrets(), "cwd": "/", "timeout": TOOL_SECONDS}
        if user:
            options.update(env=_runtime_variables(user), user=user.uid, group=user.gid, extra_groups=user.groups)
        with suppress(OSError, subprocess.TimeoutExpired):
            command = [self._runtime or "", *words]
            return str(subprocess.run(command, capture_output=True, errors="replace", **options).stdout.strip())
        return ""


def memory_of(pid: int) -> int:
    """The memory of a process and its descendants: their PSS, or their RSS where the PSS cannot be read."""
    total = 0
    with suppress(psutil.Error):
        for process in (first := psutil.Process(pid), *first.children(recursive=True)):
            try:
                total += process.memory_full_info().pss
            except psutil.AccessDenied:
                total += process.memory_info().rss
    return total


def _first_installed(names: Sequence[str | None]) -> str | None:
    return next(filter(None, (shutil.which(name) for name in names if name)), None)


def _worker_variables(user: UnixUser | None, *prefixes: str) -> dict[str, str]:
    """The worker's own variables with these prefixes, as far as the job's user may have them."""
    found = {name: value for name, value in without_secrets().items() if name.startswith(prefixes)}
    if not user:
        return found
    with acting_as(user):
        return {name: value for name, value in found.items() if not (LOGIN.search(name) or _is_forbidden_path(value))}


def _is_forbidden_path(value: str) -> bool:
    """Whether the value is a path that the current user cannot reach, such as root's cache. A tool would fail on it."""
    try:
        if value.startswith("/") and ":" not in value:
            os.stat(value)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _runtime_variables(user: UnixUser | None) -> dict[str, str]:
    variables = {"DOCKER_HOST": "", "DOCKER_CONTEXT": ""} | _worker_variables(user, *RUNTIME_VARIABLES, "HOME")
    if user:
        session = f"/run/user/{user.uid}"
        variables |= {"HOME": user.home, "XDG_RUNTIME_DIR": session if os.path.isdir(session) else ""}
    return variables


def _container_name(folder: Path) -> str:
    return f"refab-{hashlib.sha256(bytes(folder)).hexdigest()[:16]}"


def _mount(folder: str) -> str:
    quoted = folder.replace('"', '""')
    return f'type=bind,"source={quoted}","destination={quoted}"'


def _variable_names(program: Program, access: ContainerAccess) -> list[str]:
    """The variables to pass into the container. Only their names go on the command line, which any user can read."""
    names = {"REFAB_JOB_ID", "REFAB_ATTEMPT", "REFAB_ARRAY_INDEX", "REFAB_SCRIPT_FOLDER"}
    names.update(("REFAB_JOB_TOKEN", "REFAB_JOB_GATEWAY", "REFAB_JOB_CA"), program.variables, access.variables)
    if "REFAB_GANG_RANK" in program.variables:
        names.update(TORCH_VARIABLES)
    names.update((*THREAD_VARIABLES, THREAD_DEFAULTS))
    if access.environment:
        names.update(json.loads(access.environment.read_bytes()))
    return sorted(name for name in names if name.isidentifier() and not name.startswith(NOT_FOR_A_CONTAINER))
