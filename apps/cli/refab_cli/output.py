"""Prints the results of commands as JSON, tables and notices.

Text that comes from users is escaped, so that it cannot act as markup or send control codes to a terminal.
"""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from refab_common.escaped_bytes import show_bytes
from refab_common.units import format_size, plural

if TYPE_CHECKING:
    from refab_common.contracts.jobs import Attempt, JobSpec, Resources
    from refab_common.contracts.requests.inventory import NodeView, Use

Value = TypeVar("Value")

SHOWN_WARNINGS = 100
_FITTED_ROWS = 500  # A longer table is not fitted to the terminal, because Rich takes about a millisecond a row.
_COLOURS = {
    "green": ("succeeded", "ready"),
    "cyan": ("running", "loading"),
    "yellow": ("pending", "held", "draining", "drained", "leaving", "orphaned"),
    "red": ("failed", "unreachable", "offline", "backing-off", "dead", "quarantined", "unhealthy"),
    "dim": ("cancelled", "blank", "stopped"),
}
_STYLE_OF_STATE = {state: colour for colour, states in _COLOURS.items() for state in states}


def escaped(text: str, keep: str = "") -> str:
    """Replaces each character that is not printable, except those in `keep`, with an escape such as `\\x1b`."""
    if text.isprintable():
        return text
    text = show_bytes(text)
    return "".join(letter if letter.isprintable() or letter in keep else ascii(letter)[1:-1] for letter in text)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def say(text: str = "") -> None:
    """Prints a result on standard output."""
    print(escaped(text, keep="\n"), flush=True)


def notice(text: str) -> None:
    """Prints a remark on standard error, where it cannot spoil a result that is piped on."""
    print(escaped(text, keep="\n"), file=sys.stderr, flush=True)


def print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings[:SHOWN_WARNINGS]:
        notice(f"warning: {warning}")
    if len(warnings) > SHOWN_WARNINGS:
        notice(f"warning: and {len(warnings) - SHOWN_WARNINGS} more, which --dry-run lists")


def to_json(value: object) -> str:
    return json.dumps(value, default=lambda model: model.model_dump(mode="json"), separators=(",", ":"))


def print_json(value: object) -> None:
    print(to_json(value), flush=True)


def print_result(as_json: bool, value: object, text: str) -> None:
    """Prints the value if `--json` was given, and otherwise the text."""
    print_report(as_json, value, lambda _: say(text))


def print_report(as_json: bool, value: Value, print_text: Callable[[Value], None], if_empty: str = "") -> None:
    """Prints the value as JSON, or else with `print_text`. An empty list gets only the notice `if_empty`, if given."""
    if as_json:
        print_json(value)
    elif if_empty and not value:
        notice(if_empty)
    else:
        print_text(value)


def say_more(left_out: int) -> None:
    """Says how many rows a table has left out, if that number is above 0."""
    if left_out > 0:
        say(f"and {left_out} more, which --json lists")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, wrap: Sequence[str] = ()) -> None:
    """Prints a table. In a narrow terminal the `wrap` columns take several lines, but a pipe gets one line a row."""
    cells = [["-" if value is None else escaped(str(value)) for value in row] for row in rows]
    if (os.isatty(1) or "COLUMNS" in os.environ) and len(cells) <= _FITTED_ROWS:
        lines = _fitted(columns, cells, wrap)
    else:
        widths = [max(map(len, column)) for column in zip(columns, *cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)) for row in (columns, *cells)]
    print("\n".join(line.rstrip() for line in lines), flush=True)


def _fitted(columns: Sequence[str], rows: list[list[str]], wrap: Sequence[str]) -> list[str]:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(column, no_wrap=column not in wrap, overflow="fold")
    for row in rows:
        styles = [_STYLE_OF_STATE.get(row[i], "") if name == "STATE" else "" for i, name in enumerate(columns)]
        table.add_row(*map(Text, row, styles))
    console = Console()
    with console.capture() as capture:
        console.print(table)
    return capture.get().splitlines()


def print_fields(fields: Mapping[str, object], indent: str = "") -> None:
    """Prints names and values in two columns. Empty values are left out, and a list takes a line for each item."""
    shown = {name: value for name, value in fields.items() if value not in (None, "", [])}
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        for index, item in enumerate(value if isinstance(value, list) else [value]):
            say(f"{indent}{'' if index else name:{width}}  {escaped(str(item))}")


def format_counts(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count) or "none"


def format_node_use(node: "NodeView", use: "Use", format: Callable[[Any], str] = "{:g}".format) -> str:
    """Formats the used and the total amount of one of a node's resources, as in `1.5/4`."""
    # An unreachable node keeps its allocations until it returns, although their jobs may long have run elsewhere.
    used = "?" if node.state == "unreachable" else format(use.used)
    return f"{used}/{format(use.total)}"


def format_bar(counts: Mapping[Any, int], width: int = 30) -> str:
    """Draws a progress bar from counts of jobs by state."""
    total = sum(counts.values())
    marks = ""
    seen = 0
    for state, mark in (("succeeded", "#"), ("failed", "!"), ("cancelled", "x"), ("running", ">")):
        seen += counts.get(state, 0)
        marks = marks.ljust(width * seen // max(1, total), mark)
    return f"[{marks.ljust(width, '.')}] {counts.get('succeeded', 0)}/{total}: {format_counts(counts)}"


def format_functions(functions: Mapping[str, int]) -> str:
    return " + ".join(f"{count} x {name}" for name, count in functions.items())


def format_fpga(needs: "Resources", image: str | None) -> str:
    if image:
        return f"a region with {image}"
    return f"a region of type {needs.device_type}" if needs.device_type else format_functions(needs.functions)


def format_optional_size(size: int | None) -> str | None:
    return None if size is None else format_size(size)


def format_peak(attempt: "Attempt") -> str | None:
    size = format_optional_size(attempt.peak_memory_bytes)
    return f"at least {size}" if attempt.usage and attempt.usage.peak_is_lower_bound else size


def describe_gpu_request(spec: "JobSpec") -> str:
    count = plural(spec.gpus, "GPU") if spec.gpus else None
    size = f"{format_size(spec.gpu_memory_bytes)} of GPU memory" if spec.gpu_memory_bytes else None
    return " with ".join(filter(None, (count, size))) + (f" ({spec.gpu_model})" if spec.gpu_model else "")


def with_gpu_peaks(
    columns: list[str], rows: Iterable[Sequence[object]], attempts: "Iterable[Attempt | None]"
) -> tuple[list[str], list[Sequence[object]]]:
    """Adds the column GPU PEAK after a table's column PEAK, if one of the rows' attempts has such a peak."""
    peaks = [attempt.usage.gpu_peak_text if attempt and attempt.usage else None for attempt in attempts]
    if not any(peaks):
        return columns, list(rows)
    at = columns.index("PEAK") + 1
    wider: list[Sequence[object]] = [(*row[:at], peak, *row[at:]) for row, peak in zip(rows, peaks, strict=True)]
    return [*columns[:at], "GPU PEAK", *columns[at:]], wider


def format_time(seconds: float | None) -> str | None:
    return None if seconds is None else f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
