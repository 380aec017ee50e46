"""Starts a launcher process, and carries the worker's orders to it. `refab_worker.launcher` describes the protocol.

An *order* is a JSON list on one line, such as a request to run jobs. A *sign* is one byte that the launcher sends back,
for example to say that its journal file has new lines.
"""

import asyncio
import json
import os
import resource
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import refab_common
import refab_worker
from refab_common.contracts.pools import PILOT_MARK
from refab_common.system.processes import LOCAL_CLUSTER_MARK
from refab_worker.domain.core import WorkerSettings
from refab_worker.isolation.memory_cgroups import CgroupLocation
from refab_worker.launcher import signs

PACKAGE_FOLDERS = sorted({str(Path(package.__path__[0]).parent) for package in (refab_worker, refab_common)})
LAUNCHER_CODE = f"import sys; sys.path += {PACKAGE_FOLDERS!r}; from refab_worker.launcher.main import main; main()"
"""The launcher's program. It runs without Python's `site` module, to start faster, and so is told where Refab is."""

JOB_FILE_LIMIT, MAX_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)
"""The limits on open files with which the worker started. It raises its own soft limit, and jobs get the original."""

INHERITED_MARKS = (LOCAL_CLUSTER_MARK, PILOT_MARK)
"""Environment variables that launchers and jobs inherit, so that whoever started the worker can find them."""


def own_variables(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def start_launcher(settings: WorkerSettings, cgroups: CgroupLocation) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Returns the process, and the worker's end of the socket that is the launcher's stdin."""
    ours, theirs = socket.socketpair()
    limits = (settings.stop_grace, settings.queue_patience, JOB_FILE_LIMIT)
    command = [sys.executable, "-I", "-S", "-X", "utf8", "-c", LAUNCHER_CODE, *map(str, limits), *cgroups]
    variables = own_variables("HOME", "LD_LIBRARY_PATH", *INHERITED_MARKS)
    with theirs:
        return subprocess.Popen(command, stdin=theirs.fileno(), env=variables, cwd="/", start_new_session=True), ours


class LauncherConnection(asyncio.Protocol):
    """The worker's socket to one launcher. Orders that are given before it is connected are sent once it is."""

    def __init__(
        self, on_lost: Callable[["LauncherConnection"], None], process: subprocess.Popen[bytes] | None = None
    ) -> None:
        """`process` is None for a launcher that an earlier worker started."""
        self.process = process
        self.pid = process.pid if process else 0
        self.on_signs: Callable[[bytes], None] | None = None
        """The callback for the launcher's signs. It is set while the launcher serves an allocation."""
        self.paused = False
        """While this is set, orders are held back until `order_first` is called."""
        self.can_exec = process is not None
        """Whether the launcher knows `exec` and the other orders that the first release lacked.

        One that an earlier worker started says so with a sign.
        """
        self.can_measure_gpus = process is not None
        self._awaiting_sign: list[tuple[object, ...]] = []
        self._on_lost = on_lost
        self._transport: asyncio.WriteTransport | None = None
        self._unsent = b""
        self._closed = False

    def order(self, *order: object) -> None:
        self.order_all([order])

    def order_if_known(self, *order: object) -> None:
        """Sends an order that a launcher of the first release would die of, and so never sends it to such a one."""
        if self.can_exec:
            self.order(*order)
        else:
            self._awaiting_sign.append(order)

    def order_all(self, orders: Iterable[tuple[object, ...]]) -> None:
        """Sends the orders in one write, since each write wakes the launcher."""
        self._unsent += b"".join(json.dumps(order).encode() + b"\n" for order in orders)
        self._flush()

    def order_first(self, *order: object) -> None:
        """Sends an order ahead of those that were held back, and then those."""
        self._unsent = json.dumps(order).encode() + b"\n" + self._unsent
        self.paused = False
        self._flush()

    def _flush(self) -> None:
        if self._transport and not (self.paused or self._transport.is_closing()):
            self._transport.write(self._unsent)
            self._unsent = b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if not self.pid:
            credentials = transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            self.pid, _, _ = struct.unpack("3i", credentials)
        self._flush()
        if self._closed:
            transport.close()

    def data_received(self, data: bytes) -> None:
        self.can_measure_gpus |= signs.CAN_MEASURE_GPUS in data
        if signs.CAN_EXEC in data:
            self.can_exec = True
            self.order_all(self._awaiting_sign)
            self._awaiting_sign = []
        if self.on_signs:
            self.on_signs(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._on_lost(self)

    def close(self) -> None:
        self._closed = True
        if self._transport:
            self._transport.close()
