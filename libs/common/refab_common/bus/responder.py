"""Answers commands and queries, as a FastStream application with one typed handler for each type of request.

A reply is the JSON of the request's reply model, or `{"error": {"code": ..., "message": ...}}`. `rpc.py` is the asking
side.
"""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any

from faststream import AckPolicy, ExceptionMiddleware, FastStream, StreamMessage
from faststream.nats import NatsBroker, NatsCredentials, NatsMessage, NatsSecurity
from nats.aio.client import Client
from pydantic import ValidationError

from refab_common.bus.connection import BUS_ERRORS, CLOSE_ERRORS, connect, options_for, report_error
from refab_common.bus.rpc import request_subject
from refab_common.bus.wire import MAX_EVENT_BYTES
from refab_common.compat import cancellably, reconnect_after_any_error
from refab_common.contracts.base import Done, Model, Request
from refab_common.contracts.files import SUBMIT_SIDE, OfAttempt
from refab_common.contracts.requests.runtime import EndWaits, GetLeaderUptime, LeaderUptime
from refab_common.errors import BadInput, RefabError
from refab_common.settings import RuntimeSettings
from refab_common.subjects import REPLIES, token
from refab_common.system.retry import keep_trying

Answer = Callable[[Any], Awaitable[Model]]
"""Takes a request and returns its reply, or raises a RefabError."""

CONCURRENT_REQUESTS = 2048
"""How many requests of one type are handled at once.

They run concurrently so that commands share a commit and a waiting query delays no other.
"""
CONCURRENT_WAITS = 1_000_000
"""The same for a type of request that waits for a change.

A limit that one user's waits could reach would hold up everybody's. The gateway limits each user's connections instead.
"""

sender_left = ContextVar[asyncio.Future[None] | None]("sender_left", default=None)
"""Within the handler of a request that waits, this future is done once the sender wants no reply any more."""
_reply_inbox = ContextVar[str]("reply_inbox")

_Waits = dict[str, asyncio.Future[None]]
"""The `sender_left` of each waiting request, by its reply's inbox."""

log = logging.getLogger(__name__)


@asynccontextmanager
async def answering(
    settings: RuntimeSettings, service: str, answers: Mapping[type[Request[Any]], Answer], as_leader: bool = False
) -> AsyncIterator[Client]:
    """Answers requests during the block. Yields the connection, which reconnects by itself and can also ask."""
    started_at: float | None = None
    waits: _Waits = {}

    async def note_connected() -> None:
        """Requests and replies are lost while the connection is down, so their senders must see a new leader."""
        nonlocal started_at
        with suppress(*BUS_ERRORS):
            await client.flush()  # The server has the subscriptions once this returns.
        started_at = time.monotonic()

    broker = _make_broker(settings, service, note_connected)
    app = FastStream(broker, logger=None, serializer=None)

    async def end_waits(request: EndWaits) -> Done:
        for inbox in request.inboxes:
            if left := waits.pop(inbox, None):
                left.set_result(None)
        return Done()

    async def get_uptime(query: GetLeaderUptime) -> LeaderUptime:
        return LeaderUptime(seconds=time.monotonic() - started_at if started_at else 0)

    # Copies of the gateway share the requests through a queue group. A leader must not join one: if it were frozen
    # and then replaced, it would still be given its share.
    queue = "" if as_leader else token(service)
    if as_leader:
        answers = {**answers, GetLeaderUptime: get_uptime, EndWaits: end_waits}
    for kind, answer in answers.items():
        _add_handler(broker, service, queue, kind, _noting_waits(answer, waits) if _can_wait(kind) else answer)

    await _wait_for_bus(settings, service)
    client = await broker.connect()
    reconnect_after_any_error(client, report_error)
    try:
        await app.start()
        await note_connected()
        yield client
    finally:
        try:
            with suppress(*CLOSE_ERRORS):
                await app.stop()
        finally:  # A slow stop may be cancelled, and the connection would then reconnect for ever.
            with suppress(*CLOSE_ERRORS):
                await client.close()


def _can_wait(kind: type[Request[Any]]) -> bool:
    return "patience" in kind.model_fields


def _noting_waits(answer: Answer, waits: _Waits) -> Answer:
    async def answer_and_note(request: Request[Any]) -> Model:
        inbox = _reply_inbox.get()
        waits[inbox] = asyncio.Future()
        sender_left.set(waits[inbox])
        try:
            return await answer(request)
        finally:
            waits.pop(inbox, None)

    return answer_and_note


def _make_broker(settings: RuntimeSettings, service: str, on_reconnect: Callable[[], Awaitable[None]]) -> NatsBroker:
    options = options_for(settings, f"{service} requests")
    tls = options.pop("tls", None)
    credentials = options.pop("user_credentials", None)
    return NatsBroker(
        settings.nats_urls,
        security=NatsCredentials(credentials, ssl_context=tls) if credentials else NatsSecurity(ssl_context=tls),
        reconnect_time_wait=0.2,  # type: ignore[arg-type]
        max_reconnect_attempts=-1,
        reconnected_cb=on_reconnect,
        ping_interval=3,  # A server that vanishes must be noticed before the inventory takes every node for silent.
        graceful_timeout=0.1,
        logger=None,
        # Each handler's decoder validates the request. FastStream's injection would do it again, for a tenth more CPU.
        apply_types=False,
        serializer=None,
        middlewares=[_ERROR_REPLIES],
        **options,
    )


def _add_handler(broker: NatsBroker, service: str, queue: str, kind: type[Request[Any]], answer: Answer) -> None:
    """Subscribes to one type of request. `queue` is the NATS queue group, or empty for none."""
    subscriber = broker.subscriber(
        request_subject(service, kind),
        queue=queue,
        max_workers=CONCURRENT_WAITS if _can_wait(kind) else CONCURRENT_REQUESTS,
        ack_policy=AckPolicy.MANUAL,  # A plain NATS request is never acknowledged, so this only saves a middleware.
    )

    async def decode(message: StreamMessage[Any]) -> Request[Any]:
        _reply_inbox.set(message.reply_to)
        try:
            return kind.model_validate_json(message.body)
        except ValidationError as error:
            raise BadInput(f"not a valid {kind.type}: {error}") from None

    @subscriber(decoder=decode, filter=_names_its_own_node if service == SUBMIT_SIDE else _has_reply_inbox)
    async def handle(request: kind) -> bytes:  # type: ignore[valid-type]
        reply = (await answer(request)).model_dump_json().encode()
        if len(reply) > MAX_EVENT_BYTES:
            raise RefabError(f"the answer to {kind.type} is too large for the bus; ask for less at once")
        return reply


async def _has_reply_inbox(message: StreamMessage[Any]) -> bool:
    """NATS checks no permission for a reply's subject, so a sender could have us publish where it may not itself."""
    return message.reply_to.startswith((f"{REPLIES}.", "_INBOX."))


async def _names_its_own_node(message: StreamMessage[Any]) -> bool:
    """The server vouches only for the node at the end of the subject, so the request must name that same node."""
    sender: str = message.raw_message.subject.rpartition(".")[2]
    return await _has_reply_inbox(message) and token(OfAttempt.model_validate_json(message.body).node) == sender


async def _reply_with_error(error: RefabError) -> bytes:
    return json.dumps({"error": {"code": error.code, "message": str(error)}}).encode()


async def _reply_after_crash(error: Exception, message: NatsMessage) -> bytes:
    wire_type = message.raw_message.subject.split(".")[3]
    log.error("%s failed", wire_type, exc_info=error)
    failure = RefabError(f"{wire_type} failed inside Refab ({error!r}); the service's log has more")
    return await _reply_with_error(failure)


_ERROR_REPLIES = ExceptionMiddleware(publish_handlers={RefabError: _reply_with_error, Exception: _reply_after_crash})


async def _wait_for_bus(settings: RuntimeSettings, service: str) -> None:
    """The broker's own connection would wait without a word in the log, even for a wrong credential."""

    async def probe() -> None:
        await (await connect(settings, service)).close()

    async for attempt in keep_trying("the bus", (*BUS_ERRORS, OSError)):
        with attempt:
            await cancellably(probe())
