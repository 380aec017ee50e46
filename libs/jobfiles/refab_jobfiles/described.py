"""What every reader of a job file is given, and what it gives back."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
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
    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"

    def error(self, message: str) -> BadInput:
        return BadInput(f"{self}: {message}")


class MissingFile(BadInput):
    """An earlier node may yet write it."""


@contextmanager
def errors_at(place: SourceLine) -> Iterator[None]:
    """Gives errors a place, unless they have one."""
    try:
        yield
    except BadInput as error:
        if re.match(r"[^\n]*?:[0-9]+: ", str(error)):
            raise
        raise (MissingFile if isinstance(error, MissingFile) else BadInput)(f"{place}: {error}") from None


@dataclass(frozen=True)
class ReadContext:
    folder: Path
    """Where relative paths start."""
    root: Path
    """The submitter's folder. It differs for a node that has a folder of its own."""
    environment: Mapping[str, str]
    variables: Mapping[str, str] = field(default_factory=dict)
    overrides: Mapping[str, str] = field(default_factory=dict)
    node: Mapping[str, str] | None = None
    """If the file is a node's: the variables that the workflow service gives its jobs."""
    id: str | None = None
    """The id that the job will have, once one is reserved."""
    array: str | None = None
    """Given beside the file, in place of its own."""
    every_node: bool = False
    """Read a file for each of its nodes, however many share it."""
    reading: tuple[Path, ...] = ()
    """The files that have led to this one."""
    outermost: int = 0
    """Which of those the budget is for."""
    budget: Budget = field(default_factory=Budget)

    def including(self, path: Path, place: SourceLine) -> tuple[Path, ...]:
        """Enter a file whose content becomes part of this one's."""
        reading = self.entering(path, place)
        with errors_at(place):
            self.budget.add_inclusion(is_inner=len(self.reading) > self.outermost + 1)
            self.budget.add_text(os.path.getsize(path))
        return reading

    def entering(self, path: Path, place: SourceLine) -> tuple[Path, ...]:
        if (real := Path(os.path.realpath(path))) in self.reading:
            raise place.error(f"{path} leads back to itself")
        if len(self.reading) > DEEPEST_FILES:
            raise place.error(f"files nest too deeply here, past the limit of {DEEPEST_FILES} levels")
        return (*self.reading, real)


@dataclass
class Described:
    """A workflow, or else jobs that have nothing to do with each other."""

    nodes: list[Node] = field(default_factory=list)
    is_workflow: bool = False
    name: str | None = None
    rules: Rules = field(default_factory=Rules)
    needs_id: bool = False
    """The file uses its job's id, and is to be read again with one."""
    auto_memory: bool = False
    """Its one job is to ask for the memory that past runs suggest."""
    places: dict[str, SourceLine] = field(default_factory=dict)
    """Where each node is declared."""
    node_files: "dict[str, Described]" = field(default_factory=dict)
    """What the files of its nodes hold now."""
    _warnings: dict[str, None] = field(default_factory=dict)
    missing: dict[str, None] = field(default_factory=dict)
    """Messages about files that are not there or cannot be written. Only a dry run goes on despite them."""

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)

    def warn(self, place: SourceLine | None, message: str) -> None:
        self._warnings[f"{place}: {message}" if place else message] = None

    def expect(self, place: SourceLine, what: str, path: Path) -> None:
        if not os.path.exists(path):
            self.missing[f"{place}: the {what} {display_path(path)} does not exist"] = None

    def take_warnings(self, other: "Described") -> None:
        self._warnings |= other._warnings
        self.missing |= other.missing

    def check(self, edge_places: Mapping[tuple[str, str], SourceLine]) -> None:
        try:
            check_graph(self.nodes)
        except BadGraph as error:
            raise edge_places.get((error.parent or "", error.node), self.places[error.node]).error(str(error)) from None

    def merge(self, included: Iterable[tuple[str, "Described"]]) -> None:
        """Each workflow goes within the node of that name."""
        categories, groups = dict(self.rules.categories), dict(self.rules.groups)
        for group, inner in included:
            nodes, rules = as_group(group, inner.nodes, inner.rules)
            self.nodes += nodes
            self.places |= {f"{group}+{name}": place for name, place in inner.places.items()}
            self.take_warnings(inner)
            groups |= rules.groups
            for name, limit in rules.categories.items():
                categories.setdefault(name, limit)
        self.rules = self.rules.model_copy(update={"categories": categories, "groups": groups})


def validated_spec(
    place: SourceLine, fields: Mapping[str, object], places: Mapping[str, SourceLine] | None = None
) -> JobSpec:
    """A field that is None has its default. `places` says where each was set."""
    try:
        return JobSpec.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        keys = error.errors()[0]["loc"]
        raise (places or {}).get(str(keys[0]) if keys else "", place).error(describe_errors(error)) from None


def display_path(path: Path) -> Path:
    """Relative to the working folder, if it is inside that."""
    try:
        return path.relative_to(Path.cwd())
    except (ValueError, OSError):
        return path


def as_program(path: str) -> str:
    """A bare name would be looked up in the PATH."""
    return path if path.startswith(("/", "./", "../")) else f"./{path}"


def spelling_hint(word: str, known: list[str]) -> str:
    close = get_close_matches(word, known, n=1, cutoff=0.75)
    return f"; did you mean {close[0]}?" if close else ""
