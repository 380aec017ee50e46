"""A minimal NATS client. Stand-ins share the CPUs with what they measure, and a full client costs far more."""

import base64
import json
import select
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from refab_common.bus.credentials import Credential
from refab_common.settings import RuntimeSettings


class Bus:
    def __init__(self, settings: RuntimeSettings) -> None:
        assert settings.nats_credentials
        address, credential = urlsplit(settings.nats_url), Credential.read(settings.nats_credentials)
        self._socket = socket.create_connection((address.hostname, address.port), timeout=60)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with self._socket.makefile("rb", buffering=0) as greeting:
            nonce = json.loads(greeting.readline().removeprefix(b"INFO"))["nonce"]
        signature = base64.b64encode(credential.key.sign(nonce.encode())).decode()
        hello = {"jwt": credential.jwt, "sig": signature, "headers": True, "verbose": False}
        self._unsent, self._unread = [f"CONNECT {json.dumps(hello)}\r\n".encode()], b""

    def close(self) -> None:
        self._socket.close()

    def subscribe(self, subject: str, number: int = 0) -> None:
        self._unsent.append(f"SUB {subject} {number}\r\n".encode())

    def publish(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> None:
        if headers:
            head = "".join(["NATS/1.0\r\n", *(f"{name}: {value}\r\n" for name, value in headers.items()), "\r\n"])
            frame = f"HPUB {subject} {len(head)} {len(head) + len(data)}\r\n{head}"
        else:
            frame = f"PUB {subject} {len(data)}\r\n"
        self._unsent += (frame.encode(), data, b"\r\n")

    def flush(self) -> None:
        if self._unsent:
            self._socket.sendall(b"".join(self._unsent))
            self._unsent = []

    def exchange(self, timeout: float) -> Iterator[tuple[int, bytes]]:
        """Send what is queued, and yield the subscription's number and the data of each message that arrives."""
        self.flush()
        if not select.select([self._socket], [], [], timeout)[0]:
            return
        if not (received := self._socket.recv(256 * 1024)):
            raise ConnectionError("the bus closed the connection")
        buffer, start = self._unread + received, 0
        while (end := buffer.find(b"\r\n", start)) >= 0:
            verb, *words = buffer[start:end].split()
            end += 2
            if verb in (b"MSG", b"HMSG"):
                data_start, data_end = end + (int(words[-2]) if verb == b"HMSG" else 0), end + int(words[-1])
                if (end := data_end + 2) > len(buffer):
                    break
                yield int(words[1]), buffer[data_start:data_end]
            elif verb == b"PING":
                self._unsent.append(b"PONG\r\n")
            elif verb == b"-ERR":
                raise ConnectionError(f"the bus said {b' '.join(words).decode()}")
            start = end
        self._unread = buffer[start:]
