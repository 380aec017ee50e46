"""The client's end of a channel, which carries the bytes of one command or TCP connection inside a running job."""

import base64
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Self

from refab.connection import path_segment, with_query
from refab_common.contracts.base import Done
from refab_common.contracts.requests.channels import CHUNK_BYTES, IDLE_SECONDS, ChannelOutput, Written
from refab_common.errors import RefabError

KEEP_ALIVE_SECONDS = IDLE_SECONDS / 5


class Channel:
    """An open channel. One thread may read it while another writes. Close it, or use it in a `with` block.

    Its requests are repeated while a gateway or the bus restarts, and no byte is lost or doubled by that. If the
    channel itself is lost, for example because the job's worker has restarted, its methods raise a RefabError.
    """

    def __init__(self, call: Callable[..., Any], id: str) -> None:
        """`call` sends a request, as `Connection._call` does."""
        self.id = id
        self.exit_code: int | None = None
        """The command's exit code, once all of its output has been read."""
        self.notice: str | None = None
        """Why Refab ended the command, if it did."""
        self._call = call
        self._path = f"/channels/{path_segment(id)}"
        self._sequence = 0
        """The number of the next piece of output, by which the worker recognises a read that is repeated."""
        self._written = 0
        self._failure: RefabError | None = None
        self._used_at = time.monotonic()
        self._is_closed = threading.Event()
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def output(self) -> Iterator[tuple[bytes, bytes]]:
        """Yields pieces of stdout and stderr as pairs, until the output ends. What a port sends counts as stdout."""
        while True:
            piece: ChannelOutput = self._request(ChannelOutput, with_query(self._path, sequence=self._sequence))
            self._sequence += 1
            self.exit_code, self.notice = piece.exit_code, piece.notice
            if piece.stdout or piece.stderr:
                yield piece.stdout, piece.stderr
            if piece.ended:
                return

    def write(self, data: bytes) -> bool:
        """Returns once the job's side has taken all of the data, or returns False if it has closed its input first."""
        start, end = self._written, self._written + len(data)
        while self._written < end:
            done = self._written - start
            encoded = base64.urlsafe_b64encode(data[done : done + CHUNK_BYTES]).decode()
            reply: Written = self._request(Written, self._path, {"offset": self._written, "data": encoded})
            self._written = reply.offset
            if reply.closed:
                break
        return self._written == end

    def end_input(self) -> None:
        """Closes the command's stdin, or this direction of the connection. The output goes on."""
        self._request(Written, self._path, {"offset": self._written, "end": True})

    def resize(self, rows: int, columns: int) -> None:
        self._request(Written, self._path, {"size": (rows, columns)})

    def close(self) -> None:
        """Ends the command or the connection. If the request fails, the worker closes the channel by itself."""
        if not self._is_closed.is_set():
            self._is_closed.set()
            with suppress(RefabError):
                self._call(Done, f"{self._path}/close", {}, retry_timeout=0)

    def _request(self, reply: type, path: str, body: object = None) -> Any:
        """After one request has failed, all fail, so that a reader learns that some input may not have arrived."""
        if self._failure:
            raise self._failure
        self._used_at = time.monotonic()
        try:
            return self._call(reply, path, body)
        except RefabError as error:
            self._failure = self._failure or error
            raise self._failure from None

    def _keep_alive(self) -> None:
        """Shows the worker that the client is still there while it neither reads nor writes."""
        with suppress(RefabError):
            while not self._is_closed.wait(KEEP_ALIVE_SECONDS):
                if time.monotonic() - self._used_at >= KEEP_ALIVE_SECONDS:
                    self._request(Written, self._path, {})
