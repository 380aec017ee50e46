"""Makes and removes the folder that is an attempt's TMPDIR."""

import os
from contextlib import suppress
from typing import NamedTuple

from refab_common.system.folders import remove_tree
from refab_common.system.unix_users import UnixUser, acting_as


class _Attributes(NamedTuple):
    """These differ if a job has changed a folder, or if somebody has put another one in its place."""

    changed_at: int
    """This alone would show a change, but on most kernels it moves only every few milliseconds."""
    access: object
    """The mode, the owner and the names of the extended attributes, such as a default ACL."""

    @classmethod
    def of(cls, folder: str) -> "_Attributes":
        status = os.lstat(folder)
        extended = os.listxattr(folder, follow_symlinks=False)
        return cls(status.st_ctime_ns, (status.st_mode, status.st_uid, status.st_gid, extended))


_spare_folders: dict[tuple[str, UnixUser | None], tuple[str, _Attributes]] = {}
"""By prefix and user, an empty folder that an earlier job of the launcher's allocation had under another name.

On ext4, making and deleting a folder for each job can halve the rate of short jobs, while a rename is cheap.
"""

_attributes_at_start: dict[str, _Attributes] = {}
"""By its path, the attributes with which the running job has got its folder."""


def make_temporary_folder(prefix: str, user: UnixUser | None) -> str | None:
    """Returns the spare folder or a new one, or None if none can be made."""
    if spare := _spare_folders.pop((prefix, user), None):
        path, earlier = spare
        with suppress(OSError):  # The user's other processes may have changed or removed it since the last job.
            if (attributes := _Attributes.of(path)).access == earlier.access and not os.listdir(path):
                _attributes_at_start[path] = attributes
                return path
        remove_temporary_folder(path, user)
    if folder := make_new_folder(prefix, user):
        with suppress(OSError):  # The folder is then not used again.
            _attributes_at_start[folder] = _Attributes.of(folder)
    return folder


def make_new_folder(prefix: str, user: UnixUser | None) -> str | None:
    folder = _new_name(prefix)
    try:
        os.mkdir(folder, 0o700)
        if user:
            os.chown(folder, user.uid, user.gid, follow_symlinks=False)
    except OSError:
        return None
    return folder


def _new_name(prefix: str) -> str:
    """The name ends at random, so that another user cannot take it first."""
    return prefix + os.urandom(4).hex()


def release_temporary_folder(folder: str, prefix: str, user: UnixUser | None) -> None:
    """Keeps the folder for the next job, under a new name, if this job has left it as it was. Otherwise removes it."""
    at_start = _attributes_at_start.pop(folder, None)
    with suppress(OSError):
        if at_start and at_start == _Attributes.of(folder) and not os.listdir(folder):
            os.rename(folder, spare := _new_name(prefix))
            _spare_folders[prefix, user] = (spare, at_start)
            return
    remove_temporary_folder(folder, user)


def remove_spare_folders() -> None:
    while _spare_folders:
        (_, user), (folder, _) = _spare_folders.popitem()
        remove_temporary_folder(folder, user)


def remove_temporary_folder(folder: str, user: UnixUser | None) -> None:
    """Deletes the content with the user's rights, because the job may have put links there."""
    try:
        os.rmdir(folder)  # Most jobs leave it empty.
    except NotADirectoryError:
        with suppress(OSError):
            os.unlink(folder)
    except OSError:
        with acting_as(user):
            remove_tree(folder)
        with suppress(OSError):
            os.rmdir(folder)  # The user may be unable to write to the folder above it.
