"""Every `refab` command that a message quotes is one that the command line accepts as it stands.

A word in capitals, such as FILE, stands for a value that only the user knows.
"""

import ast
import re
import shlex
from pathlib import Path

import pytest
import typer

from refab_cli.main import app

ROOT = Path(__file__).parents[3]
NOT_MESSAGES = {"Filled by `refab events replay --into`"}
"""This text marks streams that are stored, so it must not change."""
COMMAND = typer.main.get_command(app)


def texts_in(path):
    """Yields the strings of a source file other than its docstrings, with `1` for each value that is filled in."""
    tree = ast.parse(path.read_text())
    skipped = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            skipped.update(node.values)
            yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in skipped:
            yield node.value


def problem_with(line):
    """Returns why a shell or the command line's parser would refuse the line, or None."""
    if re.search(r"[<>|;&(\[]|\.\.\.", re.sub("'[^']*'", "", line)):
        return "a shell would not pass it on as it is"
    words = shlex.split(re.sub(r"\{[^}]*\}|\b[A-Z]{1,12}\b", "1", line))[1:]
    command = COMMAND
    while words and hasattr(command, "get_command") and not words[0].startswith("-"):
        if words[0] == "1":  # The name of the command is filled in too.
            return None
        if not (command := command.get_command(None, name := words.pop(0))):
            return f"there is no command {name}"
    try:
        command.make_context("refab", words)
    except typer.Exit:  # It has printed its help.
        return None
    except Exception as error:
        return getattr(error, "format_message", error.__str__)()
    return None


def test_the_commands_in_all_messages_are_accepted():
    sources = [path for top in ("apps", "libs", "services") for path in (ROOT / top).glob("*/refab*/**/*.py")]
    quoted = {
        (str(path.relative_to(ROOT)), line)
        for path in sources
        if "`refab " in path.read_text()
        for text in texts_in(path)
        if text not in NOT_MESSAGES
        for line in re.findall(r"`(refab [^`]*)`", text)
    }
    assert len(quoted) > 100
    assert [f"{path}: {line}: {problem}" for path, line in sorted(quoted) if (problem := problem_with(line))] == []


@pytest.mark.parametrize(
    "line", ["refab images resume", "refab submit --memroy 1G", "refab nodes mend", "refab why <id>"]
)
def test_a_command_that_would_be_refused_is_noticed(line):
    assert problem_with(line)
