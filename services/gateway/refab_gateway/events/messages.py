"""Reads the events and the time of one message that a stream has stored."""

from datetime import datetime
from typing import Any

from nats.aio.msg import Msg
from pydantic_core import from_json

from refab_common.bus.wire import Span, type_in

CLOCK_SKEW_SECONDS = 60.0
"""How far the bus's clock may be from a service's."""

MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What code may raise when it is given an event that lacks the expected form."""


def stored_at(message: Msg) -> float:
    """Returns when the bus stored the message, in seconds since 1970 by the bus's clock."""
    return message.metadata.timestamp.timestamp()


def events_in(message: Msg) -> list[dict[str, Any]]:
    """Gives a message's events, and raises one of MALFORMED if the envelope of one is wrong.

    Their data is not checked, because people export events to find bad data.
    """
    span = Span.read(message.headers)
    batch = from_json(message.data)
    if span is None or not span.is_on(message.subject) or not isinstance(batch, list):
        raise ValueError
    for number, event in enumerate(batch, span.first):
        datetime.fromisoformat(event["time"])
        found = event["id"], event["source"], event["type"], type(event["data"])
        if "error" in event or found != (f"{span.source}/{number}", span.source, type_in(message.subject), dict):
            raise ValueError
    return batch
