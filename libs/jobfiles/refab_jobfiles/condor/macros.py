"""A submit file's variables, and the `$(...)` and `$FUNCTION(...)` that use them."""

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
from refab_jobfiles.described import SourceLine

INDEX = "\ufdd0"
"""Stands for `$(Process)` while a queue statement is tried as an array. It is no character, so no text has it."""

DEEPEST = 60
MOST_SUBSTITUTIONS = 50_000
"""For one value. Macros that come to nothing never make it too long."""

_START = re.compile(r"\$(\$?[A-Za-z_]*)\(")
_BRACKET = re.compile("[()]")
_NAME = re.compile(r"([+\w.]+)(?::(.*))?", re.DOTALL)
_DOLLAR = "\ufdd1"
_FUNCTIONS = ("ENV", "INT", "REAL", "STRING", "EVAL", "SUBSTR", "CHOICE", "RANDOM_CHOICE", "RANDOM_INTEGER")


class NotAnArray(Exception):
    """The jobs differ in more than their index can say."""


class Setting(NamedTuple):
    key: str
    """As it was written."""
    value: str
    place: SourceLine | None


class Macros:
    def __init__(self, environment: Mapping[str, str], folder: Path, budget: Budget) -> None:
        self.settings: dict[str, Setting] = {}
        self.live: dict[str, str] = {}
        """Those of the job being made, such as `process`."""
        self.used: set[str] = set()
        self.undefined: set[str] = set()
        """Warnings, which whoever has asked for a value takes away."""
        self._environment, self._folder, self._budget = environment, folder, budget
        self._substitutions = 0

    def set(self, key: str, value: str, place: SourceLine | None) -> None:
        name = re.sub(r"^\+", "my.", key.lower())
        if "$(" in value:
            value = self._with_earlier(name, value)
        check_value(len(value))
        self.settings[name] = Setting(key, value, place)

    def _with_earlier(self, name: str, value: str) -> str:
        """A variable's own name in its value stands for what it was before."""
        before = self.settings[name].value if name in self.settings else None
        itself = re.compile(rf"(?<!\$)\$\({re.escape(name)}(?::([^()]*))?\)", re.IGNORECASE)
        parts = itself.split(value)
        parts[1::2] = [(default or "") if before is None else before for default in parts[1::2]]
        check_value(length := sum(map(len, parts)))
        self._budget.add_text(length)
        return "".join(parts)

    def get(self, name: str) -> str | None:
        self._substitutions = 0
        self._budget.add_text(len((value := self._get(name, 0)) or ""))
        return value

    def _get(self, name: str, depth: int) -> str | None:
        self.used.add(name := name.lower())
        if name in self.live:
            return self._expand(self.live[name], depth + 1)
        return self._expand(self.settings[name].value, depth + 1) if name in self.settings else None

    def expand(self, text: str) -> str:
        self._substitutions = 0
        return self._expand(text, 0).replace(_DOLLAR, "$")

    def _expand(self, text: str, depth: int) -> str:
        if "$" not in text:
            return text
        if depth > DEEPEST:
            raise BadInput(f"its macros refer to each other without end, or past the limit of {DEEPEST} levels")
        parts, length, at = [], 0, 0
        self._budget.add_text(len(text))
        while match := _START.search(text, at):
            if (end := _closing(text, match.end())) is None:
                break
            self._substitutions += 1
            check_count("macros in this value and in theirs", self._substitutions, MOST_SUBSTITUTIONS, "use fewer")
            body = self._expand(text[match.end() : end], depth + 1)
            value = self._call(match[1], body, depth)
            parts.append(part := text[at : match.start()] + (f"{match[0]}{body})" if value is None else value))
            check_value(length := length + len(part))
            self._budget.add_text(STEP_BYTES + len(part))
            at = end + 1
        return "".join(parts) + text[at:]

    def _call(self, function: str, body: str, depth: int) -> str | None:
        """None leaves the text as it is."""
        if not function:
            if not (match := _NAME.fullmatch(body)):
                return None
            if match[1].lower() == "dollar":
                return _DOLLAR
            value = self._get(match[1], depth)
            if value is None and match[2] is None:
                self.undefined.add(f"$({match[1]}) is not set, so it is empty")
            return value or match[2] or ""
        is_path = function in ("BASENAME", "DIRNAME") or re.fullmatch("F[fpdnxbqauw]*", function)
        if not (is_path or function in _FUNCTIONS):
            return None
        first, *rest = (part.strip() for part in body.split(","))
        if function == "ENV":
            name, has_default, default = body.partition(":")
            if not (has_default or name.strip() in self._environment):
                self.undefined.add(f"$ENV({name}) is not set, so it is the word UNDEFINED")
            return self._environment.get(name.strip(), default if has_default else "UNDEFINED").replace("$", _DOLLAR)
        if function == "EVAL":
            first, rest = body, []
        named = self._get(first, depth) if _NAME.fullmatch(first) and function != "RANDOM_CHOICE" else None
        value = first if named is None else named
        self._budget.add_text(len(value))
        if INDEX in value + body or (function.startswith("RANDOM") and self.live.get("process") == INDEX):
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
                text = value if result is None else str(result).lower() if isinstance(result, bool) else str(result)
                return _formatted(",".join(rest) or "%s", text)
            case "SUBSTR":
                tail, length = value[int(rest[0]) :], int(rest[1]) if rest[1:] else None
                return tail[:length]
            case "CHOICE":
                listed = self._get(rest[0], depth) if len(rest) == 1 else None
                return (listed.split(",") if listed else rest)[int(evaluate(value))].strip()
            case "RANDOM_CHOICE":
                return random.choice([value, *rest] if rest else (self._get(value, depth) or value).split(",")).strip()
        return str(random.randrange(int(value), int(rest[0]) + 1, int(rest[1]) if rest[1:] else 1))

    def _path(self, function: str, path: str, rest: list[str]) -> str:
        options = {"BASENAME": "nx", "DIRNAME": "p"}.get(function, function[1:])
        path = path.strip('"')
        path = posixpath.join(self._folder, path) if "f" in options else path
        path = path.replace("\\", "/") if "u" in options else path.replace("/", "\\") if "w" in options else path
        folder, slash, name = path.rpartition("/")
        stem, dot, suffix = name.rpartition(".") if "." in name else (name, "", "")
        levels = options.count("d")
        kept = "/".join(folder.split("/")[-levels:]) if levels else folder
        ends_in_folder = not set(options) & set("nx")
        text = (kept + slash * (not (ends_in_folder and "b" in options))) * ("p" in options or levels > 0)
        text += stem * ("n" in options) + (dot * ("n" in options or "b" not in options) + suffix) * ("x" in options)
        text = text if set(options) & set("pdnx") else path
        if function == "BASENAME" and rest:
            text = text.removesuffix(rest[0])
        quote = ("'" if "a" in options else '"') * ("q" in options)
        return quote + text + quote


def _closing(text: str, start: int) -> int | None:
    depth = 1
    for bracket in _BRACKET.finditer(text, start):
        if not (depth := depth + (1 if bracket[0] == "(" else -1)):
            return bracket.start()
    return None


def _formatted(pattern: str, value: object) -> str:
    if len(pattern) > 1000 or re.search("[0-9]{4}", "".join(re.findall("%[^a-zA-Z]*", pattern))):
        raise ValueError
    return re.sub("(%[^a-zA-Z]*)l+", r"\1", pattern) % value


def finished(text: str) -> str:
    return text.replace(_DOLLAR, "$")
