"""Prints the tables of `sacct`, `sacctmgr` and `sshare`, whose columns are chosen like `JobID,State%20`."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from refab_common.errors import BadInput

Row = TypeVar("Row")


class ReportField(NamedTuple, Generic[Row]):
    name: str
    width: int
    """A negative width aligns the values on the left."""
    value: Callable[[Row], object]
    header: str | None = None
    """Its header, if that is not its name."""


def choose_fields(items: Iterable[str], fields: Sequence[ReportField[Row]]) -> list[ReportField[Row]]:
    """Each item is a field's name in any letter case, or the start of one, and may end with a width such as `%20`."""
    chosen: list[ReportField[Row]] = []
    for item in items:
        name, _, width = item.strip().lower().partition("%")
        matching = [field for field in fields if field.name.lower().startswith(name)]
        matching = [field for field in matching if field.name.lower() == name] or matching
        if name == "all":
            chosen += fields
        elif name and matching and re.fullmatch(r"(-?[0-9]{1,6})?", width):
            chosen.append(matching[0]._replace(width=int(width or 0) or matching[0].width))
        else:
            raise BadInput(f'Invalid field requested: "{item}"; Refab knows {", ".join(one.name for one in fields)}')
    return chosen


def print_report(fields: Sequence[ReportField[Row]], rows: Iterable[Row], options: Mapping[str, str]) -> None:
    """It follows the command's options `noheader`, `parsable`, `parsable2` and `delimiter`."""
    is_parsable = "parsable" in options or "parsable2" in options
    delimiter = options.get("delimiter", "|")

    def print_line(texts: Iterable[str], overflow_mark: str) -> None:
        if is_parsable:
            print(delimiter.join(texts), end="\n" if "parsable2" in options else f"{delimiter}\n")
        else:
            print("".join(_cell(text, field.width, overflow_mark) for field, text in zip(fields, texts, strict=True)))

    if "noheader" not in options:
        print_line((field.header or field.name for field in fields), "")
        if not is_parsable:
            print_line(("-" * abs(field.width) for field in fields), "")
    for row in rows:
        print_line((str(field.value(row)) for field in fields), "+")


def _cell(text: str, width: int, overflow_mark: str) -> str:
    if len(text) > abs(width):
        text = text[: abs(width) - len(overflow_mark)] + overflow_mark
    return (text.ljust(-width) if width < 0 else text.rjust(width)) + " "
