"""Holds a submit file's variables, and expands the `$(...)` and `$FUNCTION(...)` that use them."""

import posixpath
import random
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from refab_common.errors import BadInput
from refab_common.limits import check_count
from refab_jobfiles.budget import STEP_BYTES, Budget, check_value
from refab_jobfiles.condor.expressions import evaluate
from refab_jobfiles.context import SourceLine

INDEX = "\ufdd0"
"""Stands for `$(Process)` while jobs are tried as an array. It is a Unicode noncharacter, so real text lacks it."""

DEEPEST = 60
"""How many levels deep macros may refer to each other."""
MOST_SUBSTITUTIONS = 50_000
"""The limit for one value. A limit on its length would not stop macros that expand to nothing."""

_START = re.compile(r"\$(\$?[A-Za-z_]*)\(")
_BRACKET = re.compile("[()]")
_NAME = re.compile(r"([+\w.]+)(?::(.*))?", re.DOTALL)
_DOLLAR = "\ufdd1"
"""Stands for a `$` that must not be expanded again, until `restore_dollars` puts it back."""
_FUNCTIONS = ("ENV", "INT", "REAL", "STRING", "EVAL", "SUBSTR", "CHOICE", "RANDOM_CHOICE", "RANDOM_INTEGER")


class NotAnArray(Exception):
    """The jobs differ in something that an array cannot vary by index, so they must be read as separate jobs."""


class Setting(NamedTuple):
    """One `key = value` line. Its place is None if the value is built in or was given beside the file."""

    key: str
    """The key as it was written, for warnings."""
    value: str
    place: SourceLine | None


class Macros:
    """The variables of one submit file, by their names in lower case.

    The file's reader sets them. A value is expanded each time it is asked for, and the names that were used are noted.
    """

    def __init__(self, environment: Mapping[str, str], folder: Path, budget: Budget) -> None:
        self.settings: dict[str, Setting] = {}
        self.job_variables: dict[str, str] = {}
        """The variables of the job that is being made, such as `process`. They win over the settings."""
        self.used: set[str] = set()
        self.warnings: set[str] = set()
        """Warnings about undefined names. Whoever asked for the value reports them, and clears this set."""
        self._environment = environment
        self._folder = folder
        self._budget = budget
        self._substitutions = 0

    def set(self, key: str, value: str, place: SourceLine | None) -> None:
        name = re.sub(r"^\+", "my.", key.lower())
        if "$(" in value:
            value = self._with_earlier_value(name, value)
        check_value(len(value))
        self.settings[name] = Setting(key, value, place)

    def _with_earlier_value(self, name: str, value: str) -> str:
        """Fills in a variable's own name with its earlier value, as in `args = $(args) -v`."""
        before = self.settings[name].value if name in self.settings else None
        itself = re.compile(rf"(?<!\$)\$\({re.escape(name)}(?::([^()]*))?\)", re.IGNORECASE)
        parts = itself.split(value)
        parts[1::2] = [(default or "") if before is None else before for default in parts[1::2]]
        check_value(length := sum(map(len, parts)))
        self._budget.add_text(length)
        return "".join(parts)

    def get(self, name: str) -> str | None:
        self._substitutions = 0
        value = self._get(name, 0)
        self._budget.add_text(len(value or ""))
        return value

    def _get(self, name: str, depth: int) -> str | None:
        name = name.lower()
        self.used.add(name)
        if name in self.job_variables:
            return self._expand(self.job_variables[name], depth + 1)
        return self._expand(self.settings[name].value, depth + 1) if name in self.settings else None

    def expand(self, text: str) -> str:
        self._substitutions = 0
        return restore_dollars(self._expand(text, 0))

    def _expand(self, text: str, depth: int) -> str:
        if "$" not in text:
            return text
        if depth > DEEPEST:
            raise BadInput(f"its macros refer to each other without end, or past the limit of {DEEPEST} levels")
        parts = []
        length = 0
        position = 0
        self._budget.add_text(len(text))
        while match := _START.search(text, position):
            if (end := _closing_bracket(text, match.end())) is None:
                break
            self._substitutions += 1
            check_count("macros in this value and in theirs", self._substitutions, MOST_SUBSTITUTIONS, "use fewer")
            body = self._expand(text[match.end() : end], depth + 1)
            value = self._call(match[1], body, depth)
            part = text[position : match.start()] + (f"{match[0]}{body})" if value is None else value)
            parts.append(part)
            length += len(part)
            check_value(length)
            self._budget.add_text(STEP_BYTES + len(part))
            position = end + 1
        return "".join(parts) + text[position:]

    def _call(self, function: str, body: str, depth: int) -> str | None:
        """Returns the value of `$FUNCTION(body)`, or of `$(body)` without a function. None means it is no macro."""
        if not function:
            if not (match := _NAME.fullmatch(body)):
                return None
            if match[1].lower() == "dollar":
                return _DOLLAR
            value = self._get(match[1], depth)
            if value is None and match[2] is None:
                self.warnings.add(f"$({match[1]}) is not set, so it is empty")
            return value or match[2] or ""
        is_path = function in ("BASENAME", "DIRNAME") or re.fullmatch("F[fpdnxbqauw]*", function)
        if not (is_path or function in _FUNCTIONS):
            return None
        first, *rest = (part.strip() for part in body.split(","))
        if function == "ENV":
            name, has_default, default = body.partition(":")
            if not (has_default or name.strip() in self._environment):
                self.warnings.add(f"$ENV({name}) is not set, so it is the word UNDEFINED")
            return self._environment.get(name.strip(), default if has_default else "UNDEFINED").replace("$", _DOLLAR)
        if function == "EVAL":
            first = body
            rest = []
        named = self._get(first, depth) if _NAME.fullmatch(first) and function != "RANDOM_CHOICE" else None
        value = first if named is None else named
        self._budget.add_text(len(value))
        if INDEX in value + body or (function.startswith("RANDOM") and self.job_variables.get("process") == INDEX):
            raise NotAnArray
        try:
            return self._path(function, value, rest) if is_path else self._compute(function, value, rest, depth)
        except (ValueError, TypeError, IndexError, OverflowError):
            raise BadInput(f"${function}({body}) has no value; check what it is given") from None

    def _compute(self, function: str, value: str, rest: list[str], depth: int) -> str:
        match function:
            case "INT" | "REAL":
                number = (int if function == "INT" else float)(evaluate(value))
                return _formatted(",".join(rest) or ("%d" if function == "INT" else "%.16G"), number)
            case "STRING" | "EVAL":
                try:
                    result = evaluate(value)
                except BadInput:
                    result = None
                result = result if function == "EVAL" or isinstance(result, str) else None
                text = str(result).lower() if isinstance(result, bool) else str(result)
                return _formatted(",".join(rest) or "%s", value if result is None else text)
            case "SUBSTR":
                tail = value[int(rest[0]) :]
                length = int(rest[1]) if rest[1:] else None
                return tail[:length]
            case "CHOICE":
                listed = self._get(rest[0], depth) if len(rest) == 1 else None
                return (listed.split(",") if listed else rest)[int(evaluate(value))].strip()
            case "RANDOM_CHOICE":
                return random.choice([value, *rest] if rest else (self._get(value, depth) or value).split(",")).strip()
        return str(random.randrange(int(value), int(rest[0]) + 1, int(rest[1]) if rest[1:] else 1))

    def _path(self, function: str, path: str, rest: list[str]) -> str:
        """Computes `$BASENAME`, `$DIRNAME` or `$F` with its option letters.

        f makes the path absolute, and u or w choose its slashes. p keeps the whole folder, each d one level of it,
        n the name and x the suffix. b drops a last slash or the suffix's dot. q adds quotes, which a makes single.
        """
        options = {"BASENAME": "nx", "DIRNAME": "p"}.get(function, function[1:])
        path = path.strip('"')
        if "f" in options:
            path = posixpath.join(self._folder, path)
        if "u" in options:
            path = path.replace("\\", "/")
        elif "w" in options:
            path = path.replace("/", "\\")
        folder, slash, name = path.rpartition("/")
        stem, dot, suffix = name.rpartition(".") if "." in name else (name, "", "")
        text = "" if set(options) & set("pdnx") else path
        if "p" in options or "d" in options:
            text += "/".join(folder.split("/")[-options.count("d") :]) if "d" in options else folder
            text += "" if "b" in options and not set(options) & set("nx") else slash
        if "n" in options:
            text += stem
        if "x" in options:
            text += suffix if "b" in options and "n" not in options else dot + suffix
        if function == "BASENAME" and rest:
            text = text.removesuffix(rest[0])
        quote = "'" if "a" in options else '"'
        return quote + text + quote if "q" in options else text


def _closing_bracket(text: str, start: int) -> int | None:
    depth = 1
    for bracket in _BRACKET.finditer(text, start):
        depth += 1 if bracket[0] == "(" else -1
        if depth == 0:
            return bracket.start()
    return None


def _formatted(pattern: str, value: object) -> str:
    """Applies a printf format. A width of four digits is refused, because it could make a huge value."""
    if len(pattern) > 1000 or re.search("[0-9]{4}", "".join(re.findall("%[^a-zA-Z]*", pattern))):
        raise ValueError
    return re.sub("(%[^a-zA-Z]*)l+", r"\1", pattern) % value


def restore_dollars(text: str) -> str:
    return text.replace(_DOLLAR, "$")
