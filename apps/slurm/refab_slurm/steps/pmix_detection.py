"""Notices a task that looks for a PMIx server, as a program built with Open MPI does.

`srun` has no such server. Without one, Open MPI would let each task go on as a separate MPI world of one rank, and the
job would succeed with a wrong result. So the tasks are told of a server, and the step fails as soon as one calls it.
"""

import os
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

URI_VARIABLES = ("PMIX_SERVER_URI2", "PMIX_SERVER_URI21", "PMIX_SERVER_URI3", "PMIX_SERVER_URI4", "PMIX_SERVER_URI41")
"""Each version of PMIx reads another of these."""


class PmixDetector:
    """A port on loopback that calls `on_client` when a task connects. It never answers, so the task waits meanwhile.

    A client begins by sending its namespace. That is random here, so that no other user can make the step fail.
    """

    def __init__(self, selector: selectors.BaseSelector, on_client: Callable[[], None]) -> None:
        self._selector = selector
        self._on_client = on_client
        self._namespace = f"refab-{os.urandom(12).hex()}"
        self._clients: list[socket.socket] = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    @property
    def variables(self) -> dict[str, str]:
        uri = f"srun.0;tcp4://127.0.0.1:{self._listener.getsockname()[1]}"
        return dict.fromkeys(URI_VARIABLES, uri) | {"PMIX_NAMESPACE": self._namespace, "PMIX_RANK": "0"}

    def _accept(self) -> None:
        with suppress(OSError):
            connection, _ = self._listener.accept()
            self._selector.register(connection, selectors.EVENT_READ, partial(self._read, connection))

    def _read(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        with suppress(OSError):
            if self._namespace.encode() in connection.recv(4096):
                self._clients.append(connection)
                self._on_client()
                return
        connection.close()
