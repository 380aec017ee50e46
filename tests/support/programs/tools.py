"""Large programs that the tests in tests/tools need: the machine's own, else from conda-forge into a cache."""

import shutil
import subprocess
from pathlib import Path

from refab_common.system.file_locks import locked
from refab_ops.programs.system_packages import user_cache


def installed_once(name, *commands):
    """Each command gets the folder in place of None."""
    user_cache().mkdir(parents=True, exist_ok=True)
    with locked(user_cache() / f"{name}.lock"):
        if not ((prefix := user_cache() / name) / "complete").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            for command in commands:
                subprocess.run([word or prefix for word in command], check=True)
            (prefix / "complete").touch()
    return prefix / "bin"


def find_tool(program, package):
    if found := shutil.which(program):
        return Path(found)
    assert shutil.which("micromamba"), f"put {program} on the PATH, or micromamba to fetch it"
    return installed_once(package, ["micromamba", "create", "-qy", "-p", None, "-c", "conda-forge", package]) / program
