"""Gives SQLite and PostgreSQL one interface, whose main call runs a function in a transaction."""

import asyncio
import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, cast
from urllib.parse import urlencode
from weakref import WeakKeyDictionary

from sqlalchemy import (
    URL,
    Connection,
    Double,
    Engine,
    MetaData,
    Table,
    create_engine,
    literal_column,
    make_url,
    text,
)
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql import ColumnElement

from refab_common.errors import BadInput, DatabaseAway, RefabError
from refab_common.storage import formats
from refab_common.storage.upgrade import bring_up_to_date, check_kinds, stored_revisions

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

Result = TypeVar("Result")

# Alembic keeps its context in globals, and one process can run several services.
_migrating: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


class Write(NamedTuple):
    """A statement that is already compiled, with the parameters of each row.

    Commits use these, because compiling in SQLAlchemy each time would cost more than SQLite's own work.
    """

    sql: str
    rows: list[tuple[Any, ...]]


class Database(ABC):
    """One service's database. It owns the connections, and raises DatabaseAway for a failure that may pass."""

    clock: ClassVar[ColumnElement[float]]
    """Seconds since 1970 by the database's clock, which is the only clock that a leader and its standby share."""
    migration_lock: ClassVar[str]
    """The statement that keeps two processes from migrating at the same time."""
    engine: Engine
    """Backups use it to hold several databases at once. For PostgreSQL it works only inside `greenlet_spawn`."""

    @abstractmethod
    async def run(self, work: Callable[[Connection], Result]) -> Result:
        """Runs `work` in a transaction, which is committed unless `work` raises."""

    @abstractmethod
    async def read(self, work: Callable[[Connection], Result]) -> Result:
        """Runs `work` in a read-only transaction on another connection, so that commits go on meanwhile.

        `work` sees the tables as they were at its first statement. It may run in another thread, so it must not use a
        service's core or anything else that the event loop changes.
        """

    @abstractmethod
    async def write(self, fence: Write, writes: Sequence[Write], sync: bool = True) -> bool:
        """Runs `fence` and then `writes` in one transaction. If the fence changes no row, it only returns False.

        The *fence* is an UPDATE that matches a row only while this process is still the leader. Without `sync`, the
        database may return before the transaction is on the disk. It then survives a crash, but not a power loss.
        """

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def insert(self, table: Table) -> Any:
        """Returns the dialect's own INSERT, which can say what happens on a conflict."""

    def is_deleted(self) -> bool:
        """Says whether the database's file was deleted while it was open."""
        return False

    def compile(self, statement: Any, parameters: Sequence[str]) -> str:
        """Returns the statement's SQL, after checking that it takes exactly these parameters in this order."""
        compiled = statement.compile(dialect=self.engine.dialect)
        if list(compiled.positiontup) != list(parameters):
            raise TypeError(f"the statement takes {compiled.positiontup}, not {parameters}")
        return str(compiled)

    def upsert(self, table: Table) -> str:
        """Returns SQL that inserts or replaces a row. It takes a value for each column, in the table's order."""
        insert = self.insert(table)
        values = {column.name: insert.excluded[column.name] for column in table.columns if not column.primary_key}
        statement = insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=values)
        return self.compile(statement, table.columns.keys())

    async def migrate(
        self,
        service_versions: Sequence[Path],
        archive_tables: MetaData | None = None,
        kinds: Collection[str] | None = None,
    ) -> None:
        """Brings the tables up to date, or refuses a database that a newer release wrote.

        `archive_tables` holds the service's own tables, and `kinds` are the kinds of record that its core knows.
        """

        def upgrade(connection: Connection) -> None:
            connection.execute(text(self.migration_lock))
            bring_up_to_date(connection, self.name, service_versions, archive_tables)
            if kinds is not None:
                check_kinds(connection, self.name, kinds)

        async with _migrating.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            await self.run(upgrade)

    async def check_revisions(self, service_versions: Sequence[Path]) -> None:
        formats.check_revisions(self.name, await self.run(stored_revisions), formats.revisions_in(service_versions))

    @property
    def name(self) -> str:
        return f"the database {self.engine.url.database}"


class Sqlite(Database):
    """A database in one file. Commits run on the event loop, because they take less time than a hop to a thread."""

    # 2440587.5 is the Julian day on which 1970 began.
    clock = literal_column("((julianday('now') - 2440587.5) * 86400)", Double)
    migration_lock = "BEGIN IMMEDIATE"

    def __init__(self, path: Path) -> None:
        self.engine = create_engine(URL.create("sqlite", database=str(path)))
        self._connection: Connection | None = None
        self._read_engine = create_engine(self.engine.url)
        self._read_thread = ThreadPoolExecutor(1, "sqlite-reader")

    async def read(self, work: Callable[[Connection], Result]) -> Result:
        def read() -> Result:
            with self._read_engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA query_only = ON")
                connection.exec_driver_sql("BEGIN")  # Python's driver begins a transaction only for a write.
                return work(connection)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._read_thread, read)
        except DBAPIError as error:
            raise self._failure(error.orig) from error

    async def run(self, work: Callable[[Connection], Result]) -> Result:
        try:
            if self._connection is None:
                self._connection = self._connect()
                self._driver = cast(sqlite3.Connection, self._connection.connection.driver_connection)
            with self._connection.begin():
                return work(self._connection)
        except DBAPIError as error:
            raise self._failure(error.orig) from error

    def _connect(self) -> Connection:
        """Returns a connection only once all its settings are made. That can fail, for example on a full disk."""
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(self.engine.connect())
            for setting in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
                connection.exec_driver_sql(f"PRAGMA {setting}")
            connection.commit()
            on_failure.pop_all()
        return connection

    async def write(self, fence: Write, writes: Sequence[Write], sync: bool = True) -> bool:
        try:
            with nullcontext() if sync else self._without_sync(), self._driver as driver:
                if not driver.execute(fence.sql, fence.rows[0]).rowcount:
                    return False
                for sql, rows in writes:
                    driver.executemany(sql, rows)
        except sqlite3.Error as error:
            raise self._failure(error) from error
        return True

    @contextmanager
    def _without_sync(self) -> Iterator[None]:
        """With a write-ahead log, NORMAL can lose the latest commits in a power loss, but never damages the file."""
        self._driver.execute("PRAGMA synchronous = NORMAL")
        try:
            yield
        finally:
            self._driver.execute("PRAGMA synchronous = FULL")

    def is_deleted(self) -> bool:
        return self._connection is not None and not os.path.exists(self.engine.url.database or "")

    def _failure(self, error: BaseException | None) -> RefabError:
        if isinstance(error, sqlite3.OperationalError):  # The file is locked or the disk is full, which may pass.
            return DatabaseAway(str(error))
        return RefabError(
            f"{self.engine.url.database} is unusable ({error}); `refab restore FILE` brings back a backup"
        )

    async def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._read_thread.shutdown(wait=False, cancel_futures=True)
        self._read_engine.dispose()
        self.engine.dispose()

    def insert(self, table: Table) -> Any:
        return sqlite.insert(table)


class Postgres(Database):
    """A database on a PostgreSQL server, reached through asyncpg. It is created on first use if it is missing."""

    clock = literal_column("extract(epoch from clock_timestamp())", Double)
    migration_lock = "SELECT pg_advisory_xact_lock(1)"

    def __init__(self, url: URL) -> None:
        self._url = url.set(drivername="postgresql+asyncpg")
        # Without this timeout, a leader that is frozen inside a transaction would keep its standby from the lease.
        options = {"server_settings": {"idle_in_transaction_session_timeout": "5s"}, "timeout": 5}
        self._engine = _async_engine(self._url, connect_args=options)
        self.engine = self._engine.sync_engine
        self._one_reader = asyncio.Lock()  # Many slow reads must not take all of the pool's connections from commits.

    async def run(self, work: Callable[[Connection], Result]) -> Result:
        from asyncpg import PostgresError  # type: ignore[import-untyped]

        try:
            async with self._engine.begin() as connection:
                return await connection.run_sync(work)
        except (DBAPIError, PostgresError, OSError) as error:
            cause = getattr(error, "orig", error)
            if getattr(cause, "sqlstate", None) == "3D000":  # The database does not exist yet.
                await self._create()
                return await self.run(work)
            raise DatabaseAway(str(cause) or type(cause).__name__) from error

    async def read(self, work: Callable[[Connection], Result]) -> Result:
        def read(connection: Connection) -> Result:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            return work(connection)

        async with self._one_reader:
            return await self.run(read)

    async def write(self, fence: Write, writes: Sequence[Write], sync: bool = True) -> bool:
        def write(connection: Connection) -> bool:
            if not connection.exec_driver_sql(fence.sql, fence.rows[0]).rowcount:
                return False
            for sql, rows in writes:
                connection.exec_driver_sql(sql, rows)
            return True

        return await self.run(write)

    async def _create(self) -> None:
        engine = _async_engine(self._url.set(database="postgres"), isolation_level="AUTOCOMMIT")
        name = engine.dialect.identifier_preparer.quote(self._url.database or "")
        try:
            async with engine.connect() as connection:
                await connection.exec_driver_sql(f"CREATE DATABASE {name}")
        except (DBAPIError, OSError) as error:
            raise DatabaseAway(f"database {name} is missing, and making it failed: {error}") from error
        finally:
            await engine.dispose()

    async def close(self) -> None:
        with suppress(DBAPIError, OSError):
            await self._engine.dispose()

    def insert(self, table: Table) -> Any:
        from sqlalchemy.dialects import postgresql  # Imported late to save memory when SQLite is used.

        return postgresql.insert(table)


def _async_engine(url: URL, **options: Any) -> "AsyncEngine":
    from sqlalchemy.ext.asyncio import create_async_engine  # Imported late: it loads the ORM, which takes 7 MB.

    # asyncpg knows libpq's `sslmode`, `sslrootcert` and the like only as parts of a DSN. It reads the files anew for
    # each connection, so they can be renewed.
    if tls := {name: value for name, value in url.query.items() if name.startswith("ssl") and name != "ssl"}:
        if str(tls.get("sslmode")).startswith("verify-") and (authority := os.environ.get("REFAB_TLS_CA")):
            tls.setdefault("sslrootcert", authority)
        options["connect_args"] = options.get("connect_args", {}) | {"dsn": f"postgresql://?{urlencode(tls)}"}
    return create_async_engine(url.difference_update_query(tls), **options)


def open_database(url: str | None, service: str, folder: Path) -> Database:
    """Without a URL, the service gets an SQLite file in its folder. Nothing connects until the first use."""
    if url is None:
        return Sqlite(folder / "state.sqlite")
    if not url.startswith(("postgresql://", "postgresql+asyncpg://")):
        raise BadInput("REFAB_DATABASE_URL must start with postgresql://; leave it unset for SQLite")
    return Postgres(make_url(url.replace("{service}", service)))
