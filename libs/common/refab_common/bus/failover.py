"""A request that went to a leader which has since died or stopped is given up as soon as its successor answers."""

import asyncio
import time
from contextlib import suppress

import nats.errors
from nats.aio.client import Client
from pydantic import ValidationError

from refab_common.compat import keeping_cancels
from refab_common.contracts.requests.runtime import LeaderUptime

FIRST_LOOK_SECONDS, LOOK_SECONDS = 1.0, 0.3


async def request_of_leader(client: Client, subject: str, data: bytes, seconds: float, tenure_subject: str) -> bytes:
    """Raises TimeoutError early in that case. To send it again blindly would double a slow leader's work."""
    sent_at, reconnects = time.monotonic(), client.stats["reconnects"]
    watchers: list[asyncio.Task[None]] = []

    async def watch() -> None:
        while client.stats["reconnects"] == reconnects:
            waited = time.monotonic() - sent_at
            with suppress(nats.errors.Error, TimeoutError, ValidationError), keeping_cancels():
                reply = await client.request(tenure_subject, b"{}", timeout=LOOK_SECONDS)
                if LeaderUptime.model_validate_json(reply.data, extra="ignore").seconds < waited:
                    break
            await asyncio.sleep(LOOK_SECONDS)
        patience.reschedule(0)

    async with asyncio.timeout(None) as patience:
        loop = asyncio.get_running_loop()
        timer = loop.call_later(FIRST_LOOK_SECONDS, lambda: watchers.append(loop.create_task(watch())))
        try:
            return (await client.request(subject, data, timeout=seconds)).data
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()
