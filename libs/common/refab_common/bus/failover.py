"""Sends requests to a service's leader, and stops waiting for their replies as soon as another has taken over.

Sending a request again after a short fixed wait would double the work of a leader that is merely slow. So while a reply
is late, the sender asks the leader for how long it has led, and gives up only the requests that are older than that.
One such check serves all the requests of a connection to that service, however many are waiting.
"""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic import ValidationError

from refab_common.contracts.requests.runtime import EndWaits, LeaderUptime

FIRST_CHECK_SECONDS = 1.0
CHECK_INTERVAL_SECONDS = 0.3
INBOXES_PER_MESSAGE = 2000

_CHECK = "check-"
"""The reply to a check comes to an inbox that ends in this word and in the time at which the check was sent."""


@dataclass(slots=True)
class _Pending:
    reply: asyncio.Future[bytes]
    sent_at: float
    timeout: float
    patience: float
    reconnects: int


class LeaderRequests:
    """The unanswered requests of one connection to one service. It owns their inboxes and their timeouts.

    The connection is an argument of the methods, so that a cache of these objects does not keep it alive.
    """

    def __init__(self, uptime_subject: str, end_waits_subject: str) -> None:
        self._uptime_subject = uptime_subject
        self._end_waits_subject = end_waits_subject
        self._inbox_prefix = ""
        self._numbers = count()
        self._pending: dict[str, _Pending] = {}
        """By inbox, with the oldest first."""
        self._abandoned: list[str] = []
        """The inboxes of waiting requests whose callers have gone. The leader is told, so that it can drop them."""
        self._leader_started_at = 0.0
        self._leader_seen_at = 0.0
        self._watcher: asyncio.Task[None] | None = None

    async def send(self, client: Client, subject: str, data: bytes, timeout: float, patience: float) -> bytes:
        """Returns the reply, or raises TimeoutError or an error of nats-py, after which the caller may send it again.

        The reply may take `patience` seconds longer than `timeout`, but only while the leader answers the checks.
        """
        if not self._inbox_prefix:
            self._inbox_prefix = f"{client.new_inbox()}."
            await client.subscribe(f"{self._inbox_prefix}*", cb=self._receive)
        inbox = f"{self._inbox_prefix}{next(self._numbers)}"
        reply = asyncio.get_running_loop().create_future()
        self._pending[inbox] = _Pending(reply, time.monotonic(), timeout, patience, client.stats["reconnects"])
        if not self._watcher or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch(client))
        try:
            await client.publish(subject, data, inbox)
            answer: bytes = await reply
            return answer
        except (asyncio.CancelledError, TimeoutError):
            if patience:
                self._abandoned.append(inbox)
            raise
        finally:
            del self._pending[inbox]

    async def _receive(self, message: Msg) -> None:
        if pending := self._pending.get(message.subject):
            if pending.reply.done():
                return
            if message.data:
                pending.reply.set_result(message.data)
            else:  # The server's notice that nobody subscribes to the request's subject has no body.
                pending.reply.set_exception(nats.errors.NoRespondersError())
        elif (name := message.subject.removeprefix(self._inbox_prefix)).startswith(_CHECK):
            with suppress(ValidationError):
                uptime = LeaderUptime.model_validate_json(message.data, extra="ignore").seconds
                self._leader_seen_at = time.monotonic()
                self._leader_started_at = int(name.removeprefix(_CHECK)) / 1e9 - uptime
                if self._oldest_sent_at() < self._leader_started_at:
                    self._give_up(reconnects=0)

    def _oldest_sent_at(self) -> float:
        return next((pending.sent_at for pending in self._pending.values()), time.monotonic())

    async def _watch(self, client: Client) -> None:
        while self._pending or self._abandoned:
            await asyncio.sleep(CHECK_INTERVAL_SECONDS)
            self._give_up(client.stats["reconnects"])
            with suppress(nats.errors.Error):
                await self._end_abandoned_waits(client)
                if time.monotonic() - self._oldest_sent_at() >= FIRST_CHECK_SECONDS and client.is_connected:
                    inbox = f"{self._inbox_prefix}{_CHECK}{time.monotonic_ns()}"
                    await client.publish(self._uptime_subject, b"{}", inbox)

    def _give_up(self, reconnects: int) -> None:
        """Fails the requests that are overdue, and those that a new leader or a reconnection may have lost."""
        now = time.monotonic()
        silence = now - self._leader_seen_at
        for pending in self._pending.values():
            overdue = now - pending.sent_at - pending.timeout
            is_late = overdue > pending.patience or (overdue > 0 and silence > pending.timeout)
            is_lost = pending.sent_at < self._leader_started_at or pending.reconnects < reconnects
            if (is_late or is_lost) and not pending.reply.done():
                pending.reply.set_exception(TimeoutError())

    async def _end_abandoned_waits(self, client: Client) -> None:
        inboxes, self._abandoned = self._abandoned, []
        for start in range(0, len(inboxes), INBOXES_PER_MESSAGE):
            request = EndWaits(inboxes=tuple(inboxes[start : start + INBOXES_PER_MESSAGE]))
            await client.publish(self._end_waits_subject, request.model_dump_json().encode(), f"{self._inbox_prefix}-")
