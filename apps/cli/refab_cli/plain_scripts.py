"""Recognises a script without #SBATCH lines, which `refab submit` runs as a command."""

import os
import re
import shutil
from pathlib import Path

from refab_cli.job_file_detection import file_kind
from refab_cli.job_flags import SANDBOX_OPTIONS, GivenOptions
from refab_common.errors import BadInput

_INTERPRETERS = {"": "/bin/sh", ".sh": "/bin/sh", ".bash": "bash", ".py": "python3"}
"""For a script without a #! line, by the suffix of its name."""
_JOB_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".sub", ".submit", ".dag")
_SBATCH_LINE = re.compile(r"(^|\r)[ \t]*#SBATCH", re.MULTILINE | re.IGNORECASE)
_READER_OF_JOB_FILES = re.compile(r"\b(refab\s+submit|condor_submit\w*|sbatch)\b")
_LINE_OF_A_JOB_FILE = re.compile(
    r"^[ \t]*([\w\"'-]+\s*:(\s|$)|-\s|---|\{\s*[\w\"']+\s*:|(executable|arguments|universe)\s*=|queue\b)",
    re.MULTILINE | re.IGNORECASE,
)
"""One such line makes a file without a suffix a job file, so that a mistake in its other lines is reported."""
_LONGEST_READ = 1 << 20


def as_script(words: list[str], options: GivenOptions) -> tuple[list[str], GivenOptions] | None:
    """Returns the command and the options that run the first word as a script, or None if it is not such a script."""
    path, arguments = Path(words[0]), words[1:]
    if arguments and "/" not in words[0] and shutil.which(words[0]):
        return None  # It names a program on the PATH, even if a file here has the same name.
    if (interpreter := _interpreter(path)) is None:
        return None
    _check_line_ends(path)
    options = {"name": path.name} | options
    script = words[0] if "/" in words[0] else f"./{words[0]}"
    if interpreter and not SANDBOX_OPTIONS.isdisjoint(options):
        # Only a job's program is copied into its sandbox unasked, and here that is the interpreter.
        options["input"] = [*options.get("input", ()), script]
        script = f"./{path.name}"
    return [*interpreter, script, *arguments], options


def _check_line_ends(path: Path) -> None:
    """A shell would take such a script for one long comment, and succeed without running anything."""
    with path.open("rb") as file:
        first_line = file.readline(_LONGEST_READ)
    if first_line.startswith(b"#") and b"\r" in first_line.rstrip():
        raise BadInput(f"{path}: its lines end in carriage returns; save it with Unix line ends")


def _interpreter(path: Path) -> list[str] | None:
    """The words to put before the script, which are none if it can be run itself. None if it is not a script."""
    suffix = path.suffix.lower()
    if suffix in _JOB_FILE_SUFFIXES or not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    with path.open("rb") as file:
        text = os.fsdecode(file.read(_LONGEST_READ))
    if not text.strip() or _SBATCH_LINE.search(text):
        return None
    first_line = text.partition("\n")[0]
    if first_line.startswith("#!"):
        if _READER_OF_JOB_FILES.search(first_line):
            return None
        # As the kernel does, this takes all that follows the interpreter for one argument.
        return [] if os.access(path, os.X_OK) else first_line[2:].strip().split(maxsplit=1) or ["/bin/sh"]
    if "\0" in first_line:
        return [] if os.access(path, os.X_OK) else None  # It may be a compiled program.
    if not suffix and (_LINE_OF_A_JOB_FILE.search(text) or file_kind(path) == "dag"):
        return None
    return [_INTERPRETERS[suffix]] if suffix in _INTERPRETERS else None
