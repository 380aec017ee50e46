"""The client's calls about users and their tokens."""

from collections.abc import Iterable

from refab.connection import Connection, segment, with_query
from refab_common.contracts.api.accounts import (
    TOKEN_PREFIX,
    Identity,
    NewToken,
    Role,
    Token,
    Tokens,
    User,
    Users,
    WantedToken,
)
from refab_common.contracts.base import Done
from refab_common.contracts.policy import DEFAULT_NAMESPACE
from refab_common.validation import checked

__all__ = ["AccountCalls", "Identity", "NewToken", "Role", "Token", "Tokens", "User", "Users", "WantedToken"]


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
