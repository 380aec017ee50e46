"""Commands and queries over the bus: both the asking and the answering side."""

import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any

import nats.errors
from faststream.nats import NatsBroker, NatsCredentials, NatsSecurity
from nats.aio.client import Client
from pydantic import ValidationError
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_exponential

from refab_common.bus.connection import BUS_ERRORS, connect, options_for, report_error, was_denied
from refab_common.bus.failover import request_of_leader
from refab_common.bus.wire import MAX_EVENT_BYTES
from refab_common.compat import cancellably, keeping_cancels, reconnect_after_any_error
from refab_common.contracts.base import Model, Reply, Request
from refab_common.contracts.files import SUBMIT_SIDE, OfAttempt
from refab_common.contracts.requests.runtime import GetLeaderUptime, LeaderUptime
from refab_common.errors import BadInput, RefabError, Refused, Unreachable, error_for
from refab_common.settings import RuntimeSettings
from refab_common.subjects import REPLIES, REQUESTS, token
from refab_common.system.retry import keep_trying

Answer = Callable[[Any], Awaitable[Model]]

ANSWER_SECONDS = 5.0

log = logging.getLogger(__name__)


@cache
def reply_type(kind: type[Request[Any]]) -> Any:
    return kind.__mro__[1].__pydantic_generic_metadata__["args"][0]  # type: ignore[attr-defined]


def _subject(service: str, kind: type[Request[Any]], asker: str = "*") -> str:
    """The submit side must know which node asks, and the server vouches only for a subject."""
    subject = f"{REQUESTS}.{token(service)}.{kind.type}"
    return f"{subject}.{asker}" if service == SUBMIT_SIDE else subject


async def ask(
    client: Client, request: Request[Reply], *, service: str | None = None, retry_timeout: float = 20
) -> Reply:
    """Keeps asking for `retry_timeout` seconds while the service is away, so a request may arrive twice."""
    service = service or request.service
    asker = token(request.node) if isinstance(request, OfAttempt) else "*"
    subject, data = _subject(service, type(request), asker), request.model_dump_json().encode()
    if len(data) > MAX_EVENT_BYTES:
        raise BadInput(f"the request is over {MAX_EVENT_BYTES} bytes; send it in parts")

    async def once() -> Reply:
        try:
            with keeping_cancels():
                reply = await _send(client, service, subject, data)
        except (nats.errors.Error, TimeoutError) as error:
            if was_denied(client, subject):
                raise Refused(f"this bus credential may not send {request.type} to the {service}") from None
            raise Unreachable(f"the {service} does not answer; check `refab status` and its log") from error
        if reply.startswith(b'{"error":'):
            raise error_for(**json.loads(reply)["error"])
        result: Reply = reply_type(type(request)).model_validate_json(reply, extra="ignore")
        return result

    with suppress(*([Unreachable] if retry_timeout else [])):
        return await once()
    retrying = AsyncRetrying(
        retry=retry_if_exception_type(Unreachable),
        wait=wait_exponential(0.02, max=0.25),
        stop=stop_after_delay(retry_timeout),
        reraise=True,
    )
    return await retrying(once)


async def ask_until_answered(client: Client, request: Request[Reply]) -> Reply:
    """For work that must not fail only because another service is away for a long time."""
    async for attempt in keep_trying(f"the {request.service}", (Unreachable,)):
        with attempt:
            reply = await ask(client, request)
    return reply


async def _send(client: Client, service: str, subject: str, data: bytes) -> bytes:
    if service.startswith(("worker:", SUBMIT_SIDE)):
        return await _ask_a_worker(client, service, subject, data)
    if service == "gateway":
        return (await client.request(subject, data, timeout=ANSWER_SECONDS)).data
    return await request_of_leader(client, subject, data, ANSWER_SECONDS, _subject(service, GetLeaderUptime))


async def _ask_a_worker(client: Client, service: str, subject: str, data: bytes) -> bytes:
    """A worker may reply only on subjects that name it, so that it cannot answer for anybody else."""
    mine, _, unique = client.new_inbox().rpartition(".")
    inbox = await client.subscribe(f"{mine}.{token(service)}.{unique}")
    try:
        await client.publish(subject, data, inbox.subject)
        if not (reply := (await inbox.next_msg(ANSWER_SECONDS)).data):
            raise nats.errors.NoRespondersError
        return reply
    finally:
        with suppress(nats.errors.Error):
            await inbox.unsubscribe()


async def _raw(message: Any) -> bytes:
    # NATS checks no right to a reply's subject, so an asker could have a service publish where it may not itself.
    if not message.reply_to.startswith((f"{REPLIES}.", "_INBOX.")):
        raise BadInput(f"a request named {message.reply_to!r} for its reply, and is dropped")
    body: bytes = message.body
    return body


async def _raw_from_its_node(message: Any) -> bytes:
    body, asker = await _raw(message), message.raw_message.subject.rpartition(".")[2]
    if token(node := OfAttempt.model_validate_json(body).node) != asker:
        raise BadInput(f"node {asker} asked in the name of {node!r}, and is ignored")
    return body


def _replier(kind: type[Request[Any]], answer: Answer) -> Callable[[bytes], Awaitable[bytes]]:
    async def reply(data: bytes) -> bytes:
        failure: RefabError
        try:
            try:
                request = kind.model_validate_json(data)
            except ValidationError as error:
                raise BadInput(f"not a valid {kind.type}: {error}") from None
            encoded = (await answer(request)).model_dump_json().encode()
            if len(encoded) > MAX_EVENT_BYTES:
                raise RefabError(f"the answer to {kind.type} is too large for the bus; ask for less at once")
            return encoded
        except RefabError as error:
            failure = error
        except Exception as error:
            log.exception("%s failed", kind.type)
            failure = RefabError(f"{kind.type} failed inside Refab ({error!r}); the service's log has more")
        return json.dumps({"error": {"code": failure.code, "message": str(failure)}}).encode()

    return reply


@asynccontextmanager
async def answering(
    settings: RuntimeSettings,
    service: str,
    answers: dict[type[Request[Any]], Answer],
    as_leader: bool = False,
) -> AsyncIterator[Client]:
    """Answer requests, over a connection that reconnects by itself and can also ask."""
    options = options_for(settings, f"{service} requests")
    tls, credentials = options.pop("tls", None), options.pop("user_credentials", None)
    broker = NatsBroker(
        settings.nats_urls,
        security=NatsCredentials(credentials, ssl_context=tls)
        if credentials
        else tls and NatsSecurity(ssl_context=tls),
        reconnect_time_wait=0.2,  # type: ignore[arg-type]
        max_reconnect_attempts=-1,
        ping_interval=3,  # A server that vanishes must be noticed before the inventory takes every node for silent.
        graceful_timeout=0.1,
        logger=None,
        apply_types=False,
        decoder=_raw_from_its_node if service == SUBMIT_SIDE else _raw,
        **options,
    )
    began: float | None = None

    async def tenure(query: GetLeaderUptime) -> LeaderUptime:
        return LeaderUptime(seconds=time.monotonic() - began if began else 0)

    # Copies of the gateway share their requests. A leader must not: a deposed one that is stopped would keep its share.
    queue = "" if as_leader else token(service)
    own: dict[type[Request[Any]], Answer] = {GetLeaderUptime: tenure} if as_leader else {}
    for kind, answer in (answers | own).items():
        # Concurrent, so that commands share a commit and a waiting query holds up no other.
        broker.subscriber(_subject(service, kind), queue=queue, max_workers=2048)(_replier(kind, answer))

    async def probe() -> None:
        """The broker would wait in silence, even for a wrong credential."""
        await (await connect(settings, service)).close()

    async for attempt in keep_trying("the bus", (*BUS_ERRORS, OSError)):
        with attempt:
            await cancellably(probe())
    reconnect_after_any_error(client := await broker.connect(), report_error)
    try:
        await broker.start()
        began = time.monotonic()
        yield client
    finally:
        try:
            with suppress(*BUS_ERRORS, OSError):
                await broker.stop()
        finally:  # A slow stop may be cancelled, and the connection would then reconnect for ever.
            with suppress(*BUS_ERRORS, OSError):
                await client.close()
