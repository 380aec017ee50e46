"""The process that is one loaded region of an emulated FPGA.

Like hardware, it outlives the worker. It runs as a script without site-packages, so it imports nothing of Refab's.
It reads its orders as JSON from stdin, and closes stdout in silence once it is serving.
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

IDENTIFY, STOP = b"?", b"!"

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


def _receive(connection: socket.socket) -> Iterator[bytes]:
    """All of the input, with its last byte left in the socket.

    A socket that closes with unread input resets its peer. So until that byte is taken, however this process ends,
    the caller gets an error and cannot mistake part of a result for the whole.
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


def _has_hung_up(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    return bool(poller.poll(0))


class _Instance:
    def __init__(self, function: str, address: str) -> None:
        self.listener = _listen(address)
        self._function = function
        self._caller: socket.socket | None = None
        self._lock = threading.Lock()

    def accept(self) -> None:
        connection, _ = self.listener.accept()
        with self._lock:
            # A caller that has gone frees the instance at once, even if its thread has yet to notice.
            if self._caller and not _has_hung_up(self._caller):
                connection.close()
                return
            self._caller = connection
        threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            # Nothing is sent before the input ends, since the caller may not read until then.
            with suppress(OSError), SpooledTemporaryFile(_RESULT_IN_MEMORY) as result:
                for chunk in _compute(self._function, _receive(connection)):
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


def _obey(control: socket.socket, identity: str) -> None:
    connection, _ = control.accept()
    with connection, suppress(OSError):
        connection.settimeout(5)
        if connection.recv(1) == STOP:
            os._exit(0)
        connection.sendall(identity.encode())


def main() -> None:
    orders = json.load(sys.stdin)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    instances = [_Instance(function, address) for address, function in orders["instances"].items()]
    control = _listen(orders["control"])
    by_descriptor = {instance.listener.fileno(): instance for instance in instances}
    callers = select.epoll()
    for descriptor in (*by_descriptor, control.fileno()):
        callers.register(descriptor, select.EPOLLIN)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)

    # Without its lock file or its control socket, no driver could ever stop this process.
    while os.path.exists(orders["lock"]) and os.path.exists(orders["control"]):
        for descriptor, _ in callers.poll(_FOLDER_CHECK_SECONDS):
            if descriptor in by_descriptor:
                by_descriptor[descriptor].accept()
            else:
                _obey(control, orders["identity"])
    for address in (*orders["instances"], orders["control"]):
        with suppress(OSError):
            os.unlink(address)
    with suppress(OSError):  # The device's last region succeeds.
        os.rmdir(os.path.dirname(orders["control"]))
    os._exit(0)


if __name__ == "__main__":
    main()
