"""Messages that a faulty part, or a newer one, might publish."""

import asyncio
import json
import secrets

from refab_common.bus.connection import BUS_ERRORS, connect
from refab_common.errors import Unreachable
from refab_common.subjects import EVENTS, OUTPUT, SPAN_HEADER, USAGE

SOURCE = "faulty"
SUBJECTS = (
    f"{EVENTS}.job-exited.{SOURCE}.-",
    f"{EVENTS}.node-changed.{SOURCE}.-",
    f"{EVENTS}.allocation-requested.{SOURCE}.-",
    f"{EVENTS}.output-discarded.{SOURCE}.-",
    f"{EVENTS}.jobs-assigned.{SOURCE}.a",
    f"{EVENTS}.of-no-known-type.{SOURCE}.b",
    f"{EVENTS}.short",
    f"{USAGE}.job-usage-sampled.{SOURCE}.-",
    f"{OUTPUT}.{SOURCE}",
)
BODIES = (
    b"",
    b"\xff\x00\xfe",
    b'[{"id": "x", "data": {"job"',
    b"[" * 5000,
    json.dumps([{"id": "", "data": 5}]).encode(),
)
SPANS = ("{} 1 1 0 0",) * 4 + ("", "{} one 1 0 0", "{}\0 1 1 0 0", '{}" 1 1 0 0', "{} 1 -1 0 0")


def publish_malformed(settings, chance):
    async def publish():
        client = await connect(settings, SOURCE)
        try:
            for subject in SUBJECTS * 2:
                span = chance.choice(SPANS).format(f"{SOURCE}/{secrets.token_hex(4)}")
                await client.request(subject, chance.choice(BODIES), 5, headers={SPAN_HEADER: span} if span else None)
        finally:
            await client.close()

    try:
        asyncio.run(publish())
    except (*BUS_ERRORS, OSError) as error:
        raise Unreachable(str(error)) from None
