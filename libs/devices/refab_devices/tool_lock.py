"""Keeps a second tool off a device, even if the worker that started the first has died.

The tool inherits the lock. The lock's file names the tool's process and deadline, so that the next worker can enforce
the time limit.
"""

import fcntl
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential

from refab_common.system.processes import read_process_stat
from refab_devices.driver import DeviceError
from refab_devices.host import read_attribute

KILL_GRACE_SECONDS = 1.0


def retry_while_locked(timeout: float) -> Retrying:
    """Returns a policy that repeats a non-blocking `flock` until it succeeds or the time is up."""
    is_held = retry_if_exception_type(BlockingIOError)
    return Retrying(retry=is_held, wait=wait_exponential(0.002, max=0.2), stop=stop_after_delay(timeout), reraise=True)


@contextmanager
def locked(path: Path, timeout: float) -> Iterator[int]:
    """Waits for the lock, and yields its file descriptor for the tool to inherit."""
    try:
        descriptor = retry_while_locked(timeout + KILL_GRACE_SECONDS)(_try_lock, path)
    except BlockingIOError:
        raise DeviceError(f"an earlier tool still runs on the device; end the process that holds {path}") from None
    try:
        os.ftruncate(descriptor, 0)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would not do, if the tool left a server behind.
        os.close(descriptor)


def note_holder(descriptor: int, pid: int, timeout: float) -> None:
    """Writes the tool's pid, start time and deadline into the lock's file.

    The final dot shows that the note is complete.
    """
    with suppress(OSError):  # The lock works without the note.
        os.write(descriptor, f"{pid} {_start_tick(pid) or 'ended'} {time.monotonic() + timeout} .".encode())


def _try_lock(path: Path) -> int:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        _free_stale_lock(path)
        raise
    return descriptor


def _free_stale_lock(path: Path) -> None:
    """Removes the lock if the tool that took it has ended, and kills the tool if its time is up."""
    match (read_attribute(path) or "").split():
        case [pid, start_tick, _, "."] if _start_tick(int(pid)) != start_tick:
            path.unlink(missing_ok=True)  # The tool has ended, and a server that it left behind has the lock.
        case [pid, _, deadline, "."] if time.monotonic() > float(deadline):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(int(pid), signal.SIGKILL)


def _start_tick(pid: int) -> str | None:
    """Returns when a process started, which tells it from a later one with the same pid.

    Returns None once it has ended.
    """
    stat = read_process_stat(pid)
    return str(stat.start_tick) if stat and not stat.has_ended else None
