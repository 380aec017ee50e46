"""Gives the tests a container engine: Docker if one answers on this machine, and otherwise a podman of their own."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from support.containers.podman import running_podman
from support.programs.tools import find_tool, installed_once
from support.servers import docker_answers


@dataclass(frozen=True)
class Engine:
    variables: dict[str, str]
    """With these in its environment, the `docker` program and its `compose` command use this engine."""

    network_prefix: list[str]
    """A command that begins with these words finds the containers' published ports on 127.0.0.1."""


def docker(*words: object, check: bool = True, **options) -> subprocess.CompletedProcess[str]:
    """Runs `docker`. Call it inside `running_engine`."""
    options = ({} if {"input", "stdin"} & options.keys() else {"stdin": subprocess.DEVNULL}) | options
    done = subprocess.run(["docker", *map(str, words)], capture_output=True, text=True, **options)
    assert not (check and done.returncode), f"docker {words} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


@contextmanager
def running_engine() -> Iterator[Engine]:
    """Until the block ends, this process and its children have the engine's variables."""
    before = dict(os.environ)
    with _find_or_start_engine() as engine:
        os.environ.update(engine.variables)
        try:
            yield engine
        finally:
            os.environ.clear()
            os.environ.update(before)


@contextmanager
def _find_or_start_engine() -> Iterator[Engine]:
    if docker_answers() and shutil.which("docker"):
        yield Engine({}, [])
        return
    client = find_tool("docker", "docker-cli=28")
    # podman 4.3 reports a network's name as its id. A newer Compose sees a change, and replaces every container.
    create = ["micromamba", "create", "-qy", "-p", None, "-c", "conda-forge", "docker-compose=2.29"]
    compose = installed_once("docker-compose-2.29", create) / "docker-compose"
    with tempfile.TemporaryDirectory(prefix="refab-podman-") as name:
        (plugins := Path(name, "docker/cli-plugins")).mkdir(parents=True)
        (plugins / "docker-compose").symlink_to(compose)
        with running_podman(Path(name)) as podman:
            variables = {
                "PATH": f"{os.environ['PATH']}{os.pathsep}{client.parent}",
                "DOCKER_HOST": f"unix://{podman.socket}",
                "DOCKER_CONFIG": str(plugins.parent),
                # podman has no BuildKit.
                "DOCKER_BUILDKIT": "0",
                "COMPOSE_BAKE": "false",
            }
            yield Engine(variables, ["nsenter", f"--net=/proc/{podman.pid}/ns/net"])
