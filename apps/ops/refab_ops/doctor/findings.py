"""What a check has to say."""

import time
from collections.abc import Iterable, Iterator
from typing import Literal

from refab_common.contracts.base import Model

RENEWAL_DAYS = 30
NAMED = 5


class Finding(Model):
    check: str
    level: Literal["ok", "warning", "broken"]
    message: str
    advice: str | None = None


Findings = Iterator[Finding]


def ok(check: str, message: str) -> Finding:
    return Finding(check=check, level="ok", message=message)


def warning(check: str, message: str, advice: str) -> Finding:
    return Finding(check=check, level="warning", message=message, advice=advice)


def broken(check: str, message: str, advice: str) -> Finding:
    return Finding(check=check, level="broken", message=message, advice=advice)


def listed(names: Iterable[object]) -> str:
    """A cluster can have thousands of nodes with one fault."""
    words = [str(name) for name in names]
    return ", ".join(words[:NAMED]) + (f" and {len(words) - NAMED} more" if words[NAMED:] else "")


def of_certificate(whose: str, ends_at: float, advice: str = "renew it; under Compose, `make deploy` does") -> Finding:
    days = (ends_at - time.time()) / 86400
    if days < 0:
        return broken("certificates", f"the certificate of {whose} has expired", advice)
    message = f"the certificate of {whose} lasts {days:.0f} more days"
    return warning("certificates", message, advice) if days < RENEWAL_DAYS else ok("certificates", message)
