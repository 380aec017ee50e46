"""Small disks that can be filled: each is a tmpfs, in a mount namespace that only this run sees."""

import ctypes
import os
import subprocess
import sys
from contextlib import contextmanager, suppress

PRIVATE = "CHAOS_HAS_OWN_MOUNTS"
DISK_BYTES = 256 << 20
MS_REMOUNT, MNT_DETACH = 32, 2

_libc = ctypes.CDLL(None, use_errno=True)


def enter_own_mounts():
    """Run this command again in a mount namespace of its own, where the machine allows one."""
    unshare = ["unshare", "--mount", *(["--map-current-user", "--keep-caps"] if os.geteuid() else [])]
    probe = "import ctypes, sys; sys.exit(ctypes.CDLL(None).mount(b'none', b'/tmp', b'tmpfs', 0, None))"
    if has_own_mounts():
        return
    try:
        subprocess.run([*unshare, sys.executable, "-Sc", probe], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        print("No mount namespace is allowed here, so a file-size limit stands in for a full disk.", flush=True)
    else:
        os.execvpe(unshare[0], [*unshare, sys.executable, *sys.orig_argv[1:]], os.environ | {PRIVATE: "1"})


def has_own_mounts():
    return PRIVATE in os.environ


@contextmanager
def small_disk(folder):
    folder.mkdir()
    if has_own_mounts():
        _mount(folder, 0, f"size={DISK_BYTES},mode=755")
    try:
        yield folder
    finally:
        if has_own_mounts():
            _libc.umount2(bytes(folder), MNT_DETACH)


@contextmanager
def filled(disk):
    """Gives a function that shrinks the disk to what it holds, which unlike a filler takes no memory."""
    assert has_own_mounts()

    def shrink():
        room = os.statvfs(disk)
        with suppress(OSError):  # More has been written since, and the next call takes that in.
            _mount(disk, MS_REMOUNT, f"size={max(1, room.f_blocks - room.f_bfree) * room.f_frsize}")

    try:
        yield shrink
    finally:
        _mount(disk, MS_REMOUNT, f"size={DISK_BYTES}")


def _mount(folder, flags, options):
    if _libc.mount(b"none", bytes(folder), b"tmpfs", flags, options.encode()):
        raise OSError(ctypes.get_errno(), f"cannot mount a tmpfs with {options} on {folder}")
