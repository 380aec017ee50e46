"""Starts programs that run or parse a user's design, with as few rights as the worker can give them."""

import os
import subprocess
from collections.abc import Sequence
from typing import Any, NamedTuple

PROGRAMS = {"setpriv": "util-linux", "prlimit": "util-linux"}
"""The programs that confinement needs, and their Debian packages."""

_MAX_FILE_BYTES = 256 << 20


class Confinement(NamedTuple):
    """The Unix user and the memory limit of such a program."""

    uid: int
    gid: int
    memory_bytes: int

    def start(self, command: Sequence[str], *, may_fork: bool = False, **options: Any) -> "subprocess.Popen[bytes]":
        """Starts the program in a process group of its own, with only PATH in its environment.

        The kernel kills it when the calling thread ends, so it cannot outlive a region that is killed.
        """
        user = [f"--reuid={self.uid}", f"--regid={self.gid}", "--clear-groups"] if os.getuid() == 0 else []
        limits = [f"--as={self.memory_bytes}", f"--fsize={_MAX_FILE_BYTES}", "--core=0"]
        if not may_fork:
            limits.append("--nproc=0")
        return subprocess.Popen(
            ["setpriv", *user, "--no-new-privs", "--pdeathsig=KILL", "--", "prlimit", *limits, "--", *command],
            env={"PATH": os.environ.get("PATH", os.defpath)},
            start_new_session=True,
            **options,
        )
