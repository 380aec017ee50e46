"""Finds where a cluster keeps its state, and opens its databases and its file store."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from asyncpg import InterfaceError, PostgresError  # type: ignore[import-untyped]
from fsspec.core import url_to_fs
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from refab.home import refab_home
from refab_common.errors import BadInput, RefabError, Unreachable
from refab_common.settings import RuntimeSettings, from_environment
from refab_common.storage.database import open_database
from refab_ops.local_cluster.home import HomePaths

_NO_SUCH_DATABASE = "3D000"
"""PostgreSQL's error code."""


@dataclass
class Installation:
    """The state of one cluster: a local cluster's home, or a deployment's data folder and databases."""

    settings: RuntimeSettings
    home: HomePaths | None
    """None for a deployment."""
    file_store: str | None
    """The URL of a file store that is not in the gateway's folder."""

    @classmethod
    def from_environment(cls) -> "Installation":
        """It is a deployment if REFAB_DATA_DIR is set, and otherwise the local cluster in REFAB_HOME."""
        settings = from_environment(RuntimeSettings)
        if settings.database_url and "{service}" not in settings.database_url:
            raise BadInput(
                "REFAB_DATABASE_URL names one database, and each service has its own; put {service} in the name. "
                "Under Compose, use `make backup` or `make restore`"
            )
        if os.environ.get("REFAB_DATA_DIR"):
            return cls(settings, None, os.environ.get("REFAB_FILE_STORE") or None)
        return cls.of_home(HomePaths(refab_home()))

    @classmethod
    def of_home(cls, home: HomePaths) -> "Installation":
        settings = from_environment(RuntimeSettings).model_copy(update={"data_dir": home.data})
        return cls(settings, home, os.environ.get("REFAB_FILE_STORE") or None)

    @property
    def data(self) -> Path:
        return self.settings.data_dir.absolute()

    def __str__(self) -> str:
        return str(self.home.root) if self.home else f"the deployment at {self.data}"

    def on_sqlite(self) -> "Installation":
        return replace(self, settings=self.settings.model_copy(update={"database_url": None}))

    def has_sqlite_file(self, service: str) -> bool:
        return (self.data / service / "state.sqlite").exists()

    @contextmanager
    def engine(self, service: str, folder: Path | None = None) -> Iterator[Engine]:
        engine = open_database(self.settings.database_url, service, folder or self.data / service).engine
        try:
            yield engine
        finally:
            engine.dispose()

    @contextmanager
    def connect_if_exists(self, service: str) -> Iterator[Connection | None]:
        """Yields None if the service has no database, and never creates one."""
        connection = None
        with ExitStack() as stack:
            if self.settings.database_url or self.has_sqlite_file(service):
                with naming_failures(service):
                    try:
                        connection = stack.enter_context(stack.enter_context(self.engine(service)).connect())
                    except (DBAPIError, PostgresError) as error:
                        if getattr(getattr(error, "orig", error), "sqlstate", None) != _NO_SUCH_DATABASE:
                            raise
            yield connection


def open_store(url: str) -> tuple[Any, str]:
    """Returns the fsspec file system of a file store, and the store's root in it."""
    try:
        system, root = url_to_fs(url)
    except (ImportError, ValueError, OSError) as error:
        raise BadInput(f"the file store cannot be opened ({error}); check REFAB_FILE_STORE") from None
    return system, root


@contextmanager
def naming_failures(service: str) -> Iterator[None]:
    """Turns a database driver's errors into ours, which say whose database failed."""
    try:
        yield
    except (ConnectionError, TimeoutError) as error:
        cause = str(error) or "no answer"
        raise Unreachable(f"the {service}'s database does not answer ({cause}); check REFAB_DATABASE_URL") from None
    except (DBAPIError, PostgresError, InterfaceError) as error:
        raise RefabError(f"the {service}'s database failed: {getattr(error, 'orig', error)}") from None
