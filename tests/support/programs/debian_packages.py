"""Provides programs that the machine lacks, by unpacking Debian's packages into a cache, or by installing them."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from refab_common.system.atomic_files import write_atomically
from refab_ops.programs.system_packages import unpack_package, user_cache


def package_cache() -> Path:
    """Root runs some programs as the user `nobody`, who cannot enter root's home."""
    return Path("/var/cache/refab") if os.geteuid() == 0 else user_cache()


def library_variables(root: Path) -> dict[str, str]:
    """Returns the environment variables with which a program finds the libraries that were unpacked with it."""
    # PulseAudio's library, which Chromium links to, keeps a part of itself in a folder of its own.
    patterns = ("usr/lib/*-linux-*", "lib/*-linux-*", "usr/lib/*-linux-*/pulseaudio")
    return {"LD_LIBRARY_PATH": os.pathsep.join(str(folder) for pattern in patterns for folder in root.glob(pattern))}


def find_program(name: str) -> Path:
    """Returns the machine's own program, or else a script that runs the one from Debian's package of the same name."""
    if found := shutil.which(name):
        return Path(found)
    root = unpack_package(name, package_cache())
    script = root / "scripts" / name
    if not script.exists():
        variables = [f"{key}={value}" for key, value in library_variables(root).items()]
        command = shlex.join(["/usr/bin/env", *variables, str(root / "usr/bin" / name)])
        script.parent.mkdir(exist_ok=True)
        write_atomically(script, f'#!/bin/sh\nexec {command} "$@"\n', mode=0o755)
    return script


def install_packages(*names: str) -> None:
    """For programs that do not work from a cache. If one is missing, this needs root or sudo."""
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ", *names]
    if subprocess.run(query, capture_output=True, text=True).stdout.split() != ["installed"] * len(names):
        apt = [*(["sudo"] if os.geteuid() else []), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        subprocess.run([*apt, "update"], check=False)  # One broken source makes it fail.
        subprocess.run([*apt, "install", "--yes", "--no-install-recommends", *names], check=True)
