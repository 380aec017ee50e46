"""Finished jobs' records go, on both databases."""

import asyncio

from sqlalchemy import insert, select

from refab_common.storage.database import open_database
from refab_scheduler.adapters import expiry
from refab_scheduler.adapters.archive import jobs, submissions
from refab_scheduler.app import Scheduler

ENDED_AT_AND_SIZE = {1: (500, 5), 2: (100, 7), 3: (300, 1), 4: (400, 1), 5: (200, 3)}


def fill(connection):
    for number, (ended_at, size) in ENDED_AT_AND_SIZE.items():
        blank = {column.name: column.type.python_type() for column in submissions.c}
        connection.execute(insert(submissions), blank | {"id": number, "ended_at": ended_at, "failed": size})
    sizes = {number: size for number, (_, size) in ENDED_AT_AND_SIZE.items()} | {6: 2}  # The last has not ended.
    rows = [{"submission": number, "position": at} for number, size in sizes.items() for at in range(size)]
    connection.execute(insert(jobs).values(state="failed", body=""), rows)


def test_records_expire_by_age_and_by_count_and_an_array_goes_whole(database_url, tmp_path, monkeypatch):
    monkeypatch.setattr(expiry, "ROWS_AT_ONCE", 2)

    async def left_after(database, **settings):
        await expiry.expire(database, asyncio.Lock(), expiry.ExpirySettings(**settings), now=1000)
        kept = await database.run(lambda connection: sorted(connection.scalars(select(submissions.c.id))))
        rows = await database.run(lambda connection: sorted(connection.scalars(select(jobs.c.submission))))
        assert rows == [number for number in kept for _ in range(ENDED_AT_AND_SIZE[number][1])] + [6, 6]
        return kept

    async def check():
        database = open_database(database_url, "scheduler", tmp_path)
        try:
            await database.migrate(Scheduler.migrations)
            await database.run(fill)
            assert await left_after(database) == [1, 2, 3, 4, 5]
            assert await left_after(database, job_retention=850) == [1, 3, 4, 5]
            assert await left_after(database, job_records=6) == [1, 4]
            assert await left_after(database, job_records=1) == [1]
        finally:
            await database.close()

    asyncio.run(check())
