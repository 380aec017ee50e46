"""Deletes the records of old finished jobs. An array is deleted as a whole, and the totals still count its jobs."""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from pydantic import Field
from sqlalchemy import Connection, Select, delete, func, select, tuple_, update

from refab_common.contracts.base import Duration, Model
from refab_common.storage.database import Database
from refab_common.units import plural
from refab_scheduler.adapters.archive import EXPIRED, earlier_attempts, jobs, submissions

ROWS_AT_ONCE = 5000
"""A longer transaction would hold up commits and the lease."""

LONGEST_PAUSE_SECONDS = 600.0

log = logging.getLogger(__name__)


class ExpirySettings(Model):
    job_retention: Duration = Field(default=90 * 86400.0, gt=0)
    job_records: int = Field(default=10_000_000, ge=1)
    """The most finished jobs to keep, which bounds the disk that they take."""


async def keep_expiring(database: Database, committed: asyncio.Lock, settings: ExpirySettings) -> None:
    while True:
        await asyncio.sleep(max(0.1, min(settings.job_retention / 4, LONGEST_PAUSE_SECONDS)))
        await expire(database, committed, settings, time.time())


async def expire(database: Database, committed: asyncio.Lock, settings: ExpirySettings, now: float) -> None:
    """`committed` is the lock that commits and queries hold."""
    cutoff = max(now - settings.job_retention, await _cutoff_by_count(database, settings.job_records))
    while True:
        async with committed:  # Otherwise a query could find a submission and then miss its jobs.
            counts = await database.run(partial(_mark_expired, cutoff=cutoff))
        if counts:
            log.info("the records of %s expired", plural(sum(counts), "job"), extra={"expired_jobs": sum(counts)})
        while await database.run(_delete_marked):
            pass
        if not counts:
            return


_size = submissions.c.succeeded + submissions.c.failed + submissions.c.cancelled
"""The number of jobs in a finished submission."""
_kept = submissions.c.ended_at > EXPIRED


async def _cutoff_by_count(database: Database, most: int) -> float:
    """The end time up to which submissions must go, so that about `most` jobs stay.

    The jobs are counted by submission, from the newest back. The submission that passes the limit stays, however large
    it is.
    """
    columns = submissions.c
    cursor = (1e18, 0)
    total = await database.run(lambda connection: connection.scalar(select(func.sum(_size)).where(_kept)))
    while (total or 0) > most:
        newest = select(columns.ended_at, columns.id, _size).where(_kept, tuple_(columns.ended_at, columns.id) < cursor)
        page = newest.order_by(columns.ended_at.desc(), columns.id.desc()).limit(ROWS_AT_ONCE)
        if not (rows := await database.run(partial(_rows, query=page))):
            break
        for ended_at, number, size in rows:
            if most <= 0 and ended_at < cursor[0]:
                return float(ended_at)
            most -= size
            cursor = (ended_at, number)
    return EXPIRED


def _rows(connection: Connection, query: Select[Any]) -> Sequence[Any]:
    return connection.execute(query).all()


def _mark_expired(connection: Connection, cutoff: float) -> list[int]:
    """Mark some old submissions as expired, which hides them at once. Returns the number of jobs in each."""
    old = select(submissions.c.id).where(_kept, submissions.c.ended_at <= cutoff).limit(ROWS_AT_ONCE)
    marking = update(submissions).where(submissions.c.id.in_(old)).values(ended_at=EXPIRED)
    return list(connection.scalars(marking.returning(_size)))


def _delete_marked(connection: Connection) -> bool:
    """Delete some rows of the submissions that are marked as expired. Returns True if there may be more."""
    marked = select(submissions.c.id).where(submissions.c.ended_at == EXPIRED)
    for table in (earlier_attempts, jobs):
        some = select(*table.primary_key).where(table.c.submission.in_(marked)).limit(ROWS_AT_ONCE)
        if connection.execute(delete(table).where(tuple_(*table.primary_key).in_(some))).rowcount:
            return True
    connection.execute(delete(submissions).where(submissions.c.ended_at == EXPIRED))
    return False
