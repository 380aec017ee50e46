"""The command `refab accounting`, which says who had which resources during a period."""

import csv
import sys
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

import refab
from refab_cli.output import escaped, notice, print_report, print_table
from refab_cli.parameters import JsonFlag, flag, option
from refab_common.errors import BadInput
from refab_common.units import format_duration

if TYPE_CHECKING:
    from refab_common.contracts.requests.accounting import AccountingRow

app = typer.Typer()

OTHERS = "(others)"


@app.command()
def accounting(
    by: Annotated[str, option("KEY", "Sum up by user, namespace, name or node.")] = "user",
    since: Annotated[
        str | None, option("TIME", "Count from this time, such as 2027-01-01, or from this long ago, such as 30d.")
    ] = None,
    until: Annotated[str | None, option("TIME", "Count up to this time. The default is now.")] = None,
    every: Annotated[str | None, option("INTERVAL", "Give each day, week or month its own rows.")] = None,
    time_zone: Annotated[
        str | None, option("ZONE", "Read dates and begin intervals in this zone, such as Europe/Paris.")
    ] = None,
    user: Annotated[str | None, option("USER", "Count only this user.")] = None,
    namespace: Annotated[str | None, option("NAME", "Count only this namespace.")] = None,
    limit: Annotated[
        int | None, option("N", "List the N largest, and sum up the others. The default is 10000.")
    ] = None,
    as_csv: Annotated[bool, flag("--csv", "Print CSV with every column.")] = False,
    json: JsonFlag = False,
) -> None:
    """Show allocated and used CPU, GPU and FPGA hours, waits and efficiency.

    Operators see every namespace, and others see their own. Without --time-zone, dates are in this machine's zone,
    except with --every, where dates and intervals are in UTC.
    """
    if as_csv and json:
        raise BadInput("give either --csv or --json")
    zone = _zone(time_zone or "UTC") if time_zone or every else None
    choices: dict[str, Any] = {"by": by, "every": every, "user": user, "namespace": namespace, "limit": limit}
    choices |= {"since": _in_zone(since, zone), "until": _in_zone(until, zone), "time_zone": time_zone}
    rows = refab.Client().accounting(**choices, tell=notice)
    if as_csv:
        _print_csv(rows, is_series=bool(every))
    else:
        print_report(
            json, rows, lambda rows: _print_rows(rows, by, zone if every else None), "Nothing ran in that period"
        )


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise BadInput(f"there is no time zone {name!r}; name one such as UTC or Europe/Paris") from None


def _in_zone(text: str | None, zone: ZoneInfo | None) -> str | datetime | None:
    """Gives the zone to a date or a time that has none. Anything else, such as a duration, is left to the client."""
    if text == "now":
        return datetime.now()
    try:
        moment = datetime.fromisoformat(text or "")
    except ValueError:
        return text
    return moment if moment.tzinfo else moment.replace(tzinfo=zone)


def _print_rows(rows: "list[AccountingRow]", by: str, zone: ZoneInfo | None) -> None:
    """Leaves out the columns of devices and reservations if no row has any."""
    columns: dict[str, list[object]] = {}
    if zone:
        columns["FROM"] = [datetime.fromtimestamp(row.start or 0, zone).date() for row in rows]
    columns[by.upper()] = [OTHERS if row.key is None else row.key for row in rows]
    columns["JOBS"] = [row.jobs for row in rows]
    for resource in ("cpu", "gpu", "fpga"):
        if resource != "cpu" and not any(getattr(row, f"{resource}_hours") for row in rows):
            continue
        name = resource.upper()
        columns[f"{name}-HOURS"] = [_hours(getattr(row, f"{resource}_hours")) for row in rows]
        if resource != "fpga":
            columns[f"{name}-USED"] = [_hours(getattr(row, f"used_{resource}_hours")) for row in rows]
            shares = (getattr(row, f"{resource}_efficiency") for row in rows)
            columns[f"{name}-EFF"] = [None if share is None else f"{share:.0%}" for share in shares]
        if any(unused := [getattr(row, f"unused_reserved_{resource}_hours") for row in rows]):
            columns[f"{name}-BOOKED-IDLE"] = list(map(_hours, unused))
    waits = (row.mean_wait_seconds for row in rows)
    columns["MEAN-WAIT"] = [
        None if wait is None else format_duration(round(wait, 0 if wait > 10 else 1)) for wait in waits
    ]
    print_table(list(columns), zip(*columns.values(), strict=True), wrap=[by.upper()])


def _hours(hours: float | None) -> str | None:
    if hours is None:
        return None
    return f"{hours:.4f}" if 0 < hours < 0.1 else f"{hours:.2f}"


def _print_csv(rows: "list[AccountingRow]", is_series: bool) -> None:
    from refab_common.contracts.requests.accounting import AccountingRow

    columns = [name for name in AccountingRow.model_fields if is_series or name not in ("start", "end")]
    writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow(row.model_dump(mode="json") | {"key": OTHERS if row.key is None else as_cell(row.key)})


def as_cell(text: str) -> str:
    """Puts an apostrophe wherever a spreadsheet could take users' text for a formula, a number or a date.

    Some spreadsheets split cells at a semicolon, so the text after one is treated in the same way.
    """
    parts = escaped(text).split(";")
    return ";".join(part if not part or part[0].isalpha() or part[0] == "_" else f"'{part}" for part in parts)
