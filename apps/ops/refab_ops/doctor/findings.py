"""Defines a finding, which is one line of the doctor's report, and helps to word one."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from refab_common.contracts.base import Model
from refab_ops.compose.deployment import RENEWAL_DAYS

MOST_NAMES = 5


class Finding(Model):
    check: str
    level: Literal["ok", "warning", "broken"]
    message: str
    advice: str | None = None


Findings = Iterator[Finding]
WhereToLook = Callable[[str], str]
"""Given the name of a service or a worker, returns advice on where to find its log."""


def ok(check: str, message: str) -> Finding:
    return Finding(check=check, level="ok", message=message)


def warning(check: str, message: str, advice: str) -> Finding:
    return Finding(check=check, level="warning", message=message, advice=advice)


def broken(check: str, message: str, advice: str) -> Finding:
    return Finding(check=check, level="broken", message=message, advice=advice)


def lost_store(error: str) -> Finding:
    """The first line of the error is the cause, and any further lines are advice."""
    message, *advice = error.splitlines()
    return broken("stores", message.rstrip("."), " ".join(advice) or "put the database back, or restore a backup")


def listed(names: Iterable[object]) -> str:
    """Names only the first few, because thousands of nodes can have the same fault."""
    words = [str(name) for name in names]
    return ", ".join(words[:MOST_NAMES]) + (f" and {len(words) - MOST_NAMES} more" if words[MOST_NAMES:] else "")


def check_expiry(whose: str, ends_at: float, advice: str = "renew it; under Compose, `make deploy` does") -> Finding:
    days = (ends_at - time.time()) / 86400
    if days < 0:
        return broken("certificates", f"the certificate of {whose} has expired", advice)
    message = f"the certificate of {whose} lasts {days:.0f} more days"
    return warning("certificates", message, advice) if days < RENEWAL_DAYS else ok("certificates", message)
