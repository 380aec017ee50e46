"""Sends a command or a query over the bus, and returns its typed reply. `responder.py` is the answering side."""

import json
import time
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import nats.errors
from nats.aio.client import Client
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_exponential

from refab_common.bus.connection import was_denied
from refab_common.bus.failover import LeaderRequests
from refab_common.bus.wire import MAX_EVENT_BYTES
from refab_common.compat import keeping_cancels
from refab_common.contracts.base import Reply, Request
from refab_common.contracts.files import SUBMIT_SIDE, OfAttempt
from refab_common.contracts.requests.runtime import EndWaits, GetLeaderUptime
from refab_common.errors import BadInput, Refused, Unreachable, error_for
from refab_common.subjects import REQUESTS, token
from refab_common.system.retry import keep_trying

ANSWER_SECONDS = 5.0
"""How long one try waits for its reply, beyond the `patience` of a request that waits for a change."""

_leader_requests = WeakKeyDictionary[Client, dict[str, LeaderRequests]]()


@cache
def reply_type(kind: type[Request[Any]]) -> Any:
    """Returns the model in the brackets of a request's first base class, such as `Job` for `Query[Job]`."""
    return kind.__mro__[1].__pydantic_generic_metadata__["args"][0]  # type: ignore[attr-defined]


def request_subject(service: str, kind: type[Request[Any]], node: str = "*") -> str:
    """Returns the subject of a request. `token` gives a name the form that it has within a subject.

    A request to the submit side ends in the node that asks, because the server can vouch only for a subject.
    """
    subject = f"{REQUESTS}.{token(service)}.{kind.type}"
    return f"{subject}.{node}" if service == SUBMIT_SIDE else subject


async def ask(
    client: Client, request: Request[Reply], *, service: str | None = None, retry_timeout: float = 20
) -> Reply:
    """Returns the reply, or raises the RefabError that the service answered with.

    While the service does not answer, the request is sent again for `retry_timeout` seconds. It may thus arrive twice.
    """
    service = service or request.service
    node = token(request.node) if isinstance(request, OfAttempt) else "*"
    subject = request_subject(service, type(request), node)
    if not retry_timeout:
        return await _ask_once(client, request, service, subject)
    began_at = time.monotonic()
    with suppress(Unreachable):  # The first try nearly always succeeds, so it is spared the cost of setting up retries.
        return await _ask_once(client, request, service, subject)

    async def ask_again() -> Reply:
        again = request
        if patience := _patience_of(request):
            again = request.model_copy(update={"patience": max(0, began_at + patience - time.monotonic())})
        return await _ask_once(client, again, service, subject)

    retrying = AsyncRetrying(
        retry=retry_if_exception_type(Unreachable),
        wait=wait_exponential(0.02, max=0.25),
        stop=stop_after_delay(retry_timeout),
        reraise=True,
    )
    return await retrying(ask_again)


async def ask_until_answered(client: Client, request: Request[Reply]) -> Reply:
    """Like `ask`, for work that must not fail only because another service is down for a long time."""
    return await keep_trying(f"the {request.service}", (Unreachable,))(ask, client, request)


def _patience_of(request: Request[Any]) -> float:
    """A request that waits for a change says in its field `patience` for how many seconds it may."""
    patience: float = vars(request).get("patience", 0)
    return patience


async def _ask_once(client: Client, request: Request[Reply], service: str, subject: str) -> Reply:
    data = request.model_dump_json().encode()
    if len(data) > MAX_EVENT_BYTES:
        raise BadInput(f"the request is over {MAX_EVENT_BYTES} bytes; send it in parts")
    try:
        with keeping_cancels():
            reply = await _send(client, service, subject, data, _patience_of(request))
    except (nats.errors.Error, TimeoutError) as error:
        if was_denied(client, subject):
            raise Refused(f"this bus credential may not send {request.type} to the {service}") from None
        raise Unreachable(f"the {service} does not answer; check `refab status` and its log") from error
    if reply.startswith(b'{"error":'):
        raise error_for(**json.loads(reply)["error"])
    result: Reply = reply_type(type(request)).model_validate_json(reply, extra="ignore")
    return result


async def _send(client: Client, service: str, subject: str, data: bytes, patience: float) -> bytes:
    if service.startswith(("worker:", SUBMIT_SIDE)):
        return await _send_to_worker(client, service, subject, data)
    if service == "gateway":
        return (await client.request(subject, data, timeout=ANSWER_SECONDS)).data
    by_service = _leader_requests.setdefault(client, {})
    if service not in by_service:
        subjects = (request_subject(service, kind) for kind in (GetLeaderUptime, EndWaits))
        by_service[service] = LeaderRequests(*subjects)
    return await by_service[service].send(client, subject, data, ANSWER_SECONDS, patience)


async def _send_to_worker(client: Client, service: str, subject: str, data: bytes) -> bytes:
    """A worker may reply only on subjects that contain its name, so that it cannot answer for anybody else."""
    prefix, _, unique = client.new_inbox().rpartition(".")
    inbox = await client.subscribe(f"{prefix}.{token(service)}.{unique}")
    try:
        await client.publish(subject, data, inbox.subject)
        if not (reply := (await inbox.next_msg(ANSWER_SECONDS)).data):
            raise nats.errors.NoRespondersError
        return reply
    finally:
        with suppress(nats.errors.Error):
            await inbox.unsubscribe()
