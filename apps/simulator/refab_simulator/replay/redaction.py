"""An export without commands, environments and user names, which still replays."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from refab_common.contracts.events import CoreRestored, StateRecorded
from refab_common.contracts.jobs import JobSpec, Shape
from refab_simulator.replay.files import CloudEvent

REDACTED = "redacted"

_USERS = {"owner", "user", "changed_by", "used_by"}
_DECISIVE = {*Shape.model_fields, "array", "terminal"}
"""What stays of a job besides its numbers. A field that is added later is thus removed unless it is named here."""
_ABOUT_A_JOB = {"job", "submission", "workflow", "input"}
_SHAPE_ID = re.compile(r"\b[0-9a-f]{12}\b")


def without_text(value: Any, messages: bool = True) -> Any:
    """Removes what a job runs and, with `messages`, the sentences that may quote that."""
    if isinstance(value, list):
        return [without_text(item, messages) for item in value]
    if not isinstance(value, dict):
        return value
    if "command" in value and "folder" in value:
        kept = {key: item for key, item in value.items() if key in _DECISIVE or isinstance(item, int | float)}
        if "variables" in value:
            kept["variables"] = {key: item for key, item in value["variables"].items() if key.startswith("REFAB_")}
        return kept | {"command": [REDACTED], "folder": "/"}
    blanked = {"detail", "raised", *(("message", "error") if messages or "data" in value else ())}
    return {
        key: REDACTED
        if key in blanked and isinstance(item, str)
        else None
        if key == "environment"
        else without_text(item, messages)
        for key, item in value.items()
    }


def redact(events: list[CloudEvent], others: Iterable[CloudEvent] = ()) -> Iterator[CloudEvent]:
    """Takes all events at once: a name can turn up in a sentence before it does as an owner, or in `others` only."""
    others = list(others)
    _decode_snapshots(events)
    _decode_snapshots(others)
    names = _Pseudonyms(events + others)
    for event in events:
        data = event["data"]
        if event["type"] == StateRecorded.type:
            data = {"records": {kind: names.in_records(records) for kind, records in data["records"].items()}}
        elif event["type"] == CoreRestored.type:
            data = data | {"configuration": json.loads(names.in_words(json.dumps(data["configuration"])))}
        else:
            data = names.cleaned(data)
        yield event | {"data": data, REDACTED: True}


def _decode_snapshots(events: list[CloudEvent]) -> None:
    """A record that spans parts moves into its last. One whose beginning or end is missing is dropped."""
    begun: dict[tuple[str, str, str], str] = {}
    for event in events:
        for kind, records in event["data"]["records"].items() if event["type"] == StateRecorded.type else ():
            for key in list(records):
                text = begun.pop(at := (event["source"], kind, key), "") + records[key]
                try:
                    records[key] = json.loads(text)
                except ValueError:
                    del records[key]
                    if text.startswith(("{", "[", '"')):
                        begun[at] = text


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += value.values()
            if (inner := _set_aside(value)) is not None:
                pending.append(inner)
        elif isinstance(value, list):
            pending += value


def _set_aside(value: dict[str, Any]) -> Any:
    """An event that was set aside is kept as text."""
    if not ("error" in value and isinstance(value.get("data"), str)):
        return None
    try:
        return json.loads(value["data"])
    except ValueError:
        return {}


class _Pseudonyms:
    """Users are numbered in the order of their names. A shape's id is a hash of its owner too, so it changes."""

    def __init__(self, events: list[CloudEvent]) -> None:
        names, shapes, self._salt = set[str](), dict[str, Shape](), secrets.token_bytes(16)
        self._own_images: set[str] = set()
        """They are called after their owners' files."""
        for found in _objects([event["data"] for event in events]):
            names.update(found[key] for key in _USERS & found.keys() if isinstance(found[key], str))
            names.update(key.partition("@")[2] for key in found if re.match(r"(\S+ )?@", key))
            if found.get("owner") and "file" in found:
                self._own_images.add(found["name"])
            if "owner" in found and "namespace" in found:
                with suppress(ValueError):
                    spec = "spec" in found and JobSpec.model_validate(found["spec"], extra="ignore")
                    shape = Shape.of(spec, found["owner"], found["namespace"]) if spec else Shape.model_validate(found)
                    shapes[shape.id] = shape
        names.discard("")
        width = len(str(len(names)))
        self._users = {name: f"user-{at:0{width}}" for at, name in enumerate(sorted(names), 1)}
        anyone = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
        self._word = re.compile(rf"(?<![\w-])(?:{anyone})(?![\w-])")
        self._in_key = re.compile(rf"(?<=@)(?:{anyone})$|(?<![\w-])(?:{anyone})(?=/[0-9a-f]{{64}})")
        self._shapes: dict[str, str] = {}
        self._shapes = {
            id: Shape.model_validate(self.cleaned(s.model_dump(mode="json"))).id for id, s in shapes.items()
        }

    def cleaned(self, data: Any) -> Any:
        # The sentences about a shape quote no job, and decisions depend on whether they have changed.
        of_a_job = isinstance(data, dict) and "shape" not in data and not _ABOUT_A_JOB.isdisjoint(data)
        return self._renamed(without_text(data, of_a_job))

    def in_records(self, records: dict[str, Any]) -> dict[str, str]:
        return {self._key(key): json.dumps(self.cleaned(record)) for key, record in records.items()}

    def in_words(self, text: str) -> str:
        return self._word.sub(lambda match: self._users[match[0]], text)

    def _key(self, key: str) -> str:
        if _SHAPE_ID.fullmatch(key) and key not in self._shapes:  # Guesses at its owner could be checked against it.
            return hashlib.sha256(self._salt + key.encode()).hexdigest()[:12]
        return self._identifier(key)

    def _identifier(self, text: str) -> str:
        text = self._in_key.sub(lambda match: self._users[match[0]], text)
        return _SHAPE_ID.sub(lambda match: self._shapes.get(match[0], match[0]), text)

    def _renamed(self, value: Any, key: str = "") -> Any:
        if isinstance(value, list):
            return [self._renamed(item) for item in value]
        if isinstance(value, dict):
            renamed = {self._identifier(name): self._renamed(item, name) for name, item in value.items()}
            inner = _set_aside(value)
            return renamed if inner is None else renamed | {"data": json.dumps(self.cleaned(inner))}
        if not isinstance(value, str):
            return value
        if key in _USERS:
            return self._users.get(value, value)
        return self.in_words(value) if " " in value or value in self._own_images else self._identifier(value)
