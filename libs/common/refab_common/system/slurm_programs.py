"""Writes the folder that holds Refab's `sbatch`, `squeue` and the rest, and tells such a folder from a real Slurm's.

The programs are written when they are needed, and not installed, because each must name the right Python interpreter,
and because an installed `sbatch` would hide a real one.
"""

import hashlib
import os
import shlex
import stat
import sys
from contextlib import suppress
from pathlib import Path

from refab_common.system.atomic_files import write_atomically

PROGRAMS = (
    "sacct",
    "sacctmgr",
    "salloc",
    "sbatch",
    "scancel",
    "scontrol",
    "sinfo",
    "slurmstepd",
    "squeue",
    "srun",
    "sshare",
)
FOLDER_PREFIX = "refab-slurm-"
LONGEST_INTERPRETER_LINE = 127
"""Older kernels cut off a longer `#!` line."""


def _program_text(name: str) -> bytes:
    """The program ignores PYTHONPATH and its relatives, which in a job describe the job's Python and not Refab's."""
    import_path = sys.path if sys.flags.safe_path else sys.path[1:]  # The first is the script's or the working folder.
    start = f"#!{sys.executable} -IS"
    if len(os.fsencode(start)) > LONGEST_INTERPRETER_LINE or len(start.split()) > 2:
        # Bash runs the second line, and Python takes it for a string. Dash would drop exported shell functions.
        start = f"#!/bin/bash\n'''exec' {shlex.quote(sys.executable)} -IS \"$0\" \"$@\"\n'''"
    lines = [
        start,
        "import sys",
        f"sys.path[:] = {list(map(os.path.abspath, import_path))!a}",
        "from refab_slurm.main import main",
        f"main({name!r})\n",
    ]
    return os.fsencode("\n".join(lines))


def write_slurm_programs(parent: Path) -> Path:
    """Returns the folder of programs inside `parent`, after writing whatever it lacks. Every user may run them.

    Each installation of Refab has a folder of its own, so several can share one `parent`.
    """
    folder = parent / (FOLDER_PREFIX + hashlib.sha256(_program_text("")).hexdigest()[:12])
    with suppress(FileExistsError):
        folder.mkdir(mode=0o755)
        folder.chmod(0o755)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} is not a folder of this user's; remove it")
    for name in set(PROGRAMS).difference(os.listdir(folder)):
        write_atomically(folder / name, _program_text(name), mode=0o755)
    return folder


def without_slurm_programs(search_path: str) -> str:
    """Returns a value of PATH without the folders that `write_slurm_programs` has written, or links to them."""
    folders = search_path.split(os.pathsep)
    return os.pathsep.join(one for one in folders if not Path(os.path.realpath(one)).name.startswith(FOLDER_PREFIX))
