"""Fills a service's database from a backup, as a new incarnation. Nothing shows until the caller commits."""

import json
import secrets
from typing import IO

from sqlalchemy import Connection, MetaData, delete, insert, update

from refab_common.contracts.restoring import RESTORATION, Restoration
from refab_common.runtime.service import APPLIED, SENT, SNAPSHOT
from refab_common.storage.schema import records, source
from refab_common.storage.upgrade import run_migrations
from refab_ops.backup.snapshot import read_records
from refab_ops.local_cluster.store_versions import migrations_of

NEVER = str(2**62)
"""As the last number that was applied of a source, it makes a reader skip all its events."""


class Load:
    def __init__(self, service: str, connection: Connection, revisions: list[str]) -> None:
        """The tables are made as the backup's release had them. The service migrates them when it starts."""
        self._connection, self._tables = connection, MetaData()
        if connection.dialect.name == "postgresql":
            # An administrator may be restoring, and the tables must be the service's own.
            owner = "SELECT quote_ident(pg_get_userbyid(datdba)) FROM pg_database WHERE datname = current_database()"
            connection.exec_driver_sql(f"SET LOCAL ROLE {connection.exec_driver_sql(owner).scalar_one()}")
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            (old := MetaData()).reflect(connection)
            old.drop_all(connection)
        run_migrations(connection, migrations_of(service), revisions)
        self._tables.reflect(connection)

    def add_rows(self, table: str, lines: IO[bytes]) -> None:
        self._connection.execute(insert(self._tables.tables[table]), [json.loads(line) for line in lines])

    def unused_restoration(self) -> Restoration | None:
        """That of an earlier restore, if the backup was taken before the service had started again."""
        found = read_records(self._connection, RESTORATION).get(RESTORATION)
        return Restoration.model_validate(found) if found else None

    def renew(self, restoration: Restoration) -> None:
        execute, kind = self._connection.execute, records.c.kind
        if earlier := self.unused_restoration():
            both = {
                "seconds": earlier.seconds + restoration.seconds,
                "unapplied": earlier.unapplied + restoration.unapplied,
                "attempts": earlier.attempts | restoration.attempts,
            }
            restoration = restoration.model_copy(update=both)
        fresh = {"epoch": 0, "lease_until": 0, "last_number": 0, "read_sequence": 0, "read_id": ""}
        execute(update(source).values(incarnation=secrets.token_hex(4), **fresh))
        execute(delete(records).where(kind.in_((SENT, SNAPSHOT, RESTORATION))))
        # Workers live on under their names, and what they have reported since the backup is still news.
        execute(update(records).where(kind == APPLIED, ~records.c.key.startswith("worker:")).values(body=NEVER))
        execute(insert(records).values(kind=RESTORATION, key=RESTORATION, body=restoration.model_dump_json()))
