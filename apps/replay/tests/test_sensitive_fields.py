"""Every text in an export is either marked as sensitive on its model, or listed in public_fields.txt."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import pytest

from refab_common.contracts.base import Command, Event, Message, Model, Notice
from refab_common.contracts.sensitive import Sensitive
from refab_common.contracts.workflows import Work
from refab_replay.cores import CORES
from refab_replay.files import read_lines
from refab_replay.model_walker import fields_of, is_model
from refab_replay.redaction import record_types, redact

PUBLIC_FIELDS = Path(__file__).with_name("public_fields.txt")
COMPATIBILITY = Path(__file__).parents[3] / "tests/compatibility"


def unmarked_texts(annotation, name, seen):
    """Yields `Model.field` for each text field without a mark. `name` is what to call the annotation itself."""
    if is_model(annotation):
        if annotation not in seen:
            seen.add(annotation)
            for stored_name, field in fields_of(annotation).items():
                if not field.mark:
                    yield from unmarked_texts(field.annotation, f"{annotation.__name__}.{stored_name}", seen)
    elif annotation in (str, bytes, object, Any, dict, list, tuple):
        yield name
    elif get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from unmarked_texts(argument, name, seen)


def all_unmarked_texts():
    messages = [model for model in Message.registry.values() if model.__module__.startswith("refab_")]
    recorded = [model for model in messages if issubclass(model, Event | Notice | Command)]
    roots = [(model, "") for model in (*recorded, Work)]
    roots += [(record, f"{core}.{kind}") for core in CORES for kind, record in record_types(core).items()]
    seen = set()
    return {name for annotation, root in roots for name in unmarked_texts(annotation, root, seen)}


def test_every_text_field_is_marked_or_listed_as_public():
    rows = [line.split() for line in PUBLIC_FIELDS.read_text().splitlines() if not line.startswith("#")]
    listed = {f"{model}.{field}" for model, *fields in rows for field in fields}

    found = all_unmarked_texts()

    assert not found - listed, f"mark {found - listed} with `Sensitive`, or list them in {PUBLIC_FIELDS.name}"
    assert not listed - found, f"remove these fields from {PUBLIC_FIELDS.name}"


def test_a_new_text_field_is_noticed_at_any_depth():
    class Inner(Model):
        notes: dict[int, tuple[str | None, ...]]
        owner: Annotated[str, Sensitive.USER]
        state: Literal["on", "off"]

    class Outer(Model):
        inner: list[Inner] | None

    assert set(unmarked_texts(Outer, "", set())) == {"Inner.notes"}


@pytest.mark.parametrize(
    ("event_type", "data"),
    [
        ("node-removed", {"node": "n1", "added_later": {"secret": ["a secret"]}}),
        ("added-later", {"note": "a secret"}),
        (
            "state-recorded",
            {"records": {"added-later": {"1": '{"note": "secret"}', "2": '"secret"', "3": '["secret"]'}}},
        ),
        ("state-recorded", {"records": {"set-aside": {"1": json.dumps({"type": "job-exited", "data": "secret"})}}}),
        ("state-recorded", {"records": {"set-aside": {"1": json.dumps({"type": "job-exited", "data": '"secret"'})}}}),
    ],
)
def test_what_this_release_cannot_classify_is_hidden(event_type, data):
    event = {"id": "scheduler/1/1", "source": "scheduler/1", "type": event_type, "data": data}

    assert "secret" not in json.dumps(list(redact([event])))


def test_a_plugins_state_loses_users_names_and_keeps_its_numbers():
    states = {"mine @7": json.dumps('{"last": "7", "jobs": 7}')}
    event = {"source": "scheduler/1", "type": "state-recorded", "data": {"records": {"plugin-states": states}}}

    (redacted,) = redact([event])

    assert redacted["data"]["records"]["plugin-states"] == {"mine @user-1": json.dumps('{"last": "user-1", "jobs": 7}')}


@pytest.mark.parametrize("fixture", ["format-1", "busy-1"])
def test_an_export_of_the_first_release_is_redacted(fixture):
    events = [line.event for line in read_lines(COMPATIBILITY / fixture / "events.jsonl.gz")]
    jobs = [event["data"] for event in events if event["type"] == "job-submitted"]
    owners = {job["owner"] for job in jobs}
    paths = {job["spec"]["folder"] for job in jobs} | {
        one["source"] for job in jobs for one in job["spec"].get("inputs", ())
    }

    text = json.dumps(list(redact(events)))

    assert jobs
    assert [secret for secret in owners | paths - {"/"} if re.search(rf'"{re.escape(secret)}\\*"', text)] == []
