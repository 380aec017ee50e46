"""Reads the facts about a service's database that `refab doctor` judges, and whether the service has a standby."""

from typing import Any

from sqlalchemy import Connection, select, text

from refab_common.contracts.health import DatabaseVitals
from refab_common.runtime.health import HEALTH_FILE_SECONDS
from refab_common.storage.database import Database
from refab_common.storage.schema import records

STANDBY_RECORD = "runtime-standby"
_READ_POSTGRES_SETTINGS = "SELECT current_setting('is_superuser') = 'on', current_setting('fsync') = 'on'"


async def note_standby(database: Database) -> None:
    """A standby is not on the bus, so it shows that it exists by writing the time into the database."""

    def write(connection: Connection) -> None:
        now = connection.scalar(select(database.clock))
        connection.exec_driver_sql(database.upsert(records), (STANDBY_RECORD, "seen", str(now)))

    await database.run(write)


async def database_vitals(database: Database) -> dict[str, Any]:
    """Returns the fields `database` and `has_standby` of `Vitals`."""

    def read(connection: Connection) -> dict[str, Any]:
        seen = connection.scalar(select(records.c.body).where(records.c.kind == STANDBY_RECORD))
        age = float(connection.scalar(select(database.clock)) or 0) - float(seen or 0)
        vitals = DatabaseVitals(kind="sqlite")
        if connection.dialect.name == "postgresql":
            superuser, syncs = connection.execute(text(_READ_POSTGRES_SETTINGS)).one()
            vitals = DatabaseVitals(kind="postgresql", superuser=superuser, syncs=syncs)
        return {"database": vitals, "has_standby": abs(age) < 4 * HEALTH_FILE_SECONDS}

    return await database.run(read)
