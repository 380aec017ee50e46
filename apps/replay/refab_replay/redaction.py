"""Removes commands, environments and user names from an export, in such a way that it still replays.

The models say which fields to hide and how, with the marks of `refab_common.contracts.sensitive`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from refab_common.bus.wire import name_of
from refab_common.contracts.base import Message
from refab_common.contracts.events import CoreRestored, StateRecorded
from refab_common.contracts.image_builds import BUILD_FAILED
from refab_common.contracts.jobs import JobSpec, Shape
from refab_common.contracts.requests.scheduler import RescueJobs
from refab_common.contracts.resources import Image
from refab_common.contracts.sensitive import Sensitive
from refab_common.contracts.workflows import Link, Work
from refab_replay.cores import CORES, make_core
from refab_replay.files import CloudEvent
from refab_replay.model_walker import JsonObject, ModelWalker, UnknownModel
from refab_replay.pseudonyms import Pseudonyms, suffix_that_keeps_order
from refab_scheduler.domain.model.jobs import JobRecord, Submission

REDACTED = "redacted"

_HARDWARE_REASONS = ("drained", "quarantined", "image-quarantined", "no-image")
"""The codes of the reasons whose messages describe hardware. They quote no job, so they stay."""

_WORKFLOW_AS_USER = re.compile(r"workflow [0-9]+")
"""A workflow cancels its jobs under this name. A replay makes up the same name again, so it has to stay."""

_NESTED_MODELS = {Link: Work, RescueJobs: Submission}
"""The model of the JSON text in the `NESTED` field of each of these. Other models name it in their field `type`."""


def redact(events: list[CloudEvent], others: Iterable[CloudEvent] = ()) -> Iterator[CloudEvent]:
    """Yields the events with their sensitive fields hidden.

    It needs all events at once, because a sentence may mention a user before any field shows that the word is a user's
    name. `others` are further events that are searched for such names, but not exported.
    """
    events = _with_decoded_snapshots(events)
    survey = _Survey()
    for event in events + _with_decoded_snapshots(others):
        survey.add(event)
    redactor = _Redactor(survey)
    for event in events:
        yield event | {"data": redactor.event_data(event), REDACTED: True}


def without_text(event_type: str, data: JsonObject) -> Any:
    """Returns an event's data with all hidden texts blanked. A replay compares redacted events in this form."""
    return _Blanker().walk(_message_model(event_type), data)


def _message_model(wire_type: str) -> Any:
    return Message.registry.get(wire_type, UnknownModel)


@cache
def record_types(core: str) -> dict[str, Any]:
    """Returns the type of each kind of record that a core stores."""
    if core not in CORES:
        return {}
    kinds = make_core(core, {"settings": {}, "policy": {}}, None).kinds
    return {kind: records.record_type for kind, records in kinds.items()}


def _record_type(event: CloudEvent, kind: str) -> Any:
    core = name_of(event["source"]).partition(":")[0]  # A worker is called `worker:NODE`.
    return record_types(core).get(kind, UnknownModel)


def _with_decoded_snapshots(events: Iterable[CloudEvent]) -> list[CloudEvent]:
    """Parses the records in `state-recorded` events, which hold them as pieces of JSON text.

    A record that spans several events moves into the last of them. One whose beginning or end is missing is dropped.
    """
    unfinished: dict[tuple[str, str, str], str] = {}

    def decoded(source: str, kind: str, pieces: dict[str, str]) -> Iterator[tuple[str, Any]]:
        for key, piece in pieces.items():
            text = unfinished.pop((source, kind, key), "") + piece
            try:
                yield key, json.loads(text)
            except ValueError:
                if text.startswith(("{", "[", '"')):
                    unfinished[source, kind, key] = text

    def records(event: CloudEvent) -> dict[str, Any]:
        return {kind: dict(decoded(event["source"], kind, part)) for kind, part in event["data"]["records"].items()}

    return [one | {"data": {"records": records(one)}} if one["type"] == StateRecorded.type else one for one in events]


def _map_texts(change: Callable[[str], str], value: Any, *, keys_too: bool) -> Any:
    if isinstance(value, dict):
        return {
            change(key) if keys_too else key: _map_texts(change, item, keys_too=keys_too) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_map_texts(change, item, keys_too=keys_too) for item in value]
    return change(value) if isinstance(value, str) else value


class _Blanker(ModelWalker):
    """Hides what each mark says, without pseudonyms: words and messages become `redacted`, and users' names stay."""

    def scrambled(self, text: str) -> str:
        return REDACTED

    def marked(self, mark: Sensitive, value: Any, model: Any, parent: JsonObject) -> Any:
        match mark:
            case Sensitive.WORDS | Sensitive.USER_AND_WORDS:
                return _map_texts(self.scrambled, value, keys_too=True)
            case Sensitive.COMMAND:
                return [self.scrambled(value[0])]
            case Sensitive.VARIABLES:
                return {name: text for name, text in value.items() if name.startswith("REFAB_GANG_")}
            case Sensitive.TEXT | Sensitive.MESSAGE:
                return _map_texts(lambda text: REDACTED, value, keys_too=False)
            case Sensitive.OMITTED:
                return [] if isinstance(value, list) else None
            case Sensitive.NESTED if model is RescueJobs and isinstance(value, list):
                return [[state, self._nested(JobRecord, body)] for state, body in value]
            case Sensitive.NESTED:
                return self._nested(_NESTED_MODELS.get(model) or _message_model(parent["type"]), value)
        return value

    def _nested(self, model: Any, value: JsonObject | str) -> Any:
        if not isinstance(value, str):
            return self.walk(model, value)
        try:
            return json.dumps(self.walk_object(model, json.loads(value)), separators=(",", ":"))
        except (ValueError, LookupError, TypeError, AttributeError):
            return "{}"  # An event that was set aside may be cut short, or may not fit its model.


class _Survey(_Blanker):
    """The first pass over an export, which collects what its pseudonyms depend on."""

    def __init__(self) -> None:
        self.user_names: set[str] = set()
        self.own_image_names: set[str] = set()
        """The names of users' own images, which may contain the user's name."""
        self.shapes: dict[str, Shape] = {}
        self.shape_ids_by_wait: defaultdict[str, set[str]] = defaultdict(set)
        """The shapes that began to wait at each moment."""

    def add(self, event: CloudEvent) -> None:
        if event["type"] != StateRecorded.type:
            self.walk(_message_model(event["type"]), event["data"])
            return
        for kind, records in event["data"]["records"].items():
            for key, record in records.items():
                self.unmarked(key)
                self.walk(_record_type(event, kind), record)

    def unmarked(self, text: str) -> str:
        if match := re.fullmatch(r"(?:\S+ )?@(\S+)", text):  # The scheduler keys some records by `@USER`.
            self.user_names.add(match[1])
        return text

    def marked(self, mark: Sensitive, value: Any, model: Any, parent: JsonObject) -> Any:
        if mark is Sensitive.USER and not _WORKFLOW_AS_USER.fullmatch(str(value)):
            self.user_names.update(value if isinstance(value, list) else [str(value)])
        elif mark is Sensitive.USER_AND_WORDS:
            self.user_names.add(value.partition("/")[0])
        return super().marked(mark, value, model, parent)

    def walk_object(self, model: Any, parent: JsonObject) -> JsonObject:
        if model is Image and parent.get("owner"):
            self.own_image_names.add(parent["name"])
        if isinstance(parent.get("shape"), str) and (since := parent.get("oldest") or parent.get("since")):
            self.shape_ids_by_wait[str(since)].add(parent["shape"])
        with suppress(ValueError):
            if shape := _shape_described_by(model, parent):
                self.shapes[shape.id] = shape
        return super().walk_object(model, parent)


def _shape_described_by(model: Any, parent: JsonObject) -> Shape | None:
    if model is Shape:
        return Shape.model_validate(parent)
    if {"spec", "owner", "namespace"} <= parent.keys():
        fields = parent["spec"] | (parent.get("changes") or {})  # An update of a workflow changes its nodes' jobs.
        return Shape.of(JobSpec.model_validate(fields, extra="ignore"), parent["owner"], parent["namespace"])
    return None


class _Redactor(_Blanker):
    """The second pass, which hides marked fields, and replaces users' names and shape ids wherever else they appear."""

    def __init__(self, survey: _Survey) -> None:
        self._pseudonyms = pseudonyms = Pseudonyms(survey.user_names)
        self._own_image_names = survey.own_image_names
        self._keeps_messages = False

        shapes = self._renamed(survey.shapes)
        planned = {id for id, shape in shapes.items() if shape.functions or shape.wants_whole_region}
        ties = {tuple(sorted(ids & planned)) for ids in survey.shape_ids_by_wait.values()}
        suffix = suffix_that_keeps_order([[shapes[id] for id in tie] for tie in ties if len(tie) > 1])
        pseudonyms.users = {name: pseudonym + suffix for name, pseudonym in pseudonyms.users.items()}
        pseudonyms.shape_ids = {id: shape.id for id, shape in self._renamed(survey.shapes).items()}

    def _renamed(self, shapes: dict[str, Shape]) -> dict[str, Shape]:
        return {id: Shape.model_validate(self.walk(Shape, old.model_dump(mode="json"))) for id, old in shapes.items()}

    def event_data(self, event: CloudEvent) -> Any:
        data = event["data"]
        pseudonyms = self._pseudonyms
        if event["type"] == CoreRestored.type:  # A policy may name users anywhere in its plugins' options.
            return data | {"configuration": _map_texts(pseudonyms.in_sentence, data["configuration"], keys_too=True)}
        if event["type"] != StateRecorded.type:
            return self._whole(_message_model(event["type"]), data)
        redacted: dict[str, dict[str, str]] = {kind: {} for kind in data["records"]}
        for kind, records in data["records"].items():
            for key, record in records.items():
                body = self._whole(_record_type(event, kind), record)
                redacted[kind][pseudonyms.in_record_key(key)] = json.dumps(body)
        return {"records": redacted}

    def _whole(self, model: Any, value: Any) -> Any:
        """Redacts one event or one record."""
        # Messages about a shape or a region quote no job, and a core emits an event whenever such a message changes.
        self._keeps_messages = isinstance(value, dict) and ("shape" in value or "region" in value)
        return self.walk(model, value)

    def scrambled(self, text: str) -> str:
        return self._pseudonyms.scrambled(text)

    def unmarked(self, text: str) -> str:
        if text.startswith(("{", "[")):  # A plugin keeps its state as JSON text, which has no model.
            with suppress(ValueError):
                return json.dumps(_map_texts(self._in_plugin_state, json.loads(text), keys_too=True))
        if " " in text or text in self._own_image_names:
            return self._pseudonyms.in_sentence(text)
        return self._pseudonyms.in_id(text)

    def marked(self, mark: Sensitive, value: Any, model: Any, parent: JsonObject) -> Any:
        if mark is Sensitive.USER and _WORKFLOW_AS_USER.fullmatch(str(value)):
            return value
        if mark is Sensitive.USER and isinstance(value, list):
            return [self._pseudonyms.users[name] for name in value]
        if mark is Sensitive.USER:
            return self._pseudonyms.users[str(value)]
        if mark in (Sensitive.USER_AND_ID, Sensitive.USER_AND_WORDS):
            return self._pseudonyms.in_owned_id(value, scramble_rest=mark is Sensitive.USER_AND_WORDS)
        if mark is Sensitive.MESSAGE and self._is_harmless(parent.get("code")):
            return self.unmarked(value)
        return super().marked(mark, value, model, parent)

    def _in_plugin_state(self, text: str) -> str:
        return self._pseudonyms.in_id(self._pseudonyms.in_sentence(text))

    def _is_harmless(self, reason_code: str | None) -> bool:
        # A failed build's message quotes the sources.
        return reason_code != BUILD_FAILED and (self._keeps_messages or reason_code in _HARDWARE_REASONS)
