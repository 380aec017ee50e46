"""Reads Refab's events with FastStream, each once and in order.

A consumer of your own can start from `examples/consumer.py`, which imports nothing of Refab. If it must also survive a
restart, it should follow the same three rules as this file:

1. Skip the numbers that were already handled, because a source may publish an event twice.
2. Store the position in the same transaction as the effects of the events.
3. After each lost connection, check that the bus still has that position, and otherwise read from the start.
"""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NoReturn

from faststream import AckPolicy
from faststream.nats import DeliverPolicy, JStream, NatsBroker, NatsCredentials, NatsMessage, NatsSecurity
from nats.js import JetStreamContext
from nats.js.api import ConsumerConfig
from nats.js.errors import NotFoundError

from refab_common.bus.connection import CLOSE_ERRORS, options_for
from refab_common.bus.streams import CONTROL_STREAM, OUTPUT_STREAM, REPLAYED
from refab_common.bus.wire import Span, type_in
from refab_common.errors import Refused
from refab_common.settings import RuntimeSettings
from refab_common.subjects import EVENTS, SPAN_HEADER
from refab_notifier.store import Store

CloudEvent = dict[str, Any]

log = logging.getLogger(__name__)


async def consume(
    settings: RuntimeSettings,
    store: Store,
    types: Container[str],
    handle: Callable[[CloudEvent], None],
    on_start: Callable[[], Awaitable[None]],
) -> NoReturn:
    """Passes each event of these types to `handle`. It raises when the connection ends, and should be called again."""
    failures = asyncio.Queue[Exception]()

    async def on_close() -> None:
        failures.put_nowait(ConnectionError("the connection was closed"))

    broker = _make_broker(settings, on_close)
    client = await broker.connect()
    try:
        await _refuse_replay(client.jetstream())
        start = await _starting_point(client.jetstream(), store)

        # All types are subscribed to, because only a reader that sees all of a source's numbers can notice a gap.
        @broker.subscriber(
            f"{EVENTS}.>",
            stream=JStream(CONTROL_STREAM, declare=False),
            ordered_consumer=True,
            deliver_policy=start.deliver_policy,
            config=start,
            ack_policy=AckPolicy.MANUAL,
            decoder=_leave_encoded,
        )
        async def read(message: NatsMessage) -> None:
            if not failures.empty():
                return
            subject = message.raw_message.subject
            span = Span.read(message.headers)
            if span and span.is_on(subject) and span.follows(store.applied.get(span.source, 0)):
                try:
                    for event in json.loads(message.body) if type_in(subject) in types else ():
                        handle(event)
                except (ValueError, LookupError, TypeError):
                    log.exception("skipped a message on %s that cannot be read", subject)
                except Exception as error:  # FastStream would only log it, and go on with the next message.
                    failures.put_nowait(error)
                    return
                store.note_applied(span.source, span.last)
            store.sequence = message.raw_message.metadata.sequence.stream
            store.span = message.headers.get(SPAN_HEADER)

        await broker.start()
        await on_start()
        raise await failures.get()
    finally:
        with suppress(*CLOSE_ERRORS):
            await client.close()


def _make_broker(settings: RuntimeSettings, on_close: Callable[[], Awaitable[None]]) -> NatsBroker:
    options = options_for(settings, "notifier events")
    tls = options.pop("tls", None)
    credentials = options.pop("user_credentials", None)
    security = NatsCredentials(credentials, ssl_context=tls) if credentials else NatsSecurity(ssl_context=tls)
    options |= {"allow_reconnect": False, "max_reconnect_attempts": 1, "closed_cb": on_close, "ping_interval": 10}
    return NatsBroker(settings.nats_urls, security=security, logger=None, **options)


async def _leave_encoded(message: Any) -> None:
    """Most messages are of types that the consumer does not want, so FastStream need not parse them."""


async def _refuse_replay(jetstream: JetStreamContext) -> None:
    """It also raises NotFoundError until the services have created the streams."""
    if (await jetstream.stream_info(CONTROL_STREAM)).config.description == REPLAYED:
        raise Refused("this bus holds replayed events, and the notifier sends nothing for a replay")
    await jetstream.stream_info(OUTPUT_STREAM)  # A replay refuses a bus that has this stream, so none can begin later.


async def _starting_point(jetstream: JetStreamContext, store: Store) -> ConsumerConfig:
    if store.sequence is None:  # A new notifier has no use for the past.
        since = datetime.fromtimestamp(store.since, UTC)
        return ConsumerConfig(deliver_policy=DeliverPolicy.BY_START_TIME, opt_start_time=since)
    with suppress(NotFoundError):
        last_read = await jetstream.get_msg(CONTROL_STREAM, store.sequence)
        if (last_read.headers or {}).get(SPAN_HEADER) == store.span:
            return ConsumerConfig(deliver_policy=DeliverPolicy.BY_START_SEQUENCE, opt_start_seq=store.sequence + 1)
    return ConsumerConfig(deliver_policy=DeliverPolicy.ALL)
