"""What commands print: JSON, tables and notices. Text from users is never markup, and cannot steer a terminal."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]

_COLOURS = {
    "green": ("succeeded", "ready"),
    "cyan": ("running", "loading"),
    "yellow": ("pending", "held", "draining", "leaving", "orphaned"),
    "red": ("failed", "unreachable", "offline", "backing-off", "dead"),
    "dim": ("cancelled", "blank", "stopped"),
}
_STYLE_OF_STATE = {state: colour for colour, states in _COLOURS.items() for state in states}


def escaped(text: str, keep: str = "") -> str:
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() or letter in keep else ascii(letter)[1:-1] for letter in text)


def say(text: str = "") -> None:
    print(escaped(text, keep="\n"), flush=True)


def notice(text: str) -> None:
    print(escaped(text, keep="\n"), file=sys.stderr, flush=True)


def to_json(value: object) -> str:
    def plain(model: Any) -> object:
        return model.model_dump(mode="json")

    return json.dumps(value, default=plain, separators=(",", ":"))


def print_json(value: object) -> None:
    print(to_json(value), flush=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], *, wrap: Sequence[str] = ()) -> None:
    """When the terminal is too narrow, the `wrap` columns give way. A pipe gets one line for each row."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold", show_header=any(columns))
    for column in columns:
        table.add_column(column, no_wrap=column not in wrap, overflow="fold")
    for row in rows:
        cells = ["-" if value is None else escaped(str(value)) for value in row]
        styles = [
            _STYLE_OF_STATE.get(cell, "") if name == "STATE" else "" for name, cell in zip(columns, cells, strict=True)
        ]
        table.add_row(*map(Text, cells, styles))
    console = Console(width=None if os.isatty(1) or "COLUMNS" in os.environ else 1_000_000)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)


def print_fields(fields: Mapping[str, object]) -> None:
    """Those that are None or empty are left out."""
    shown = {name: value for name, value in fields.items() if value not in (None, "")}
    width = max(map(len, shown))
    for name, value in shown.items():
        say(f"{name:{width}}  {escaped(str(value))}")


def format_counts(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count) or "none"


def format_functions(functions: Mapping[str, int]) -> str:
    return " + ".join(f"{count} x {name}" for name, count in functions.items())


def format_time(seconds: float | None) -> str | None:
    return None if seconds is None else f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
