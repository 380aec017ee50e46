"""Sends a request to a service's leader, and stops waiting for the reply as soon as another process has taken over."""

import asyncio
import time
from contextlib import suppress

import nats.errors
from nats.aio.client import Client
from pydantic import ValidationError

from refab_common.compat import keeping_cancels
from refab_common.contracts.requests.runtime import LeaderUptime

FIRST_CHECK_SECONDS = 1.0
CHECK_INTERVAL_SECONDS = 0.3


async def request_of_leader(client: Client, subject: str, data: bytes, timeout: float, uptime_subject: str) -> bytes:
    """Returns the reply, or raises TimeoutError, after which the caller may send the request again.

    Sending again after a short fixed wait would double the work of a leader that is merely slow. So while the reply is
    late, this asks the leader for how long it has led. It gives up early only if that leader started after the request
    was sent, or if our own connection was interrupted.
    """
    sent_at = time.monotonic()
    reconnects = client.stats["reconnects"]
    watchers: list[asyncio.Task[None]] = []

    async def watch() -> None:
        while client.stats["reconnects"] == reconnects:
            waited = time.monotonic() - sent_at
            with suppress(nats.errors.Error, TimeoutError, ValidationError), keeping_cancels():
                reply = await client.request(uptime_subject, b"{}", timeout=CHECK_INTERVAL_SECONDS)
                if LeaderUptime.model_validate_json(reply.data, extra="ignore").seconds < waited:
                    break
            await asyncio.sleep(CHECK_INTERVAL_SECONDS)
        deadline.reschedule(0)  # This ends the wait below with a TimeoutError.

    async with asyncio.timeout(None) as deadline:
        loop = asyncio.get_running_loop()
        timer = loop.call_later(FIRST_CHECK_SECONDS, lambda: watchers.append(loop.create_task(watch())))
        try:
            return (await client.request(subject, data, timeout=timeout)).data
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()
