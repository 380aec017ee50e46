"""Accounts that every Linux system has, and folders that they can reach."""

import os
import pwd
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")


def give(path, user, mode):
    entry = pwd.getpwnam(user)
    os.chown(path, entry.pw_uid, entry.pw_gid)
    path.chmod(mode)
    return path


@contextmanager
def open_folder():
    """Gives a temporary folder that other users can enter, which they cannot do with pytest's own.

    If the tests run as root, it holds a private folder for each of the users root, nobody and daemon.
    """
    folder = Path(tempfile.mkdtemp(prefix="refab-test-", dir="/tmp"))
    try:
        folder.chmod(0o755)
        users = ("root", "nobody", "daemon") if os.getuid() == 0 else ()
        for user in users:
            (folder / user).mkdir()
            (folder / user / "own").write_text(f"{user}'s own\n")
            give(folder / user / "own", user, 0o644)
            give(folder / user, user, 0o700)
        yield folder
    finally:
        shutil.rmtree(folder)
