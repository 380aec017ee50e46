"""Tells a job file from a program, for the first word of `refab submit`."""

import os
from pathlib import Path

from refab_common.errors import BadInput


def file_kind(path: Path) -> str | None:
    """Returns the kind of job file that the content looks like, or None if it cannot be read as text."""
    from refab_common.text_files.source import LARGEST_WORKFLOW, read_keeping_bytes
    from refab_jobfiles.reading import kind_of

    try:
        return kind_of(read_keeping_bytes(path, LARGEST_WORKFLOW))
    except BadInput:
        return None


def may_be_program(path: Path) -> bool:
    if (kind := file_kind(path)) != "submit":
        return kind in (None, "yaml")
    with path.open("rb") as file:  # A shell script's variables look like a submit file's keys.
        return file.read(2) == b"#!"


def starts_with_file(words: list[str], after_dashes: int | None) -> bool:
    """Says whether the first word is a job file rather than a program.

    `after_dashes` is the number of words after `--`, or None without one. Only a batch script takes arguments.
    """
    if after_dashes == len(words):
        return False
    if len(words) == 1 and after_dashes is None:
        return True
    kind = file_kind(Path(words[0])) if os.path.isfile(words[0]) else None
    if kind == "sbatch":
        return True
    if after_dashes is not None:
        raise BadInput(f"{words[0]!r} comes before --, but is not an option; give either a file or -- and a command")
    if kind and not (os.access(words[0], os.X_OK) or may_be_program(Path(words[0]))):
        raise BadInput(f"{words[0]} is a job file, and takes no arguments; set a macro with --var NAME=VALUE")
    return False
