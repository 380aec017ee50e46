"""Reads an HTCondor submit file: its lines, its conditions and its queue statements."""

import hashlib
import os
import platform
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from refab_common.contracts.workflows import Node
from refab_common.errors import BadInput
from refab_common.text_files.source import line_of, read_keeping_bytes
from refab_jobfiles.budget import DEEPEST_FILES
from refab_jobfiles.condor.expressions import evaluate
from refab_jobfiles.condor.job import TaskBuilder
from refab_jobfiles.condor.keys import warn_of_unused
from refab_jobfiles.condor.macros import INDEX, Macros, NotAnArray
from refab_jobfiles.condor.queue_statement import QueueStatement, output_of, read_queue
from refab_jobfiles.context import MissingFile, ReadContext, SourceLine, display_path, errors_at
from refab_jobfiles.described import Described

HTCONDOR_VERSION = (25, 0, 0)
"""The version that `if version` compares with."""

_SETTING = re.compile(r"([+\w.$()-]+)\s*(@?=)\s*(.*)", re.DOTALL)
_DIRECTIVE = re.compile(r"(include|error|warning|use)\b([^:=]*):\s*(.*)", re.IGNORECASE)
# The macros that DAGMan gives a node's submit file, each with the REFAB_ variable that holds its value.
_NODE_MACROS = {"retry": "RETRY", "dag_status": "WORKFLOW_STATUS", "failed_count": "FAILED_NODES"}
_NODE_MACROS |= {"dagmanjobid": "WORKFLOW_ID", "job": "WORKFLOW_NODE", "node_name": "WORKFLOW_NODE"}

Lines = Iterator[tuple[SourceLine, str]]


def logical_lines(path: Path, text: str) -> Lines:
    """Yields each stripped line with its place. A line that ends in a backslash is joined with the next."""
    joined: list[str] = []
    first = 0
    for number, line in enumerate(text.replace("\xa0", " ").split("\n"), 1):
        line = line.strip()
        if line.startswith("#"):
            if not joined:
                yield SourceLine(path, number), line
        elif line.endswith("\\"):
            joined += [line[:-1]] if line[:-1] else []
            first = first or number
        else:
            yield SourceLine(path, first or number), "".join(joined) + line
            joined = []
            first = 0
    if joined:
        yield SourceLine(path, first), "".join(joined)


def lines_until(lines: Lines, end: str, opened: SourceLine, rest: list[str] | None = None) -> list[str]:
    """Returns the lines before the one that starts with `end`. The other words of that line are added to `rest`."""
    taken: list[str] = []
    for _, line in lines:
        if line.split()[:1] == [end]:
            if rest is not None:
                rest += line.split()[1:]
            return taken
        taken.append(line)
    raise opened.error(f"this is never closed; end it with a line that holds only {end}")


def read_submit_file(path: Path, text: str, context: ReadContext) -> Described:
    """Reads the file as one array if its jobs differ only by their index, and otherwise as separate jobs."""
    with suppress(NotAnArray):  # It gets a copy of the budget, so that a try that is given up costs nothing.
        return _SubmitFileReader(path, replace(context, budget=replace(context.budget)), as_array=True).read(text)
    try:
        return _SubmitFileReader(path, context, as_array=False).read(text)
    except NotAnArray:
        line = line_of(text, max(0, text.find(INDEX)))
        raise SourceLine(path, line).error("a value holds U+FDD0, which is no character; remove it") from None


def _built_in_macros(path: Path, context: ReadContext) -> dict[str, str]:
    macros = {"submit_file": str(path), "submit_time": str(int(time.time()))}
    macros |= zip(("year", "month", "day"), time.strftime("%Y %m %d").split(), strict=True)
    macros |= {"islinux": "true", "iswindows": "false", "opsys": "LINUX", "arch": platform.machine().upper()}
    macros |= {"cluster": context.id or "1", "clusterid": "$(cluster)", "jobid": "$(cluster).$(process)"}
    macros |= {"procid": "$(process)", "row": "$(itemindex)", "item": ""}
    if context.node is not None:
        macros |= {name: context.node.get(f"REFAB_{variable}", "0") for name, variable in _NODE_MACROS.items()}
    return macros


class _Branch(NamedTuple):
    """The branch that is being read of an open `if`."""

    if_line: SourceLine
    is_taken: bool
    is_decided: bool
    """Whether no later branch of the same `if` may be taken."""


class _SubmitFileReader:
    """One pass over a submit file. It sets macros line by line, and makes jobs at each queue statement."""

    def __init__(self, path: Path, context: ReadContext, as_array: bool) -> None:
        self._path = path
        self._context = context
        self._as_array = as_array
        self._described = Described()
        self._macros = Macros(context.environment, context.folder, context.budget)
        self._is_array = False
        self._queue_statements = 0
        self._depth = 0
        for name, value in {**_built_in_macros(path, context), **context.variables}.items():
            self._macros.set(name, value, None)

    def read(self, text: str) -> Described:
        self._read_lines(logical_lines(self._path, text))
        if not self._queue_statements:
            last_line = SourceLine(self._path, text.rstrip().count("\n") + 1)
            raise last_line.error("no job is queued; end the file with `queue`")
        # `known_by` says what a rescue recognises a job by: its name (which is its position), its item in the queue
        # statement, or both. In these files a job depends on its position, so its item alone is not enough.
        if self._queue_statements > 1 or self._macros.used & {"process", "itemindex"}:
            self._described.nodes = [
                node.model_copy(update={"known_by": "both"}) if node.known_by == "item" else node
                for node in self._described.nodes
            ]
        if self._described.nodes:
            warn_of_unused(self._macros, self._described)
        self._described.needs_id = not self._context.id and "cluster" in self._macros.used
        return self._described

    def _read_lines(self, lines: Lines) -> None:
        branches: list[_Branch] = []
        for place, line in lines:
            word, rest = [*line.split(None, 1), "", ""][:2]
            word = "" if rest.startswith("=") else word.lower()  # `if = 1` sets a macro.
            is_taken = not branches or branches[-1].is_taken
            with errors_at(place):
                if word == "if":
                    is_true = is_taken and self._is_true(rest)
                    branches.append(_Branch(place, is_true, is_decided=is_true or not is_taken))
                elif word in ("elif", "else", "endif"):
                    if not branches:
                        raise BadInput(f"this {word} has no if")
                    last = branches.pop()
                    if word != "endif":
                        is_true = not last.is_decided and (word == "else" or self._is_true(rest))
                        branches.append(_Branch(last.if_line, is_true, is_decided=last.is_decided or is_true))
                elif is_taken and line and not line.startswith("#"):
                    self._statement(place, line, lines)
        if branches:
            raise branches[-1].if_line.error("this if has no endif")

    def _is_true(self, condition: str) -> bool:
        text = self._macros.expand(condition).strip()
        if match := re.fullmatch(r"(!?)\s*defined\b\s*+(.*)", text, re.IGNORECASE):
            is_name = re.fullmatch(r"[\w.]+", match[2]) and not match[2].isdecimal()
            return bool(self._macros.get(match[2]) if is_name else match[2]) != bool(match[1])
        if match := re.fullmatch(r"(!?)\s*version\s*([<>=!]=?)\s*([0-9]{1,9}(?:\.[0-9]{1,9}){0,2})", text, re.I):
            asked = tuple(map(int, match[3].split(".")))
            ours = HTCONDOR_VERSION[: len(asked)]
            order = 0 if ours == asked else 1 if ours > asked else -1
            text = f"{match[1]}({order} {match[2]} 0)"
        if (value := evaluate(text or "false", {"yes": True, "no": False})) is None:
            raise BadInput(f"the condition {text!r} is neither true nor false")
        return bool(value)

    def _statement(self, place: SourceLine, line: str, lines: Lines) -> None:
        if queue := re.fullmatch(r"queue(?:\s+(?!=)(.*))?", line, re.IGNORECASE | re.DOTALL):
            for name, value in self._context.overrides.items():
                self._macros.set(name, value, None)
            statement = self._macros.expand(queue[1] or "").strip()
            self._queue(place, read_queue(statement, lambda: lines_until(lines, ")", place), self._context))
        elif setting := _SETTING.fullmatch(line):
            value = setting[3] if setting[2] == "=" else "\n".join(lines_until(lines, f"@{setting[3]}", place))
            self._macros.set(self._macros.expand(setting[1]), value, place)
        elif directive := _DIRECTIVE.fullmatch(line):
            self._directive(place, directive[1].lower(), directive[2].lower(), self._macros.expand(directive[3]))
        else:
            raise BadInput(f"{line[:60]!r} is neither `key = value` nor a queue statement")

    def _directive(self, place: SourceLine, word: str, how: str, rest: str) -> None:
        """Handles a line of the form `WORD HOW: REST`, such as `include ifexist: common.sub`."""
        if word == "error":
            raise BadInput(rest)
        if word != "include":
            self._described.warn(place, rest if word == "warning" else f"`use{how}: {rest}` has no meaning here")
            return
        if self._depth >= DEEPEST_FILES:
            raise BadInput(f"files include each other without end, or past the limit of {DEEPEST_FILES} levels")
        if "command" in how or rest.endswith("|"):
            path = place.path
            text = output_of(rest.removesuffix("|"), self._context)
        elif os.path.isfile(path := display_path(self._context.folder / rest)):
            text = read_keeping_bytes(path)
        elif "ifexist" in how:
            return
        else:
            raise MissingFile(f"the included file {path} does not exist")
        self._context.budget.add_inclusion(is_inner=self._depth > 0)
        self._context.budget.add_text(len(text))
        self._depth += 1
        self._read_lines(logical_lines(path, text))
        self._depth -= 1

    def _queue(self, place: SourceLine, queue: QueueStatement) -> None:
        self._queue_statements += 1
        nodes = self._described.nodes
        rows = [(0, dict[str, str]())] if queue.rows is None else queue.rows
        if not (count := queue.copies * len(rows)):
            self._described.warn(place, "this queue statement has no items, so it makes no job")
            return
        if self._is_array:
            raise NotAnArray
        if self._as_array and count > 1 and queue.rows is None and not nodes:
            self._is_array = True
            self._add_job(place, {"process": INDEX, "step": INDEX, "itemindex": "0"}, f"0-{count - 1}")
            return
        self._context.budget.add_nodes(count)
        for index, variables in rows:
            for step in range(queue.copies):
                job_variables = {"process": str(len(nodes)), "step": str(step), "itemindex": str(index)} | variables
                self._add_job(place, job_variables, item=tuple(variables.values()))

    def _add_job(
        self, place: SourceLine, job_variables: dict[str, str], array: str | None = None, item: tuple[str, ...] = ()
    ) -> None:
        name = str(len(self._described.nodes))
        self._macros.job_variables = job_variables
        task = TaskBuilder(self._macros, place, self._context, self._described).task(array)
        self._macros.job_variables = {}
        # A rescue reads the file again, and recognises the jobs that have succeeded by this digest.
        identity = (job_variables["step"], item or (task.spec.command, task.spec.folder, task.spec.stdin))
        digest = hashlib.blake2b(ascii(identity).encode(), digest_size=8).hexdigest()
        self._described.nodes.append(Node(name=name, job=task, item=digest, known_by="item" if item else "name"))
        self._described.places[name] = place
