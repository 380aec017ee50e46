"""Imports `accounts.json` and `hosts.json`, in which the first release kept users, tokens and hosts.

Each file goes through three steps, and a gateway that is killed after any of them carries on at its next start:

1. The file's `format` is raised to 2, and its content stays. From now on the first release refuses the file, so it
   can neither change it nor accept a token that is revoked later.
2. One transaction inserts the rows of both files, and records the digest of each. If one file is refused, the other
   therefore keeps its content too, and the operator can drop the database without losing it.
3. The file is emptied to `{"format": 2}`. It stays, because the first release would take a missing file for a cluster
   in which nobody was ever revoked. A new data folder gets such a file too.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Table, insert, select, update

from refab_common.contracts.api.accounts import Token, User
from refab_common.contracts.base import Model
from refab_common.errors import DatabaseAway, RefabError
from refab_common.storage import formats
from refab_common.storage.database import Database
from refab_common.storage.marks import store_lost
from refab_common.system.atomic_files import write_atomically
from refab_common.system.file_locks import locked
from refab_gateway.storage import tables

FILE_FORMAT = 2
EMPTIED = {"format": FILE_FORMAT}

Rows = dict[Table, list[dict[str, Any]]]


class _AccountsFile(Model):
    users: dict[str, User]
    tokens: dict[str, Token]
    """The tokens, by the SHA-256 of their secrets."""

    def rows(self) -> Rows:
        # Only the user in the gateway's settings, the *first operator*, could have tokens without being stored.
        first_operators = {token.user for token in self.tokens.values()} - self.users.keys()
        return {
            tables.users: [*map(dict, self.users.values()), *({"name": name} for name in first_operators)],
            tables.tokens: [dict(token, digest=digest) for digest, token in self.tokens.items()],
        }


class _KeyEntry(Model):
    public_key: str
    issued_at: int
    expires_at: int | None
    pilot: str


class _JoinTokenEntry(Model):
    keys: tuple[str, ...]
    expires_at: int
    void: bool
    """Whether it is revoked."""


class _HostsFile(Model):
    holders: dict[str, _KeyEntry]
    """The enrolled hosts and observers, by `worker:NODE` or `observer:NAME`."""
    revoked: dict[str, _KeyEntry]
    tokens: dict[str, _JoinTokenEntry]
    revised_at: int

    def rows(self) -> Rows:
        enrolments = []
        for holder, entry in self.holders.items():
            kind, _, name = holder.partition(":")
            enrolments.append(dict(entry, kind=kind, name=name, pilot=entry.pilot or None))
        return {
            tables.enrolments: enrolments,
            tables.revoked_keys: [
                {"public_key": key, "revoked_at": entry.issued_at, "expires_at": entry.expires_at}
                for key, entry in self.revoked.items()
            ],
            tables.join_tokens: [
                {"id": id, "expires_at": entry.expires_at, "is_revoked": entry.void}
                for id, entry in self.tokens.items()
            ],
            tables.join_token_uses: [
                {"join_token": id, "public_key": key} for id, entry in self.tokens.items() for key in entry.keys
            ],
        }


_Content = _AccountsFile | _HostsFile


async def import_json_files(database: Database, folder: Path) -> None:
    try:
        with locked(folder / "accounts.lock"), locked(folder / "hosts.lock"):  # As the first release does to write.
            await _import_files(database, {folder / "accounts.json": _AccountsFile, folder / "hosts.json": _HostsFile})
    except OSError as error:  # Most likely the disk is full, which is waited out as it is for the database.
        raise DatabaseAway(f"{folder} cannot be written ({error}); check its disk's free space") from error


def emptied_files(folder: Path) -> set[str]:
    """The names of the files in a gateway's folder whose content is now only in a database."""
    return {path.name for path in folder.glob("*.json") if path.read_bytes() == json.dumps(EMPTIED).encode()}


def has_users_or_hosts(connection: Connection | None, folder: Path) -> bool:
    """Says whether a gateway of any release has stored its state in this database, or in files that await import."""
    if connection and tables.has_state(connection):
        return True
    return any((folder / name).exists() for name in {"accounts.json", "hosts.json"} - emptied_files(folder))


async def _import_files(database: Database, models: dict[Path, type[_Content]]) -> None:
    contents = {path: _read(path, model) for path, model in models.items() if path.exists()}
    emptied = [path for path, content in contents.items() if content is None]

    def transaction(connection: Connection) -> None:
        first_state = database.insert(tables.state).values(id=1, accounts_version="", keys_revised_at=2)
        database_is_new = connection.execute(first_state.on_conflict_do_nothing()).rowcount
        tables.lock_for_writing(connection)
        if emptied and database_is_new:
            evidence = f"{emptied[0]} says that the users and hosts have moved to a database"
            raise store_lost("gateway", f"is missing or empty: {evidence}, but {database.name} is new")
        for path, content in contents.items():
            if content is not None:
                _insert_once(connection, database.name, path, content)

    await database.run(transaction)
    for path in models:
        if path not in emptied:
            write_atomically(path, json.dumps(EMPTIED))


def _insert_once(connection: Connection, database_name: str, path: Path, content: _Content) -> None:
    imported = tables.imported_files
    digest = hashlib.sha256(content.model_dump_json().encode()).hexdigest()
    earlier_digest = connection.scalar(select(imported.c.digest).where(imported.c.name == path.name))
    if earlier_digest == digest:  # An earlier start was killed before step 3, or this folder is a copy of another.
        return
    rows = content.rows()
    # A merge could bring back a token or a host that one side has revoked, so the operator must choose.
    if earlier_digest or any(connection.execute(select(table).limit(1)).first() for table in rows):
        raise RefabError(
            f"{path} has not been imported, and {database_name} holds other users or hosts; both are left as they "
            "are. If the database is right, delete the file. If the file is right, drop the database"
        )
    write_atomically(path, json.dumps(content.model_dump(mode="json") | {"format": FILE_FORMAT}))
    connection.execute(insert(imported).values(name=path.name, digest=digest))
    for table, table_rows in rows.items():
        for row in table_rows:
            connection.execute(insert(table), row)
    if isinstance(content, _HostsFile):
        connection.execute(update(tables.state).values(keys_revised_at=content.revised_at))
    tables.mark_accounts_changed(connection)


def _read(path: Path, model: type[_Content]) -> _Content | None:
    """Returns None for a file that has been emptied."""
    try:
        fields = json.loads(path.read_bytes())
        formats.check_format(path, fields["format"], FILE_FORMAT)
        return None if fields == EMPTIED else model.model_validate(fields)
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise RefabError(f"{path} cannot be read ({cause}); restore it from a backup") from None
