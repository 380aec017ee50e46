"""An outside consumer in FastStream: `python examples/consumer.py NATS_URL` prints each job as it finishes.

It needs nothing of Refab but its AsyncAPI document, which `refab events asyncapi` prints.
"""

import asyncio
import json
import sys

from faststream import AckPolicy, FastStream
from faststream.nats import JStream, NatsBroker, NatsMessage

broker = NatsBroker(sys.argv[1], logger=None)
applied: dict[str, int] = {}


# All types are read, since a gap in a source's numbers is how a void message is known.
@broker.subscriber(
    "refab.events.>", stream=JStream("REFAB_EVENTS", declare=False), ordered_consumer=True, ack_policy=AckPolicy.MANUAL
)
async def take(message: NatsMessage) -> None:
    source, *numbers = message.headers["Refab-Span"].split()
    first, last, _, confirmed = map(int, numbers)
    if not applied.get(source, 0) < first <= max(applied.get(source, 0), confirmed) + 1:
        return  # It is a repeat, or its source will send it again.
    applied[source] = last
    for event in json.loads(message.body):
        if event["type"] == "job-finished":
            print(event["data"]["job"], event["data"]["state"], flush=True)


asyncio.run(FastStream(broker, logger=None).run())
