"""Declares the options and arguments that commands take, for use in `Annotated`."""

from typing import Annotated, Any

import typer


def option(metavar: str, help: str, **details: Any) -> Any:
    """Declares an option that takes a value, which the help calls `metavar`. It is named after its parameter."""
    return typer.Option(metavar=metavar, help=help, **details)


def flag(name: str, help: str) -> Any:
    """Declares an option without a value. Giving its name keeps Typer from adding a `--no-` form."""
    return typer.Option(name, help=help)


def argument(metavar: str, help: str | None = None) -> Any:
    """Declares an argument. One without help appears only in the usage line."""
    return typer.Argument(metavar=metavar, help=help, hidden=help is None)


JsonFlag = Annotated[bool, flag("--json", "Print one JSON value and nothing else.")]
WaitFlag = Annotated[bool, flag("--wait", "Then wait, as `refab wait` does.")]
Name = Annotated[str, argument("NAME")]
JobId = Annotated[str, argument("ID", "Name a job, such as 42, or 42.7 in an array.")]
NodeOfFile = Annotated[
    str | None, option("NAME", "Choose the node. The default is the file's only one, or the host name.")
]
