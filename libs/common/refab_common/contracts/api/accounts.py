"""The HTTP API's models of users and their tokens."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from refab_common.contracts.base import Duration, Model, Name, Text, Time, UserModel
from refab_common.contracts.policy import DEFAULT_NAMESPACE
from refab_common.errors import BadInput

TOKEN_PREFIX = "refab_"
"""A user's token consists of this prefix, the token's id, an underscore and its secret."""


def _unix_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.@-]{0,63}", name):
        raise BadInput(f"{name!r} is not a Unix user's name; give it as `id -un` prints it")
    return name


Role = Literal["viewer", "user", "operator"]
"""Each may do all that those before it may."""


class User(UserModel):
    name: Name
    role: Role = "user"
    unix_user: Annotated[str, AfterValidator(_unix_name)] | None = None
    """Whom a worker that is root runs their jobs as."""
    namespaces: tuple[Name, ...] = Field(default=(DEFAULT_NAMESPACE,), min_length=1, max_length=1000)
    """Where they may submit and read, unless they are an operator. Jobs that name none go to the first."""


class Users(Model):
    users: tuple[User, ...]


class Token(Model):
    id: str
    user: str
    note: str
    created_at: Time
    expires_at: Time | None
    made_with: tuple[str, ...] = ()
    """The ids of the tokens that it descends from, but for those that were void by then."""


class Tokens(Model):
    tokens: tuple[Token, ...]


class WantedToken(Model):
    user: Text | None = None
    """By default, the caller."""
    note: Text = Field(default="", max_length=200)
    valid_for: Duration | None = Field(default=None, ge=1, le=3660 * 86400)


class NewToken(Token):
    token: str = Field(repr=False)
    """The cluster keeps only its hash, so it is shown this once."""


class Identity(Model):
    user: User
    token: Token | None
    """None for the gateway's own REFAB_TOKEN."""
