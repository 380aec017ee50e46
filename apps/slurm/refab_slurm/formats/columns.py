"""Prints the tables of `squeue` and `sinfo`, whose columns are chosen like `-o "%.8i %j"` or `-O jobid:8,name`."""

import re
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from refab_common.errors import BadInput

Row = TypeVar("Row")

DEFAULT_WIDTH = 20
"""The width of a column of `-O` that names none."""


class Field(NamedTuple, Generic[Row]):
    letter: str
    """Its name in `-o`, or "" if it has none."""
    names: str
    """Its names in `-O`, in lower case and separated by spaces."""
    header: str
    value: Callable[[Row], object]
    is_cut: bool = True
    """Whether a value that is longer than its column is cut. A duration is not, since it would then be wrong."""


class Column(NamedTuple, Generic[Row]):
    field: Field[Row]
    width: int | None
    """0 leaves each value as long as it is, and None fits the column to its longest value."""
    is_right_aligned: bool
    prefix: str = ""
    suffix: str = ""


def field_with_letter(letter: str, fields: Sequence[Field[Row]]) -> Field[Row]:
    for field in fields:
        if letter and field.letter == letter:
            return field
    known = "".join(sorted(field.letter for field in fields))
    raise BadInput(f"Invalid format specification: %{letter}; the letters that Refab knows are {known}")


def parse_letter_format(text: str, fields: Sequence[Field[Row]]) -> list[Column[Row]]:
    """Reads the value of `-o`."""
    if text == "%all":
        text = "|".join(f"%{field.letter}" for field in fields if field.letter)
    columns = []
    prefix = text.partition("%")[0]
    for dot, width, letter, suffix in re.findall(r"%(\.?)(#|[0-9]{0,6})(.?)([^%]*)", text, re.DOTALL):
        field = Field("", "", "%", lambda _: "%") if letter == "%" else field_with_letter(letter, fields)
        columns.append(Column(field, None if width == "#" else int(width or 0), bool(dot), prefix, suffix))
        prefix = ""
    return columns or [Column(Field("", "", "", lambda _: ""), 0, False, prefix)]


def parse_name_format(text: str, fields: Sequence[Field[Row]]) -> list[Column[Row]]:
    """Reads the value of `-O`."""
    by_name = {name: field for field in fields for name in field.names.split()}
    columns = []
    for item in filter(None, text.split(",")):
        name, has_form, form = item.partition(":")
        if name.lower() not in by_name:
            raise BadInput(f"Invalid format specification: {name}; Refab knows {', '.join(sorted(by_name))}")
        dot, width, suffix = re.findall(r"(\.?)([0-9]{0,6})(.*)", form, re.DOTALL)[0]
        columns.append(
            Column(by_name[name.lower()], int(width or 0) if has_form else DEFAULT_WIDTH, bool(dot), "", suffix)
        )
    return columns


def parse_sort_keys(text: str, fields: Sequence[Field[Row]]) -> list[tuple[Field[Row], bool]]:
    """Reads the value of `-S`, such as `P,-t`. Each field comes with whether its order is reversed."""
    keys = re.findall(r"([+-]?)([^,+#-])", text)
    return [(field_with_letter(letter, fields), sign == "-") for sign, letter in keys]


def print_columns(columns: Sequence[Column[Row]], rows: Sequence[Row], has_header: bool) -> None:
    lines = [[column.field.header for column in columns]]
    lines += [[str(column.field.value(row)) for column in columns] for row in rows]
    widths = [
        max(9, *(len(line[position]) for line in lines)) if column.width is None else column.width
        for position, column in enumerate(columns)
    ]
    lines[0] = [header[: width or None] for header, width in zip(lines[0], widths, strict=True)]
    for line in lines if has_header else lines[1:]:
        print("".join(map(_cell, columns, widths, line)))


def _cell(column: Column[Row], width: int, text: str) -> str:
    if width and column.field.is_cut:
        text = text[:width]
    return column.prefix + (text.rjust(width) if column.is_right_aligned else text.ljust(width)) + column.suffix
