"""The calls of `docker compose`."""

import json
import os
import subprocess
from typing import Any

from refab_common.errors import RefabError
from refab_ops.compose.deployment import PREFIX, Deployment

ANSWER_SECONDS = 30


def require_engine(deployment: Deployment) -> None:
    for arguments, problem in (
        ("info", "no Docker engine answers ({}); start one, or see that you may use it"),
        ("compose version", "Docker lacks Compose ({}); install the plugin, version 2.24.4 or later"),
    ):
        try:
            _docker(deployment, *arguments.split())
        except _Failed as error:
            raise RefabError(problem.format(error)) from None


def compose(deployment: Deployment, *arguments: str) -> None:
    """Its output is progress, so it goes to stderr."""
    command = ["docker", "compose", *arguments]
    if subprocess.run(command, cwd=deployment.folder, env=_variables(), stdout=2, check=False).returncode:
        raise RefabError(f"`{' '.join(command)}` failed; `refab doctor` and `docker compose logs` say more")


def containers(deployment: Deployment) -> dict[str, dict[str, Any] | None]:
    """For each service that should run, what `docker compose ps` says of it."""
    wanted = _docker(deployment, "compose", "config", "--services").split()
    lines = _docker(deployment, "compose", "ps", "--all", "--format", "json").splitlines()
    found = {row["Service"]: row for row in map(json.loads, lines)}
    return {name: found.get(name) for name in sorted(wanted)}


class _Failed(RefabError):
    pass


def _docker(deployment: Deployment, *arguments: str) -> str:
    try:
        done = subprocess.run(
            ["docker", *arguments],
            cwd=deployment.folder,
            env=_variables(),
            capture_output=True,
            text=True,
            timeout=ANSWER_SECONDS,
            check=False,
        )
    except FileNotFoundError:
        raise RefabError("there is no `docker` program; install Docker Engine with its Compose plugin") from None
    except subprocess.TimeoutExpired:
        raise _Failed(f"`docker {arguments[0]}` took over {ANSWER_SECONDS} s") from None
    if done.returncode:
        raise _Failed(done.stderr.strip().partition("\n")[0] or f"status {done.returncode}")
    return done.stdout


def _variables() -> dict[str, str]:
    """The shell's would win over those of `.env`."""
    ours = (PREFIX, "COMPOSE_FILE", "COMPOSE_PROFILES")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}
