"""Limits the size of a request's line and headers, which uvicorn's fast parser would otherwise buffer without end."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from refab_common.errors import BadInput
from refab_common.limits import LARGEST_HEAD
from refab_common.units import format_size
from refab_gateway.http.io import error_reply

_BODY = error_reply(BadInput(f"the request's line and headers are over the limit of {format_size(LARGEST_HEAD)}")).body
_REFUSAL = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b" % (len(_BODY), bytes(_BODY))
)


class HeaderLimitProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, changed to answer 431 and close the connection when the headers are too long.

    It counts the bytes since the last piece of a body, so the limit also holds for the trailers of a chunked body.
    """

    _bytes_left = LARGEST_HEAD

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            piece, data = data[: self._bytes_left], data[self._bytes_left :]
            self._bytes_left -= len(piece)
            super().data_received(piece)
            if not self._bytes_left:
                self.transport.write(_REFUSAL)
                self.transport.close()

    def on_headers_complete(self) -> None:
        self._bytes_left = LARGEST_HEAD
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_left = LARGEST_HEAD
        super().on_body(body)
