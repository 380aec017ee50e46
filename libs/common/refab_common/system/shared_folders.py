"""Tells whether a folder is the same one on two machines, or only has the same path on both."""

import os
import socket
from pathlib import Path

import psutil

_NETWORK_FILE_SYSTEMS = (
    *("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "afs", "panfs", "wekafs", "pvfs"),
    *("ocfs2", "gfs2", "9p", "virtiofs", "fuse."),
)
"""How the names of the file systems begin that several machines can mount."""


def machine_holding(folder: Path) -> tuple[str, ...]:
    """Returns this machine's host name and boot id, or nothing if the folder is on a network file system.

    The host name outlasts a restart, and the boot id is the same in all of the machine's containers.
    """
    real_folder = Path(os.path.realpath(folder))
    mounts = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    file_system = next((mounts[str(path)] for path in (real_folder, *real_folder.parents) if str(path) in mounts), "")
    if file_system.startswith(_NETWORK_FILE_SYSTEMS):
        return ()
    return socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def is_same_folder(folder: Path, inode: int | None, machine: tuple[str, ...]) -> bool:
    """Whether this is the folder for which the submitter found this inode number and this `machine_holding`.

    The number alone is not enough, because machines that were made from one disk image have the same numbers.
    """
    if folder.stat().st_ino != inode:
        return False
    here = machine_holding(folder)
    return not machine or not here or not set(machine).isdisjoint(here)
