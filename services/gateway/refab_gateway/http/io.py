"""Reads the bodies of requests within their limits, and writes error replies and streamed replies."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from refab_common.compat import cancellably
from refab_common.contracts.base import Model, Reason
from refab_common.errors import BadInput, NotFound, RefabError, Refused
from refab_common.limits import LARGEST_BODY, check_depth, check_size, too_deep
from refab_gateway.http.disconnects import wait_for_disconnect

JSON_LINES = "application/x-ndjson"
BYTES = "application/octet-stream"
KEEP_ALIVE_SECONDS = 10.0
"""How long a stream may be silent before it gets a blank line. The Python client gives up after twice as long."""

Write = Callable[[bytes], Awaitable[None]]
"""Sends the next piece of a streamed reply."""

_STATUSES = {
    "bad-input": 400,
    "forbidden": 403,
    "not-found": 404,
    "refused": 409,
    "storage-limit": 409,
    "too-fast": 429,
    "unreachable": 503,
}


class Failure(Model):
    """The body of every error reply."""

    error: Reason
    """Why the request was refused, or failed."""


class Unauthenticated(Refused):
    """The request's credential is missing or not valid."""


async def read_body(request: Request, largest: int) -> AsyncIterator[bytes]:
    """Yields the body's chunks. If its Content-Length is over the limit, it is refused before any of it is read."""
    advice = "send less at once"
    check_size("the request", int(request.headers.get("content-length", 0)), largest, advice)
    size = 0
    async for chunk in request.stream():
        size += len(chunk)
        check_size("the request", size, largest, advice)
        yield chunk


async def read_json_object(request: Request) -> dict[str, Any]:
    body = bytearray()
    async for chunk in read_body(request, LARGEST_BODY):
        body += chunk
    if not body and "transfer-encoding" in request.headers:  # No header has told the route that it was left out.
        return {}
    try:
        fields = json.loads(body)  # pydantic's parser refuses the lone surrogates that an environment can hold.
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise BadInput(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise BadInput("the body must be a JSON object")
    check_depth(fields, body)
    return fields


def error_reply(error: RefabError, status: int | None = None) -> Response:
    code = NotFound.code if isinstance(error, NotFound) else error.code  # Its subclass NoRecord is only for the bus.
    if isinstance(error, Unauthenticated):
        status = 401
    body = json.dumps({"error": {"code": code, "message": str(error)}}) + "\n"
    return Response(body, status or _STATUSES.get(code, 500), media_type="application/json")


class StreamedResponse(Response):
    """A reply whose body is written as it is produced, until the producer ends or the client disconnects.

    A failure before the first write is an ordinary error reply. After it, the connection is cut, so that no client
    can take a part for the whole.

    A reply that has begun and then falls silent is kept alive: JSON Lines get a blank line, and other bodies an empty
    write. Each write also checks the caller's token again.
    """

    def __init__(self, produce: Callable[[Write], Coroutine[Any, Any, None]], media_type: str) -> None:
        super().__init__(media_type=media_type)
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False
        written_at = time.monotonic()

        async def write(data: bytes, more: bool = True) -> None:
            nonlocal has_begun, written_at
            written_at = time.monotonic()
            if not has_begun:
                has_begun = True
                headers = [header for header in self.raw_headers if header[0] != b"content-length"]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": data, "more_body": more})

        producer = asyncio.create_task(cancellably(self._produce(write)))
        disconnect = asyncio.create_task(wait_for_disconnect(receive))
        try:
            while not (producer.done() or disconnect.done()):
                seconds = written_at + KEEP_ALIVE_SECONDS - time.monotonic() if has_begun else KEEP_ALIVE_SECONDS
                if seconds > 0:
                    await asyncio.wait([producer, disconnect], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await write(b"\n" if self.media_type == JSON_LINES else b"")
            if producer.done():
                producer.result()
                await write(b"", more=False)
        except RefabError as error:
            if not has_begun:
                await error_reply(error)(scope, receive, send)
            elif self.media_type == JSON_LINES:
                await write(bytes(error_reply(error).body))
        finally:
            producer.cancel()
            disconnect.cancel()
