"""Carries messages between `srun` and a job's nodes, and makes both ends of a TCP connection prove a shared key."""

import json
import os
import socket
import struct
from typing import Any

Message = dict[str, Any]
"""It has a `type`, and the bytes that came with it under `data`."""

_LENGTHS = struct.Struct("!II")
GREETING = b"refab steps 1\n"
NONCE_BYTES = 16
PROOF_BYTES = 32
CONNECT_SECONDS = 30


class Channel:
    """A connection that carries messages. It has no buffer, so a selector can tell when a message has arrived."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.settimeout(None)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A node that has lost its power sends nothing, so it is noticed only by these probes.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 15)

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def send(self, kind: str, data: bytes = b"", **fields: object) -> None:
        """A message to a peer that has gone is dropped. The next `receive` then reports the loss."""
        header = json.dumps({"type": kind, **fields}).encode()
        try:
            self.socket.sendall(_LENGTHS.pack(len(header), len(data)) + header + data)
        except OSError:
            return

    def receive(self) -> Message:
        """Waits for the next message. Its type is `closed` if the peer has gone."""
        try:
            header_length, data_length = _LENGTHS.unpack(_read_exactly(self.socket, _LENGTHS.size))
            body = _read_exactly(self.socket, header_length + data_length)
        except OSError:
            return {"type": "closed"}
        return {**json.loads(body[:header_length]), "data": body[header_length:]}


def _read_exactly(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionError("the connection was closed")
        data += more
    return data


def sign(key: str, text: bytes) -> bytes:
    import hmac  # It loads OpenSSL, which a step on one node has no use for.

    return hmac.digest(key.encode(), text, "sha256")


def _is_signed(proof: bytes, key: str, text: bytes) -> bool:
    import hmac

    return hmac.compare_digest(proof, sign(key, text))


def connect(host: str, port: int, key: str, timeout: float = CONNECT_SECONDS) -> Channel:
    """Raises OSError unless the other end has the key. It sends nothing to a program that is no step daemon."""
    connection = socket.create_connection((host, port), timeout)
    try:
        if _read_exactly(connection, len(GREETING)) != GREETING:
            raise ConnectionError("another program listens on that port")
        own_nonce = os.urandom(NONCE_BYTES)
        nonces = _read_exactly(connection, NONCE_BYTES) + own_nonce
        connection.sendall(own_nonce + sign(key, b"client" + nonces))
        if not _is_signed(_read_exactly(connection, PROOF_BYTES), key, b"server" + nonces):
            raise ConnectionError("the step daemon on that port belongs to another job")
    except OSError:
        connection.close()
        raise
    return Channel(connection)


class Listener:
    """A TCP port that hands out only the connections whose other end has the key.

    Its owner waits until one of `sockets` is readable, and then calls `advance`. No call blocks, so a peer that stays
    silent holds up nobody else.
    """

    MOST_UNPROVEN = 256

    def __init__(self, port: int, key: str, is_loopback_only: bool) -> None:
        is_dual = not is_loopback_only and socket.has_dualstack_ipv6()
        self._socket = socket.create_server(
            ("127.0.0.1" if is_loopback_only else "", port),
            family=socket.AF_INET6 if is_dual else socket.AF_INET,
            dualstack_ipv6=is_dual,
            backlog=socket.SOMAXCONN,
        )
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._key = key
        self._unproven: dict[socket.socket, bytes] = {}
        """For each new connection, our nonce and as much of its answer as has arrived."""

    @property
    def sockets(self) -> list[socket.socket]:
        return [self._socket, *self._unproven]

    def close(self) -> None:
        for one in self.sockets:
            one.close()

    def advance(self, readable: object) -> Channel | None:
        """Returns a channel once its peer has proved the key."""
        if readable is self._socket:
            self._accept()
        elif isinstance(readable, socket.socket) and readable in self._unproven:
            try:
                return self._read_proof(readable)
            except OSError:
                readable.close()
        return None

    def _accept(self) -> None:
        nonce = os.urandom(NONCE_BYTES)
        try:
            connection, _ = self._socket.accept()
            connection.sendall(GREETING + nonce)
        except OSError:
            return
        self._unproven[connection] = nonce
        if len(self._unproven) > self.MOST_UNPROVEN:
            oldest = next(iter(self._unproven))
            del self._unproven[oldest]
            oldest.close()

    def _read_proof(self, connection: socket.socket) -> Channel | None:
        length = 2 * NONCE_BYTES + PROOF_BYTES
        before = self._unproven.pop(connection)
        received = before + connection.recv(length - len(before))
        if len(before) < len(received) < length:
            self._unproven[connection] = received
            return None
        nonces, proof = received[:-PROOF_BYTES], received[-PROOF_BYTES:]
        if len(received) < length or not _is_signed(proof, self._key, b"client" + nonces):
            raise ConnectionError("the peer does not have the key")
        connection.sendall(sign(self._key, b"server" + nonces))
        return Channel(connection)
