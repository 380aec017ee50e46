"""Runs recorded steps through today's cores. Their effects are dropped, so nothing outside is touched.

A *source* is one run of a service, such as `scheduler/3`, which numbers its events without gaps. A *snapshot* is a copy
of all of a core's records: a `core-restored` event, followed by its *parts*, which are `state-recorded` events.
"""

import traceback
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from refab_common.bus.wire import Numbering, name_of, read_event, source_of, source_of_events
from refab_common.contracts.base import Event, Message
from refab_common.contracts.catalogue import is_sample
from refab_common.contracts.events import CoreRestored, JobExited, JobStarted, StateRecorded, StepRecorded
from refab_common.contracts.policy import Policy
from refab_common.core import Core, Input, Snapshot, Step
from refab_common.errors import BadInput
from refab_common.text_files.source import error_at
from refab_common.validation import describe_errors
from refab_replay.cores import CORES, make_core
from refab_replay.differences import Difference, brief, decoded, differing, with_new_fields_of
from refab_replay.files import ExportLine, read_lines
from refab_replay.redaction import without_text

Stop = Callable[[ExportLine], bool]
"""Says whether a line lies past the point at which the replay should stop."""

Runner = Callable[[Core, float, Sequence[Input]], Step]
"""Runs one step of a core in place of `Core.step`, for example to stop in the debugger."""

_MOST_SHOWN = 8
"""A difference lists at most this many inputs and changed fields."""
_RECORDING_TYPES = {StepRecorded.type, CoreRestored.type, StateRecorded.type}
"""The types of event that the runtime writes for replay. No core emits them."""
_PER_JOB = {JobStarted.type, JobExited.type}
"""The workers' most frequent events, which are worth keeping in `Replay._verified`."""


@dataclass
class Replica:
    """A service's core as the replay has rebuilt it. Each `core-restored` event starts a new replica."""

    core: Core
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """The rows that the core has added to each archive table."""
    events_without_step: list[ExportLine] = field(default_factory=list)
    """The service's events whose `step-recorded` event is still to come."""
    before_raising: Snapshot | None = None
    """The records before a step that raised. The live service went back to them afterwards."""


class RecordedStep(NamedTuple):
    """One step of a service as the export has it: its inputs, its time, and the events that it emitted."""

    record: ExportLine
    service: str
    replica: Replica
    at: float
    inputs: list[Input]
    outputs: list[ExportLine]

    def concerns(self, event: str) -> bool:
        """Says whether the step took or emitted the event with this id."""
        lines = (self.record, *self.outputs)
        return any(taken.id == event for taken in self.inputs) or any(line.id == event for line in lines)


class Replay:
    """One pass through an export, which runs each recorded step and compares the result with the recording.

    It owns a replica of every service. The caller takes each step from `steps` and passes it to `run`. A service is
    replayed from its first snapshot on. If some of its events are missing, its replica is dropped until the next
    snapshot.
    """

    def __init__(self, path: Path, policy: Policy | None = None) -> None:
        self.path = path
        self._policy = policy
        self.replicas: dict[str, Replica] = {}
        """The replica of each service that can be replayed at this point, by the service's name."""
        self.skipped: Counter[str] = Counter()
        """For each service, how many steps could not be run because a snapshot or an input is missing."""
        self._latest: dict[str, tuple[str, int]] = {}
        """For each service, the source that last restored its core, and the number of that source's last event."""
        self._last_steps: dict[str, int] = {}
        """For each source of events, the number of the last step record that its replica has come to."""
        self.difference: Difference | None = None
        """The first decision that differed from the recording."""
        self.events = 0
        self.steps_run = 0
        self.last: ExportLine | None = None
        self.samples: list[bytes] = []
        self._texts: dict[str, tuple[str, bytes]] = {}
        """The type and the text of each event by its id, so that later steps can take it as an input."""
        self._verified: dict[str, Message] = {}
        """Workers' events that the replay reproduced exactly. The scheduler's steps reuse them to save parsing."""
        self._snapshots: dict[str, list[ExportLine]] = {}
        """For each service, the lines so far of a snapshot that is being read."""
        self._rows: defaultdict[str, dict[str, list[dict[str, Any]]]] = defaultdict(dict)

    def steps(self, stop: Stop | None = None) -> Iterator[RecordedStep]:
        """Yields the recorded steps in order. Each must be run before the next is asked for.

        A step's record follows its events. So if the stop falls between the two, reading goes on until the record.
        """
        # This is None before the stop. After it, these are the services whose last step's record is still to come.
        awaiting_record: set[str] | None = None
        for line in self._lines(stop):
            if awaiting_record is None and stop and stop(line):
                awaiting_record = {name for name, replica in self.replicas.items() if replica.events_without_step}
            service = name_of(line.source)
            if awaiting_record is None:
                self.events += 1
                self.last = line
            if awaiting_record is None or service in awaiting_record:
                try:
                    step = self._read(service, line)
                except (ValidationError, LookupError, TypeError) as error:
                    cause = describe_errors(error) if isinstance(error, ValidationError) else repr(error)
                    problem = f"this {line.type} cannot be replayed ({cause}); use the release that wrote the export"
                    raise error_at(self.path, line.number, problem) from None
                if step:
                    yield step
                    if awaiting_record and step.outputs:
                        awaiting_record.remove(service)
            if awaiting_record is not None and not awaiting_record:
                return

    def _lines(self, stop: Stop | None) -> Iterator[ExportLine]:
        """Yields the export's lines. Damage to the file is no error if it lies past the stop."""
        line = None
        try:
            for line in read_lines(self.path):
                yield line
        except BadInput:
            if not (stop and line and stop(ExportLine(line.number + 1, line.text, line.id, line.type, line.event))):
                raise

    def _read(self, service: str, line: ExportLine) -> RecordedStep | None:
        """Takes in one line, and returns a step if the line is the record of one that can be run."""
        kind = line.type
        is_record = kind in _RECORDING_TYPES
        if not is_record:
            self._texts[line.id] = kind, line.text
        if is_sample(kind):  # Usage samples have numbers of their own, and no step emits them.
            self.samples.append(line.text)
            return None
        latest = self._latest.get(service)
        source = source_of_events(line.source)
        if latest and latest[0] != source and kind != CoreRestored.type:
            # A newer process has replaced this source, which is still sending its last events.
            if kind == StepRecorded.type:
                self.skipped[service] += 1
            return None
        if source != line.source:
            return self._separately_numbered_step(service, source, line)
        if latest != (line.source, line.serial - 1):
            self._drop_replica(service)
        self._latest[service] = line.source, line.serial
        if not is_record:
            if replica := self.replicas.get(service):
                replica.events_without_step.append(line)
            return None
        if kind == StepRecorded.type:  # The first release numbered step records among the other events.
            return self._recorded_step(service, line)
        if kind == CoreRestored.type:
            if (last_step := line.event["data"].get("last_step")) is not None:
                self._advance_steps(service, source, previous=last_step, last=last_step)
            self._snapshots[service] = []
        if (lines := self._snapshots.get(service)) is not None:
            lines.append(line)
            if len(lines) > (lines[0].event["data"]["parts"] or 0):
                self._restore(service, *self._snapshots.pop(service))
        return None

    def _separately_numbered_step(self, service: str, source: str, line: ExportLine) -> RecordedStep | None:
        if line.serial <= self._last_steps.get(source, 0):  # It came too late, and a snapshot has taken its place.
            self.skipped[service] += 1
            return None
        self._advance_steps(service, source, previous=line.serial - 1, last=line.serial)
        if line.event["data"]["last_event"] > self._latest.get(service, (source, 0))[1]:
            self._drop_replica(service)
        return self._recorded_step(service, line)

    def _advance_steps(self, service: str, source: str, previous: int, last: int) -> None:
        """Drops the service's replica unless it has run every step up to the one numbered `previous`."""
        if self._last_steps.get(source, 0) != previous:
            self._drop_replica(service)
        self._last_steps[source] = last

    def _drop_replica(self, service: str) -> None:
        """Stops replaying a service until its next snapshot."""
        self.replicas.pop(service, None)
        self._snapshots.pop(service, None)

    def _restore(self, service: str, line: ExportLine, *parts: ExportLine) -> None:
        """Rebuilds a service's core as the live service did, and compares a recorded snapshot with the replica."""
        restored = CoreRestored.model_validate(line.event["data"])
        replica = self.replicas.get(service)
        if restored.core not in CORES or not (replica or parts):
            return
        known = None
        if replica:
            known = replica.core.snapshot() if replica.before_raising is None else replica.before_raising
        # `away` is how long the service was down. Without it, the same process has gone on with the same core.
        if replica and restored.away is None:
            core = replica.core
        else:
            try:
                core = make_core(restored.core, restored.configuration, self._policy)
            except BadInput as error:
                raise error_at(self.path, line.number, f"{error}; or give another --policy") from None
        core.restore(joined(parts) if parts else known or {})
        self.replicas[service] = Replica(core, self._rows[line.source])
        # A redacted snapshot cannot be compared, because it lacks the messages that the core writes.
        if parts and known is not None and "redacted" not in line.event and (found := core.snapshot()) != known:
            replayed = decoded(known)
            comparable = with_new_fields_of(replayed, decoded(found), decoded(joined(parts)))
            if changes := list(differing(comparable, replayed)):
                self._note_difference(line, [], "a snapshot", "other records", changes)

    def _recorded_step(self, service: str, line: ExportLine) -> RecordedStep | None:
        data = line.event["data"]
        replica = self.replicas.get(service)
        if not replica or not self._texts.keys() >= {name for name in data["inputs"] if type(name) is str}:
            self._drop_replica(service)
            self.skipped[service] += 1
            return None
        inputs = [self._input(named) for named in data["inputs"]]
        outputs: list[ExportLine] = []
        if data["outputs"]:
            # Events of later steps may be here already, if the service crashed before it published this record.
            count = bisect_right(
                replica.events_without_step, source_of(data["outputs"][1])[1], key=attrgetter("serial")
            )
            outputs = replica.events_without_step[:count]
            del replica.events_without_step[:count]
        at = datetime.fromisoformat(data["at"] or line.event["time"]).timestamp()
        return RecordedStep(line, service, replica, at, inputs, outputs)

    def _input(self, named: str | dict[str, Any]) -> Input:
        """Returns a step's input. The record gives either the id of an event in the export, or the whole message."""
        if not isinstance(named, str):
            return Input(Message.registry[named["type"]].model_validate(named["data"], extra="ignore"), named["id"])
        return Input(self._verified.pop(named) if named in self._verified else read_event(*self._texts[named]), named)

    def run(self, recorded: RecordedStep, runner: Runner | None = None) -> Step | None:
        """Runs one step and notes any difference. Returns None if the step raised, now or when it was recorded."""
        replica = recorded.replica
        raised = recorded.record.event["data"]["raised"]
        core = replica.core
        where = (recorded.record, recorded.inputs)
        self.steps_run += 1
        if raised:
            replica.before_raising = core.snapshot()
        try:
            step = runner(core, recorded.at, recorded.inputs) if runner else core.step(recorded.at, recorded.inputs)
            if raised:  # A live step also fails if what it made cannot be stored or sent.
                core.changes(step)
                Numbering(recorded.record.source).pack(recorded.at, step.events)
        except Exception as error:
            if not raised:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                self._note_difference(*where, "no error", f"raises {error!r} at {frame.filename}:{frame.lineno}")
                self._drop_replica(recorded.service)
            return None
        if raised:
            self._note_difference(*where, f"raised {raised}", "no error")
            return None
        for table, rows in step.rows.items():
            replica.rows.setdefault(table, []).extend(rows)
        if not self.difference:
            self._compare(recorded, step.events)
        return step

    def _compare(self, recorded: RecordedStep, events: list[tuple[Event, str]]) -> None:
        """Notes the first event that differs from the recorded one. Comparing bytes first keeps the usual case fast."""
        for line, made in zip_longest(recorded.outputs, (event for event, _ in events)):
            if line and made and line.type == made.type and line.has_data(made.__pydantic_serializer__.to_json(made)):
                if line.type in _PER_JOB:
                    self._verified[line.id] = made
                continue
            old: Any = line.event["data"] if line else None
            new: Any = made.model_dump(mode="json") if made else None
            changes: Iterable[str] = ()
            if line and made and line.type == made.type:
                if old != new:
                    old = _as_today(line)
                if line.type == "build-requested" and "indexes" not in old:  # Earlier releases did not record it.
                    new.pop("indexes", None)
                if old != new and "redacted" in line.event:
                    old, new = without_text(line.type, old), without_text(line.type, new)
                if old == new:
                    continue
                changes = differing(old, new)
            before = f"{line.type} {brief(old)}" if line else "no further event"
            after = f"{made.type} {brief(new)}" if made else "no further event"
            self._note_difference(line or recorded.record, recorded.inputs, before, after, changes)
            return

    def _note_difference(
        self, line: ExportLine, inputs: list[Input], old: str, new: str, changes: Iterable[str] = ()
    ) -> None:
        names = [f"{taken.body.type} {taken.id}" for taken in inputs[:_MOST_SHOWN]]
        self.difference = self.difference or Difference(
            line=line.number,
            event=line.id,
            service=name_of(line.source),
            time=line.event["time"],
            inputs=(*names, f"and {len(inputs) - _MOST_SHOWN} more") if inputs[_MOST_SHOWN:] else tuple(names),
            recorded=old,
            replayed=new,
            changes=tuple(islice(changes, _MOST_SHOWN)),
        )


def joined(parts: Sequence[ExportLine]) -> Snapshot:
    """Joins the `state-recorded` events of one snapshot."""
    state: Snapshot = {}
    for part in parts:
        for kind, pieces in part.event["data"]["records"].items():
            records = state.setdefault(kind, {})
            for key, piece in pieces.items():
                records[key] = records.get(key, "") + piece
    return state


def _as_today(line: ExportLine) -> Any:
    """Returns an event's data with defaults for the fields that were added since it was recorded."""
    try:
        return read_event(line.type, line.text).model_dump(mode="json")
    except ValidationError:
        return line.event["data"]
