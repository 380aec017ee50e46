"""Writes a file so that a reader sees either its old content or its new content, never a part.

The worker's launcher imports this module, so it must stay cheap to import.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter

AnyPath = str | os.PathLike[str]


def fsync_path(path: AnyPath) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_durably(finished: AnyPath, path: AnyPath) -> None:
    """Renames a finished file to `path` in such a way that a power cut leaves the old file or the whole new one."""
    fsync_path(finished)
    os.replace(finished, path)
    fsync_path(os.path.dirname(path) or ".")


@contextmanager
def atomic_writer(
    path: AnyPath, *, mode: int = 0o600, sync: bool = True, temporary_name: str | None = None
) -> Iterator[BufferedWriter]:
    """Yields a temporary file beside `path`, which replaces `path` if the block ends without an error.

    The file gets exactly `mode`, whatever the umask. `sync=False` is faster, but a power cut can lose the write.
    If only one process writes to the folder, give a fixed `temporary_name`: the next write then removes a temporary
    file that a crash left behind.
    """
    temporary = os.path.join(os.path.dirname(path), temporary_name or f".refab-{os.urandom(8).hex()}")
    with suppress(FileNotFoundError):
        os.unlink(temporary)
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            if mode != 0o600:  # No usual umask removes the owner's bits, and some file systems refuse a chmod.
                os.fchmod(descriptor, mode)
            yield file
        (replace_durably if sync else os.replace)(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def write_atomically(path: AnyPath, content: str | bytes, *, mode: int = 0o600, sync: bool = True) -> None:
    """Replaces the file with `content`. By default only its owner can read it, which suits secrets."""
    with atomic_writer(path, mode=mode, sync=sync) as file:
        file.write(content.encode() if isinstance(content, str) else content)
