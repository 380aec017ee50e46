"""Where a cluster keeps its state: in a local home, or in a deployment's data folder and databases."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncpg import InterfaceError, PostgresError  # type: ignore[import-untyped]
from fsspec.core import url_to_fs
from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from refab.home import refab_home
from refab_common.errors import BadInput, RefabError, Unreachable
from refab_common.settings import RuntimeSettings, from_environment
from refab_common.storage.database import open_database
from refab_ops.local_cluster.home import HomePaths

DATABASES = ("scheduler", "inventory", "accelerator", "workflow", "provisioner", "monitor")
"""The busiest is first."""


@dataclass
class Installation:
    settings: RuntimeSettings
    home: HomePaths | None
    file_store: str | None

    @classmethod
    def from_environment(cls) -> "Installation":
        """A deployment's processes have REFAB_DATA_DIR."""
        settings, store = from_environment(RuntimeSettings), os.environ.get("REFAB_FILE_STORE") or None
        if settings.database_url and "{service}" not in settings.database_url:
            raise BadInput(
                "REFAB_DATABASE_URL names one database, and each service has its own; put {service} in the name. "
                "Under Compose, use `make backup` or `make restore`"
            )
        if os.environ.get("REFAB_DATA_DIR"):
            return cls(settings, None, store)
        home = HomePaths(refab_home())
        return cls(settings.model_copy(update={"data_dir": home.data}), home, store)

    @property
    def data(self) -> Path:
        return self.settings.data_dir.absolute()

    def __str__(self) -> str:
        return str(self.home.root) if self.home else f"the deployment at {self.data}"

    def has_file_of(self, service: str) -> bool:
        return (self.data / service / "state.sqlite").exists()

    @contextmanager
    def engine(self, service: str, folder: Path | None = None) -> Iterator[Engine]:
        engine = open_database(self.settings.database_url, service, folder or self.data / service).engine
        try:
            yield engine
        finally:
            engine.dispose()


def open_store(url: str) -> tuple[Any, str]:
    """The file system and the root of a file store that is not in the gateway's folder."""
    try:
        system, root = url_to_fs(url)
    except (ImportError, ValueError, OSError) as error:
        raise BadInput(f"the file store cannot be opened ({error}); check REFAB_FILE_STORE") from None
    return system, root


def is_missing(error: Exception) -> bool:
    """Whether PostgreSQL has no such database."""
    return getattr(getattr(error, "orig", error), "sqlstate", None) == "3D000"


@contextmanager
def naming_failures(service: str) -> Iterator[None]:
    try:
        yield
    except (ConnectionError, TimeoutError) as error:
        cause = str(error) or "no answer"
        raise Unreachable(f"the {service}'s database does not answer ({cause}); check REFAB_DATABASE_URL") from None
    except (DBAPIError, PostgresError, InterfaceError) as error:
        raise RefabError(f"the {service}'s database failed: {getattr(error, 'orig', error)}") from None
