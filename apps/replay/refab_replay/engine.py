"""Runs recorded steps through today's cores. Their effects are dropped, so nothing outside is touched."""

import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from refab_common.bus.wire import Numbering, name_of, read_event
from refab_common.contracts.base import Event, Message
from refab_common.contracts.catalogue import is_sample
from refab_common.contracts.events import CoreRestored, JobExited, JobStarted, StateRecorded, StepRecorded
from refab_common.contracts.policy import Policy
from refab_common.core import Core, Input, Snapshot, Step
from refab_common.errors import BadInput
from refab_common.text_files.source import error_at
from refab_common.validation import describe_errors
from refab_replay.cores import CORES, make_core
from refab_replay.differences import Difference, brief, decoded, differing
from refab_replay.files import Line, read_lines
from refab_replay.redaction import without_text

Stop = Callable[[Line], bool]
"""Whether a line lies past the end of the replay."""

Runner = Callable[[Core, float, Sequence[Input]], Step]

_SHOWN = 8
_RECORDS = {StepRecorded.type, CoreRestored.type, StateRecorded.type}
_PER_JOB = {JobStarted.type, JobExited.type}


@dataclass
class Replica:
    """One incarnation of a service."""

    core: Core
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    unclaimed: list[Line] = field(default_factory=list)
    """Its events whose step record is still to come."""
    before_raising: Snapshot | None = None


class RecordedStep(NamedTuple):
    record: Line
    service: str
    replica: Replica
    at: float
    inputs: list[Input]
    outputs: list[Line]

    def concerns(self, event: str) -> bool:
        lines = (self.record, *self.outputs)
        return any(taken.id == event for taken in self.inputs) or any(line.id == event for line in lines)


class Replay:
    def __init__(self, path: Path, policy: Policy | None = None) -> None:
        self.path, self._policy = path, policy
        self.replicas: dict[str, Replica] = {}
        """By the name of their service, as are the next two."""
        self.skipped: Counter[str] = Counter()
        """Steps that could not be run, for want of a snapshot or an input."""
        self._latest: dict[str, tuple[str, int]] = {}
        """The source that last restored its core, and its last number."""
        self.difference: Difference | None = None
        """The first."""
        self.events = self.steps_run = 0
        self.last: Line | None = None
        self.samples: list[bytes] = []
        self._texts: dict[str, tuple[str, bytes]] = {}
        self._verified: dict[str, Message] = {}
        """Reports that a worker's core has made again byte for byte, which spares the scheduler's their parsing."""
        self._snapshots: dict[str, list[Line]] = {}
        self._rows: defaultdict[str, dict[str, list[dict[str, Any]]]] = defaultdict(dict)

    def steps(self, stop: Stop | None = None) -> Iterator[RecordedStep]:
        """Each must be run before the next is asked for. A step whose events begin before the stop is completed."""
        owing: set[str] | None = None
        for line in self._lines(stop):
            if owing is None and stop and stop(line):
                owing = {name for name, replica in self.replicas.items() if replica.unclaimed}
            service = name_of(line.source)
            if owing is None:
                self.events, self.last = self.events + 1, line
            if owing is None or service in owing:
                try:
                    step = self._read(service, line)
                except (ValidationError, LookupError, TypeError) as error:
                    cause = describe_errors(error) if isinstance(error, ValidationError) else repr(error)
                    raise self._unreadable(line, cause) from None
                if step:
                    yield step
                    if owing and step.outputs:
                        owing.remove(service)
            if owing is not None and not owing:
                return

    def _lines(self, stop: Stop | None) -> Iterator[Line]:
        """Damage that lies past the stop does no harm."""
        line = None
        try:
            for line in read_lines(self.path):
                yield line
        except BadInput:
            if not (stop and line and stop(Line(line.number + 1, line.text, line.id, line.type, line.event))):
                raise

    def _unreadable(self, line: Line, cause: str) -> BadInput:
        advice = "use the release that wrote the export"
        return error_at(self.path, line.number, f"this {line.type} cannot be replayed ({cause}); {advice}")

    def _read(self, service: str, line: Line) -> RecordedStep | None:
        kind, source = line.type, line.source
        is_record = kind in _RECORDS
        if not is_record:
            self._texts[line.id] = kind, line.text
        if is_sample(kind):  # Samples are numbered apart, and no step made them.
            self.samples.append(line.text)
            return None
        latest = self._latest.get(service)
        if latest and latest[0] != source and kind != CoreRestored.type:  # The last words of a replaced worker.
            self.skipped.update([service] * (kind == StepRecorded.type))
            return None
        if latest != (source, line.serial - 1):
            self._lose(service)
        self._latest[service] = source, line.serial
        if not is_record:
            if replica := self.replicas.get(service):
                replica.unclaimed.append(line)
            return None
        if kind == StepRecorded.type:
            return self._recorded_step(service, line)
        if kind == CoreRestored.type:
            self._snapshots[service] = []
        if (lines := self._snapshots.get(service)) is not None:
            lines.append(line)
            if len(lines) > (lines[0].event["data"]["parts"] or 0):
                self._restore(service, *self._snapshots.pop(service))
        return None

    def _lose(self, service: str) -> None:
        """It is taken up again at its next snapshot."""
        self.replicas.pop(service, None)
        self._snapshots.pop(service, None)

    def _restore(self, service: str, line: Line, *parts: Line) -> None:
        mark, replica = CoreRestored.model_validate(line.event["data"]), self.replicas.get(service)
        if mark.core not in CORES or not (replica or parts):
            return
        known = None
        if replica:
            known = replica.core.snapshot() if replica.before_raising is None else replica.before_raising
        if replica and mark.away is None:
            core = replica.core
        else:
            try:
                core = make_core(mark.core, mark.configuration, self._policy)
            except BadInput as error:
                raise error_at(self.path, line.number, f"{error}; or give another --policy") from None
        core.restore(joined(parts) if parts else known or {})
        self.replicas[service] = Replica(core, self._rows[line.source])
        # A redacted snapshot has lost the texts that the core makes.
        if parts and known is not None and "redacted" not in line.event and (found := core.snapshot()) != known:
            changes = differing(decoded(found), decoded(known))
            self._differs(service, line, [], "a snapshot", "other records", changes)

    def _recorded_step(self, service: str, line: Line) -> RecordedStep | None:
        data, replica = line.event["data"], self.replicas.get(service)
        if not replica or not self._texts.keys() >= {name for name in data["inputs"] if type(name) is str}:
            self._lose(service)
            self.skipped[service] += 1
            return None
        inputs = [
            Input(self._event(named), named)
            if isinstance(named, str)
            else Input(Message.registry[named["type"]].model_validate(named["data"], extra="ignore"), named["id"])
            for named in data["inputs"]
        ]
        outputs: list[Line] = []
        if data["outputs"]:
            outputs, replica.unclaimed = replica.unclaimed, []
        at = datetime.fromisoformat(data["at"] or line.event["time"]).timestamp()
        return RecordedStep(line, service, replica, at, inputs, outputs)

    def _event(self, id: str) -> Message:
        return self._verified.pop(id) if id in self._verified else read_event(*self._texts[id])

    def run(self, recorded: RecordedStep, runner: Runner | None = None) -> Step | None:
        """Returns nothing for a step that is void."""
        replica, raised = recorded.replica, recorded.record.event["data"]["raised"]
        core, where = replica.core, (recorded.service, recorded.record, recorded.inputs)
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
                self._differs(*where, "no error", f"raises {error!r} at {frame.filename}:{frame.lineno}")
                self._lose(recorded.service)
            return None
        if raised:
            self._differs(*where, f"raised {raised}", "no error")
            return None
        for table, rows in step.rows.items():
            replica.rows.setdefault(table, []).extend(rows)
        if not self.difference:
            self._compare(recorded, step.events)
        return step

    def _compare(self, recorded: RecordedStep, events: list[tuple[Event, str]]) -> None:
        for line, made in zip_longest(recorded.outputs, events):
            if line and made and line.type == made[0].type and line.has_data(_to_json(made[0])):
                if line.type in _PER_JOB:
                    self._verified[line.id] = made[0]
                continue
            old, new = line and line.event["data"], made and made[0].model_dump(mode="json")
            changes: Iterator[str] = iter(())
            if line and made and line.type == made[0].type:
                if old == new or (old := _as_today(line)) == new:
                    continue
                if "redacted" in line.event and (old := without_text(old)) == (new := without_text(new)):
                    continue
                changes = differing(old, new)
            before = f"{line.type} {brief(old)}" if line else "no further event"
            after = f"{made[0].type} {brief(new)}" if made else "no further event"
            self._differs(recorded.service, line or recorded.record, recorded.inputs, before, after, changes)
            return

    def _differs(
        self, service: str, line: Line, inputs: list[Input], old: str, new: str, changes: Iterator[str] | None = None
    ) -> None:
        names = [f"{taken.body.type} {taken.id}" for taken in inputs[:_SHOWN]]
        self.difference = self.difference or Difference(
            line=line.number,
            event=line.id,
            service=service,
            time=line.event["time"],
            inputs=(*names, f"and {len(inputs) - _SHOWN} more") if inputs[_SHOWN:] else tuple(names),
            recorded=old,
            replayed=new,
            changes=tuple(islice(changes or (), _SHOWN)),
        )


def joined(parts: Sequence[Line]) -> Snapshot:
    state: Snapshot = {}
    for part in parts:
        for kind, pieces in part.event["data"]["records"].items():
            records = state.setdefault(kind, {})
            for key, piece in pieces.items():
                records[key] = records.get(key, "") + piece
    return state


def _to_json(event: Event) -> bytes:
    return event.__pydantic_serializer__.to_json(event)


def _as_today(line: Line) -> Any:
    """A field that was added since has its default."""
    try:
        return read_event(line.type, line.text).model_dump(mode="json")
    except ValidationError:
        return line.event["data"]
