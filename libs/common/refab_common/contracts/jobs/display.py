"""Formats the tables in which a notebook shows jobs, as HTML and as plain text."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MOST_ROWS = 50
"""A notebook stores what it shows, so a longer table has only this many rows, and says how many it leaves out."""
LONGEST_CELL = 300

Row = Sequence[object]

_CELL_STYLE = "text-align: left; vertical-align: top; padding-right: 1em"
# Without these classes, Jupyter would typeset the text between two dollar signs in a command as mathematics.
_TABLE_START = '<table class="tex2jax_ignore mathjax_ignore">'


def html_table(columns: Sequence[str], rows: Iterable[Row], caption: str = "") -> str:
    """Returns a table with a row of headings. Every value is escaped, and None leaves its cell empty."""
    head = "".join(_html_cell("th", column) for column in columns)
    body = "".join("<tr>" + "".join(_html_cell("td", value) for value in row) + "</tr>" for row in rows)
    title = f'<caption style="text-align: left">{html.escape(_as_text(caption))}</caption>' if caption else ""
    return f"{_TABLE_START}{title}<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def html_fields(fields: Mapping[str, object]) -> str:
    """Returns a table with a name and its value in each row. Values that are None or empty are left out."""
    shown = {name: value for name, value in fields.items() if value not in (None, "")}
    body = "".join(f"<tr>{_html_cell('th', name)}{_html_cell('td', value)}</tr>" for name, value in shown.items())
    return f"{_TABLE_START}<tbody>{body}</tbody></table>"


def text_table(columns: Sequence[str], rows: Iterable[Row], caption: str = "") -> str:
    """Returns the same as `html_table` for a terminal."""
    cells = [list(columns), *([_as_text(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([_as_text(caption), *lines] if caption else lines)


def format_counts(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count) or "none"


def _html_cell(tag: str, value: object) -> str:
    return f'<{tag} style="{_CELL_STYLE}">{html.escape(_as_text(value))}</{tag}>'


def _as_text(value: object) -> str:
    """Shortens a long value, and writes characters that are not printable as escapes such as `\\x1b`."""
    text = "" if value is None else str(value)
    if len(text) > LONGEST_CELL:
        text = f"{text[:LONGEST_CELL]}..."
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
