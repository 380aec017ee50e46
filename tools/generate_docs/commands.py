"""Generates the tables in docs/reference/cli.md from the commands' own help."""

from collections.abc import Iterator
from typing import Any

import typer
from pages import markdown_table, rewrite_section

from refab_cli.groups import SECTIONS
from refab_cli.job_flags import JobCommand
from refab_cli.main import app


def table() -> str:
    top: Any = typer.main.get_command(app)
    parts = []
    for title, names in SECTIONS.items():
        rows = [row for name in names.split() for row in _rows(name, top.commands[name])]
        parts += [f"## {title}", markdown_table(["Command", "Option", "Meaning"], rows)]
    return "\n\n".join(parts)


def _rows(path: str, command: Any) -> Iterator[list[str]]:
    """Yields a row for the command, one for each of its options, and then the rows of its subcommands."""
    arguments = [_spelling(one) for one in command.params if one.param_type_name == "argument"]
    yield [f"`{' '.join([path, *arguments])}`", "", " ".join(command.help.split())]
    own = [one for one in command.params if one.help and not _is_json_flag(one)]
    if isinstance(command, JobCommand):
        keywords = {option.keyword for option in command.job_options or ()}
        own = [one for one in own if one.name not in keywords]
        yield ["", "Job options", "See [job-options.md](job-options.md)."]
    for parameter in own:
        yield ["", f"`{_spelling(parameter)}`", _meaning(parameter)]
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _rows(f"{path} {name}", subcommand)


def _is_json_flag(parameter: Any) -> bool:
    """The page explains the usual `--json` once."""
    return parameter.name == "json" and parameter.help.startswith("Print one JSON value")


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = parameter.metavar + ("..." if parameter.nargs == -1 else "")
        return name if parameter.required or name.startswith("[") else f"[{name}]"
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {parameter.metavar}"


def _meaning(parameter: Any) -> str:
    if parameter.param_type_name == "option" and parameter.required:
        return f"{parameter.help} It is required."
    has_default = parameter.default and not isinstance(parameter.default, bool)
    return f"{parameter.help} [default: {parameter.default}]" if has_default else parameter.help


if __name__ == "__main__":
    rewrite_section("docs/reference/cli.md", "commands", table())
