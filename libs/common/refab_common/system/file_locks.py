"""A lock that several processes on one machine share through a file."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for the lock and holds it. The kernel releases it when its holder ends, even after a kill."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
