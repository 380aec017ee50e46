"""The transactions on enrolments, revoked keys and join tokens. `Hosts` runs them, and so does a restore.

A worker's *restricted* credential reads only its own node's events. It is dated one second after the unrestricted
credential of the same key, because NATS revokes a key's credentials up to a date.
"""

from typing import Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, insert, select, update

from refab_common.bus.join_tokens import JoinTokenClaims
from refab_common.errors import Refused
from refab_gateway.storage.tables import enrolments, join_token_uses, join_tokens, restricted_keys, revoked_keys, state

Kind = Literal["worker", "observer"]


class Enrolment(NamedTuple):
    """A row of the table `enrolments`."""

    kind: Kind
    name: str
    public_key: str
    issued_at: int
    expires_at: int | None = None
    pilot: str | None = None


def find_named(connection: Connection, kind: Kind, name: str) -> Enrolment | None:
    return next(iter(find(connection, (enrolments.c.kind == kind) & (enrolments.c.name == name))), None)


def find_unexpired(connection: Connection, kind: Kind, now: int) -> list[Enrolment]:
    is_valid = enrolments.c.expires_at.is_(None) | (enrolments.c.expires_at >= now)
    return sorted(find(connection, (enrolments.c.kind == kind) & is_valid))


def find(connection: Connection, condition: ColumnElement[bool]) -> list[Enrolment]:
    return [Enrolment(*row) for row in connection.execute(select(enrolments).where(condition))]


def delete_expired(connection: Connection, now: int) -> None:
    for table in (enrolments, revoked_keys, restricted_keys, join_tokens):
        connection.execute(delete(table).where(table.c.expires_at < now))


def use_join_token(connection: Connection, claims: JoinTokenClaims, public_key: str) -> None:
    """Counts the key among the token's hosts. The same key may use the token again."""
    is_revoked = connection.scalar(select(join_tokens.c.is_revoked).filter_by(id=claims.id))
    if is_revoked:
        raise Refused("a host that joined with this token was removed; `refab nodes join-token` makes a new one")
    if is_revoked is None:
        connection.execute(insert(join_tokens).values(id=claims.id, expires_at=claims.expires_at, is_revoked=False))
    keys = set(connection.scalars(select(join_token_uses.c.public_key).filter_by(join_token=claims.id)))
    if public_key in keys:
        return
    if len(keys) >= claims.hosts:
        raise Refused("the join token is spent; `refab nodes join-token --hosts N` makes one for several hosts")
    connection.execute(insert(join_token_uses).values(join_token=claims.id, public_key=public_key))


def revoke(connection: Connection, enrolment: Enrolment, now: int) -> None:
    key = enrolment.public_key
    connection.execute(delete(enrolments).filter_by(public_key=key))
    # A restricted credential can be dated a little ahead of the clock.
    up_to = max(now, enrolment.issued_at + 1, restricted_since(connection, key))
    revoke_key(connection, key, up_to, enrolment.expires_at)
    connection.execute(delete(restricted_keys).filter_by(public_key=key))
    # Its join token is revoked too, or the host could come back under another name.
    used = select(join_token_uses.c.join_token).filter_by(public_key=key)
    connection.execute(update(join_tokens).where(join_tokens.c.id.in_(used)).values(is_revoked=True))


def revoke_key(connection: Connection, key: str, up_to: int, expires_at: int | None) -> None:
    # The key stays on the list until every credential that it has had is expired. None means never.
    expiries = [expires_at, *connection.scalars(select(revoked_keys.c.expires_at).filter_by(public_key=key))]
    last_expiry = None if None in expiries else max(filter(None, expiries))
    connection.execute(delete(revoked_keys).filter_by(public_key=key))
    connection.execute(insert(revoked_keys).values(public_key=key, revoked_at=up_to, expires_at=last_expiry))


def revoked_up_to(connection: Connection, key: str) -> int:
    return connection.scalar(select(revoked_keys.c.revoked_at).filter_by(public_key=key)) or 0


def note_revision(connection: Connection, now: int) -> None:
    """Gives the bus's account a later date, so that NATS servers prefer it to every earlier version."""
    revised_at = connection.execute(select(state.c.keys_revised_at)).scalar_one()
    connection.execute(update(state).values(keys_revised_at=max(now, revised_at + 1)))


def restricted_since(connection: Connection, key: str) -> int:
    """Returns 0 if the key may still have a credential that reads every event."""
    return connection.scalar(select(restricted_keys.c.issued_at).filter_by(public_key=key)) or 0


def note_restricted(connection: Connection, key: str, issued_at: int, expires_at: int | None) -> None:
    connection.execute(delete(restricted_keys).filter_by(public_key=key))
    connection.execute(insert(restricted_keys).values(public_key=key, issued_at=issued_at, expires_at=expires_at))
