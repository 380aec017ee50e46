"""Makes and removes the folder that is an attempt's TMPDIR."""

import os
import stat
from contextlib import suppress

from refab_common.system.folders import remove_tree
from refab_common.system.unix_users import UnixUser, acting_as

_spare_folders: dict[tuple[str, int | None], str] = {}
"""By prefix and user id, an empty folder that an earlier job of the launcher's allocation had under another name.

On ext4, making and deleting a folder for each job can halve the rate of short jobs, while a rename is cheap.
"""


def make_temporary_folder(prefix: str, user: UnixUser | None) -> str | None:
    """Returns None if it cannot be made."""
    if spare := _spare_folders.pop((prefix, user.uid if user else None), None):
        return spare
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
    with suppress(OSError):
        if os.lstat(folder).st_mode == stat.S_IFDIR | 0o700 and not os.listdir(folder):
            os.rename(folder, spare := _new_name(prefix))
            _spare_folders[prefix, user.uid if user else None] = spare
            return
    remove_temporary_folder(folder, user)


def remove_spare_folders() -> None:
    while _spare_folders:
        with suppress(OSError):
            os.rmdir(_spare_folders.popitem()[1])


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
