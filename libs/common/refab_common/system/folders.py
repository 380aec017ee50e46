"""Walks, makes and removes trees of folders that a user controls, however deep they are.

`os.walk`, `os.makedirs`, `os.path.realpath` and `shutil.rmtree` call themselves for each level, so they raise a
RecursionError at about a thousand levels. `os.walk` also silently skips what lies beyond the longest allowed path.

The worker's launcher imports this module, so it must stay cheap to import.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from refab_common.system.atomic_files import AnyPath
from refab_common.system.unix_users import UnixUser, acting_as

_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class TreeEntry(NamedTuple):
    """A file, link or folder that `walk_tree` has found. It is valid only until the walk goes on."""

    name: str
    status: os.stat_result
    parent: int
    """The open folder that holds it, for use as a `dir_fd`."""
    parent_names: list[str]
    """The folders that lead from the top of the tree to it."""
    error: OSError | None = None
    """For a folder, why it could not be read."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def path(self) -> str:
        """Its path from the top of the tree, which may be too long to open."""
        return "/".join((*self.parent_names, self.name))


def walk_tree(top: AnyPath, unlock: bool = False) -> Iterator[TreeEntry]:
    """Yields all that is inside `top`, each folder after its content. It follows no link.

    `unlock` first gives the owner all rights to each folder. The walk keeps only one folder open and returns through
    `..`, so it raises an OSError if a folder that it is in is moved elsewhere.
    """
    current, names = _open_folder(top, None, unlock)
    parent_names: list[str] = []
    # For each folder above the current one: its status, its names that are left, and the status of its subfolder.
    above: list[tuple[os.stat_result, list[str], os.stat_result]] = []
    try:
        while names or above:
            if not names:
                expected, names, status = above.pop()
                current = _replace(current, os.open("..", _OPEN_FOLDER, dir_fd=current))
                if not os.path.samestat(os.fstat(current), expected):
                    raise OSError(errno.ESTALE, "a folder was moved while it was being read", os.fspath(top))
                yield TreeEntry(parent_names.pop(), status, current, parent_names)
                continue
            name = names.pop()
            try:
                status = os.lstat(name, dir_fd=current)
            except FileNotFoundError:
                continue
            if not stat.S_ISDIR(status.st_mode):
                yield TreeEntry(name, status, current, parent_names)
                continue
            try:
                inner, inner_names = _open_folder(name, current, unlock)
            except OSError as error:
                yield TreeEntry(name, status, current, parent_names, error)
                continue
            above.append((os.fstat(current), names, status))
            parent_names.append(name)
            current = _replace(current, inner)
            names = inner_names
    finally:
        os.close(current)


def _open_folder(path: AnyPath, parent: int | None, unlock: bool) -> tuple[int, list[str]]:
    """Returns the open folder and the names in it."""
    if unlock and stat.S_ISDIR(mode := os.lstat(path, dir_fd=parent).st_mode) and mode & 0o700 != 0o700:
        os.chmod(path, 0o700, dir_fd=parent)
    descriptor = os.open(path, _OPEN_FOLDER, dir_fd=parent)
    try:
        os.stat(".", dir_fd=descriptor)  # A folder that may be listed but not entered would have no way back.
        return descriptor, os.listdir(descriptor)
    except OSError:
        os.close(descriptor)
        raise


def _replace(old_descriptor: int, new_descriptor: int) -> int:
    os.close(old_descriptor)
    return new_descriptor


def remove_tree(top: AnyPath) -> None:
    """Removes as much of a folder as it can, including folders that were left unwritable."""
    with suppress(OSError):
        for entry in walk_tree(top, unlock=True):
            with suppress(OSError):
                (os.rmdir if entry.is_folder else os.unlink)(entry.name, dir_fd=entry.parent)
        os.rmdir(top)


def remove_as_owner(path: AnyPath) -> None:
    """Removes a file or a folder. Root deletes a folder's content with its owner's rights, since they control it."""
    with suppress(OSError):
        status = os.lstat(path)
        if not stat.S_ISDIR(status.st_mode):
            os.unlink(path)
            return
        is_another_users = status.st_uid and not os.getuid()
        owner = UnixUser(str(status.st_uid), status.st_uid, status.st_gid, (), "/") if is_another_users else None
        with acting_as(owner):
            remove_tree(path)
        os.rmdir(path)  # Its owner may be unable to write to the folder above it.


def apply_umask(new: int | str, parent: AnyPath, full_mode: int, umask: int | None) -> None:
    """Gives a new file or folder the mode that it would have if this process had a job's umask.

    The process's own umask cannot be changed for this, because its threads share it. As in the kernel, a default ACL of
    the `parent` folder takes the place of any umask.
    """
    if umask is None:
        return
    with suppress(OSError):  # Some file systems have no modes, and refuse to change them.
        mode = stat.S_IMODE(os.stat(new).st_mode)
        wanted = (mode & ~0o777) | (full_mode & ~umask)
        if mode != wanted and not _has_default_acl(parent):
            os.chmod(new, wanted)


def _has_default_acl(folder: AnyPath) -> bool:
    try:
        return "system.posix_acl_default" in os.listxattr(folder)
    except OSError:
        return False


def make_folders(path: AnyPath, umask: int | None = None) -> list[str]:
    """Makes a folder, and those above it that are missing. Returns those that it has made, the outermost first."""
    missing = []
    folder = os.fspath(path)
    while folder and not _is_folder(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    for folder in reversed(missing):
        try:
            os.mkdir(folder, 0o777 & ~(umask or 0))
            apply_umask(folder, os.path.dirname(folder), 0o777, umask)
        except FileExistsError:
            if not os.path.isdir(folder):
                raise
    return missing[::-1]


def _is_folder(folder: str) -> bool:
    """Unlike `os.path.isdir`, this raises for a path that is too long, so that no folder on the way to it is made."""
    try:
        return stat.S_ISDIR(os.stat(folder).st_mode)
    except FileNotFoundError:
        return False


def real_path(path: AnyPath) -> str:
    """Like `os.path.realpath`, but a very long chain of links raises an OSError, as opening it would."""
    try:
        return os.path.realpath(path)
    except RecursionError:
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), os.fspath(path)) from None
