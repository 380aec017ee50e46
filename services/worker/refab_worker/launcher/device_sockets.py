"""The sockets of a shift's emulated and simulated devices, which belong to its jobs' user while the shift lasts."""

import os
from collections.abc import Sequence
from contextlib import suppress

from refab_common.system.unix_users import UnixUser


class DeviceSockets:
    def __init__(self, sockets: Sequence[str] = ()) -> None:
        self._sockets = sockets
        self._holder: int | None = None
        """Unknown at first, since a launcher that was killed gave nothing back."""

    def lend_to(self, user: UnixUser | None) -> None:
        """None takes them back."""
        if self._sockets and self._holder != (uid := user.uid if user else os.geteuid()):
            self._holder = uid
            for path in self._sockets:
                with suppress(OSError):  # A job that has the whole region may have loaded another image.
                    os.chown(path, uid, -1, follow_symlinks=False)
