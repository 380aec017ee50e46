"""Join tokens. Each is signed with the bus's credentials, which are all that it can be exchanged for."""

import hmac
import re
from urllib.parse import urlsplit

from refab_common.errors import Refused


def make_token(nats_url: str, expires_at: float, pilot: str = "") -> str:
    claim = f"join.{pilot}.{int(expires_at)}"
    return f"{claim}.{_signature(nats_url, claim)}"


def check_token(nats_url: str, token: str, now: float) -> str:
    """Returns the pilot that it was made for, if any."""
    match = re.fullmatch(r"(join\.([\w-]*)\.([0-9]{1,12}))\.([0-9a-f]{32})", token, re.ASCII)
    if not (match and hmac.compare_digest(match[4], _signature(nats_url, match[1]))):
        raise Refused("this is not a join token of this cluster; `refab pools token` makes one")
    if int(match[3]) < now:
        raise Refused("the join token has expired; `refab pools token` makes a new one")
    return match[2]


def credentials(nats_url: str) -> str:
    return urlsplit(nats_url).netloc.rpartition("@")[0]


def _signature(nats_url: str, claim: str) -> str:
    return hmac.new(credentials(nats_url).encode(), claim.encode(), "sha256").hexdigest()[:32]
