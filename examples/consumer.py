"""An outside consumer in FastStream: `python examples/consumer.py NATS_URL [FILE.creds]` prints jobs as they finish.

It needs nothing of Refab but its AsyncAPI document, which `refab events asyncapi` prints, and for a live cluster the
credential from `refab observers add NAME`. For tls:// with a private authority, set SSL_CERT_FILE.
"""

import asyncio
import json
import sys

from faststream import AckPolicy, FastStream
from faststream.nats import JStream, NatsBroker, NatsCredentials, NatsMessage

security = NatsCredentials.from_file(sys.argv[2]) if sys.argv[2:] else None
broker = NatsBroker(sys.argv[1].split(","), security=security, logger=None)
applied: dict[str, int] = {}


# All types are read, since a gap in a source's numbers is how a void message is known.
@broker.subscriber(
    "refab.events.>", stream=JStream("REFAB_EVENTS", declare=False), ordered_consumer=True, ack_policy=AckPolicy.MANUAL
)
async def take(message: NatsMessage) -> None:
    source, *numbers = message.headers["Refab-Span"].split()
    if source.partition("/")[0].replace(".", "~") != message.raw_message.subject.split(".")[3]:
        return  # The bus vouches for the subject, but not for the header.
    first, last, _, confirmed = map(int, numbers)
    if not applied.get(source, 0) < first <= max(applied.get(source, 0), confirmed) + 1:
        return  # It is a repeat, or its source will send it again.
    applied[source] = last
    for event in json.loads(message.body):
        if event["type"] == "job-finished":
            print(event["data"]["job"], event["data"]["state"], flush=True)


asyncio.run(FastStream(broker, logger=None).run())
