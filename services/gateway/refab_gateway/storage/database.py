"""Opens the gateway's database, which is SQLite in its data folder or the PostgreSQL of REFAB_DATABASE_URL."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection, exc

from refab_common.errors import DatabaseAway
from refab_common.runtime.store_check import StoreCheck
from refab_common.settings import RuntimeSettings
from refab_common.storage.database import Result, open_database
from refab_common.storage.marks import count_write
from refab_gateway.storage import tables
from refab_gateway.storage.json_import import has_users_or_hosts, import_json_files

MIGRATIONS = [Path(__file__).parents[1] / "migrations"]
NOT_REACHED = "the gateway has not reached it since it started; see its log"


class GatewayDatabase:
    """The gateway's database, which refuses all work until `prepare` has succeeded once.

    Unlike the other services, a gateway starts while its database is down, and prepares it when it comes back.
    """

    def __init__(self, url: str | None, folder: Path, runtime: RuntimeSettings | None = None) -> None:
        self._database = open_database(url, "gateway", folder)
        self._folder = folder
        self.store_check = StoreCheck("gateway", self._database, runtime or RuntimeSettings(data_dir=folder.parent))
        self._is_prepared = False
        self._one_writer = asyncio.Lock()

    async def prepare(self) -> None:
        """Migrates the database, or refuses a newer or a lost one, and imports an earlier release's files."""
        if not self._is_prepared:
            await self._database.migrate(MIGRATIONS, tables.metadata)
            for path in self._folder.glob("state.sqlite*"):  # The folder may be open to others, such as a volume's.
                with suppress(OSError):  # Some file systems refuse a chmod.
                    path.chmod(0o600)
            await self.store_check.verify(lambda connection: has_users_or_hosts(connection, self._folder))
            await import_json_files(self._database, self._folder)
            self._is_prepared = True

    async def run(self, work: Callable[[Connection], Result]) -> Result:
        """Runs `work` in one transaction. If it raises an error, nothing is written."""
        if not self._is_prepared:
            raise DatabaseAway(NOT_REACHED)
        try:
            return await self._database.run(work)
        except exc.TimeoutError:
            raise DatabaseAway("all of the gateway's connections to it are waiting") from None

    async def write(self, work: Callable[[Connection], Result]) -> Result:
        """Like `run`, but no other gateway writes meanwhile, so what `work` has checked stays true until it commits."""

        def transaction(connection: Connection) -> Result:
            tables.lock_for_writing(connection)
            count_write(connection)
            return work(connection)

        # Writers wait here, because a crowd of joining hosts would otherwise take every connection from the readers.
        async with self._one_writer:
            result = await self.run(transaction)
        self.store_check.report_soon()
        return result

    async def aclose(self) -> None:
        await self._database.close()
