"""Listens on this machine's loopback, and connects each client that arrives to a port of a running job."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Self

from refab.channel import Channel
from refab_common.contracts.requests.channels import CHUNK_BYTES
from refab_common.errors import RefabError, Refused
from refab_common.system.sockets import reset_on_close

LOOPBACK = "127.0.0.1"
ACCEPT_RETRY_SECONDS = 0.1
CLOSE_SECONDS = 3.0
"""How long `close` waits for the channels to be closed. The worker closes any that are left by itself."""

OnError = Callable[[RefabError], object]

log = logging.getLogger(__name__)


class PortForward:
    """A local port that leads to a job's. It serves connections in background threads until it is closed.

    A connection that fails is reset, so that its client cannot take a part of the data for the whole.
    """

    def __init__(self, open_channel: Callable[[], Channel], local_port: int, on_error: OnError | None) -> None:
        try:
            self._listener = socket.create_server((LOOPBACK, local_port), backlog=socket.SOMAXCONN)
        except OSError as error:
            cause = (error.strerror or "").partition(" (")[0]
            raise Refused(f"cannot listen on {LOOPBACK}:{local_port} ({cause}); choose another local port") from None
        self.port: int = self._listener.getsockname()[1]
        """The local port."""
        self._open_channel = open_channel
        self._on_error = on_error or (lambda error: log.warning("refab: a forwarded connection failed: %s", error))
        self._connections: set[_Connection] = set()
        self._changed = threading.Condition()
        self._has_stopped_listening = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def finish(self) -> None:
        """Stops listening, and waits until each open connection has delivered all that the job has sent."""
        self._stop_listening()
        with self._changed:
            connections = list(self._connections)
        for connection in connections:
            connection.output_is_over.wait()

    def close(self) -> None:
        """Stops listening, and ends the connections that are still open."""
        self._stop_listening()
        with self._changed:
            for connection in self._connections:
                connection.abort()
            self._changed.wait_for(lambda: not self._connections, CLOSE_SECONDS)

    def _stop_listening(self) -> None:
        if not self._has_stopped_listening.is_set():
            self._has_stopped_listening.set()
            self._listener.shutdown(socket.SHUT_RDWR)  # This wakes the thread that waits in `accept`.
            self._acceptor.join()
            self._listener.close()

    def _accept(self) -> None:
        while not self._has_stopped_listening.is_set():
            try:
                connection = _Connection(self._listener.accept()[0], self._on_error)
            except OSError:  # This process may be out of open files for a while.
                self._has_stopped_listening.wait(ACCEPT_RETRY_SECONDS)
                continue
            with self._changed:
                self._connections.add(connection)
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: "_Connection") -> None:
        try:
            connection.run(self._open_channel)
        finally:
            with self._changed:
                self._connections.remove(connection)
                self._changed.notify_all()


class _Connection:
    """One local connection and its channel. Each direction is copied by a thread of its own."""

    def __init__(self, local: socket.socket, on_error: OnError) -> None:
        self._local = local
        self._on_error = on_error
        self._results = SimpleQueue[Exception | None]()
        """Each direction puts None here when it has ended in order, and otherwise its error."""
        self.output_is_over = threading.Event()
        """All of the job's output has been delivered, or never will be."""
        # Until the job has ended its output, even the death of this process must reach the client as an error.
        reset_on_close(local)
        local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def abort(self) -> None:
        self._results.put(ConnectionAbortedError())

    def run(self, open_channel: Callable[[], Channel]) -> None:
        try:
            with open_channel() as channel:
                for copy in (self._copy_output, self._copy_input):
                    threading.Thread(target=self._run_direction, args=(copy, channel), daemon=True).start()
                for _ in range(2):
                    if error := self._results.get():
                        raise error
        except RefabError as error:
            self._on_error(error)
        except OSError:  # The local client has gone, or the forward is being closed.
            pass
        finally:
            with suppress(OSError):
                self._local.shutdown(socket.SHUT_RD)  # The socket would stay open while a thread waits in `recv`.
            self._local.close()
            self.output_is_over.set()

    def _run_direction(self, copy: Callable[[Channel], None], channel: Channel) -> None:
        try:
            copy(channel)
        except Exception as error:
            self._results.put(error)
        else:
            self._results.put(None)

    def _copy_output(self, channel: Channel) -> None:
        for data, _ in channel.output():
            self._local.sendall(data)
        reset_on_close(self._local, False)
        self._local.shutdown(socket.SHUT_WR)
        self.output_is_over.set()

    def _copy_input(self, channel: Channel) -> None:
        while data := self._local.recv(CHUNK_BYTES):
            if not channel.write(data):
                self.output_is_over.wait()  # What the job sent before it closed the connection may say why it did.
                raise Refused("the job closed a connection before it had read all that was sent to it")
        channel.end_input()
