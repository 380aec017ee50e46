"""Makes and removes the folder that is an attempt's TMPDIR."""

import os
from contextlib import suppress

from refab_common.system.folders import remove_tree
from refab_common.system.unix_users import UnixUser, acting_as


def make_temporary_folder(prefix: str, user: UnixUser | None) -> str | None:
    """Returns None if it cannot be made. The name ends at random, so that another user cannot take it first."""
    folder = prefix + os.urandom(4).hex()
    try:
        os.mkdir(folder, 0o700)
        if user:
            os.chown(folder, user.uid, user.gid, follow_symlinks=False)
    except OSError:
        return None
    return folder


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
