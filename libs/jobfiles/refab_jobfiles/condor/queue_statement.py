"""Reads a submit file's queue statement, which says how many jobs there are and gives each its variables."""

import glob
import os
import re
import shlex
import subprocess
from collections.abc import Callable
from typing import NamedTuple

from refab_common.errors import BadInput
from refab_common.limits import MOST_NODES, check_count, check_size
from refab_common.text_files.source import LARGEST_FILE, LARGEST_WORKFLOW, read_keeping_bytes
from refab_jobfiles.budget import STEP_BYTES
from refab_jobfiles.condor.expressions import evaluate
from refab_jobfiles.context import MissingFile, ReadContext, display_path

MOST_JOBS = 10_000_000
DEEPEST_PATTERN = 100
"""The most slashes in a pattern of `queue matching`."""

_KEYWORD = re.compile(r"(?:^|(?<=[\s,]))(in|from|matching)(?=[\s(\[]|$)", re.IGNORECASE)
_COUNT = re.compile(r"\s*([0-9(][-+*/%()0-9\s]*)?(.*)", re.DOTALL)
_SLICE = re.compile(r"\s*+\[\s*+(-?[0-9]{1,18})?\s*+(:)?\s*+(-?[0-9]{1,18})?\s*+(?::\s*+([0-9]{1,18})?\s*+)?\]")


class QueueStatement(NamedTuple):
    """What a statement such as `queue 2 name in (a, b)` asks for: `copies` jobs for each row."""

    copies: int
    rows: list[tuple[int, dict[str, str]]] | None
    """Each item's index and variables. It is None if the statement has no list of items."""


def read_queue(statement: str, more_lines: Callable[[], list[str]], context: ReadContext) -> QueueStatement:
    """Reads what follows the word `queue`. `more_lines` returns the file's next lines, up to a closing bracket."""
    keyword = _KEYWORD.search(statement)
    head = _COUNT.fullmatch(statement[: keyword.start()] if keyword else statement)
    assert head
    names = [name.lower() for name in re.split(r"[\s,]+", head[2]) if name]
    count = evaluate(head[1] or "1") if keyword else evaluate(statement or "1")
    if type(count) is not int or count < 0 or not all(re.fullmatch(r"[\w.]+", n) for n in names if keyword):
        raise BadInput("this is not a queue statement; write queue [N] [VARIABLES in|from|matching ITEMS]")
    check_count("jobs in this queue statement", count, MOST_JOBS, "split it")
    if not keyword:
        return QueueStatement(count, None)
    form = keyword[1].lower()
    rest = statement[keyword.end() :]
    only = ""
    if form == "matching" and (kind := re.match(r"\s*(files|dirs|any)(?=[\s(\[]|$)", rest, re.IGNORECASE)):
        only = kind[1].lower()
        rest = rest[kind.end() :]
    rest = re.sub(r"(?i)^\s*table\s+(?=\S)", "", rest) if form == "from" else rest
    chosen = slice(None)
    if (slice_match := _SLICE.match(rest)) and (slice_match[2] or form != "matching"):
        start, stop, step = (int(part) if part else None for part in slice_match.group(1, 3, 4))
        chosen = slice(start, stop, step or None)
        rest = rest[slice_match.end() :]
    items = _items(form, rest.strip(), more_lines, context, only)
    taken = range(len(items))[chosen]
    check_count("items", len(taken), MOST_NODES, "split the list")
    context.budget.add_text(STEP_BYTES * len(taken) * len(names))
    rows = [(index, _variables(names or ["item"], items[index])) for index in taken]
    return QueueStatement(count, rows)


def _items(form: str, rest: str, more_lines: Callable[[], list[str]], context: ReadContext, only: str) -> list[str]:
    """Returns the items of the form `in`, `from` or `matching`. `only` limits matches to `files` or `dirs`."""
    if rest.startswith("("):
        lines = [rest[1:-1]] if rest.endswith(")") else [rest[1:], *more_lines()]
        lines = [line for line in lines if not line.lstrip().startswith("#")]
    else:
        lines = _lines_from(rest, context) if form == "from" else [rest]
    if form == "from":
        return [line.strip() for line in lines if line.strip()]
    words = [word for line in lines for word in re.split(r"[\s,]+", line) if word]
    if form == "in":
        return words
    if any("\0" in word or len(word) > 4096 or word.count("/") > DEEPEST_PATTERN for word in words):
        raise BadInput("this is not a pattern of paths")
    found = (path for word in words for path in sorted(glob.glob(word, root_dir=context.folder)))
    is_wanted = {"files": os.path.isfile, "dirs": os.path.isdir}.get(only, os.path.lexists)
    with_slashes = (path.rstrip("/") + ("/" if os.path.isdir(context.folder / path) else "") for path in found)
    return [path for path in dict.fromkeys(with_slashes) if is_wanted(context.folder / path)]


def _lines_from(source: str, context: ReadContext) -> list[str]:
    if source.endswith("|"):
        return output_of(source[:-1], context).splitlines()
    if not os.path.isfile(path := context.folder / source):
        raise MissingFile(f"the list of items, {display_path(path)}, does not exist")
    return read_keeping_bytes(display_path(path), LARGEST_WORKFLOW).split("\n")


def output_of(command: str, context: ReadContext) -> str:
    """Runs a command that the file names, as in `queue from ./list.sh |`, and returns its output."""
    if context.node is not None:
        raise BadInput("a node's file may not run a command as it is read; let a PRE script write a file instead")
    try:
        words = shlex.split(command)
        words[0] = str(local_program) if (local_program := context.folder / words[0]).is_file() else words[0]
        with subprocess.Popen(words, cwd=context.folder, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            if len(output := process.stdout.read(LARGEST_FILE + 1)) > LARGEST_FILE:
                process.kill()
            elif process.wait():
                raise subprocess.CalledProcessError(process.returncode, words)
    except (OSError, ValueError, IndexError, subprocess.CalledProcessError) as error:
        raise BadInput(f"the command {command.strip()!r} failed ({error})") from None
    check_size(f"the output of {command.strip()!r}", len(output), LARGEST_FILE, "let it write a file")
    return output


def _variables(names: list[str], item: str) -> dict[str, str]:
    """Splits an item among the names. The last name gets the rest of the line."""
    # As in HTCondor, an item that holds the ASCII unit separator is split only there.
    separator = "\x1f" if "\x1f" in item else r"\s*,\s*|\s+"
    parts = re.split(separator, item, maxsplit=len(names) - 1) if len(names) > 1 else [item]
    return dict(zip(names, parts + [""] * len(names), strict=False))
