"""Reports on an in-memory cluster's accounts, through the scheduler's real tables."""

import asyncio
from functools import partial

from refab_common.contracts.requests.accounting import GetAccounting
from refab_common.core import stored_row
from refab_common.storage.database import open_database
from refab_scheduler.adapters.accounting.folding import EntryWriter
from refab_scheduler.adapters.accounting.report import report_lines
from refab_scheduler.adapters.accounting.totals import report_row
from refab_scheduler.app import Scheduler


class Accounts:
    """Use it in a `with` block. Before each report it stores the rows that the scheduler has written since the last."""

    def __init__(self, cluster, folder, url=None):
        self.cluster = cluster
        self.database = open_database(url, "scheduler", folder)
        self.folder = EntryWriter(self.database)
        self._runner = asyncio.Runner()

    def __enter__(self):
        self._runner.run(self.database.migrate(Scheduler.migrations, Scheduler.archive_tables))
        return self

    def __exit__(self, *error):
        self._runner.run(self.database.close())
        self._runner.close()

    def run(self, work):
        return self._runner.run(self.database.run(work))

    def store(self, name):
        """Moves the scheduler's new rows of that table to the database."""
        table = Scheduler.archive_tables.tables[name]
        rows = map(stored_row, self.cluster.parts["scheduler"].rows.pop(name, ()))
        if values := [tuple(row[column.name] for column in table.c) for row in rows]:
            self.run(lambda connection: connection.exec_driver_sql(self.database.upsert(table), values))

    def rows(self, by="user", unsummed=None, **query):
        self.store("accounting_inbox")
        while self.run(self.folder.fold_inbox):
            pass
        core, now = self.cluster.parts["scheduler"].core, self.cluster.now
        unsummed = core.accounts.unwritten(core.allocations.by_id.values(), now) if unsummed is None else unsummed
        lines = self.run(partial(report_lines, query=GetAccounting(by=by, **query), unsummed=unsummed, now=now))
        return [report_row(*line) for line in lines]

    def figures(self, names, by="user", **query):
        """By key, the figures whose names are in the text. One name gives numbers, and several give tuples."""
        found = {row.key: tuple(getattr(row, name) for name in names.split()) for row in self.rows(by, **query)}
        return {key: values if len(values) > 1 else values[0] for key, values in found.items()}
