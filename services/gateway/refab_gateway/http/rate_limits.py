"""Limits the rate of each user's requests, and of each address's wrong tokens. Each gateway counts for itself."""

import math
import time
from hashlib import sha256

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from refab_common.errors import TooFast
from refab_gateway.auth.callers import CALLER
from refab_gateway.http.io import error_reply

BURST_SECONDS = 10
"""A burst may hold as many requests as the rate allows in this time."""
MOST_REMEMBERED = 10_000
"""The most users, addresses or accepted tokens that a limiter keeps in memory."""


class Buckets:
    """A rate limiter with one token bucket for each key. A bucket is stored as the time at which it is full again."""

    def __init__(self, per_second: float) -> None:
        self._interval = 1 / per_second
        self._burst_allowance = max(0, BURST_SECONDS - self._interval)
        self._full_at: dict[str, float] = {}

    def wait(self, key: str, now: float) -> float:
        """How many seconds the key has to wait before its next request, or 0 if it need not."""
        return max(0, self._full_at.get(key, now) - now - self._burst_allowance)

    def take(self, key: str, now: float) -> None:
        """Counts one request against the key's limit."""
        self._full_at[key] = max(now, self._full_at.pop(key, now)) + self._interval
        if len(self._full_at) > MOST_REMEMBERED:
            del self._full_at[next(iter(self._full_at))]


def limit_requests_per_user(app: ASGIApp, per_second: float) -> ASGIApp:
    """This must run after the token has been checked, because it needs to know the caller."""
    buckets = Buckets(per_second)

    async def limited_app(scope: Scope, receive: Receive, send: Send) -> None:
        if caller := scope.get(CALLER):
            now = time.monotonic()
            if seconds := buckets.wait(caller.name, now):
                cause = f"{caller.name} is over the limit of {per_second:g} requests a second (REFAB_REQUEST_RATE)"
                return await _refusal(cause, seconds)(scope, receive, send)
            buckets.take(caller.name, now)
        return await app(scope, receive, send)

    return limited_app


def limit_failed_logins(app: ASGIApp, per_second: float) -> ASGIApp:
    """This must wrap the check of tokens, because it counts the replies with the status 401.

    A token that was accepted before is exempt. Behind a proxy, one user's wrong tokens would otherwise lock out all.
    """
    buckets = Buckets(per_second)
    accepted: set[bytes] = set()

    async def limited_app(scope: Scope, receive: Receive, send: Send) -> None:
        if not (given := dict(scope["headers"]).get(b"authorization")):
            return await app(scope, receive, send)
        address = scope["client"][0] if scope.get("client") else ""
        digest = sha256(given).digest()
        if digest not in accepted and (seconds := buckets.wait(address, time.monotonic())):
            cause = f"{address} is over the limit of {per_second:g} wrong tokens a second (REFAB_FAILED_LOGIN_RATE)"
            return await _refusal(cause, seconds)(scope, receive, send)

        async def note_and_send(message: Message) -> None:
            if message.get("status") == 401:
                accepted.discard(digest)
                buckets.take(address, time.monotonic())
            elif CALLER in scope and digest not in accepted:
                if len(accepted) >= MOST_REMEMBERED:
                    accepted.clear()
                accepted.add(digest)
            await send(message)

        return await app(scope, receive, note_and_send)

    return limited_app


def _refusal(cause: str, seconds: float) -> Response:
    refusal = error_reply(TooFast(f"{cause}; try again in {math.ceil(seconds)} s"))
    refusal.headers["Retry-After"] = str(math.ceil(seconds))
    return refusal
