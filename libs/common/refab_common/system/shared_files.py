"""Files that several processes share."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from refab_common.system.private_files import write_private as write_private


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The kernel drops the lock with its holder, so a killed process leaves no stale one."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
