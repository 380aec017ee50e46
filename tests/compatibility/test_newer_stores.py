"""Older stores are migrated at the start. Newer ones are refused, and left as they are."""

import asyncio
import gzip
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib import import_module

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from compatibility import stored
from sqlalchemy import MetaData, insert, inspect, select, text

from refab_cli.commands.operations.backup import backup
from refab_common.errors import RefabError
from refab_common.runtime.service import Service
from refab_common.storage import formats, schema
from refab_common.storage.database import open_database
from refab_common.storage.marks import Mark, store_mark
from refab_common.storage.store import Store
from refab_common.storage.upgrade import stored_revisions
from refab_gateway.storage import database as gateway_database
from refab_gateway.storage import tables as gateway_tables
from refab_inventory.app import Inventory
from refab_inventory.domain.core import InventoryCore, InventorySettings
from refab_jobfiles.traces.detection import read_workload
from refab_ops.local_cluster import cluster as local
from refab_ops.local_cluster.store_versions import migrations_of
from refab_ops.services import SERVICES
from refab_replay.files import read_lines, sealed
from refab_replay.testing import replayed
from support.cluster import LocalCluster

FIXTURE = stored.FOLDER / "format-1"
NEWER_REVISION = "UPDATE alembic_version SET version_num = 'runtime_999' WHERE version_num LIKE 'runtime%'"


async def with_database(url, folder, name, work):
    folder.mkdir(exist_ok=True)
    database = open_database(url, name, folder)
    try:
        return await work(database)
    finally:
        await database.close()


def everything(connection):
    (found := MetaData()).reflect(connection)
    return {name: connection.execute(select(table)).all() for name, table in found.tables.items()}


@pytest.mark.parametrize("name", SERVICES)
def test_a_fresh_database_is_what_its_migrations_would_make(database_url, tmp_path, name):
    if name == "gateway":
        migrations, declared = gateway_database.MIGRATIONS, gateway_tables.metadata
    else:
        module = import_module(f"refab_{name}.app")
        (service,) = (one for one in Service.__subclasses__() if one.__module__ == module.__name__)
        migrations, declared = service.migrations, service.archive_tables
    assert list(migrations) == migrations_of(name)

    def layout(connection):
        assert compare_metadata(MigrationContext.configure(connection), [schema.metadata, declared]) == []
        (found := MetaData()).reflect(connection)
        tables = {
            name: (table.c.keys(), table.primary_key.columns.keys(), dict(table.dialect_kwargs))
            for name, table in found.tables.items()
        }
        checks = {
            name: sorted(check["sqltext"] for check in inspect(connection).get_check_constraints(name))
            for name in found.tables
        }
        return tables, checks, stored_revisions(connection)

    def made(way, history):
        async def work(database):
            await database.migrate(migrations, history)
            return await database.run(layout)

        return asyncio.run(with_database(database_url, tmp_path / way, way, work))

    assert made("declared", declared) == made("migrated", None)


def test_a_later_migration_runs_at_the_start_and_keeps_the_records(database_url, tmp_path):
    (versions := tmp_path / "migrations").mkdir()
    for number, before, body in ((1, None, "pass"), (2, "own_1", "op.execute(\"UPDATE records SET body = 'new'\")")):
        source = (
            f"from alembic import op\nrevision, down_revision = 'own_{number}', {before!r}\ndef upgrade(): {body}\n"
        )
        (tmp_path / f"own_{number}.py").write_text(source)

    async def work(database):
        shutil.copy(tmp_path / "own_1.py", versions)
        await database.migrate([versions], MetaData())
        await database.run(lambda connection: connection.execute(insert(schema.records).values(("a", "b", "old"))))
        shutil.copy(tmp_path / "own_2.py", versions)
        await database.migrate([versions], MetaData())
        return await Store(database, "own", {}).load()

    assert asyncio.run(with_database(database_url, tmp_path, "own", work)) == {"a": {"b": "new"}}


def test_alembic_is_not_imported_without_need(tmp_path):
    script = """
import asyncio, pathlib, sys
from sqlalchemy import MetaData
from refab_common.storage.database import open_database
for start in ("fresh", "again"):
    asyncio.run(open_database(None, "own", pathlib.Path(sys.argv[1])).migrate((), MetaData()))
sys.exit("alembic" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize(
    ("change", "said", "lease_is_taken"),
    [
        (NEWER_REVISION, "newer Refab .*runtime_999", False),
        ("INSERT INTO records VALUES ('racks', 'r1', '{}')", "newer Refab .*'racks'", False),
        ("""INSERT INTO records VALUES ('nodes', 'n1', '{"state": "asleep"}')""", "nodes/n1 .*a newer Refab", True),
    ],
)
def test_a_service_refuses_a_newer_database(nats_server, database_url, tmp_path, change, said, lease_is_taken):
    settings = nats_server.settings(data_dir=tmp_path, database_url=database_url)

    async def work(database):
        await database.migrate((), MetaData())
        await database.run(lambda connection: connection.execute(text(change.replace(":", r"\:"))))
        await database.run(lambda connection: store_mark(connection, Mark()))
        before = await database.run(everything)
        with pytest.raises((RefabError, ExceptionGroup)) as raised:
            await Inventory(InventoryCore(InventorySettings()), settings).run()
        assert raised.group_contains(RefabError, match=said) if lease_is_taken else raised.match(said)
        assert await database.run(everything) | ({"source": []} if lease_is_taken else {}) == before

    asyncio.run(with_database(database_url, settings.folder_of("inventory"), "inventory", work))


def test_a_standby_does_not_take_over_from_an_upgraded_leader(nats_server, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("refab_common.storage.store.LEASE_SECONDS", 3600)
    settings = nats_server.settings(data_dir=tmp_path)
    caplog.set_level("INFO")

    async def work(database):
        await database.migrate((), MetaData())
        await (leader := Store(database, "inventory", {})).take_lease()
        standby = asyncio.create_task(Inventory(InventoryCore(InventorySettings()), settings).run())
        while "standing by" not in caplog.text and not standby.done():
            await asyncio.sleep(0.01)
        await database.run(lambda connection: connection.execute(text(NEWER_REVISION)))
        await leader.give_up_lease()
        with pytest.raises(RefabError, match="newer Refab"):
            await standby

    asyncio.run(with_database(None, settings.folder_of("inventory"), "inventory", work))


def files_of(home):
    return {path: path.is_file() and path.read_bytes() for path in home.rglob("*")}


def newer_home(folder, part):
    home = stored.unpack(FIXTURE / "home", folder / "home")
    if part.endswith("sqlite"):
        with closing(sqlite3.connect(home / part)) as database, database:
            database.execute(NEWER_REVISION)
    else:
        (home / part).write_text(f"{formats.FOLDER_FORMAT + 1}\n")
    return home


@pytest.mark.parametrize(
    "part",
    ["local/format", "data/monitor/format", "data/scheduler/state.sqlite", "data/worker.n1/state.sqlite"],
)
def test_no_part_of_a_home_starts_if_one_is_newer(tmp_path, part):
    before = files_of(home := newer_home(tmp_path, part))
    with pytest.raises(RefabError, match=f"{part.removesuffix('/format')} was written by a newer Refab"):
        local.up(home, None, detach=True, on_ready=print)
    assert files_of(home) == before


def test_a_worker_says_so_and_touches_no_journal(tmp_path):
    (journals := (home := newer_home(tmp_path, "data/worker.n1/format")) / "data/worker.n1/journals").mkdir()
    (journals / "a1-1").write_text('["of a later release"]\n')
    before = files_of(home)
    done = LocalCluster(home, env={"REFAB_DATA_DIR": str(home / "data")}).refab("worker", "--node", "n1", check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "written by a newer Refab" in done.stderr
    assert files_of(home) == before


def test_a_newer_home_is_not_backed_up_in_part(tmp_path, monkeypatch):
    before = files_of(home := newer_home(tmp_path, "data/accelerator/state.sqlite"))
    monkeypatch.setenv("REFAB_HOME", str(home))
    with pytest.raises(RefabError, match="accelerator's database was written by a newer Refab"):
        backup(tmp_path / "copy")
    assert (files_of(home), list(tmp_path.iterdir())) == (before, [home])


@pytest.mark.parametrize("read", [replayed, read_workload])
def test_a_newer_export_is_refused(tmp_path, read):
    text = gzip.decompress((FIXTURE / "events.jsonl.gz").read_bytes())
    (export := tmp_path / "events.jsonl").write_bytes(text.replace(b',"time":', b',"format":3,"time":', 1))
    with pytest.raises(RefabError, match=r"newer Refab \(its format is 3, and this release reads up to 2\)"):
        read(export)


def test_an_export_states_its_format_so_that_the_first_release_refuses_it(tmp_path):
    """That release would skip every step record of format 2, and still call the export verified."""
    events = [{"id": f"scheduler/a/{n}", "source": "scheduler/a", "type": "t", "time": "", "data": {}} for n in (1, 2)]
    (export := tmp_path / "events.jsonl").write_bytes(b"".join(sealed(events)))
    assert [json.loads(line).get("format") for line in export.read_bytes().splitlines()] == [2, None]
    assert [line.event for line in read_lines(export)] == events
