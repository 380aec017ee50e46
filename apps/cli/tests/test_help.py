import re

import typer
from typer.testing import CliRunner

from refab_cli.groups import SECTIONS
from refab_cli.main import app


def parameters(command):
    yield from command.params
    for inner in getattr(command, "commands", {}).values():
        yield from parameters(inner)


def test_the_help_lists_every_command_once_under_its_section():
    output = CliRunner().invoke(app, ["--help"]).output
    listed = re.findall(r"(?m)^  ([a-z][a-z-]*)  ", output)
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
    assert re.findall(r"(?m)^(Commands.*):$", output) == list(SECTIONS)


def test_every_option_has_help_in_whole_sentences():
    options = [one for one in parameters(typer.main.get_command(app)) if one.param_type_name == "option"]
    assert [one.opts for one in options if not re.fullmatch(r"[A-Z].*\.( +\[default: .*\])?", one.help or "")] == []
