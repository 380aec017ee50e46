"""Lets a job's user connect to the allocation's emulated devices, for as long as the allocation lasts."""

import os
from collections.abc import Sequence
from contextlib import suppress

from refab_common.system.unix_users import UnixUser


class DeviceSockets:
    """The sockets of an allocation's emulated and simulated devices. Only a socket's owner can connect to it."""

    def __init__(self, sockets: Sequence[str] = ()) -> None:
        self._sockets = sockets
        self._holder: int | None = None
        """The uid of their owner. It is unknown at first, since a launcher that was killed did not take them back."""

    def lend_to(self, user: UnixUser | None) -> None:
        """Makes the user their owner. None gives them back to the worker's user."""
        if not self._sockets:
            return
        uid = user.uid if user else os.geteuid()
        if self._holder != uid:
            self._holder = uid
            for path in self._sockets:
                with suppress(OSError):  # A job that has the whole region may have loaded another image.
                    os.chown(path, uid, -1, follow_symlinks=False)
