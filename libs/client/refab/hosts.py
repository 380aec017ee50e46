"""The client's calls that let hosts and observers on to the bus, and take them off it."""

import secrets
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field

from refab.connection import Connection, segment
from refab_common.contracts.base import Done, Duration, Model, Name, Time
from refab_common.contracts.pools import Admission, Key
from refab_common.validation import checked

GatewayHost = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,255}$")]
"""The name or address by which the caller has reached the gateway."""


class TokenWish(Model):
    valid_for: Duration = Field(default=900.0, ge=1, le=7 * 86400)
    hosts: int = Field(default=1, ge=1, le=100_000)
    """How many it enrols."""
    submit_side: bool = False
    """Whether they may serve users' files to other workers."""


class JoinToken(Model):
    token: str
    expires_at: Time


class Joining(Model):
    node: Name
    """A pilot's worker is given another name."""
    public_key: str = Field(pattern="^U[A-Z2-7]{55}$")
    """Of a NATS user key that the host has made. With the same one, the request is safe to repeat."""
    proof: str = Field(pattern="^[0-9a-f]{128}$")
    """The join token, signed with that key."""
    host: GatewayHost


class Joined(Model):
    bus_urls: tuple[str, ...]
    jwt: str
    """With the host's key, this is its credential."""
    admission: Admission | None = None
    """Set for a pilot's worker."""


class NewObserver(Model):
    name: Name
    valid_for: Duration | None = Field(default=None, ge=1, le=3650 * 86400)
    key: Key
    """Makes the request safe to repeat."""
    host: GatewayHost


class Observer(Model):
    name: str
    created_at: Time
    expires_at: Time | None


class Observers(Model):
    observers: tuple[Observer, ...]


class AddedObserver(Observer):
    bus_urls: tuple[str, ...]
    credential: str = Field(repr=False)
    """The text of a NATS `.creds` file. It is not given again."""


class HostCalls(Connection):
    def join_token(self, valid_for: str | float = "15m", hosts: int = 1, submit_side: bool = False) -> JoinToken:
        wish = checked(TokenWish, valid_for=valid_for, hosts=hosts, submit_side=submit_side)
        return self._call(JoinToken, "/join-tokens", wish.model_dump())

    def join(self, node: str, public_key: str, proof: str) -> Joined:
        """One try, by a client whose token is a join token."""
        joining = checked(Joining, node=node, public_key=public_key, proof=proof, host=urlsplit(self.url).hostname)
        return self._call(Joined, "/join", joining.model_dump(), retry_timeout=0)

    def remove_node(self, name: str) -> None:
        """Cuts it off the bus and forgets it. Its running jobs are lost, and run again elsewhere."""
        self._call(Done, f"/nodes/{segment(name)}/remove", {})

    def observers(self) -> list[Observer]:
        return list(self._call(Observers, "/observers").observers)

    def add_observer(self, name: str, valid_for: str | float | None = None) -> AddedObserver:
        host = urlsplit(self.url).hostname
        new = checked(NewObserver, name=name, valid_for=valid_for, key=secrets.token_hex(16), host=host)
        return self._call(AddedObserver, "/observers", new.model_dump())

    def remove_observer(self, name: str) -> None:
        self._call(Done, f"/observers/{segment(name)}/remove", {})
