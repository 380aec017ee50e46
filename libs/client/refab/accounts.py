"""The client's calls about users and their tokens."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from refab.connection import TOKEN_PREFIX, Connection, segment, with_query
from refab_common.contracts.base import Done, Duration, Model, Name, Text, Time, UserModel
from refab_common.contracts.policy import DEFAULT_NAMESPACE
from refab_common.errors import BadInput
from refab_common.validation import checked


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


class AccountCalls(Connection):
    def whoami(self) -> Identity:
        return self._call(Identity, "/whoami")

    def users(self) -> list[User]:
        return list(self._call(Users, "/users").users)

    def add_user(
        self,
        name: str,
        *,
        unix_user: str | None = None,
        role: str = "user",
        namespaces: str | Iterable[str] = DEFAULT_NAMESPACE,
    ) -> User:
        user = checked(User, name=name, unix_user=unix_user, role=role, namespaces=_listed(namespaces))
        return self._call(User, "/users", user.model_dump(mode="json"))

    def change_user(self, name: str, **changes: str | Iterable[str] | None) -> User:
        """Only what is given of `role`, `unix_user` and `namespaces` changes. Their tokens follow at once."""
        if (namespaces := changes.get("namespaces")) is not None:
            changes["namespaces"] = _listed(namespaces)
        given = checked(User, name="any", **changes).model_dump(mode="json", include=set(changes))
        return self._call(User, f"/users/{segment(name)}", given)

    def remove_user(self, name: str) -> None:
        """With all their tokens. Their jobs run on."""
        self._call(Done, f"/users/{segment(name)}/remove", {})

    def tokens(self, user: str | None = None) -> list[Token]:
        """Your own or, for an operator, everybody's."""
        return list(self._call(Tokens, with_query("/tokens", user=user)).tokens)

    def create_token(
        self, user: str | None = None, *, valid_for: str | float | None = None, note: str = ""
    ) -> NewToken:
        """It expires no later than the token that asks for it, unless an operator does."""
        wanted = checked(WantedToken, user=user, valid_for=valid_for, note=note)
        return self._call(NewToken, "/tokens", wanted.model_dump())

    def revoke_token(self, id: str) -> Token:
        """The whole token serves too, and only its id is sent."""
        return self._call(Token, f"/tokens/{segment(id.removeprefix(TOKEN_PREFIX).partition('_')[0])}/revoke", {})


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))
