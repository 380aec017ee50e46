"""Brings a database to the newest revision, or refuses it unchanged. Alembic is imported only when it is needed."""

from collections.abc import Collection, Sequence
from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, PrimaryKeyConstraint, String, Table, insert, inspect, select

from refab_common.storage import formats, schema

versions = Table(
    "alembic_version",
    MetaData(),
    Column("version_num", String(32), nullable=False),
    PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)


def stored_revisions(connection: Connection) -> set[str]:
    return set(connection.scalars(select(versions))) if inspect(connection).has_table(versions.name) else set()


def bring_up_to_date(
    connection: Connection, what: str, folders: Sequence[Path], archive_tables: MetaData | None
) -> None:
    """Applies the missing revisions.

    If `archive_tables` gives the service's own tables, an empty database is created straight from the declarations,
    which is faster. A test checks that both ways give the same schema.

    `what` names the database in error messages, and `folders` hold the service's Alembic revisions.
    """
    found = stored_revisions(connection)
    known = formats.revisions_in(folders)
    # A restore cannot reach a container's data folder, so on PostgreSQL it leaves its mark in the database.
    if connection.dialect.name == "postgresql" and inspect(connection).has_schema(formats.SWAP_SCHEMA):
        raise formats.half_restored(what)
    formats.check_revisions(what, found, known)
    if found == (wanted := formats.newest(known)):
        return
    if found or archive_tables is None:
        run_migrations(connection, folders, ["heads"])
        return
    for declared in (versions.metadata, schema.metadata, archive_tables):
        declared.create_all(connection)
    connection.execute(insert(versions), [{"version_num": name} for name in sorted(wanted)])


def run_migrations(connection: Connection, folders: Sequence[Path], targets: Collection[str]) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("path_separator", "newline")
    locations = "\n".join(map(str, (formats.RUNTIME_REVISIONS, *folders)))
    config.set_main_option("version_locations", locations.replace("%", "%%"))
    config.set_main_option("script_location", str(formats.RUNTIME_REVISIONS.parent).replace("%", "%%"))
    for target in targets:
        command.upgrade(config, target)


def check_kinds(connection: Connection, what: str, kinds: Collection[str]) -> None:
    """Refuses a database with an unknown kind of record, because ignoring those records would lose work."""
    stored = connection.scalars(select(schema.records.c.kind).distinct())
    if unknown := sorted(kind for kind in stored if kind not in kinds and not kind.startswith("runtime-")):
        raise formats.newer(what, f"it has records of the unknown kind {unknown[0]!r}")
