"""Reading requests and writing replies. Each body is validated once, as the message that the bus will carry."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from refab_common.compat import cancellably
from refab_common.contracts.base import Model
from refab_common.errors import BadInput, RefabError
from refab_common.limits import LARGEST_BODY, check_depth, check_size, too_deep
from refab_common.validation import describe_errors

JSON_LINES, BYTES = "application/x-ndjson", "application/octet-stream"

Parsed = TypeVar("Parsed", bound=Model)
Write = Callable[[bytes], Awaitable[None]]

_STATUSES = {"bad-input": 400, "forbidden": 403, "not-found": 404, "refused": 409, "too-fast": 429, "unreachable": 503}


async def read_body(request: Request, largest: int) -> AsyncIterator[bytes]:
    """One that gives its length is refused before any of it is read."""
    size, advice = 0, "send less at once"
    check_size("the request", int(request.headers.get("content-length", 0)), largest, advice)
    async for chunk in request.stream():
        check_size("the request", size := size + len(chunk), largest, advice)
        yield chunk


async def read_object(request: Request) -> dict[str, Any]:
    body = bytearray()
    async for chunk in read_body(request, LARGEST_BODY):
        body += chunk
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


def parse(kind: type[Parsed], fields: dict[str, Any], as_json: bool = False) -> Parsed:
    """Bytes are read as base64 only `as_json`."""
    if unknown := fields.keys() - kind.model_fields.keys():
        raise BadInput(f"{min(unknown)!r} is not a known key; remove it or check its spelling")
    try:
        return kind.model_validate_json(json.dumps(fields)) if as_json else kind.model_validate(fields)
    except ValidationError as error:
        raise BadInput(describe_errors(error)) from None


def query_of(request: Request) -> dict[str, Any]:
    fields: dict[str, Any] = dict(request.query_params)
    for time in ("since", "until"):
        if fields.get(time, "").replace(".", "", 1).isdecimal():
            fields[time] = float(fields[time])
    return fields


def reply(model: Model) -> Response:
    return Response(model.__pydantic_serializer__.to_json(model), media_type="application/json")


def error_reply(error: RefabError, status: int | None = None) -> Response:
    body = json.dumps({"error": {"code": error.code, "message": str(error)}}) + "\n"
    return Response(body, status or _STATUSES.get(error.code, 500), media_type="application/json")


class Streamed(Response):
    """A body that is written as it is produced, until the producer ends or the client leaves.

    A failure before the first write is an ordinary error reply. After it, the connection is cut, so that no client
    can take a part for the whole.
    """

    def __init__(self, produce: Callable[[Write], Coroutine[Any, Any, None]], media_type: str) -> None:
        super().__init__(media_type=media_type)
        self._produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def write(data: bytes, more: bool = True) -> None:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                headers = [header for header in self.raw_headers if header[0] != b"content-length"]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        producer = asyncio.create_task(cancellably(self._produce(write)))
        leaving = asyncio.create_task(client_leaves())
        try:
            await asyncio.wait([producer, leaving], return_when=asyncio.FIRST_COMPLETED)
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
            leaving.cancel()
