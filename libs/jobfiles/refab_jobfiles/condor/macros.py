"""A submit file's variables, and the `$(...)` and `$FUNCTION(...)` that use them."""

import posixpath
import random
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from refab_common.errors import BadInput
from refab_jobfiles.condor.expressions import evaluate
from refab_jobfiles.described import Place

INDEX = "\ufdd0"
"""Stands for `$(Process)` while a queue statement is tried as an array. It is no character, so no text has it."""

LONGEST = 1 << 20
DEEPEST = 60

_START = re.compile(r"\$(\$?[A-Za-z_]*)\(")
_NAME = re.compile(r"([+\w.]+)(?::(.*))?", re.DOTALL)
_DOLLAR = "\ufdd1"
_FUNCTIONS = ("ENV", "INT", "REAL", "STRING", "EVAL", "SUBSTR", "CHOICE", "RANDOM_CHOICE", "RANDOM_INTEGER")


class NotAnArray(Exception):
    """The jobs differ in more than their index can say."""


class Setting(NamedTuple):
    key: str
    """As it was written."""
    value: str
    place: Place | None


class Macros:
    def __init__(self, environment: Mapping[str, str], folder: Path) -> None:
        self.settings: dict[str, Setting] = {}
        self.live: dict[str, str] = {}
        """Those of the job being made, such as `process`."""
        self.used: set[str] = set()
        self.undefined: set[str] = set()
        """Warnings, which whoever has asked for a value takes away."""
        self._environment, self._folder = environment, folder

    def set(self, key: str, value: str, place: Place | None) -> None:
        name = re.sub(r"^\+", "my.", key.lower())
        if "$(" not in value:
            self.settings[name] = Setting(key, _bounded(value), place)
            return
        before = self.settings[name].value if name in self.settings else None
        itself = re.compile(rf"(?<!\$)\$\({re.escape(name)}(?::([^()]*))?\)", re.IGNORECASE)
        value = itself.sub(lambda match: (match[1] or "") if before is None else before, value)
        self.settings[name] = Setting(key, _bounded(value), place)

    def get(self, name: str, depth: int = 0) -> str | None:
        self.used.add(name := name.lower())
        if name in self.live:
            return self._expand(self.live[name], depth + 1)
        return self._expand(self.settings[name].value, depth + 1) if name in self.settings else None

    def expand(self, text: str) -> str:
        return self._expand(text, 0).replace(_DOLLAR, "$")

    def _expand(self, text: str, depth: int) -> str:
        if "$" not in text:
            return text
        if depth > DEEPEST:
            raise BadInput("its macros refer to each other without end")
        done, at = "", 0
        while match := _START.search(text, at):
            if (end := _closing(text, match.end())) is None:
                break
            body = self._expand(text[match.end() : end], depth + 1)
            value = self._call(match[1], body, depth)
            done = _bounded(done + text[at : match.start()] + (f"{match[0]}{body})" if value is None else value))
            at = end + 1
        return done + text[at:]

    def _call(self, function: str, body: str, depth: int) -> str | None:
        """None leaves the text as it is."""
        if not function:
            if not (match := _NAME.fullmatch(body)):
                return None
            if match[1].lower() == "dollar":
                return _DOLLAR
            value = self.get(match[1], depth)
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
        named = self.get(first, depth) if _NAME.fullmatch(first) and function != "RANDOM_CHOICE" else None
        value = first if named is None else named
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
                listed = self.get(rest[0], depth) if len(rest) == 1 else None
                return (listed.split(",") if listed else rest)[int(evaluate(value))].strip()
            case "RANDOM_CHOICE":
                return random.choice([value, *rest] if rest else (self.get(value, depth) or value).split(",")).strip()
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
    for at in range(start, len(text)):
        depth += {"(": 1, ")": -1}.get(text[at], 0)
        if not depth:
            return at
    return None


def _formatted(pattern: str, value: object) -> str:
    if re.search("[0-9]{4}", "".join(re.findall("%[^a-zA-Z]*", pattern))):
        raise ValueError
    return re.sub("(%[^a-zA-Z]*)l+", r"\1", pattern) % value


def _bounded(text: str) -> str:
    if len(text) > LONGEST:
        raise BadInput("its macros expand to a huge text")
    return text


def finished(text: str) -> str:
    return text.replace(_DOLLAR, "$")
