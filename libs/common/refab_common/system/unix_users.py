"""Chooses the Unix user of a job, and lets a process that runs as root act with that user's rights.

Linux keeps user ids for each thread, and only the C library spreads a change to all threads. This module calls the
kernel directly, so the other threads stay root. The saved user id stays root's too, so the user can neither trace the
process nor read its memory.

The worker's launcher imports this module, so it must stay cheap to import.
"""

import errno
import os
import pwd
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, NamedTuple

from refab_common.errors import Refused

USER_CACHE_SECONDS = 10
KEEP = -1
"""Tells the kernel to leave an id as it is."""

# The numbers of the system calls setgroups, setresgid and setresuid, in the forms that take 32-bit ids.
_SYSCALL_NUMBERS = {"x86_64": (116, 119, 117), "ppc64le": (81, 169, 164), "s390x": (206, 210, 208)}
_SYSCALL_NUMBERS |= dict.fromkeys(("aarch64", "riscv64", "loongarch64"), (159, 149, 147))
_SYSCALL_NUMBERS_32_BIT = dict.fromkeys(("armv6l", "armv7l", "armv8l", "aarch64", "i686", "x86_64"), (206, 210, 208))


class NoUnixUser(Refused):
    """The job has no Unix user that it may run as on this machine."""


class UnixUser(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


_acting_user: ContextVar[UnixUser | None] = ContextVar("acting", default=None)
_is_stranger: ContextVar[bool] = ContextVar("is_stranger", default=False)


def choose_user(mapped: str | None, allow_root: bool) -> UnixUser | None:
    """Returns the user to act as, given the name that a job's owner is mapped to.

    None means this process's own user, which is always the answer if it is not root. The call may block on a directory
    service such as LDAP.
    """
    if os.getuid():
        return None
    if not mapped:
        raise NoUnixUser(
            "its owner is mapped to no Unix user; an operator maps one with "
            "`refab users change NAME --unix-user USER`, and then it has to be submitted again"
        )
    if mapped != "root" and (user := _look_up(mapped, time.monotonic() // USER_CACHE_SECONDS)).uid:
        return user
    if not allow_root:
        raise NoUnixUser(
            f"its owner is mapped to {mapped}, and root's jobs are not allowed; "
            "map the owner to another Unix user and submit it again, or set REFAB_ALLOW_ROOT_JOBS=true there"
        )
    return None


@lru_cache(256)
def _look_up(name: str, period: float) -> UnixUser:
    """`period` is only a part of the cache's key, which makes an entry expire."""
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise NoUnixUser(f"there is no Unix user {name}; add that account there") from None
    return UnixUser(name, entry.pw_uid, entry.pw_gid, tuple(os.getgrouplist(name, entry.pw_gid)), entry.pw_dir)


def own_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # Containers often run under a bare number.
        return f"uid{os.getuid()}"


@contextmanager
def acting_as(user: UnixUser | None, to_spawn: bool = False) -> Iterator[None]:
    """Gives the calling thread the user's rights and none of root's. The block must not await or start a thread.

    With `to_spawn` the real ids change too, so a program that the block starts cannot become root again. The user can
    send signals to this process for as long as that block lasts.
    """
    if user is None or user == _acting_user.get():
        yield
        return
    kernel = _kernel()
    groups = os.getgroups()
    real_gid, gid, _ = os.getresgid()
    token = _acting_user.set(user)
    try:
        try:
            kernel.set_groups(user.groups)
            kernel.set_gids(user.gid if to_spawn else KEEP, user.gid)
            kernel.set_uids(user.uid if to_spawn else KEEP, user.uid)
        except OSError as error:
            raise NoUnixUser(
                f"root may not become {user.name} ({error.strerror}); give it CAP_SETUID and CAP_SETGID there"
            ) from None
        yield
    finally:
        _acting_user.reset(token)
        if os.geteuid():
            kernel.set_uids(0, 0)
        if os.getresgid()[:2] != (real_gid, gid):
            kernel.set_gids(real_gid, gid)
        if os.getgroups() != groups:
            kernel.set_groups(groups)


@contextmanager
def acting_as_stranger() -> Iterator[None]:
    """Makes `opener` refuse the files that this process's own account keeps from other users.

    It stands in for `acting_as` in a process that is not root, and so cannot change its user.
    """
    token = _is_stranger.set(True)
    try:
        yield
    finally:
        _is_stranger.reset(token)


def expand_home(path: str) -> str:
    """Expands `~` to the home of the user who is being acted as."""
    if (user := _acting_user.get()) and path.partition("/")[0] == "~":
        return user.home + path[1:]
    return os.path.expanduser(path)


def opener(path: str, flags: int, mode: int = 0o666) -> int:
    """Opens a file that a user has named. Pass it to `open`.

    A link through /proc/self can lead to any file that this process has open, past the folders that protect it. So this
    checks that the user could also reach the file by its real path.
    """
    if not (_acting_user.get() or _is_stranger.get()):
        return os.open(path, flags, mode)
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, mode)  # Opening a pipe must not block.
    try:
        real = os.readlink(f"/proc/self/fd/{descriptor}")
        status = os.fstat(descriptor)
        is_plain = not (stat.S_ISFIFO(status.st_mode) or real.startswith("/proc/"))
        is_reachable = os.path.isdir(f"{os.path.dirname(real)}/.")
        if not (is_plain and is_reachable) or (_is_stranger.get() and _is_kept_private(real, status)):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _is_kept_private(path: str, status: os.stat_result) -> bool:
    """Says whether the file, or a folder above it, belongs to this process's user and is closed to others."""
    needed = stat.S_IROTH
    while status.st_uid != os.geteuid() or status.st_mode & needed:
        if path == "/":
            return False
        path = os.path.dirname(path)
        status = os.stat(path)
        needed = stat.S_IXOTH
    return True


class _IdSyscalls:
    """The system calls that change the ids of the calling thread alone."""

    def __init__(self) -> None:
        import ctypes

        machine = os.uname().machine
        if not (calls := (_SYSCALL_NUMBERS if sys.maxsize > 2**32 else _SYSCALL_NUMBERS_32_BIT).get(machine)):
            raise NoUnixUser(f"Refab cannot change users on {machine}; run it there as an ordinary user")
        self._ctypes = ctypes
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        self._syscall.argtypes = [ctypes.c_long] * 4
        self._setgroups, self._setresgid, self._setresuid = calls

    def _call(self, number: int, first: int, second: int) -> None:
        if self._syscall(number, first, second, KEEP):
            raise OSError(code := self._ctypes.get_errno(), os.strerror(code))

    def set_groups(self, groups: Sequence[int]) -> None:
        listed = (self._ctypes.c_uint32 * len(groups))(*groups)
        self._call(self._setgroups, len(groups), self._ctypes.addressof(listed))

    def set_gids(self, real: int, effective: int) -> None:
        self._call(self._setresgid, real, effective)

    def set_uids(self, real: int, effective: int) -> None:
        self._call(self._setresuid, real, effective)


@cache
def _kernel() -> _IdSyscalls:
    kernel = _IdSyscalls()
    sys.meta_path.insert(0, _ImportsAsRoot())
    return kernel


class _ImportsAsRoot:
    """An import hook that goes back to root for each import within `acting_as`.

    Libraries import modules on first use, and Python may be installed where the user cannot read it.
    """

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not _acting_user.get():
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = _as_root(lambda: next(filter(None, (one.find_spec(name, path, target) for one in others)), None))()
        if spec and spec.has_location:  # Only such a module has a loader to itself.
            for step in ("create_module", "exec_module"):
                setattr(spec.loader, step, _as_root(getattr(spec.loader, step)))
        return spec


def _as_root(call: Callable[..., Any]) -> Callable[..., Any]:
    def call_as_root(*arguments: Any) -> Any:
        uid = os.geteuid()
        _kernel().set_uids(KEEP, 0)
        try:
            return call(*arguments)
        finally:
            _kernel().set_uids(KEEP, uid)

    return call_as_root
