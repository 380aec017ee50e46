"""The scheduler's background work on the accounting tables, and its answer to `get-accounting`."""

import asyncio
from functools import partial
from typing import Any

from sqlalchemy import select

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.requests.accounting import AccountingPage, AccountingRow, GetAccounting
from refab_common.errors import Unreachable
from refab_common.runtime.service import Service
from refab_scheduler.adapters.accounting.backfill import count_stored_jobs
from refab_scheduler.adapters.accounting.folding import BATCHES_AT_ONCE, EntryWriter, entries_in
from refab_scheduler.adapters.accounting.report import Line, report_lines
from refab_scheduler.adapters.accounting.tables import backfill, inbox
from refab_scheduler.adapters.accounting.totals import report_row
from refab_scheduler.domain.accounting.attempts import AttemptAccounts
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.jobs.store import JobStore

FOLD_SECONDS = 1.0
BACKFILL_PAUSE_SECONDS = 0.02
"""Leaves the scheduler about half of its time for jobs."""
REPORTS_KEPT = 8


class AccountKeeper:
    """The only code that changes the entries and the rollups, for one term of the scheduler as leader."""

    def __init__(
        self, service: Service[Any], store: JobStore, allocations: AllocationTable, accounts: AttemptAccounts
    ) -> None:
        self._service = service
        self._store = store
        self._allocations = allocations
        self._accounts = accounts
        self._writer = EntryWriter(service.database)
        self._sums = asyncio.Lock()
        """While a report holds it, no entry moves out of the inbox, where the report may have seen it already."""
        self._unsent: dict[str, tuple[list[Line], bool]] = {}
        """The reports that have further pages, by their keys, each with whether it is complete."""

    async def keep_folding(self) -> None:
        while True:
            async with self._sums:
                await self._fold()
            await asyncio.sleep(FOLD_SECONDS)

    async def _fold(self) -> None:
        while await self._service.database.run(self._writer.fold_inbox) == BATCHES_AT_ONCE:
            await asyncio.sleep(0)

    async def count_stored_jobs(self) -> None:
        """Returns once the jobs of earlier releases are counted. No job may expire before that."""
        service = self._service
        count = partial(count_stored_jobs, store=self._store, accounts=self._accounts, writer=self._writer)
        while True:
            async with service.committed_state():
                if not await service.database.run(count):
                    return
            await asyncio.sleep(BACKFILL_PAUSE_SECONDS)

    async def page(self, query: GetAccounting) -> AccountingPage:
        if not query.after:
            self._unsent[query.key] = await self._report(query)
            for key in list(self._unsent)[:-REPORTS_KEPT]:
                del self._unsent[key]
        elif query.key not in self._unsent:
            raise Unreachable("the scheduler no longer has the rest of this report; ask for it again")
        lines, is_complete = self._unsent[query.key]
        rows: list[AccountingRow] = []
        size = 0
        while size < 2 * PACKED_BYTES and query.after + len(rows) < len(lines):
            rows.append(report_row(*lines[query.after + len(rows)]))
            size += len(rows[-1].model_dump_json().encode())
        following = query.after + len(rows)
        if following >= len(lines):
            del self._unsent[query.key]
        return AccountingPage(
            rows=tuple(rows), is_complete=is_complete, next=following if following < len(lines) else None
        )

    async def _report(self, query: GetAccounting) -> tuple[list[Line], bool]:
        service, database = self._service, self._service.database
        async with self._sums:
            await self._fold()
            async with service.committed_state():
                now = service.clock.now()
                unsummed = self._accounts.unwritten(self._allocations.by_id.values(), now)
                unsummed += entries_in(await database.run(lambda sql: sql.scalars(select(inbox.c.body)).all()))
                is_complete = await database.run(lambda sql: sql.execute(select(backfill)).first()) is None
            return await database.read(partial(report_lines, query=query, unsummed=unsummed, now=now)), is_complete
