"""Users and their tokens."""

import hashlib
import hmac
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from pydantic import Field

from refab_common.contracts.api.accounts import TOKEN_PREFIX, NewToken, Token, User, WantedToken
from refab_common.contracts.base import Model, rfc3339
from refab_common.errors import Forbidden, NotFound, Refused
from refab_gateway.auth.callers import Caller
from refab_gateway.auth.ledger import Ledger

MOST_TOKENS = 200
"""Of one user."""


class Roll(Model):
    users: dict[str, User] = Field(default_factory=dict)
    tokens: dict[str, Token] = Field(default_factory=dict)
    """By their SHA-256. A secret of 192 random bits needs neither salt nor a slow hash."""


class Accounts:
    """The first operator is the one of the gateway's settings, so that no change here can lock everybody out."""

    def __init__(self, folder: Path, first_operator: str, unix_user: str | None, first_token: str) -> None:
        self._ledger = Ledger(folder / "accounts.json", Roll)
        # Unchecked, because the system's name of a user need not be a name of ours.
        self._first = User.model_construct(name=first_operator, role="operator", unix_user=unix_user)
        self._first_token = first_token.encode()

    def identify(self, secret: bytes) -> Caller:
        roll = self._ledger.read()
        if hmac.compare_digest(secret, self._first_token):
            return Caller(self._user(roll, self._first.name))
        token = roll.tokens.get(_hash(secret))
        if not token or not (token.user in roll.users or token.user == self._first.name):
            raise Refused("the token is missing, wrong or revoked; run `refab login URL`, or set REFAB_TOKEN")
        if _has_expired(token):
            raise Refused(f"the token expired at {rfc3339(token.expires_at or 0)[:19]}Z; ask an operator for another")
        return Caller(self._user(roll, token.user), token)

    def user(self, name: str) -> User:
        return self._user(self._ledger.read(), name)

    def users(self) -> list[User]:
        roll = self._ledger.read()
        return [self._user(roll, name) for name in sorted({self._first.name, *roll.users})]

    async def add_user(self, user: User) -> None:
        """Adding the very same again changes nothing, so a request may be repeated."""

        def add(roll: Roll) -> Roll:
            if user.name not in (self._first.name, *roll.users):
                # Tokens of this name can be left from when it was the first operator's.
                return Roll(users=roll.users | {user.name: user}, tokens=_not_of(user.name, roll))
            if self._user(roll, user.name) != user:
                raise Refused(f"there is a user {user.name} already; `refab users change` changes them")
            return roll

        await self._ledger.change(add)

    async def change_user(self, name: str, edit: Callable[[User], User]) -> User:
        def change(roll: Roll) -> Roll:
            if (user := edit(self._user(roll, name))).role != "operator":
                self._check_not_first(name)
            return Roll(users=roll.users | {name: user}, tokens=roll.tokens)

        return (await self._ledger.change(change)).users[name]

    async def remove_user(self, name: str) -> None:
        def remove(roll: Roll) -> Roll:
            self._check_not_first(self._user(roll, name).name)
            others = {other: user for other, user in roll.users.items() if other != name}
            return Roll(users=others, tokens=_not_of(name, roll))

        await self._ledger.change(remove)

    def tokens(self, caller: Caller, name: str | None) -> list[Token]:
        if name or not caller.is_operator:
            name = self.user(_own_unless_operator(caller, name)).name
        return [
            one for one in self._ledger.read().tokens.values() if name in (None, one.user) and not _has_expired(one)
        ]

    async def create_token(self, caller: Caller, wanted: WantedToken) -> NewToken:
        name, id, now = _own_unless_operator(caller, wanted.user), secrets.token_hex(6), time.time()
        ends = [wanted.valid_for and now + wanted.valid_for]
        if caller.token and not caller.is_operator:  # Otherwise an expiry would mean nothing.
            ends.append(caller.token.expires_at)
        valid = {one.id for one in self._ledger.read().tokens.values()}
        line = (*caller.token.made_with, caller.token.id) if caller.token else ()
        token = Token(
            id=id,
            user=name,
            note=wanted.note,
            created_at=now,
            expires_at=min(filter(None, ends), default=None),
            made_with=tuple(one for one in line if one in valid),
        )
        secret = f"{TOKEN_PREFIX}{id}_{secrets.token_hex(24)}"

        def add(roll: Roll) -> Roll:
            self._user(roll, name)
            live = {digest: one for digest, one in roll.tokens.items() if not _has_expired(one)}
            if sum(one.user == name for one in live.values()) >= MOST_TOKENS:
                raise Refused(f"{name} has {MOST_TOKENS} tokens, which is the most; `refab tokens revoke` some")
            return Roll(users=roll.users, tokens=live | {_hash(secret.encode()): token})

        await self._ledger.change(add)
        return NewToken(**dict(token), token=secret)

    async def revoke_token(self, caller: Caller, id: str) -> Token:
        if not (token := next((one for one in self.tokens(caller, None) if one.id == id), None)):
            whose = "there is" if caller.is_operator else "you have"
            raise NotFound(f"{whose} no token of that id; `refab tokens list` shows the ids")

        def revoke(roll: Roll) -> Roll:
            return Roll(users=roll.users, tokens={digest: one for digest, one in roll.tokens.items() if one.id != id})

        await self._ledger.change(revoke)
        return token

    def _user(self, roll: Roll, name: str) -> User:
        user = roll.users.get(name)
        if name == self._first.name:
            return user.model_copy(update={"role": "operator"}) if user else self._first
        if not user:
            raise NotFound(f"there is no user {name}; `refab users list` shows those that there are")
        return user

    def _check_not_first(self, name: str) -> None:
        if name == self._first.name:
            raise Refused(f"{name} owns the gateway's REFAB_TOKEN, and stays an operator for as long as it is so")


def _hash(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def _has_expired(token: Token) -> bool:
    return token.expires_at is not None and token.expires_at <= time.time()


def _not_of(name: str, roll: Roll) -> dict[str, Token]:
    return {digest: token for digest, token in roll.tokens.items() if token.user != name}


def _own_unless_operator(caller: Caller, name: str | None) -> str:
    if name and name != caller.name and not caller.is_operator:
        raise Forbidden(f"only an operator manages the tokens of others, and {caller.name} is a {caller.role}")
    return name or caller.name
