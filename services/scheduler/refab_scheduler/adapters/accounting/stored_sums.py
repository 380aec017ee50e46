"""Sums up a period in SQL: its whole days from the rollups, and the hours at its two ends from single entries.

The sums are those of `totals_within` and `carried_into` in `totals.py`.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Double,
    Select,
    bindparam,
    case,
    func,
    literal_column,
    or_,
    select,
    union_all,
)

from refab_common.contracts.requests.accounting import GetAccounting, GroupBy
from refab_scheduler.adapters.accounting.tables import DAY, REACHES, ROLLUP_DAYS, entries, rollups
from refab_scheduler.adapters.accounting.totals import FIGURES, Totals

ENTRY_KEYS: dict[GroupBy, str] = {"user": "owner", "namespace": "namespace", "name": "name", "node": "node"}
"""The field of an entry that each grouping goes by."""

_ZERO: ColumnElement[Any] = literal_column("0")
_ONE: ColumnElement[Any] = literal_column("1")


def stored_sums(
    connection: Connection, query: GetAccounting, since: float, until: float
) -> Iterator[tuple[str, Totals]]:
    first_day, end_day = math.ceil(since / DAY), math.floor(until / DAY)
    if first_day >= end_day or (query.by == "node" and query.user is not None):  # Nodes' rollups have no users.
        day_ranges, ends = [], [(since, until)]
    else:
        day_ranges = list(_rollup_ranges(first_day, end_day, ROLLUP_DAYS))
        ends = [(start, end) for start, end in ((since, first_day * DAY), (end_day * DAY, until)) if start < end]
    values: dict[str, object] = {"since": since, "until": until, "owner": query.user, "namespaces": query.namespaces}
    for number, (start, end) in enumerate(ends):
        values |= {f"start{number}": start, f"end{number}": end}
    for number, (days, first, after) in enumerate(day_ranges):
        values |= {f"days{number}": days, f"first_days{number}": list(range(first, after, days))}
    statement = _statement(query.by, query.user is not None, query.namespaces is not None, len(ends), len(day_ranges))
    for row in connection.execute(statement, values):
        yield row[0], Totals._make(row[1:])


def _rollup_ranges(first: int, after: int, lengths: tuple[int, ...]) -> Iterator[tuple[int, int, int]]:
    """Covers the days with the fewest rollups. Yields a length, with the first day and the day after the last."""
    if first < after:
        days = lengths[-1]
        start = math.ceil(first / days) * days
        end = after // days * days
        if start < end:
            yield days, start, end
            yield from _rollup_ranges(first, start, lengths[:-1])
            yield from _rollup_ranges(end, after, lengths[:-1])
        else:
            yield from _rollup_ranges(first, after, lengths[:-1])


@cache
def _statement(by: GroupBy, has_user: bool, has_namespaces: bool, ends: int, day_ranges: int) -> Select[Any]:
    """This is cached because building it takes longer than running it."""
    parts = [_carried_in(by), *(_from_entries(by, number) for number in range(ends))]
    tables = [entries] * len(parts) + [rollups] * day_ranges
    parts += [_from_rollups(by, number) for number in range(day_ranges)]
    for position, table in enumerate(tables):
        if has_user:
            parts[position] = parts[position].where(table.c.owner == bindparam("owner"))
        if has_namespaces:
            parts[position] = parts[position].where(table.c.namespace.in_(bindparam("namespaces", expanding=True)))
    rows = union_all(*parts).subquery()
    sums = (func.sum(rows.c[name]).cast(Double) for name in FIGURES)
    return select(rows.c.key, *sums).group_by(rows.c.key).execution_options(yield_per=2000)


def _from_rollups(by: GroupBy, number: int) -> Select[Any]:
    columns = rollups.c
    key = {"user": columns.owner, "namespace": columns.namespace}.get(by, columns.key)
    return select(key.label("key"), *columns[FIGURES]).where(
        columns.dimension == ("user" if by == "namespace" else by),
        columns.days == bindparam(f"days{number}", type_=BigInteger),
        # With a list in place of a range, the key can also be searched for a namespace.
        columns.first_day.in_(bindparam(f"first_days{number}", expanding=True)),
    )


def _from_entries(by: GroupBy, number: int) -> Select[Any]:
    entry = entries.c
    start, end = bindparam(f"start{number}", type_=Double), bindparam(f"end{number}", type_=Double)
    earlier_end = case((entry.ended_at < end, entry.ended_at), else_=end)
    seconds = earlier_end - case((entry.started_at > start, entry.started_at), else_=start)
    starts = entry.started_at >= start
    figures = {
        "jobs": _if(starts & _previous_of_job(by).is_(None), _ONE),
        "attempts": _if(starts & entry.previous_of_attempt.is_(None), _ONE),
        "wait_seconds": _if(starts & entry.waited.is_not(None), entry.waited),
        "waits": _if(starts & entry.waited.is_not(None), _ONE),
    }
    for resource in ("cpu", "gpu", "fpga"):
        allocated = entry[f"{resource}s"] * seconds
        figures[f"{resource}_seconds"] = _if(~entry.is_booking, allocated)
        figures[f"unused_{resource}_seconds"] = _if(entry.is_booking, allocated)
        if (used := entry.get(f"used_{resource}s")) is not None:
            figures[f"used_{resource}_seconds"] = _if(used.is_not(None), used * seconds)
            figures[f"measured_{resource}_seconds"] = _if(used.is_not(None), allocated)
    return _by_key(by, figures).where(_may_matter(start, end), entry.started_at < end)


def _carried_in(by: GroupBy) -> Select[Any]:
    entry = entries.c
    since, until = bindparam("since", type_=Double), bindparam("until", type_=Double)
    is_job, is_attempt = (
        (previous.is_(None) & (entry.started_at < since)) | (previous <= since)
        for previous in (_previous_of_job(by), entry.previous_of_attempt)
    )
    counted = _by_key(by, {"jobs": _if(is_job, _ONE), "attempts": _if(is_attempt, _ONE)})
    return counted.where(
        _may_matter(since, since), entry.ended_at > since, entry.started_at < until, is_job | is_attempt
    )


def _by_key(by: GroupBy, figures: dict[str, ColumnElement[Any]]) -> Select[Any]:
    key = entries.c[ENTRY_KEYS[by]]
    return select(key.label("key"), *(figures.get(name, _ZERO).label(name) for name in FIGURES))


def _may_matter(start: ColumnElement[float], end: ColumnElement[float]) -> ColumnElement[bool]:
    """One range of the index for each reach."""
    entry = entries.c
    reaches: Iterator[ColumnElement[Any]] = (literal_column(str(reach)) for reach in REACHES)
    return or_(*((entry.reach == reach) & entry.ended_at.between(start, end + reach) for reach in reaches))


def _previous_of_job(by: GroupBy) -> ColumnElement[Any]:
    return entries.c.previous_on_node if by == "node" else entries.c.previous_of_job


def _if(condition: ColumnElement[bool], value: ColumnElement[Any]) -> ColumnElement[Any]:
    return case((condition, value), else_=_ZERO)
