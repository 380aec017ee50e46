"""An export without commands, environments and user names, which still replays."""

import hashlib
import json
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

from refab_common.contracts.events import CoreRestored, StateRecorded
from refab_common.contracts.files import Results
from refab_common.contracts.image_builds import BUILD_FAILED
from refab_common.contracts.jobs import JobSpec, Program, Shape
from refab_common.contracts.workflows import NodeFile
from refab_replay.files import CloudEvent
from refab_worker.domain.notices import Exit

REDACTED = "redacted"

_NAMINGS = 2000
"""How many are tried for one that keeps the order of tied shapes. It is nearly always enough for five in one tie."""
_USERS = {"owner", "user", "changed_by", "used_by", "held_by"}
_DECISIVE = {*Shape.model_fields, "array", "after"}
"""The texts of a job that stay. Any other, also one that is added later, is scrambled."""
_REASONS_OF_HARDWARE = ("drained", "quarantined", "image-quarantined", "no-image")
_SHAPE_ID = re.compile(r"\b[0-9a-f]{12}\b")
_WORD = re.compile(r"(^[a-z0-9]+://|^/dev/null$|^[0-9a-f]{64}$|\{[a-z]+\}|\.(?:sif|sqsh|ya?ml|txt|tar|gz)$)|[^\W_]+")
"""The group is what a job's treatment can depend on."""

Hide = Callable[[str], str]


def without_text(value: Any) -> Any:
    """What two events must agree in, if one of them is redacted."""
    return _hidden(value, _blank, keep_messages=False)


def _blank(text: str) -> str:
    return REDACTED


def _hidden(value: Any, hide: Hide, keep_messages: bool, of_a_job: bool = False) -> Any:
    if isinstance(value, list):
        return [_hidden(item, hide, keep_messages, of_a_job) for item in value]
    if isinstance(value, str):
        return hide(value) if of_a_job and value not in _vocabulary() else value
    if not isinstance(value, dict):
        return value
    if not of_a_job and {"provider", "folder"} <= value.keys():
        return _hidden_pool(value, hide)
    of_a_job, result = of_a_job or "folder" in value, {}
    for key, item in value.items():
        if not item or key == "labels" or (of_a_job and key in _DECISIVE):
            pass
        elif key == "exited" and "shift" in value:
            item = [list(_hidden(Exit(*row)._asdict(), hide, keep_messages).values()) for row in item]
        elif (key in ("stderr", "site_error") and not of_a_job) or (key == "fault" and "pool" in value):
            item = REDACTED
        elif key == "command":
            item = [hide(item[0])]
        elif key in ("variables", "overrides", "env"):
            item = {name: text for name, text in item.items() if name.startswith("REFAB_GANG_")}
        elif key in ("environment", "warnings", "unix_user"):
            item = [] if isinstance(item, list) else None
        elif key == "message" and value.get("code") == BUILD_FAILED:  # It quotes the sources.
            item = REDACTED
        elif key in ("detail", "raised", "text") or (key in ("message", "error") and not keep_messages):
            item = item if value.get("code") in _REASONS_OF_HARDWARE and hide is not _blank else REDACTED
        elif key != "profile" or hide is _blank:
            item = _hidden(item, hide, keep_messages, of_a_job or key in ("results", "profile"))
        result[hide(key) if of_a_job and key not in _vocabulary() else key] = item
    return result


def _hidden_pool(pool: dict[str, Any], hide: Hide) -> dict[str, Any]:
    """Decisions depend on its sizes, and not on how it reaches its site."""
    paths = {key: hide(pool[key]) for key in ("folder", "cluster") if pool.get(key)}
    shell = {key: REDACTED for key in ("setup", "refab") if pool.get(key)}
    return pool | paths | shell | {"addresses": [], "options": dict.fromkeys(pool.get("options", ()), REDACTED)}


@cache
def _vocabulary() -> set[str]:
    """The names of a job's fields, and the choices that they offer."""
    words: set[str] = set()
    for found in _objects([kind.model_json_schema() for kind in (JobSpec, Program, Results, NodeFile)]):
        words.update(found.get("properties", ()), map(str, found.get("enum", ())))
    return words


def redact(events: list[CloudEvent], others: Iterable[CloudEvent] = ()) -> Iterator[CloudEvent]:
    """Takes all events at once: a name can turn up in a sentence before it does as an owner, or in `others` only."""
    events, others = _with_decoded_snapshots(events), _with_decoded_snapshots(others)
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


def _with_decoded_snapshots(events: Iterable[CloudEvent]) -> list[CloudEvent]:
    """A record that spans parts moves into its last. One whose beginning or end is missing is dropped."""
    begun: dict[tuple[str, str, str], str] = {}

    def decoded(source: str, kind: str, pieces: dict[str, str]) -> Iterator[tuple[str, Any]]:
        for key, piece in pieces.items():
            text = begun.pop((source, kind, key), "") + piece
            try:
                yield key, json.loads(text)
            except ValueError:
                if text.startswith(("{", "[", '"')):
                    begun[source, kind, key] = text

    def records(event: CloudEvent) -> dict[str, Any]:
        return {kind: dict(decoded(event["source"], kind, part)) for kind, part in event["data"]["records"].items()}

    return [one | {"data": {"records": records(one)}} if one["type"] == StateRecorded.type else one for one in events]


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value
        elif (inner := _embedded(value)) is not None:
            pending.append(inner)


def _embedded(value: Any) -> Any:
    """Some things are kept as JSON text, such as an event that was set aside, which may also be cut short."""
    if not (isinstance(value, str) and value.startswith(('{"', "[{"))):
        return None
    try:
        return json.loads(value)
    except ValueError:
        return {}


class _Pseudonyms:
    """Users are numbered in the order of their names. A shape's id is a hash of its owner too, so it changes."""

    def __init__(self, events: list[CloudEvent]) -> None:
        names, shapes, self._salt = set[str](), dict[str, dict[str, Any]](), secrets.token_bytes(16)
        self._own_images: set[str] = set()
        """They are called after their owners' files."""
        ties = defaultdict[object, set[str]](set)
        for found in _objects([event["data"] for event in events]):
            if isinstance(found.get("shape"), str) and (since := found.get("oldest") or found.get("since")):
                ties[str(since)].add(found["shape"])
            names.update(found[key] for key in _USERS & found.keys() if isinstance(found[key], str))
            names.update(key.partition("@")[2] for key in found if re.match(r"(\S+ )?@", key))
            names.add(str(found.get("profile") or "").partition("/")[0])
            if found.get("owner") and "file" in found and "name" in found:
                self._own_images.add(found["name"])
            if "owner" in found and "namespace" in found:
                with suppress(ValueError):
                    shapes[_shape_of(found).id] = found
        names.discard("")
        self._users = {name: f"user-{at:0{len(str(len(names)))}}" for at, name in enumerate(sorted(names), 1)}
        anyone = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
        self._word = re.compile(rf"(?<![\w-])(?:{anyone})(?![\w-])")
        self._in_key = re.compile(rf"(?<=@)(?:{anyone})$|(?<![\w-])(?:{anyone})(?=/[0-9a-f]{{64}})")
        self._shapes: dict[str, str] = {}
        needing = {id: shape for id, shape in self._cleaned_shapes(shapes).items() if _needs_regions(shape)}
        tied = {tuple(sorted(ids & needing.keys())) for ids in ties.values()}
        mark = _mark_that_keeps_order([[needing[id] for id in ids] for ids in tied if ids[1:]])
        self._users = {name: pseudonym + mark for name, pseudonym in self._users.items()}
        self._shapes = {id: shape.id for id, shape in self._cleaned_shapes(shapes).items()}

    def _cleaned_shapes(self, shapes: dict[str, dict[str, Any]]) -> dict[str, Shape]:
        cleaned = {}
        for id, found in shapes.items():
            with suppress(ValueError):
                cleaned[id] = _shape_of(self.cleaned(found))
        return cleaned

    def cleaned(self, data: Any) -> Any:
        # The sentences about a shape or a region quote no job, and decisions depend on whether they have changed.
        keep = isinstance(data, dict) and ("shape" in data or "region" in data)
        return self._renamed(_hidden(data, self._scrambled, keep))

    def in_records(self, records: dict[str, Any]) -> dict[str, str]:
        return {self._key(key): json.dumps(self.cleaned(record)) for key, record in records.items()}

    def in_words(self, text: str) -> str:
        return self._word.sub(lambda match: self._users[match[0]], text)

    def _hash(self, text: str) -> str:
        return hashlib.sha256(self._salt + text.encode()).hexdigest()

    def _scrambled(self, text: str) -> str:
        """Word by word, so that what a core derives from a path is still what was recorded."""
        return _WORD.sub(lambda match: match[1] or f"x{self._hash(match[0])[:5]}", text)

    def _key(self, key: str) -> str:
        if _SHAPE_ID.fullmatch(key) and key not in self._shapes:  # Guesses at its owner could be checked against it.
            return self._hash(key)[:12]
        return self._of_a_user(key)

    def _of_a_user(self, text: str, hide: Hide = str) -> str:
        owner, slash, name = text.partition("/")
        return f"{self._users[owner]}/{hide(name)}" if slash and owner in self._users else self._id(text)

    def _id(self, text: str) -> str:
        text = self._in_key.sub(lambda match: self._users[match[0]], text)
        return _SHAPE_ID.sub(lambda match: self._shapes.get(match[0], match[0]), text)

    def _renamed(self, value: Any, key: str = "") -> Any:
        if isinstance(value, list):
            return [self._renamed(item) for item in value]
        if isinstance(value, dict):
            return {self._id(name): self._renamed(item, name) for name, item in value.items()}
        if not isinstance(value, str):
            return value
        if key in _USERS:
            return self._users.get(value, value)
        if key in ("profile", "draft"):
            return self._of_a_user(value, self._scrambled if key == "profile" else str)
        if (inner := _embedded(value)) is not None:
            return json.dumps(self.cleaned(inner), separators=(",", ":"))
        return self.in_words(value) if " " in value or value in self._own_images else self._id(value)


def _needs_regions(shape: Shape) -> bool:
    return bool(shape.functions or shape.image or shape.device_type)


def _mark_that_keeps_order(ties: list[list[Shape]]) -> str:
    """The planner breaks a tie by the shapes' ids, so users' names get an ending with which those stay in order."""

    def keeps_order(mark: str, tie: list[Shape]) -> bool:
        return all(first < second for first, second in pairwise(_marked(shape, mark).id for shape in tie))

    marks = ("", *(f"-{number}" for number in range(1, _NAMINGS)))
    return next((mark for mark in marks if all(keeps_order(mark, tie) for tie in ties)), "")


def _marked(shape: Shape, mark: str) -> Shape:
    fields = shape.model_dump()
    for owned in _objects(fields):
        if owned.get("owner"):
            owned["owner"] += mark
    return Shape.model_validate(fields)


def _shape_of(found: dict[str, Any]) -> Shape:
    if "spec" not in found:
        return Shape.model_validate(found)
    return Shape.of(JobSpec.model_validate(found["spec"], extra="ignore"), found["owner"], found["namespace"])
