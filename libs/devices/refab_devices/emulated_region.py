"""The program that runs as one loaded region of an emulated FPGA.

Like hardware, it outlives the worker. It runs as a script without site-packages, so it imports nothing of Refab's. It
reads its *orders* as JSON from stdin: its identity, its control socket, its lock file, and the function to serve on
each socket. Once it is serving, it closes stdout without printing anything.

The simulated driver's region process extends the classes here.
"""

import hashlib
import json
import os
import resource
import select
import socket
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from tempfile import SpooledTemporaryFile

TYPE_CHECKING = False  # Importing typing would add to the time of every load.
if TYPE_CHECKING:
    from typing import Any

IDENTIFY, STOP, LOAD = b"?", b"!", b"+"
"""The first byte of each request on the control socket."""
BLANK = "blank"
"""The identity of a region without an image. Otherwise the identity says which image it holds."""

_CHUNK = 1 << 18
_RESULT_IN_MEMORY = 1 << 24
_FOLDER_CHECK_SECONDS = 1


def _compute(function: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
    if function == "gzip":
        compressor = zlib.compressobj(wbits=16 + zlib.MAX_WBITS)
        yield from map(compressor.compress, chunks)
        yield compressor.flush()
    elif function == "sha256":
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
        yield digest.hexdigest().encode()
    else:
        yield from chunks


def receive(connection: socket.socket) -> Iterator[bytes]:
    """Yields all of the input, but leaves its last byte in the socket.

    A socket that closes with unread input resets its peer. So until that byte is taken, however this process ends, the
    caller gets an error and cannot mistake part of a result for the whole.
    """
    with select.epoll() as changes:
        changes.register(connection, select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET)
        ended = False
        while True:
            waiting = connection.recv(_CHUNK, socket.MSG_PEEK)
            if len(waiting) > 1:
                yield connection.recv(len(waiting) - 1)
            elif ended or not waiting:
                yield waiting
                return
            else:
                ended = any(events & (select.EPOLLRDHUP | select.EPOLLHUP) for _, events in changes.poll())


def has_hung_up(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    return bool(poller.poll(0))


class InstanceServer:
    """One instance of a function: a listening socket that serves one caller at a time, in a thread."""

    def __init__(self, address: str, orders: "dict[str, Any]") -> None:
        self.address = address
        self.listener = _listen(address)
        self._orders = orders
        self._caller: socket.socket | None = None
        self._lock = threading.Lock()

    def accept(self) -> None:
        connection, _ = self.listener.accept()
        with self._lock:
            # A caller that has gone frees the instance at once, even if its thread has yet to notice.
            if self._caller and not has_hung_up(self._caller):
                connection.close()
                return
            self._caller = connection
        threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def compute(self, connection: socket.socket) -> Iterator[bytes]:
        """Yields the result for the input on the connection. An OSError resets the connection."""
        return _compute(self._orders["instances"][self.address], receive(connection))

    def _serve(self, connection: socket.socket) -> None:
        try:
            # Nothing is sent before the input ends, since the caller may not read until then.
            with suppress(OSError), SpooledTemporaryFile(_RESULT_IN_MEMORY) as result:
                for chunk in self.compute(connection):
                    result.write(chunk)
                result.seek(0)
                while chunk := result.read(_CHUNK):
                    connection.sendall(chunk)
                connection.recv(1)
        finally:
            with self._lock:
                if self._caller is connection:
                    self._caller = None
                connection.close()


def _listen(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address)
    listener.listen()
    return listener


class RegionServer:
    """A region's instances, and the control socket on which the driver identifies and stops the region."""

    instance_class = InstanceServer
    accepts_loads = True
    """Whether a job that has the whole region may load its own image through the control socket."""

    def __init__(self, orders: "dict[str, Any]") -> None:
        self.instances: dict[int, InstanceServer] = {}
        self._callers = select.epoll()
        self._address: str = orders["control"]
        self._load(orders, os.geteuid())
        self._control = _listen(self._address)
        self._callers.register(self._control, select.EPOLLIN)

    def serve_next(self) -> None:
        # One event at a time, since a load would make the others stale.
        for descriptor, _ in self._callers.poll(_FOLDER_CHECK_SECONDS, 1):
            if descriptor in self.instances:
                self.instances[descriptor].accept()
            else:
                self._answer_control_request()

    def remove_files(self) -> None:
        for address in (*(one.address for one in self.instances.values()), self._address):
            with suppress(OSError):
                os.unlink(address)

    def _load(self, orders: "dict[str, Any]", owner: int) -> None:
        """Replaces the instances.

        It checks their addresses, because a job may have sent the orders to a root process.
        """
        prefix = self._address.removesuffix("control")
        if any(not address.startswith(prefix) or "/" in address[len(prefix) :] for address in orders["instances"]):
            raise ValueError("an address lies outside the region")
        self._identity = BLANK
        while self.instances:
            _, instance = self.instances.popitem()
            os.unlink(instance.address)
            instance.listener.close()
        for address in orders["instances"]:
            instance = self.instance_class(address, orders)
            self.instances[instance.listener.fileno()] = instance
            self._callers.register(instance.listener, select.EPOLLIN)
            os.chown(address, owner, -1)
        self._identity = orders["identity"]

    def _answer_control_request(self) -> None:
        connection, _ = self._control.accept()
        with connection, suppress(OSError, ValueError):
            connection.settimeout(5)
            question = connection.recv(1)
            if question == STOP:
                os._exit(0)
            if question == LOAD and self.accepts_loads:
                orders = json.loads(b"".join(iter(lambda: connection.recv(_CHUNK), b"")))
                self._load(orders, os.stat(self._address).st_uid)
            connection.sendall(self._identity.encode())


def main(region_class: type[RegionServer] = RegionServer) -> None:
    orders = json.load(sys.stdin)
    os.umask(0o077)  # A socket serves its owner only.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    region = region_class(orders)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)

    # Without its lock file or its control socket, no driver could ever stop this process.
    while os.path.exists(orders["lock"]) and os.path.exists(orders["control"]):
        region.serve_next()
    region.remove_files()
    with suppress(OSError):  # This works only for the device's last region, which leaves the folder empty.
        os.rmdir(os.path.dirname(orders["control"]))
    os._exit(0)


if __name__ == "__main__":
    main()
