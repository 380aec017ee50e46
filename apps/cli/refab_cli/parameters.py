"""Declares the options and arguments that commands take, for use in `Annotated`."""

import re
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


def convert_without_pydantic(parameter: Any, kind: object = None) -> None:
    """Makes a parameter take the values that need no checking by itself. `kind` is its type, if that is known.

    Typer imports pydantic to convert a value, even one that is text or was not given. That import alone would double
    the time of `refab submit`. Any other value still goes to Typer, which words the errors.
    """

    def process_value(ctx: Any, value: Any) -> Any:
        if value is None and not parameter.required:
            value = () if parameter.multiple else None
        elif value and kind == list[str]:
            value = list(value)
        elif kind is int and re.fullmatch(r"-?[0-9]{1,18}", str(value)):
            value = int(value)
        elif type(value) is not kind:
            return type(parameter).process_value(parameter, ctx, value)
        return parameter.callback(ctx, parameter, value) if parameter.callback else value

    parameter.process_value = process_value


JsonFlag = Annotated[bool, flag("--json", "Print one JSON value and nothing else.")]
WaitFlag = Annotated[bool, flag("--wait", "Then wait, as `refab wait ID` does.")]
Name = Annotated[str, argument("NAME")]
JobId = Annotated[str, argument("ID", "Name a job, such as 42, or 42.7 in an array.")]
JobIds = Annotated[list[str], argument("ID", "The id of an array or a workflow stands for all its jobs.")]
NodeOfFile = Annotated[
    str | None, option("NAME", "Choose the node. The default is the file's only one, or the host name.")
]
