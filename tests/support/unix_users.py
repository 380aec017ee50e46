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
    """pytest's own are closed to other users. It has a private folder for each of root, nobody and daemon."""
    folder = Path(tempfile.mkdtemp(prefix="refab-test-", dir="/tmp"))
    try:
        folder.chmod(0o755)
        for user in ("root", "nobody", "daemon"):
            (folder / user).mkdir()
            (folder / user / "own").write_text(f"{user}'s own\n")
            give(folder / user / "own", user, 0o644)
            give(folder / user, user, 0o700)
        yield folder
    finally:
        shutil.rmtree(folder)
