"""What a sender gets back for each way in which a request can fail, byte for byte as released workers expect it."""

import asyncio
import json

import pytest

from refab_common.bus.responder import answering
from refab_common.contracts.base import Model, Query
from refab_common.errors import NotFound
from refab_common.subjects import REQUESTS

pytestmark = pytest.mark.heavy


class Echoed(Model):
    text: str


class Echo(Query[Echoed]):
    text: str


async def echo(query):
    if query.text == "refuse":
        raise NotFound("there is no such thing")
    if query.text == "crash":
        raise KeyError("oops")
    if query.text == "invalid reply":
        return Echoed(text=5)
    return Echoed(text="x" * 1_000_000 if query.text == "huge" else query.text)


@pytest.mark.parametrize(
    ("request_body", "start_of_reply", "is_logged"),
    [
        ({"text": "é", "from_a_newer_release": 1}, '{"text":"é"}', False),
        ({"text": "refuse"}, '{"error": {"code": "not-found", "message": "there is no such thing"}}', False),
        ({"text": 5}, '{"error": {"code": "bad-input", "message": "not a valid echo: 1 validation error', False),
        ({"text": "huge"}, '{"error": {"code": "error", "message": "the answer to echo is too large', False),
        ({"text": "crash"}, '{"error": {"code": "error", "message": "echo failed inside Refab (KeyError(', True),
        ({"text": "invalid reply"}, '{"error": {"code": "error", "message": "echo failed inside Refab (', True),
    ],
)
def test_a_request_is_answered_with_its_reply_or_an_error(nats_server, caplog, request_body, start_of_reply, is_logged):
    async def steps():
        async with answering(nats_server.settings(), "worker:n.1", {Echo: echo}) as client:
            return await client.request(f"{REQUESTS}.worker:n~1.echo", json.dumps(request_body).encode(), 60)

    assert asyncio.run(steps()).data.decode().startswith(start_of_reply)
    assert [record.message for record in caplog.records if record.exc_info] == (["echo failed"] if is_logged else [])
