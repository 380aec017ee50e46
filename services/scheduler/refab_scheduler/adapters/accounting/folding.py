"""Moves the entries in the inbox to their own table, and adds them to the rollups."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Connection, delete, insert, select

from refab_common.storage.database import Database
from refab_scheduler.adapters.accounting.tables import DAY, REACHES, ROLLUP_DAYS, entries, inbox, rollups
from refab_scheduler.adapters.accounting.totals import FIGURES, Totals, added, totals_within
from refab_scheduler.domain.model.accounting import Entry, EntryBatch

BATCHES_AT_ONCE = 100
"""A longer transaction would hold up commits."""

_first_ids = select(inbox.c.id).limit(BATCHES_AT_ONCE)
_TAKE = delete(inbox).where(inbox.c.id.in_(_first_ids)).returning(inbox.c.body)
_batch_json = TypeAdapter(EntryBatch)


def entries_in(bodies: Iterable[str]) -> list[Entry]:
    return [entry for body in bodies for entry in _batch_json.validate_json(body).entries]


class EntryWriter:
    """The writer of entries and rollups. To *fold* the inbox is to move its entries into those two tables.

    The statements are compiled once, because SQLAlchemy would cost more than SQLite's own work.
    """

    def __init__(self, database: Database) -> None:
        self._add_entry = database.compile(insert(entries), entries.columns.keys())
        new = database.insert(rollups)
        sums = {name: rollups.c[name] + new.excluded[name] for name in FIGURES}
        upsert = new.on_conflict_do_update(index_elements=list(rollups.primary_key), set_=sums)
        self._add_to_rollup = database.compile(upsert, rollups.columns.keys())

    def fold_inbox(self, connection: Connection) -> int:
        """Returns how many batches it has moved. Only one process can delete a row, so none is counted twice."""
        if connection.scalar(_first_ids) is None:  # An idle scheduler should not begin a write.
            return 0
        taken = connection.scalars(_TAKE).all()
        self.add(connection, entries_in(taken))
        return len(taken)

    def add(self, connection: Connection, new: Sequence[Entry]) -> None:
        if new:
            connection.exec_driver_sql(self._add_entry, [(*entry, _reach_of(entry)) for entry in new])
            connection.exec_driver_sql(self._add_to_rollup, _rollup_rows(new))


def _reach_of(entry: Entry) -> int:
    """An entry also matters to a period that starts while its job waits for this attempt, since it counts that job."""
    first = entry.started_at
    for previous in (entry.previous_of_job, entry.previous_on_node):
        if previous is not None and previous < first:
            first = previous
    reach: int = REACHES[bisect_left(REACHES, entry.ended_at - first, hi=len(REACHES) - 1)]
    return reach


def _rollup_rows(new: Sequence[Entry]) -> list[tuple[Any, ...]]:
    # Most of a burst's entries differ only in their times, so they are summed before they are spread over the rollups.
    alike = defaultdict[tuple[int, str, str, str, str, bool], list[Totals]](list)
    for entry in new:
        first_day = int(entry.started_at // DAY)
        for day in range(first_day, int(entry.ended_at // DAY) + 1):
            is_new_to_node = day == first_day and entry.previous_on_node is None
            part = totals_within(entry, day * DAY, (day + 1) * DAY, by_node=False)
            alike[day, entry.namespace, entry.owner, entry.name, entry.node, is_new_to_node].append(part)
    rows: dict[tuple[Any, ...], Totals] = {}
    for (day, namespace, owner, name, node, is_new_to_node), parts in alike.items():
        totals = Totals._make(map(sum, zip(*parts, strict=True))) if len(parts) > 1 else parts[0]
        of_node = totals._replace(jobs=len(parts) if is_new_to_node else 0)
        for days in ROLLUP_DAYS:
            where = (days, day - day % days, namespace)
            for key, part in (
                (("user", *where, owner, ""), totals),
                (("name", *where, owner, name), totals),
                (("node", *where, "", node), of_node),
            ):
                rows[key] = added(rows[key], part) if key in rows else part
    return [(*key, *totals) for key, totals in sorted(rows.items())]
