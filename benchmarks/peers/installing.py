"""Peers' own environments, kept in the user's cache."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import BenchmarkFailed, note

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "refab-benchmarks")
INSTALL_SECONDS = 900

Command = list[str | Path]


def from_pypi(requirement: str) -> Path:
    """Returns the folder of the environment's programs."""

    def commands(folder: Path) -> list[Command]:
        # Our pip does the work, since some systems' Python cannot put one in a new environment.
        pip: Command = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
        return [[sys.executable, "-m", "venv", "--without-pip", folder], [*pip, "install", requirement]]

    return _install(requirement, commands)


def from_conda_forge(*packages: str) -> Path:
    options = ["--yes", "--override-channels", "--channel", "conda-forge", *packages]
    return _install(packages[0], lambda folder: [["micromamba", "create", "--prefix", folder, *options]])


def _install(name: str, commands: Callable[[Path], list[Command]]) -> Path:
    folder = CACHE / name.replace("==", "-")
    if not (marker := folder / ".installed").exists():
        note(f"  installing {name} in {folder}")
        shutil.rmtree(folder, ignore_errors=True)
        for command in commands(folder):
            done = subprocess.run(command, capture_output=True, text=True, timeout=INSTALL_SECONDS)
            if done.returncode:
                raise BenchmarkFailed(f"{name} cannot be installed: {done.stderr[-1000:].strip()}")
        marker.touch()
    return folder / "bin"
