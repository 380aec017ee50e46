"""Declares the options and arguments that commands take, for use in `Annotated`."""

from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]


def takes(metavar: str, help: str, **details: Any) -> Any:
    """Declares an option that takes a value, which the help calls `metavar`. It is named after its parameter."""
    return typer.Option(metavar=metavar, help=help, **details)


def flag(name: str, help: str) -> Any:
    """Declares an option without a value. Giving its name keeps Typer from adding a `--no-` form."""
    return typer.Option(name, help=help)


def argument(metavar: str, help: str | None = None) -> Any:
    """Declares an argument. One without help appears only in the usage line."""
    return typer.Argument(metavar=metavar, help=help, hidden=help is None)
