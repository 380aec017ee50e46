"""Defines what every reader of a job file is given (`ReadContext`) and what it returns (`Described`)."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.workflows import Node, Rules
from refab_common.errors import BadInput
from refab_common.graphs import BadGraph, as_group, check_graph
from refab_common.validation import describe_errors
from refab_jobfiles.budget import DEEPEST_FILES, Budget


class SourceLine(NamedTuple):
    """A line of a file, for errors and warnings. Variables of this type are usually called `place`."""

    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"

    def error(self, message: str) -> BadInput:
        return BadInput(f"{self}: {message}")


class MissingFile(BadInput):
    """A file that a job file names does not exist. In a workflow, an earlier node may still write it."""


@contextmanager
def errors_at(place: SourceLine) -> Iterator[None]:
    """Puts the file and line in front of any BadInput that does not have them yet."""
    try:
        yield
    except BadInput as error:
        if re.match(r"[^\n]*?:[0-9]+: ", str(error)):
            raise
        raise (MissingFile if isinstance(error, MissingFile) else BadInput)(f"{place}: {error}") from None


@dataclass(frozen=True)
class ReadContext:
    """Everything that a reader needs besides the file's text. An included file gets a changed copy."""

    folder: Path
    """Where relative paths start."""
    root: Path
    """The submitter's folder. It differs for a node that has a folder of its own."""
    environment: Mapping[str, str]
    variables: Mapping[str, str] = field(default_factory=dict)
    """Variables that the file can set again."""
    overrides: Mapping[str, str] = field(default_factory=dict)
    """Variables that win over the file's own, such as those of `--var`."""
    node: Mapping[str, str] | None = None
    """If the file belongs to a workflow's node, these are the variables that the workflow service gives its jobs."""
    id: str | None = None
    """The id that the job will have, once one is reserved."""
    array: str | None = None
    """The value of `--array`, which replaces the file's own."""
    every_node: bool = False
    """Whether a file is read for each node that uses it, however many those are. A dry run needs that."""
    file_chain: tuple[Path, ...] = ()
    """The files that are being read, each of which names the next. The top-level file comes first."""
    budget_depth: int = 0
    """The index in `file_chain` of the file that the budget is for."""
    budget: Budget = field(default_factory=Budget)
    times_read: Counter[tuple[str, int]] = field(default_factory=Counter)
    """How often each node's file has been checked, by its path and the line at which its text begins."""

    def including(self, path: Path, place: SourceLine) -> tuple[Path, ...]:
        """Like `entering`, for a file that becomes part of this one and so is charged to its budget."""
        chain = self.entering(path, place)
        with errors_at(place):
            self.budget.add_inclusion(is_inner=len(self.file_chain) > self.budget_depth + 1)
            self.budget.add_text(os.path.getsize(path))
        return chain

    def entering(self, path: Path, place: SourceLine) -> tuple[Path, ...]:
        """Returns `file_chain` with the file added. A loop of files, or too deep a chain, is an error."""
        if (real := Path(os.path.realpath(path))) in self.file_chain:
            raise place.error(f"{path} leads back to itself")
        if len(self.file_chain) > DEEPEST_FILES:
            raise place.error(f"files nest too deeply here, past the limit of {DEEPEST_FILES} levels")
        return (*self.file_chain, real)


@dataclass
class Described:
    """The content of a job file: either a workflow, or independent jobs with one node for each.

    A reader fills it in, together with its warnings. Whoever submits or lists it afterwards only reads it.
    """

    nodes: list[Node] = field(default_factory=list)
    is_workflow: bool = False
    name: str | None = None
    rules: Rules = field(default_factory=Rules)
    needs_id: bool = False
    """Whether the file uses its job's id, and so must be read again once an id has been reserved."""
    auto_memory: bool = False
    """Whether its one job should ask for the memory that past runs suggest."""
    places: dict[str, SourceLine] = field(default_factory=dict)
    """Where each node is declared."""
    node_files: "dict[str, Described]" = field(default_factory=dict)
    """The present content of each node's file, by the node's name. The file is read again when the node starts."""
    _warnings: dict[str, None] = field(default_factory=dict)
    missing: dict[str, None] = field(default_factory=dict)
    """Messages about files that are not there or cannot be written. Only a dry run goes on despite them."""

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)

    def warn(self, place: SourceLine | None, message: str) -> None:
        self._warnings[f"{place}: {message}" if place else message] = None

    def expect(self, place: SourceLine, what: str, path: Path) -> None:
        """Notes the file as missing unless it exists. `what` names its role, such as "input"."""
        if not os.path.exists(path):
            self.missing[f"{place}: the {what} {display_path(path)} does not exist"] = None

    def take_warnings(self, other: "Described") -> None:
        """Copies the other file's warnings, and its messages about missing files."""
        self._warnings |= other._warnings
        self.missing |= other.missing

    def check(self, edge_places: Mapping[tuple[str, str], SourceLine]) -> None:
        """Checks the graph. An error names the line of the edge (parent, child), or else that of the node."""
        try:
            check_graph(self.nodes)
        except BadGraph as error:
            raise edge_places.get((error.parent or "", error.node), self.places[error.node]).error(str(error)) from None

    def merge(self, included: Iterable[tuple[str, "Described"]]) -> None:
        """Adds included workflows. Each comes with the name of the node that stands for it and contains its nodes."""
        categories = dict(self.rules.categories)
        groups = dict(self.rules.groups)
        for group, inner in included:
            nodes, rules = as_group(group, inner.nodes, inner.rules)
            self.nodes += nodes
            self.places |= {f"{group}+{name}": place for name, place in inner.places.items()}
            self.take_warnings(inner)
            groups |= rules.groups
            for name, limit in rules.categories.items():
                categories.setdefault(name, limit)
        self.rules = self.rules.model_copy(update={"categories": categories, "groups": groups})

    def edges(self) -> list[tuple[str, str]]:
        """Returns each (parent, child). An edge of an included workflow is given for its first or last nodes."""
        # A node's `within` names the node that stands for its included workflow, if it comes from one.
        members: dict[str | None, list[Node]] = {}
        for node in self.nodes:
            members.setdefault(node.within, []).append(node)
        parents = {parent for node in self.nodes for parent in node.parents}

        def ends(name: str, last: bool) -> list[str]:
            """The first or last nodes of the workflow that this node includes, or else the node itself."""
            outer = (one for one in members.get(name, ()) if not (one.name in parents if last else one.parents))
            return [end for one in outer for end in ends(one.name, last)] or [name]

        edges: list[tuple[str, str]] = []
        for node in self.nodes:
            for parent in node.parents:
                edges += product(ends(parent, last=True), ends(node.name, last=False))
        return list(dict.fromkeys(edges))


def validated_spec(
    place: SourceLine, fields: Mapping[str, object], places: Mapping[str, SourceLine] | None = None
) -> JobSpec:
    """Makes a spec, in which None stands for the default.

    An error names the field's line in `places`, or else `place`.
    """
    try:
        return JobSpec.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        keys = error.errors()[0]["loc"]
        raise (places or {}).get(str(keys[0]) if keys else "", place).error(describe_errors(error)) from None


def display_path(path: Path) -> Path:
    """Returns the path relative to the working folder if it is inside that, which keeps messages short."""
    try:
        return path.relative_to(Path.cwd())
    except (ValueError, OSError):
        return path


def as_program(path: str) -> str:
    """Puts ./ before a bare name, which would otherwise be looked up in the PATH."""
    return path if path.startswith(("/", "./", "../")) else f"./{path}"


def spelling_hint(word: str, known: list[str]) -> str:
    close = get_close_matches(word, known, n=1, cutoff=0.75)
    return f"; did you mean {close[0]}?" if close else ""
