"""Limits the gateway's connections, so that nobody can use up its open files and lock the others out.

A connection is *busy* while a user's request is being answered on it, and it then counts against that user's limit.
Every other connection is *idle*: it is between two requests, or it has not shown a valid token. The gateway always
accepts a new connection, and closes an old idle one if there are too many.
"""

import asyncio
import logging
import resource
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from ssl import SSLContext
from typing import NoReturn

from starlette.types import ASGIApp, Receive, Scope, Send

from refab_common.errors import TooFast
from refab_gateway.auth.callers import CALLER
from refab_gateway.http.io import error_reply

CONNECTION = "refab.connection"
"""The key of a request's `Connection` in the `state` of its ASGI scope."""
RESERVED_FILES = 128
"""How many open files are kept free for the bus, the database and the file store."""
FILES_PER_BUSY_CONNECTION = 2
"""Besides its socket, a request may hold a stored file or a connection to the bus."""
MOST_IDLE_CONNECTIONS = 4096
ACCEPTED_AT_ONCE = 16
RETRY_AFTER_SECONDS = 5
WARNING_INTERVAL_SECONDS = 60.0

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Connection:
    socket: socket.socket
    address: str
    is_closed: bool = False


def raise_open_file_limit() -> int:
    """Raises this process's limit on open files as far as the system allows, and returns it."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return hard_limit


class ConnectionLimits:
    """The count of one gateway's connections. It accepts them, and decides which to refuse or to close."""

    def __init__(self, per_user: int, open_files: int) -> None:
        files = max(open_files - RESERVED_FILES, open_files // 2)
        self._per_user = per_user
        self._open_files = open_files
        self._most_idle = min(MOST_IDLE_CONNECTIONS, files // 4)
        self._free_busy = (files - self._most_idle) // FILES_PER_BUSY_CONNECTION
        """How many more connections may become busy."""
        self._busy_by_user = Counter[str]()
        self._idle_by_address: dict[str, dict[Connection, None]] = {}
        """The connection that has been idle for the longest comes first."""
        self._idle_count = 0
        self._warned_at: dict[str, float] = {}
        if (for_one_user := self._free_busy // 2) < per_user:
            log.warning(
                "the limit of %d open files allows one user only %d connections; raise the hard limit, for example "
                "with systemd's LimitNOFILE",
                open_files,
                for_one_user,
            )

    async def accept(
        self, listener: socket.socket, tls: SSLContext | None, make_protocol: Callable[[Connection], asyncio.Protocol]
    ) -> NoReturn:
        """Accepts connections for ever. Each protocol must call `note_closed` when its connection is lost.

        The event loop's own server would hide a connection until its TLS handshake is over, which may be never.
        """
        loop = asyncio.get_running_loop()

        async def set_up(connection: Connection) -> None:
            try:
                await loop.connect_accepted_socket(lambda: make_protocol(connection), connection.socket, ssl=tls)
            except OSError:  # The TLS handshake has failed.
                self.note_closed(connection)

        def take(accepted: socket.socket, address: tuple[str, int]) -> None:
            connection = Connection(accepted, address[0])
            self._add_idle(connection)
            tasks.create_task(set_up(connection))

        listener.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            while True:
                try:
                    take(*await loop.sock_accept(listener))
                    for _ in range(ACCEPTED_AT_ONCE - 1):
                        take(*listener.accept())
                except BlockingIOError:
                    pass
                except OSError as error:
                    self._warn("accept", f"cannot accept a connection ({error.strerror})")
                    await asyncio.sleep(0.1)

    def note_closed(self, connection: Connection) -> None:
        connection.is_closed = True
        self._remove_idle(connection)

    def limit_users(self, app: ASGIApp) -> ASGIApp:
        """This must run after the token has been checked, because it needs to know the caller."""

        async def limited_app(scope: Scope, receive: Receive, send: Send) -> None:
            if not (caller := scope.get(CALLER)):
                return await app(scope, receive, send)
            if cause := self._cause_to_refuse(caller.name):
                self._warn(f"user {caller.name}", f"refusing requests: {cause}")
                refusal = error_reply(TooFast(f"{cause}; end some waits, followed logs or event streams"))
                refusal.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
                return await refusal(scope, receive, send)
            connection = scope["state"][CONNECTION]
            self._remove_idle(connection)
            self._busy_by_user[caller.name] += 1
            self._free_busy -= 1
            try:
                return await app(scope, receive, send)
            finally:
                self._busy_by_user[caller.name] -= 1
                self._free_busy += 1
                self._add_idle(connection)

        return limited_app

    def _cause_to_refuse(self, user: str) -> str | None:
        busy = self._busy_by_user[user]
        if busy >= self._per_user:
            return f"{user} is at the limit of {self._per_user} connections in use (REFAB_USER_CONNECTIONS)"
        if busy >= self._free_busy:  # Each user leaves as many free as they hold, so there is room for the next user.
            return f"{user} has {busy} connections in use, and the gateway may open only {self._open_files} files"
        return None

    def _add_idle(self, connection: Connection) -> None:
        if connection.is_closed:
            return
        self._remove_idle(connection)
        self._idle_by_address.setdefault(connection.address, {})[connection] = None
        self._idle_count += 1
        if self._idle_count > self._most_idle:
            of_fullest_address = max(self._idle_by_address.values(), key=len)
            oldest = next(iter(of_fullest_address))
            self._warn("idle", f"over {self._most_idle} connections are idle; closing the oldest from {oldest.address}")
            self.note_closed(oldest)
            with suppress(OSError):
                oldest.socket.shutdown(socket.SHUT_RDWR)  # The event loop owns the socket, and now closes it.

    def _remove_idle(self, connection: Connection) -> None:
        of_address = self._idle_by_address.get(connection.address, {})
        if connection in of_address:
            del of_address[connection]
            self._idle_count -= 1
            if not of_address:
                del self._idle_by_address[connection.address]

    def _warn(self, topic: str, text: str) -> None:
        """Logs at most one warning a minute on each topic, so that a flood of connections does not flood the log."""
        now = time.monotonic()
        if topic not in self._warned_at or now - self._warned_at[topic] >= WARNING_INTERVAL_SECONDS:
            self._warned_at[topic] = now
            log.warning("%s", text)
