"""Reads the value that a key of a submit file has at a queue statement.

A key that begins with `my.` is a custom attribute of the job, which the file writes as `+NAME`.
"""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

from refab_common.errors import BadInput
from refab_common.units import parse_size
from refab_jobfiles.condor.expressions import evaluate
from refab_jobfiles.condor.macros import INDEX, Macros, NotAnArray, restore_dollars
from refab_jobfiles.context import ReadContext, SourceLine
from refab_jobfiles.described import Described

Value = TypeVar("Value")

_ALIASES = {
    "arguments": ("args",),
    "environment": ("env",),
    "initialdir": ("initial_dir", "iwd"),
    "input": ("stdin",),
    "output": ("stdout",),
    "error": ("stderr",),
    "priority": ("prio",),
    "batch_name": ("jobbatchname", "my.jobbatchname"),
    "container_image": ("my.singularityimage",),
    "allowed_execute_duration": ("my.maxruntime",),
    "on_exit_remove": ("my.onexitremove",),
    "on_exit_hold": ("my.onexithold",),
    "periodic_release": ("my.periodicrelease",),
    "periodic_hold": ("my.periodichold",),
    "periodic_remove": ("my.periodicremove",),
    "noop_job": ("my.isnoopjob",),
    "deferral_time": ("my.deferraltime",),
    "output_destination": ("my.outputdestination",),
}


class KeyReader:
    """The reader of one job's keys. It collects the spec's fields, and the line that set each for error messages."""

    def __init__(self, macros: Macros, queue_line: SourceLine, context: ReadContext, described: Described) -> None:
        self._macros = macros
        self._queue_line = queue_line
        self._context = context
        self._described = described
        self._places: dict[str, SourceLine] = {}
        self._fields: dict[str, Any] = {}

    def _get(self, key: str, convert: Callable[[str], Value], may_vary: bool = False) -> Value | None:
        """Returns a key's converted value, or None if it is unset or empty.

        Only a value that `may_vary` can depend on `$(Process)` within an array. Any other raises NotAnArray.
        """
        macros = self._macros
        short = key.replace("_", "")
        attribute = [f"my.{short}"] if key.startswith("request_") else []  # Such as +RequestCpus.
        names = (key, short, *attribute, *_ALIASES.get(key, ()))
        name = next((name for name in names if name in macros.job_variables or name in macros.settings), None)
        if name is None:
            return None
        place = self._places[key] = (name in macros.settings and macros.settings[name].place) or self._queue_line
        try:
            text = restore_dollars(macros.get(name) or "").strip()
            for warning in sorted(macros.warnings):
                self._warn(key, warning)
            macros.warnings.clear()
            if machine_attribute := re.search(r"\$\$\([^)]{0,200}\)", text):
                self._warn(key, f"{machine_attribute[0]} stays as it is, since no machine's attributes are filled in")
            if INDEX in text and not may_vary:
                raise NotAnArray
            return convert(text) if text else None
        except BadInput as error:
            raise place.error(f"{key}: {error}") from None
        except RecursionError:  # A chain such as `a + b + ...` is parsed into a tree that is as deep as it is long.
            raise place.error(f"{key}: the expression has too many operators in a row; shorten it") from None

    def _warn(self, key: str, message: str) -> None:
        self._described.warn(self._places.get(key, self._queue_line), f"{key}: {message}")

    def _set(self, field: str, key: str, convert: Callable[[str], object], may_vary: bool = False) -> None:
        """Sets a field of the spec from a key, if the file has that key."""
        if (value := self._get(key, convert, may_vary)) is not None:
            self._fields[field] = value
            self._places[field] = self._places[key]

    def _number(self, key: str, unit: int | None = None) -> Callable[[str], int | None]:
        """Returns the converter of a key whose value is an expression. For a size, `unit` is what a bare 1 means."""

        def convert(text: str) -> int | None:
            if unit and re.fullmatch(r"[0-9.]+\s*[a-z]+", text, re.IGNORECASE):
                return math.ceil(parse_size(text) / unit) * unit or None
            known = {"requestcpus": self._fields.get("cpus", 1), "numjobstarts": 0}
            if not isinstance(value := evaluate(text, known), int | float) or not math.isfinite(value):
                self._warn(key, f"{text} gives no number here, and is ignored")
                return None
            return (math.ceil(value) * unit or None) if unit else int(value)

        return convert

    def _refuse(self, key: str, problem: str) -> None:
        """Stops the job from being submitted. A dry run still shows it, and prints the problem as a warning."""
        self._described.missing[f"{self._places.get(key, self._queue_line)}: {problem}"] = None
