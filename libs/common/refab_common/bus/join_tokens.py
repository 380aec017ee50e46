"""Makes and checks the tokens with which a new host joins a cluster.

They are signed with the key that all services share, so both the gateway and the provisioner can make them.
"""

import hmac
import re
import secrets
from dataclasses import dataclass, field
from typing import Self

from refab_common.bus.credentials import Credential
from refab_common.errors import Refused
from refab_common.settings import RuntimeSettings

_TOKEN = re.compile(r"(join\.([\w-]*)\.(\d{1,12})\.(\d{1,6})(s?)\.([0-9a-f]{16}))\.([0-9a-f]{32})", re.ASCII)
"""`join.PILOT.EXPIRY.HOSTS.ID.SIGNATURE`, with an `s` after HOSTS if they may be the submit side."""


@dataclass(frozen=True)
class JoinTokenClaims:
    """What a join token allows: up to `hosts` hosts may join until `expires_at`."""

    expires_at: int
    pilot: str = ""
    """Set if the token is for the workers of one pilot job of a pool."""
    hosts: int = 1
    submit_side: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    def token(self, secret: str) -> str:
        role = "s" if self.submit_side else ""
        claim = f"join.{self.pilot}.{self.expires_at}.{self.hosts}{role}.{self.id}"
        return f"{claim}.{_signature(secret, claim)}"

    @classmethod
    def read(cls, token: str, secret: str, now: float) -> Self:
        match = _TOKEN.fullmatch(token)
        if not (match and hmac.compare_digest(match[7], _signature(secret, match[1]))):
            raise Refused("this is not a join token of this cluster; `refab nodes join-token` makes one")
        if int(match[3]) < now:
            raise Refused("the join token has expired; `refab nodes join-token` makes a new one")
        return cls(int(match[3]), match[2], int(match[4]), bool(match[5]), match[6])


def signing_secret(settings: RuntimeSettings) -> str:
    if not settings.nats_credentials:
        raise Refused("workers can join only a bus that gives each its own credential; set REFAB_NATS_CREDENTIALS")
    return Credential.read(settings.nats_credentials).key.seed


def _signature(secret: str, claim: str) -> str:
    return hmac.new(secret.encode(), claim.encode(), "sha256").hexdigest()[:32]
