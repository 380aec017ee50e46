"""Defines what every reader of a job file is given (`ReadContext`), and how it reports problems.

`sbatch` uses this module without pydantic and the contracts, which are slow to import.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from refab_common.errors import BadInput
from refab_common.escaped_bytes import restore_bytes, show_bytes
from refab_jobfiles.budget import DEEPEST_FILES, Budget

ADDRESS_IS_IGNORED = "this address is ignored; notifications go to the one that the operator has set for you"
"""The warning for a file that says whom to mail. Otherwise any user could make the cluster write to any address."""


class SourceLine(NamedTuple):
    """A line of a file, for errors and warnings. Variables of this type are usually called `place`.

    With a `line` of 0, `path` names a source that has no lines, such as the command line.
    """

    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}" if self.line else str(self.path)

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
    """The inputs of a reader besides the file's text. An included file gets a changed copy."""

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


@dataclass(kw_only=True)
class Problems:
    """The warnings about a job file, and the files that it needs but that are missing."""

    _warnings: dict[str, None] = field(default_factory=dict)
    missing: dict[str, None] = field(default_factory=dict)
    """Problems despite which only a dry run goes on, such as files that are not there or cannot be written."""

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)

    def warn(self, place: SourceLine | None, message: str) -> None:
        self._warnings[show_bytes(f"{place}: {message}" if place else message)] = None

    def expect(self, place: SourceLine, what: str, path: Path) -> None:
        """Notes the file as missing unless it exists. `what` names its role, such as "input"."""
        if not os.path.exists(restore_bytes(str(path))):
            self.missing[f"{place}: the {what} {display_path(path)} does not exist"] = None

    def take_warnings(self, other: "Problems") -> None:
        """Copies the other file's warnings, and its messages about missing files."""
        self._warnings |= other._warnings
        self.missing |= other.missing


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
