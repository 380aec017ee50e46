"""What a service's database says of its health. A standby is not on the bus, so it leaves a note there."""

import time
from typing import Any

from sqlalchemy import Connection, select, text

from refab_common.contracts.health import DatabaseVitals
from refab_common.runtime.health import HEALTH_FILE_SECONDS, touch_health_file
from refab_common.settings import RuntimeSettings
from refab_common.storage.database import Database
from refab_common.storage.schema import records

NOTE = "runtime-standby"
_POSTGRES = "SELECT current_setting('is_superuser') = 'on', current_setting('fsync') = 'on'"


class Standby:
    def __init__(self, database: Database, settings: RuntimeSettings) -> None:
        self._database, self._settings, self._next = database, settings, 0.0

    async def show_life(self) -> None:
        def note(connection: Connection) -> None:
            now = connection.scalar(select(self._database.clock))
            connection.exec_driver_sql(self._database.upsert(records), (NOTE, "seen", str(now)))

        if time.monotonic() >= self._next:
            self._next = time.monotonic() + HEALTH_FILE_SECONDS
            await self._database.run(note)
            touch_health_file(self._settings)


async def database_vitals(database: Database) -> dict[str, Any]:
    def read(connection: Connection) -> dict[str, Any]:
        seen = connection.scalar(select(records.c.body).where(records.c.kind == NOTE))
        age = float(connection.scalar(select(database.clock)) or 0) - float(seen or 0)
        about = DatabaseVitals(kind="sqlite")
        if connection.dialect.name == "postgresql":
            superuser, syncs = connection.execute(text(_POSTGRES)).one()
            about = DatabaseVitals(kind="postgresql", superuser=superuser, syncs=syncs)
        return {"database": about, "has_standby": abs(age) < 4 * HEALTH_FILE_SECONDS}

    return await database.run(read)
