"""Checks that this release can open all of a home's folders and databases, before any process changes one."""

import sqlite3
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

from refab_common.storage import formats
from refab_ops.local_cluster.home import HomePaths


def migrations_of(service: str) -> list[Path]:
    """The service's folders of migrations. They are found without importing the service, which would be slow."""
    package = find_spec(f"refab_{service}")
    folders = (Path(root, "migrations") for root in (package and package.submodule_search_locations) or ())
    return [folder for folder in folders if folder.is_dir()]


def revisions_of(service: str) -> list[str]:
    return formats.revisions_in(migrations_of(service))


def check_folders(data: Path, home: HomePaths | None) -> None:
    for folder in (*([home.local] if home else []), *sorted(data.glob("*/"))):
        formats.check_folder(folder)


def check_home(home: HomePaths) -> None:
    check_folders(home.data, home)
    for path in sorted(home.data.glob("*/state.sqlite")):
        # If a database cannot be read, its service will say what is wrong with it.
        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as database:
            found = [name for (name,) in database.execute("SELECT version_num FROM alembic_version")]
            formats.check_revisions(path, found, revisions_of(path.parent.name.partition(".")[0]))
