"""Applies one change to several jobs or nodes, as `refab cancel 1 2 3` and `refab nodes cordon a b` do."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import typer

from refab_cli.output import notice, print_json
from refab_common.errors import Refused

Changed = TypeVar("Changed")


def change_each(names: Sequence[str], change: Callable[[str], Changed]) -> Iterator[Changed]:
    """Yields the result of each change. If the cluster refuses one, the others are still made."""
    for name in names:
        try:
            yield change(name)
        except Refused as refusal:
            notice(f"error: {refusal}")


def finish_changes(names: Sequence[str], changed: Sequence[object], json: bool) -> None:
    """Prints the results if `--json` was given, and exits with 1 if a change was refused."""
    if json and changed:
        print_json(changed if len(names) > 1 else changed[0])
    if len(changed) < len(names):
        raise typer.Exit(1)
