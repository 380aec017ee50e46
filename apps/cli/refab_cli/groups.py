"""Arranges commands in groups: the sections of `refab --help`, and commands such as `refab nodes` that have others."""

from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperGroup

from refab_cli.parameters import JsonFlag

# Every top-level command is in one section, which is also its section in docs/reference/cli.md.
SECTIONS = {
    "Commands for researchers, who run jobs": (
        "demo submit run wait jobs show why logs usage fetch cancel hold release rescue workflows top dashboard "
        "login logout whoami tokens"
    ),
    "Commands for designers, who bring FPGA images": "images devices",
    "Commands for operators, who run a cluster": (
        "up down status deploy doctor backup restore serve worker nodes pools namespaces policy users observers"
    ),
    "Commands for developers, who debug and tune Refab": "events simulate",
}


class SectionedGroup(TyperGroup):
    """The top-level command, whose help lists the commands by who uses them."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in SECTIONS.items():
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(limit=200)) for name in names.split()]
            with formatter.section(title):
                formatter.write_dl(rows)


def list_by_default(app: typer.Typer, list_them: Callable[..., None]) -> None:
    """Makes a group call `list_them` if no subcommand is given. A `--json` before a subcommand is passed on to it."""

    @app.callback(invoke_without_command=True)
    def group(context: typer.Context, json: JsonFlag = False) -> None:
        if context.invoked_subcommand:
            context.default_map = {context.invoked_subcommand: {"json": json}}
        else:
            list_them(json=json)


def list_command(app: typer.Typer) -> Callable[[Callable[..., None]], None]:
    """Registers a function as the group's `list` command, which also runs if no subcommand is given."""
    return lambda list_them: list_by_default(app, app.command("list")(list_them))
