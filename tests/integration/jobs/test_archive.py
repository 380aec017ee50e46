"""The scheduler's archive on both databases: its view of attempts, its checks, and reading it beside the core."""

import asyncio
import threading

import pytest
from sqlalchemy import insert, text
from sqlalchemy.exc import IntegrityError

from refab_common.contracts.requests.scheduler import FindRescuable, ListJobs
from refab_common.contracts.watching import SearchJobs
from refab_common.core import stored_row
from refab_common.settings import RuntimeSettings
from refab_common.storage.database import open_database
from refab_common.storage.upgrade import run_migrations, stored_revisions
from refab_ops.backup.database_loader import DatabaseLoader
from refab_scheduler.adapters import archive, expiry
from refab_scheduler.app import Scheduler

FAILED_ON_N1 = "SELECT job, number, exit_code, reason FROM attempts WHERE node = 'n1' AND reason IS NOT NULL"


async def store_rows(database, cluster):
    """Writes the rows of the cluster's scheduler with the statement that a commit uses."""

    def write(connection):
        for table in (archive.submissions, archive.jobs):
            for row in map(stored_row, cluster.parts["scheduler"].rows[table.name]):
                connection.exec_driver_sql(database.upsert(table), tuple(row[name] for name in table.c.keys()))  # noqa: SIM118

    await database.run(write)


async def ask(database, sql):
    return sorted(map(tuple, await database.run(lambda connection: connection.execute(text(sql)).all())))


def run_with_database(url, folder, check):
    async def run():
        database = open_database(url, "scheduler", folder)
        try:
            await check(database)
        finally:
            await database.close()

    asyncio.run(run())


@pytest.fixture
def history(cluster):
    """Job 1 succeeded on n1, job 2 failed there twice, and both jobs of array 3 failed on n2."""
    cluster.add_node("n1")
    cluster.add_node("n2")
    cluster.submit(runtime=1, require="node=n1")
    cluster.submit(runtime=1, require="node=n1", exit_code=7, retries=1)
    cluster.submit(runtime=1, require="node=n2", exit_code=1, array="4-5")
    cluster.advance(100)
    return cluster


def test_sql_finds_what_failed_on_a_node_through_an_upgrade_a_rescue_and_expiry(history, database_url, tmp_path):
    async def check(database):
        await database.run(lambda connection: run_migrations(connection, Scheduler.migrations, ["scheduler_1"]))
        await store_rows(database, history)
        await database.migrate(Scheduler.migrations, Scheduler.archive_tables)
        assert await ask(database, FAILED_ON_N1) == [("2", 1, 7, "exit-code"), ("2", 2, 7, "exit-code")]
        columns = "job, number, node, started_at, ended_at, outcome, peak_memory_bytes, requested_memory_bytes"
        assert await ask(database, f"SELECT {columns} FROM attempts") == [
            (job.id, one.number, *(getattr(one, name) for name in columns.split(", ")[2:]))
            for job in history.views.page(ListJobs()).jobs
            for one in job.attempts
        ]

        history.ask(history.views.rescuable(FindRescuable(job="2")))
        await store_rows(database, history)
        assert await ask(database, "SELECT job_state FROM attempts WHERE job = '2'") == [("pending",)] * 2
        history.advance(100)
        await store_rows(database, history)
        assert [number for _, number, _, _ in await ask(database, FAILED_ON_N1)] == [1, 2, 3, 4]

        await expiry.expire(database, asyncio.Lock(), expiry.ExpirySettings(job_records=1), history.now)
        assert await ask(database, "SELECT DISTINCT job FROM attempts") == [("2",)]

    run_with_database(database_url, tmp_path, check)


def test_a_null_character_in_one_message_does_not_break_the_view(database_url, tmp_path):
    body = r'{"id":"1","attempts":[{"node":"n1","reason":{"code":"cannot-start","message":"a\u0000b\\u0000"}}]}'

    async def check(database):
        await database.migrate(Scheduler.migrations, Scheduler.archive_tables)
        await database.run(lambda connection: connection.execute(insert(archive.jobs).values((1, 0, "failed", body))))
        assert await ask(database, FAILED_ON_N1) == [("1", 1, None, "cannot-start")]

    run_with_database(database_url, tmp_path, check)


@pytest.mark.parametrize("declared", [Scheduler.archive_tables, None], ids=["fresh", "migrated"])
def test_the_database_refuses_impossible_rows(database_url, tmp_path, declared):
    blank = {column.name: column.type.python_type() for column in archive.submissions.c}

    def refuse_each(connection):
        for statement in (
            insert(archive.jobs).values((1, 0, "running", "{}")),
            insert(archive.jobs).values((1, -1, "failed", "{}")),
            insert(archive.submissions).values(blank | {"failed": -1}),
        ):
            with pytest.raises(IntegrityError, match=f"{statement.table.name}_valid"), connection.begin_nested():
                connection.execute(statement)

    async def check(database):
        await database.migrate(Scheduler.migrations, declared)
        await database.run(refuse_each)

    run_with_database(database_url, tmp_path, check)


def test_a_restore_can_replace_the_tables_under_the_view(history, database_url, tmp_path):
    async def check(database):
        await database.migrate(Scheduler.migrations, Scheduler.archive_tables)
        if database_url:  # A restore replaces the file of a SQLite database, and the tables of a PostgreSQL one.
            revisions = list(await database.run(stored_revisions))
            await database.run(lambda connection: DatabaseLoader("scheduler", connection, revisions))
        await store_rows(database, history)
        assert len(await ask(database, FAILED_ON_N1)) == 2

    run_with_database(database_url, tmp_path, check)


@pytest.mark.parametrize("query", [ListJobs(fold=True), SearchJobs()], ids=["list", "search"])
@pytest.mark.parametrize("meanwhile", ["finish", "rescue"])
def test_the_core_commits_while_a_page_is_read_and_each_job_is_listed_once(
    history, tmp_path, monkeypatch, query, meanwhile
):
    history.submit(runtime=50)
    reading, go_on, init = threading.Event(), threading.Event(), archive.SqlArchive.__init__

    def pause_the_reader(stored, connection):
        if threading.current_thread() is not threading.main_thread():
            reading.set()
            go_on.wait()
        init(stored, connection)

    async def check():
        service = Scheduler(history.parts["scheduler"].core, RuntimeSettings(data_dir=tmp_path))
        await service.database.migrate(Scheduler.migrations, Scheduler.archive_tables)
        await store_rows(service.database, history)
        page = asyncio.create_task((service.list_jobs if isinstance(query, ListJobs) else service.search_jobs)(query))
        try:
            await asyncio.to_thread(reading.wait, 60)
            assert not service.committed.locked()
            if meanwhile == "finish":
                history.advance(100)
            else:
                history.ask(history.views.rescuable(FindRescuable(job="2")))
            await store_rows(service.database, history)
        finally:
            go_on.set()
        assert sorted(job.id for job in (await page).jobs) == ["1", "2", "3", "4"]
        await service.database.close()

    monkeypatch.setattr(archive.SqlArchive, "__init__", pause_the_reader)
    asyncio.run(check())
