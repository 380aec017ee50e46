"""How the facts in a snapshot are spelt. A fact has no space in it, because spaces separate the facts of a line."""

import json
from collections.abc import Iterator

REQUIRED = "required"

Entries = Iterator[tuple[str, list[str]]]


def choices(values) -> list[str]:
    return [f"'{value}'".replace(" ", "\\u0020") for value in values]


def default(schema: dict) -> list[str]:
    """A field's default, unless it is an object, whose own fields have lines of their own."""
    if "default" not in schema or isinstance(schema["default"], dict):
        return []
    return ["=" + json.dumps(schema["default"], separators=(",", ":")).replace(" ", "\\u0020")]
