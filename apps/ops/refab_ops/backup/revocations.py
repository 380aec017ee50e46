"""Keeps a restore from giving back access that was taken away after the backup, and from shortening the audit log.

The gateway's database that is about to be replaced is read first. What it knows is then applied to the restored one.
That includes the hosts that joined after the backup, because a gateway can revoke only a key that it knows.
"""

import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, get_args

from sqlalchemy import Connection, Table, delete, func, insert, inspect, select, update

from refab_common.contracts.api.accounts import Role
from refab_common.contracts.base import Model
from refab_common.errors import RefabError
from refab_common.storage import marks
from refab_gateway.auth.ended_tokens import end_tokens
from refab_gateway.storage import bus_keys, tables
from refab_ops.backup.installation import Installation, naming_failures
from refab_ops.backup.snapshot import find_database

Row = dict[str, Any]

_MERGED = (tables.ended_tokens, tables.join_tokens, tables.join_token_uses, tables.audit_log)
"""A row of these tables never gives access, so the restored database gets every one that it lacks."""
_READ = (
    *_MERGED,
    tables.state,
    tables.users,
    tables.removed_users,
    tables.tokens,
    tables.enrolments,
    tables.revoked_keys,
    tables.restricted_keys,
)
_KINDS = {"worker": "host", "observer": "observer"}


class Revocations(Model):
    """What a restore has done about the access that was taken away since the backup."""

    kept: tuple[str, ...] = ()
    """One line for each token, host or user that has less access than the backup gives it, and for each later host."""
    is_complete: bool = False
    """If this is false, the restore may have revived other access."""


@dataclass
class ReplacedAccess:
    """The rows of the gateway's database that a restore replaces. It has none if that database could not be read."""

    rows: dict[Table, list[Row]] = field(default_factory=lambda: {table: [] for table in _READ})
    mark: marks.Mark = field(default_factory=marks.Mark)
    is_latest: bool = False
    """False if the rest of the cluster knows that the gateway has had a later state, or another database."""

    def column(self, table: Table, name: str) -> set[Any]:
        return {row[name] for row in self.rows[table]}


def read_replaced_access(installation: Installation) -> ReplacedAccess:
    # A database that cannot be read is a common reason for a restore, so it is no reason to refuse one.
    with suppress(RefabError, ValueError, LookupError), ExitStack() as stack, naming_failures("gateway"):
        if engine := find_database(installation, "gateway", stack):
            with engine.connect() as connection:
                present = inspect(connection).get_table_names()
                rows = {table: _rows(connection, table) if table.name in present else [] for table in _READ}
                mark = marks.StoreState.read("gateway", connection).mark
            known = marks.merged(*marks.read_marks_files(installation.data).values()).get("gateway", marks.Mark())
            return ReplacedAccess(rows, mark, is_latest=bool(rows[tables.state]) and not mark.fault_against(known))
    return ReplacedAccess()


def keep_revocations(connection: Connection, replaced: ReplacedAccess) -> Revocations:
    """`connection` is the restored database, which has the latest tables and still has the backup's mark."""
    if not tables.has_state(connection):
        # The backup leaves the gateway out, or has its users in files, which it imports only into empty tables.
        _add_missing_rows(connection, tables.audit_log, replaced)
        return Revocations()
    mark = marks.StoreState.read("gateway", connection).mark
    # A restore changes the incarnation, but keeps the audit log.
    is_continued = bool(mark.incarnation) and mark.incarnation == replaced.mark.incarnation
    is_continued = is_continued and replaced.mark.number >= mark.number
    last_entry = connection.scalar(select(func.max(tables.audit_log.c.id)))
    is_successor = is_continued or last_entry in replaced.column(tables.audit_log, "id")
    known_tokens = replaced.column(tables.tokens, "digest") | replaced.column(tables.ended_tokens, "digest")
    shares_tokens = not known_tokens.isdisjoint(connection.scalars(select(tables.tokens.c.digest)))
    kept = _keep_tokens_revoked(connection, replaced, is_continued)
    is_same_cluster = is_successor or shares_tokens
    if is_same_cluster:  # Another cluster's users have nothing to do with these, whatever their names.
        kept += _keep_users_removed(connection, replaced)
        kept += _keep_users_lowered(connection, replaced)
    kept += _keep_keys_revoked(connection, replaced)
    if is_same_cluster:
        kept += _keep_later_enrolments(connection, replaced)
    for table in _MERGED:
        _add_missing_rows(connection, table, replaced)
    for row in replaced.rows[tables.join_tokens]:
        if row["is_revoked"]:
            connection.execute(update(tables.join_tokens).filter_by(id=row["id"]).values(is_revoked=True))
    return Revocations(kept=tuple(kept), is_complete=is_successor and replaced.is_latest)


def _keep_tokens_revoked(connection: Connection, replaced: ReplacedAccess, is_continued: bool) -> list[str]:
    """Only the latest ended tokens are remembered. In the very same database, a token that is gone has ended too."""
    ended = replaced.column(tables.ended_tokens, "digest")
    valid = replaced.column(tables.tokens, "digest")
    kept = []
    for token in _rows(connection, tables.tokens):
        has_ended = token["digest"] in ended or (is_continued and token["digest"] not in valid)
        has_expired = token["expires_at"] is not None and token["expires_at"] <= time.time()
        if has_ended and not has_expired:
            end_tokens(connection, tables.tokens.c.id == token["id"])
            # The replaced database's row takes the place of this one, since it has the true time of the revocation.
            if token["digest"] in ended:
                connection.execute(delete(tables.ended_tokens).filter_by(digest=token["digest"]))
            kept.append(f"token {token['id']} of {token['user']} stays revoked")
    return kept


def _keep_users_removed(connection: Connection, replaced: ReplacedAccess) -> list[str]:
    earlier = {row["name"]: row["removed_at"] for row in _rows(connection, tables.removed_users)}
    kept = []
    for removal in replaced.rows[tables.removed_users]:
        name = removal["name"]
        if removal["removed_at"] > earlier.get(name, 0):
            connection.execute(delete(tables.removed_users).filter_by(name=name))
            connection.execute(insert(tables.removed_users), removal)
            end_tokens(connection, tables.tokens.c.user == name)
            if connection.execute(delete(tables.users).filter_by(name=name)).rowcount:
                kept.append(f"user {name} stays removed")
    return kept


def _keep_users_lowered(connection: Connection, replaced: ReplacedAccess) -> list[str]:
    """A user gets only what both states give them. Their Unix user is the later one, as neither is the lesser."""
    later_users = {row["name"]: row for row in replaced.rows[tables.users] if row["role"]}
    kept = []
    for user in _rows(connection, tables.users):
        if not (user["role"] and (later := later_users.get(user["name"]))):
            continue
        in_both = [name for name in user["namespaces"] if name in later["namespaces"]]
        lowered = {
            "role": min(user["role"], later["role"], key=get_args(Role).index),
            "namespaces": in_both or later["namespaces"],
            "unix_user": later["unix_user"],
        }
        connection.execute(update(tables.users).filter_by(name=user["name"]).values(lowered))
        for name, words in (("role", "the role"), ("namespaces", "the namespaces"), ("unix_user", "the Unix user")):
            if lowered[name] != user[name]:
                kept.append(f"user {user['name']} keeps {words} {_text(lowered[name])}, and not {_text(user[name])}")
    return kept


def _text(value: str | list[str] | None) -> str:
    return ", ".join(value) if isinstance(value, list) else value or "(none)"


def _keep_keys_revoked(connection: Connection, replaced: ReplacedAccess) -> list[str]:
    """The bus accepts any signed credential that is not on the list, even that of a host that the backup lacks."""
    earlier = {row["public_key"]: row["revoked_at"] for row in _rows(connection, tables.revoked_keys)}
    enrolments = {row["public_key"]: row for row in _rows(connection, tables.enrolments)}
    restricted = {row["public_key"]: row for row in replaced.rows[tables.restricted_keys]}
    still_enrolled = replaced.column(tables.enrolments, "public_key")
    kept = []
    others = 0
    for revoked in replaced.rows[tables.revoked_keys]:
        key = revoked["public_key"]
        if revoked["revoked_at"] <= earlier.get(key, -1):
            continue
        connection.execute(delete(tables.revoked_keys).filter_by(public_key=key))
        connection.execute(insert(tables.revoked_keys), revoked)
        connection.execute(delete(tables.restricted_keys).filter_by(public_key=key))
        enrolment = enrolments.get(key)
        if key in restricted:  # The host was not removed. It has traded its credential for a restricted one.
            connection.execute(insert(tables.restricted_keys), restricted[key])
        elif key in still_enrolled:  # It has joined again, so `_keep_later_enrolments` replaces its enrolment.
            continue
        elif enrolment and enrolment["issued_at"] <= revoked["revoked_at"]:
            connection.execute(delete(tables.enrolments).filter_by(public_key=key))
            kept.append(f"{_KINDS[enrolment['kind']]} {enrolment['name']} stays removed")
        else:
            others += 1
    if others:
        kept.append(f"the keys of hosts and observers that the backup has no record of stay revoked ({others} in all)")
    # NATS servers that compare their lists keep the one with the later time.
    revised_at = connection.execute(select(tables.state.c.keys_revised_at)).scalar_one()
    revised_at = max([revised_at, *replaced.column(tables.state, "keys_revised_at")]) + 1
    connection.execute(update(tables.state).values(keys_revised_at=revised_at))
    return kept


def _keep_later_enrolments(connection: Connection, replaced: ReplacedAccess) -> list[str]:
    """This gives no access, because the bus accepts these hosts and observers whether or not they are listed."""
    now = int(time.time())
    bus_keys.delete_expired(connection, now)
    restricted = {row["public_key"]: row["issued_at"] for row in replaced.rows[tables.restricted_keys]}
    kept = []
    pilots = 0
    for later in (bus_keys.Enrolment(**row) for row in replaced.rows[tables.enrolments]):
        key = later.public_key
        has_expired = later.expires_at is not None and later.expires_at < now
        # The replaced database can be an old copy, which lacks a removal that the backup has.
        is_revoked = bus_keys.revoked_up_to(connection, key) >= restricted.get(key, later.issued_at)
        in_backup = bus_keys.find_named(connection, later.kind, later.name)
        if has_expired or is_revoked or in_backup == later:
            continue
        if in_backup and in_backup.public_key != key:  # Its key would otherwise stay valid, and be known to nobody.
            bus_keys.revoke(connection, in_backup, now)
            kept.append(f"the key that the backup has for {_KINDS[later.kind]} {later.name} is revoked")
        connection.execute(delete(tables.enrolments).filter_by(public_key=key))
        connection.execute(insert(tables.enrolments), later._asdict())
        if key in restricted:
            bus_keys.note_restricted(connection, key, restricted[key], later.expires_at)
        if later.pilot:
            pilots += 1
        else:
            kept.append(f"{_KINDS[later.kind]} {later.name} joined after the backup, and stays enrolled")
    if pilots:
        kept.append(f"the workers of pilots that joined after the backup are revoked when those end ({pilots} in all)")
    return kept


def _add_missing_rows(connection: Connection, table: Table, replaced: ReplacedAccess) -> None:
    present = set(map(tuple, connection.execute(select(*table.primary_key))))
    names = [column.name for column in table.primary_key]
    if missing := [row for row in replaced.rows[table] if tuple(row[name] for name in names) not in present]:
        connection.execute(insert(table), missing)


def _rows(connection: Connection, table: Table) -> list[Row]:
    return [dict(row) for row in connection.execute(select(table)).mappings()]
