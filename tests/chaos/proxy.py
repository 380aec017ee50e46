"""A worker's link to one NATS server, on loopback, which can stall or be cut."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, port, target):
        self.port, self._target = port, target
        self._listener = socket.create_server(("127.0.0.1", port))
        self._flowing, self._is_cut, self._ends = threading.Event(), False, set()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def stall(self):
        """As when packets are dropped: nobody is told, and all that was sent arrives once the link is back."""
        self._flowing.clear()

    def cut(self):
        self._is_cut = True
        _hang_up(*self._ends)

    def mend(self):
        self._is_cut = False
        self._flowing.set()

    def close(self):
        _hang_up(self._listener, *self._ends)
        self._flowing.set()

    def _accept(self):
        with self._listener, suppress(OSError):
            while True:
                threading.Thread(target=self._join, args=self._listener.accept()[:1], daemon=True).start()

    def _join(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self._target)) as far:
            self._ends.add(near)
            if not self._is_cut:
                threading.Thread(target=self._copy, args=(far, near), daemon=True).start()
                self._copy(near, far)
        self._ends.discard(near)

    def _copy(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and self._flowing.wait():
                sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*ends):
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
