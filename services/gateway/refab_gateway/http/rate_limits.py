"""How fast a user may ask, and how fast an address may try wrong tokens. Each gateway counts for itself."""

import math
import time
from hashlib import sha256

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from refab_common.errors import TooFast
from refab_gateway.auth.callers import CALLER
from refab_gateway.http.io import error_reply

BURST_SECONDS = 10
"""So much of the rate may be used at once."""
REMEMBERED = 10_000


class Buckets:
    """Token buckets, each held as the time at which it will be full again."""

    def __init__(self, per_second: float) -> None:
        self._interval = 1 / per_second
        self._slack = max(0, BURST_SECONDS - self._interval)
        self._full_at: dict[str, float] = {}

    def wait(self, key: str, now: float) -> float:
        """Seconds until there is a token."""
        return max(0, self._full_at.get(key, now) - now - self._slack)

    def take(self, key: str, now: float) -> None:
        self._full_at[key] = max(now, self._full_at.pop(key, now)) + self._interval
        if len(self._full_at) > REMEMBERED:
            del self._full_at[next(iter(self._full_at))]


def limit_requests_per_user(api: ASGIApp, per_second: float) -> ASGIApp:
    """For inside the check of tokens."""
    buckets = Buckets(per_second)

    async def paced(scope: Scope, receive: Receive, send: Send) -> None:
        if caller := scope.get(CALLER):
            if seconds := buckets.wait(caller.name, now := time.monotonic()):
                cause = f"{caller.name} is over the limit of {per_second:g} requests a second (REFAB_REQUEST_RATE)"
                return await _refusal(cause, seconds)(scope, receive, send)
            buckets.take(caller.name, now)
        return await api(scope, receive, send)

    return paced


def limit_failed_logins(api: ASGIApp, per_second: float) -> ASGIApp:
    """For around the check of tokens. One that has passed is not held up by a neighbour, as behind a proxy."""
    buckets = Buckets(per_second)
    passed: set[bytes] = set()

    async def paced(scope: Scope, receive: Receive, send: Send) -> None:
        if not (given := dict(scope["headers"]).get(b"authorization")):
            return await api(scope, receive, send)
        address, digest = (scope.get("client") or ("",))[0], sha256(given).digest()
        if digest not in passed and (seconds := buckets.wait(address, time.monotonic())):
            cause = f"{address} is over the limit of {per_second:g} wrong tokens a second (REFAB_FAILED_LOGIN_RATE)"
            return await _refusal(cause, seconds)(scope, receive, send)

        async def watch(message: Message) -> None:
            if message.get("status") == 401:
                passed.discard(digest)
                buckets.take(address, time.monotonic())
            elif CALLER in scope and digest not in passed:
                if len(passed) >= REMEMBERED:
                    passed.clear()
                passed.add(digest)
            await send(message)

        return await api(scope, receive, watch)

    return paced


def _refusal(cause: str, seconds: float) -> Response:
    refusal = error_reply(TooFast(f"{cause}; try again in {math.ceil(seconds)} s"))
    refusal.headers["Retry-After"] = str(math.ceil(seconds))
    return refusal
