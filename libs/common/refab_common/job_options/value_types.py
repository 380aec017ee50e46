"""The ways in which people write the value of a job option, and how each becomes the value of a `JobSpec` field."""

import os
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

from refab_common.names import parse_attachments, parse_functions
from refab_common.units import format_duration, format_size, parse_duration, parse_size, parse_time

Word = str | os.PathLike[str]
"""A word of a command, or a path."""
Counts = str | Iterable[str] | Mapping[str, int]
"""Names with counts, written as `"gzip:2"`, `["gzip", "gzip"]` or `{"gzip": 2}`."""


@runtime_checkable
class HasId(Protocol):
    """What `Client.submit` returns, a `Job`, or any other reply that names a job."""

    @property
    def id(self) -> str: ...


JobOrId = str | int | HasId

CountParser = Callable[[Iterable[str]], dict[str, int]]


class ValueType(NamedTuple):
    """How the value of an option is written. `JobSpec` checks the value after it has been converted."""

    metavar: str | None = None
    """What stands for the value in the command's help."""
    python_type: Any = None
    """The type that `Client.submit` shows for the keyword. None means the type of the field."""
    flag_type: Any = str
    """What the command reads: `str`, `int`, `bool` for a flag without a value, or `list[str]` if it can be repeated."""
    convert: Callable[[Any], object] | None = None
    """Converts what the command or a Python program gives."""
    convert_yaml: Callable[[Any], object] | None = None
    """Converts what a YAML file gives, which is text, or lists and mappings of text."""
    format: Callable[[Any], str] = str
    """Writes the field's default as a person would."""


def is_auto(memory: object) -> bool:
    """Says whether the option `memory` is `auto`, which asks for as much as past runs of the job have needed."""
    return isinstance(memory, str) and memory.strip().lower() == "auto"


def _counts(parse: CountParser, counts: Counts) -> dict[str, int]:
    if isinstance(counts, Mapping):
        return dict(counts)
    return parse([counts] if isinstance(counts, str) else counts)


def _yaml_counts(parse: CountParser, value: object) -> dict[str, int]:
    words = []
    for item in value if isinstance(value, list) else [value]:
        words += [f"{name}:{count}" for name, count in item.items()] if isinstance(item, dict) else [str(item)]
    return parse(words)


def _counts_type(parse: CountParser) -> ValueType:
    return ValueType("NAME[:COUNT]", Counts | None, list[str], partial(_counts, parse), partial(_yaml_counts, parse))


def _index_range(array: str | range) -> str:
    return f"{array.start}-{array.stop - 1}:{array.step}" if isinstance(array, range) else str(array)


def _paths(paths: Word | Iterable[Word]) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _words(words: object) -> object:
    return list(words) if isinstance(words, Iterable) and not isinstance(words, str | Mapping) else words


def job_ids(jobs: JobOrId | Iterable[JobOrId]) -> list[str]:
    """Returns the ids of one job or several, each of which is given by its id or by a reply that has one."""
    if isinstance(jobs, Iterable) and not isinstance(jobs, str | bytes | HasId):
        return [id for job in jobs for id in job_ids(job)]
    return [jobs.id if isinstance(jobs, HasId) else str(jobs)]


FLAG = ValueType(flag_type=bool)
INTEGER = ValueType("N", flag_type=int)
NUMBER = ValueType("N", float | None)
TEXT = ValueType("TEXT", str | None)
CHOICE = ValueType("CHOICE")
"""One of the values of the field's `Literal`."""
WORDS = ValueType("WORD", str | Iterable[str], list[str], _words)
JOBS = ValueType("ID", JobOrId | Iterable[JobOrId], list[str], job_ids)
SIZE = ValueType("SIZE", str | float | None, str, parse_size, parse_size, format_size)
DURATION = ValueType("DURATION", str | float | None, str, parse_duration, parse_duration, format_duration)
TIME = ValueType("TIME", str | float | datetime | timedelta | None, str, parse_time, parse_time)
PATH = ValueType("FILE", Word | None, str, os.path.expanduser)
PATHS = ValueType("PATH", Word | Iterable[Word], list[str], _paths)
INDEX_RANGE = ValueType("RANGE", str | range | None, str, _index_range)
SIGNAL = ValueType("SIGNAL", str | int | None)
FUNCTIONS = _counts_type(parse_functions)
ATTACHMENTS = _counts_type(parse_attachments)
VARIABLES = ValueType("NAME=VALUE", Mapping[str, str] | None, list[str])
FILES_BY_VARIABLE = ValueType("VARIABLE=FILE", Mapping[str, Word] | None, list[str])
