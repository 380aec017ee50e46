"""Adds the client's methods that manage users and their tokens, and read the audit log."""

from collections.abc import Iterable
from itertools import islice

from refab.connection import Connection, checked_limit, path_segment, with_query
from refab.operations.jobs import Moment, seconds_since_1970
from refab_common.contracts.api.accounts import (
    TOKEN_PREFIX,
    Identity,
    NewToken,
    Token,
    Tokens,
    User,
    Users,
    WantedToken,
)
from refab_common.contracts.api.accounts import Role as Role  # Programs may import it from here.
from refab_common.contracts.api.audit import AuditEntry, AuditPage
from refab_common.contracts.base import Done
from refab_common.contracts.policy import DEFAULT_NAMESPACE
from refab_common.validation import checked


class AccountCalls(Connection):
    """The part of `Client` that is about users, tokens and the audit log."""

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
        user = checked(User, name=name, unix_user=unix_user, role=role, namespaces=_as_list(namespaces))
        return self._call(User, "/users", user.model_dump(mode="json"))

    def change_user(self, name: str, **changes: str | Iterable[str] | None) -> User:
        """Changes those of `role`, `unix_user` and `namespaces` that are given, at once and for all their tokens."""
        if (namespaces := changes.get("namespaces")) is not None:
            changes["namespaces"] = _as_list(namespaces)
        given = checked(User, name="any", **changes).model_dump(mode="json", include=set(changes))
        return self._call(User, f"/users/{path_segment(name)}", given)

    def remove_user(self, name: str) -> None:
        """Removes the user and revokes their tokens. Their jobs run on."""
        self._call(Done, f"/users/{path_segment(name)}/remove", {})

    def tokens(self, user: str | None = None) -> list[Token]:
        """Returns your own tokens or, for an operator, everybody's."""
        return list(self._call(Tokens, with_query("/tokens", user=user)).tokens)

    def create_token(
        self, user: str | None = None, *, valid_for: str | float | None = None, note: str = ""
    ) -> NewToken:
        """Makes a token. Unless you are an operator, it expires no later than the one that you are using."""
        wanted = checked(WantedToken, user=user, valid_for=valid_for, note=note)
        return self._call(NewToken, "/tokens", wanted.model_dump())

    def revoke_token(self, id: str) -> Token:
        """Revokes a token by its id. You can also pass the whole token, and then only its id is sent."""
        return self._call(Token, f"/tokens/{path_segment(id.removeprefix(TOKEN_PREFIX).partition('_')[0])}/revoke", {})

    def audit(
        self,
        *,
        user: str | None = None,
        action: str | None = None,
        target: str | None = None,
        outcome: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        limit: int | None = None,
    ) -> list[AuditEntry]:
        """Returns the matching entries of the audit log, the oldest first. With `limit`, only the latest ones come.

        `action` is one such as `token.revoke`, or a kind such as `token`. Only an operator may ask.
        """
        limit = checked_limit(limit)
        filters = {"user": user, "action": action, "target": target, "outcome": outcome}
        period = {"since": seconds_since_1970(since), "until": seconds_since_1970(until)}
        pages = self._pages(AuditPage, "/audit", **filters, **period, limit=min(limit or 1000, 1000))
        return list(islice((entry for page in pages for entry in page.entries), limit))[::-1]


def _as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))
