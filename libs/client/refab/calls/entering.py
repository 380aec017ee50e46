"""Adds the client's methods that run a command inside a running job, and that reach its ports."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from subprocess import CompletedProcess

from refab.channel import Channel
from refab.connection import Connection, checked_id, new_key
from refab.port_forward import OnError, PortForward
from refab.submission import command_words
from refab_common.contracts.requests.channels import ListeningPorts, OpenedChannel
from refab_common.errors import BadInput, RefabError, Refused

LARGEST_PORT = 65_535


class EnteringCalls(Connection):
    """The part of `Client` that enters running jobs. Only a job's owner may call these methods."""

    def exec(self, id: str, command: Sequence[str] | str, input: bytes = b"") -> CompletedProcess[bytes]:
        """Runs a command inside a running job, and returns its `returncode`, `stdout` and `stderr`.

        A string is run by /bin/sh. To pass data while the command runs, use `open_exec`.
        """
        with self.open_exec(id, command) as channel:

            def send_input() -> None:
                with suppress(RefabError):  # Reading the channel raises it too.
                    channel.write(input)
                    channel.end_input()

            threading.Thread(target=send_input, daemon=True).start()
            pieces = list(channel.output())
        stdout = b"".join(piece[0] for piece in pieces)
        stderr = b"".join(piece[1] for piece in pieces)
        assert channel.exit_code is not None
        return CompletedProcess(command, channel.exit_code, stdout, stderr)

    def open_exec(self, id: str, command: Sequence[str] | str, size: tuple[int, int] | None = None) -> Channel:
        """Starts a command inside a running job. With a `size` in rows and columns, it runs on a terminal."""
        words = command_words(command)
        return self._open_channel(id, "exec", command=words, size=size, term=os.environ.get("TERM") if size else None)

    def ports(self, id: str) -> list[int]:
        """Returns the TCP ports on which a running job's processes listen."""
        return list(self._call(ListeningPorts, f"/jobs/{checked_id(id)}/ports").ports)

    def open_port(self, id: str, port: int) -> Channel:
        """Makes one connection to a TCP port on which a running job listens."""
        return self._open_channel(id, "forward", port=port)

    def forward(self, id: str, port: int, local_port: int = 0, on_error: OnError | None = None) -> PortForward:
        """Makes a running job's port reachable at 127.0.0.1, on `local_port` or else on a free one, until it is closed.

        `on_error` is called with the error of each connection that fails. By default that is logged.
        """
        if not (0 < port <= LARGEST_PORT and 0 <= local_port <= LARGEST_PORT):
            raise BadInput(f"a port is a number from 1 to {LARGEST_PORT}")
        if port not in (ports := self.ports(id)):
            others = f"it listens on {', '.join(map(str, ports))}" if ports else "it has opened no port yet"
            raise Refused(f"job {id} does not listen on port {port}; {others}")
        return PortForward(partial(self.open_port, id, port), local_port, on_error)

    def _open_channel(self, id: str, action: str, **fields: object) -> Channel:
        opened = self._call(OpenedChannel, f"/jobs/{checked_id(id)}/{action}", {"key": new_key(), **fields})
        return Channel(self._call, opened.id)
