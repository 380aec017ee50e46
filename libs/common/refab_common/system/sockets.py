"""Provides folders with short paths for Unix sockets, whose paths must fit in 108 bytes, and resets connections."""

import hashlib
import os
import shutil
import socket
import stat
import struct
from pathlib import Path

from refab_common.errors import RefabError

# Not TMPDIR, which can be long, and can differ between a process and the one that takes over from it.
_PARENTS = ("/tmp", "/dev/shm", "/var/tmp")


def socket_folder(key: Path, passable: bool = False) -> Path:
    """Returns a private folder that is the same for every call with this key, and creates it if needed.

    Its path is at most 48 bytes long. If it is `passable`, another user can reach a socket in it that they own.
    """
    folder = _folder_of(key)
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        if not _is_private(folder):
            raise RefabError(
                f"{folder} is meant for sockets, but is not this user's private folder; remove it"
            ) from None
    if passable:
        folder.chmod(0o711)
    return folder


def remove_socket_folder(key: Path) -> None:
    folder = _folder_of(key)
    if _is_private(folder):
        shutil.rmtree(folder, ignore_errors=True)


def reset_on_close(connection: socket.socket, enabled: bool = True) -> None:
    """Makes the peer of a TCP connection see an error when it is closed, and not an orderly end."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", enabled, 0))


def _folder_of(key: Path) -> Path:
    digest = hashlib.sha256(os.fsencode(key.resolve())).hexdigest()[:16]
    for parent in _PARENTS:
        if os.access(parent, os.W_OK | os.X_OK):
            return Path(parent, f"refab-{os.geteuid()}-{digest}")
    raise RefabError(f"there is nowhere to put sockets; make one of {', '.join(_PARENTS)} writable")


def _is_private(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except FileNotFoundError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o066
