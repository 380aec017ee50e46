"""The scheduler's archive on both databases: its view of attempts, its checks, and reading it beside the core."""

import asyncio
import json
import threading

import pytest
from sqlalchemy import MetaData, insert, text
from sqlalchemy.exc import IntegrityError

from refab_common.contracts.requests.scheduler import AwaitJobs, FindExpiredJobs, FindRescuable, ListAttempts, ListJobs
from refab_common.contracts.watching import SearchJobs
from refab_common.core import handlers_of, stored_row
from refab_common.settings import RuntimeSettings
from refab_common.storage.database import open_database
from refab_common.storage.upgrade import run_migrations, stored_revisions
from refab_ops.backup.database_loader import DatabaseLoader
from refab_scheduler.adapters import archive, expiry
from refab_scheduler.app import Scheduler
from refab_scheduler.domain.jobs.archive import job_json

FAILED_ON_N1 = "SELECT job, number, exit_code, reason FROM attempts WHERE node = 'n1' AND reason IS NOT NULL"


async def store_rows(database, cluster):
    """Writes the rows of the cluster's scheduler with the statement that a commit uses."""

    def write(connection):
        stored = MetaData()
        stored.reflect(connection)  # The database may have the columns of an earlier release.
        for table in (stored.tables[name] for name in archive.metadata.tables if name in stored.tables):
            for row in map(stored_row, cluster.parts["scheduler"].rows.get(table.name, ())):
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


def test_earlier_attempts_are_in_the_view_and_in_pages_and_expire_with_their_job(history, database_url, tmp_path):
    job = history.submit(runtime=1, exit_code=7, retries=24, require="node=n1")
    history.advance(1000)
    core = history.parts["scheduler"].core

    async def check(database):
        await database.migrate(Scheduler.migrations, Scheduler.archive_tables)
        await store_rows(database, history)
        in_view = await ask(database, f"SELECT number, ended_at FROM attempts WHERE job = '{job}'")
        assert in_view == [(one.number, one.ended_at) for one in history.job(job).attempts]
        assert len(in_view) == 25
        assert await database.run(lambda one: core.views(archive.SqlArchive(one)).job(job)) == history.job(job)

        await expiry.expire(database, asyncio.Lock(), expiry.ExpirySettings(job_retention=1), history.now + 2)
        assert await ask(database, "SELECT number FROM earlier_attempts") == []

    run_with_database(database_url, tmp_path, check)


def test_a_list_can_leave_out_the_jobs_that_had_ended_before_a_time(history, database_url, tmp_path):
    early = history.submit(runtime=500)
    history.advance(1000)
    query = ListJobs(active_since=history.now - 600)
    held = history.submit(hold=True)
    core = history.parts["scheduler"].core

    async def check(database):
        await database.migrate(Scheduler.migrations, Scheduler.archive_tables)
        await store_rows(database, history)
        page = await database.run(lambda one: core.views(archive.SqlArchive(one)).page(query))
        assert [job.id for job in page.jobs] == [early, held]

    run_with_database(database_url, tmp_path, check)


def test_the_upgrade_splits_a_long_record_without_losing_an_attempt(database_url, tmp_path):
    attempts = [{"node": f"n{number}", "checkpoint": "c" * 64 if number == 7 else None} for number in range(1, 1001)]
    body = json.dumps({"id": "1", "submission": 1, "index": 0, "attempts": attempts})

    async def check(database):
        await database.run(lambda connection: run_migrations(connection, Scheduler.migrations, ["scheduler_2"]))
        await database.run(lambda connection: connection.execute(insert(archive.jobs).values((1, 0, "failed", body))))
        await database.migrate(Scheduler.migrations, Scheduler.archive_tables)
        assert await ask(database, "SELECT number, node FROM attempts") == [(at, f"n{at}") for at in range(1, 1001)]
        ((stored,),) = await ask(database, "SELECT body FROM jobs")
        record = job_json.validate_json(stored)
        assert (len(record.attempts), record.attempt_count, record.checkpoint) == (10, 1000, "c" * 64)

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


@pytest.fixture
def answer_slowly(history, tmp_path, monkeypatch):
    """Answers a query, and lets `meanwhile` change the cluster and commit while the query waits for the archive."""
    reading, go_on, init = threading.Event(), threading.Event(), archive.SqlArchive.__init__

    def pause_the_reader(stored, connection):
        if threading.current_thread() is not threading.main_thread():
            reading.set()
            go_on.wait()
        init(stored, connection)

    async def answer(query, meanwhile):
        service = Scheduler(history.parts["scheduler"].core, RuntimeSettings(data_dir=tmp_path))
        await service.database.migrate(Scheduler.migrations, Scheduler.archive_tables)
        await store_rows(service.database, history)
        reply = asyncio.create_task(handlers_of(service)[type(query)](query))
        try:
            assert await asyncio.to_thread(reading.wait, 30)
            async with asyncio.timeout(30), service.committed:
                meanwhile()
                await store_rows(service.database, history)
            assert not reply.done()
        finally:
            go_on.set()
        await asyncio.wait([reply])
        await service.database.close()
        return reply.result()

    monkeypatch.setattr(archive.SqlArchive, "__init__", pause_the_reader)
    return lambda query, meanwhile: asyncio.run(answer(query, meanwhile))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (ListJobs(fold=True), "1 2 3 4"),
        (SearchJobs(), "4 3 2 1"),
        (ListJobs(), "1 2 3.4 3.5 4.1 4.2 4.3"),
        (ListJobs(job="4"), "4.1 4.2 4.3"),
    ],
    ids=["folded", "search", "all", "unfinished array"],
)
@pytest.mark.parametrize("change", ["finish", "rescue"])
def test_the_core_commits_while_a_page_is_read_and_each_job_is_listed_once(
    history, answer_slowly, query, expected, change
):
    history.submit(runtime=50, array="1-3")
    history.finish("4.2", 1)

    def meanwhile():
        if change == "finish":
            history.advance(1000)
        else:
            for job in ("2", "4"):
                history.ask(history.views.rescuable(FindRescuable(job=job)))

    assert [job.id for job in answer_slowly(query, meanwhile).jobs] == expected.split()


@pytest.mark.parametrize(
    ("query", "is_right"),
    [
        (FindRescuable(job="3"), lambda command: len(command.jobs) == 2),
        (FindExpiredJobs(submissions=(1, 2, 3)), lambda reply: reply.submissions == ()),
        (ListAttempts(job="2"), lambda page: len(page.attempts) == 2),
        (AwaitJobs(jobs=("1", "2", "3.4", "3.5", "1", "2")), lambda reply: reply.jobs["failed"] == 3),
    ],
    ids=lambda value: getattr(value, "type", ""),
)
def test_the_core_commits_while_other_queries_read_the_archive(history, answer_slowly, query, is_right):
    assert is_right(answer_slowly(query, history.submit))


def test_a_rescued_job_is_listed_as_pending_once_and_with_its_present_reason(history, tmp_path):
    history.change_node("n2", cordoned=True)
    history.ask(history.views.rescuable(FindRescuable(job="3")))
    core, query = history.parts["scheduler"].core, ListJobs(state="pending")

    async def check(database):
        await database.migrate(Scheduler.migrations, Scheduler.archive_tables)
        await store_rows(database, history)
        page = await database.run(lambda connection: core.views(archive.SqlArchive(connection)).page(query))
        assert page == history.views.page(query)
        assert [job.id for job in page.jobs] == ["3.4", "3.5"]

    run_with_database(None, tmp_path, check)
