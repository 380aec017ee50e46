"""The launcher's descendants. It is their subreaper, so none can leave the tree, not even by `setsid`."""

import ctypes
import os
from contextlib import suppress

PR_SET_CHILD_SUBREAPER = 36
LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


def become_subreaper() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()]


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := _read(f"/proc/{name}/stat").rpartition(b")")[2].split():
            children.setdefault(int(fields[1]), []).append(int(name))
    return children


def descendants() -> list[int]:
    by_parent = None if LISTS_CHILDREN else _children_by_parent()
    found = [os.getpid()]
    for pid in found:
        found += _children(pid) if by_parent is None else by_parent.get(pid, [])
    return found[1:]


def signal_all(number: int) -> None:
    for pid in descendants():
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _kilobytes(path: str, label: bytes) -> int:
    rest = _read(path).partition(label)[2].split(None, 1)
    return int(rest[0]) * 1024 if rest else 0


def memory_in_use() -> int:
    """Summed PSS, which counts a page that forks share once."""
    return sum(
        _kilobytes(f"/proc/{pid}/smaps_rollup", b"\nPss:") or _kilobytes(f"/proc/{pid}/status", b"\nVmRSS:")
        for pid in descendants()
    )


def own_peak() -> int:
    return _kilobytes("/proc/self/status", b"\nVmHWM:")
