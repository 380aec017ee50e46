"""Finds the `nats-server` program, and fetches the system's package of it if it is not installed."""

import os
import shutil
from pathlib import Path

from refab_common.errors import BadInput, RefabError
from refab_ops.programs.system_packages import unpack_package, user_cache


def find_nats_server() -> Path:
    if chosen := os.environ.get("REFAB_NATS_SERVER"):
        if found := shutil.which(chosen):
            return Path(found).absolute()
        raise BadInput(f"REFAB_NATS_SERVER is {chosen!r}, which is not a program; correct it or unset it")
    # Debian installs it in /usr/sbin, which is not on an ordinary user's PATH.
    if found := shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin"):
        return Path(found).absolute()
    try:
        root = unpack_package("nats-server", user_cache())
        for program in root.glob("usr/*bin/nats-server"):
            return program
        raise RefabError(f"{root} does not hold the program; delete that folder")
    except (RefabError, OSError) as error:
        raise RefabError(
            f"nats-server is not on the PATH, and the system's package could not be unpacked: {error}\n"
            "Install nats-server 2.9 or later with your package manager, or download it from "
            "https://nats.io/download, then put it on the PATH or name it in REFAB_NATS_SERVER."
        ) from None
