"""Builds the events that a service publishes about its own steps, from which a replay can run each step again.

A *source* is a service or a worker that numbers its events without a gap. A *packet* is one message
for the bus, with one or more events.
"""

import hashlib
from collections.abc import Iterator, Mapping
from functools import partial

from pydantic_core import to_json

from refab_common.bus.wire import PACKED_BYTES, Numbering, source_of, source_of_steps
from refab_common.contracts.base import Event
from refab_common.contracts.events import CoreRestored, LocalInput, StateRecorded, StepRecorded
from refab_common.core import Core, Input, Restored, Snapshot, Step
from refab_common.storage.outbox import Packet
from refab_common.subjects import STEPS

HELD_BYTES = 64 * 1024
"""How much of the records of steps that changed nothing may wait for a commit."""

RecordedInput = str | LocalInput
"""How a step's record names an input: an event by its id, and anything else in full."""


class Recorder:
    """The recorder of one core's steps. It numbers and packs their events, and adds a `StepRecorded` for each step.

    The step records have their own source and numbers, so that the other events have no gaps without them.

    Even a step that emits and stores nothing is recorded, because it may have changed what the core derives in memory.
    Such a record is held back until there is a commit anyway. If the process dies first, nothing is missing from a
    replay, since the derived state is lost too.
    """

    def __init__(self, core: Core, numbering: Numbering, last_step: int = 0, causes: Mapping[str, int] = {}) -> None:
        """`last_step` and `causes` are where an earlier recorder of the same source stopped."""
        self.core = core
        self.numbering = numbering
        self.steps = Numbering(source_of_steps(numbering.source), last_step, prefix=STEPS)
        self._record = partial(StepRecorded, settings=hashlib.sha256(to_json(core.configuration)).hexdigest()[:12])
        self._held: list[tuple[Event, str]] = []
        self._held_bytes = 0
        self.causes = dict(causes)
        """The highest event number of each source among the inputs, since the runtime last cleared it."""

    def name(self, given: Input, place: int | str) -> RecordedInput:
        """Returns the input as its step's record will hold it. An input that is not an event gets its id here.

        `place` tells such inputs of one commit apart. It is usually the input's index among them.
        """
        if isinstance(given.body, Event):
            source, number = source_of(given.id)
            self.causes[source] = max(number, self.causes.get(source, 0))
            return given.id
        given.id = f"{self.numbering.source}/{self.numbering.last + self.steps.last + 1}.{place}"
        return LocalInput(id=given.id, type=given.body.type, data=given.body.model_dump(mode="json"))

    def stepped(self, now: float, inputs: list[RecordedInput], step: Step) -> list[Packet]:
        """Returns the messages that hold a step's events and its record."""
        source, last = self.numbering.source, self.numbering.last
        if not (step.events or step.records or step.rows or step.effects):
            record = self._record(inputs=tuple(inputs), outputs=None, at=now, last_event=last)
            if (size := self._held_bytes + len(record.model_dump_json())) <= HELD_BYTES:
                self._held.append((record, ""))
                self._held_bytes = size
                return []
        outputs = (f"{source}/{last + 1}", f"{source}/{last + len(step.events)}") if step.events else None
        record = self._record(inputs=tuple(inputs), outputs=outputs, last_event=last + len(step.events))
        return self._pack(now, step.events, record)

    def raised(self, now: float, inputs: list[RecordedInput], error: Exception) -> list[Packet]:
        """Returns the record of a step that raised an error."""
        record = self._record(
            inputs=tuple(inputs), outputs=None, raised=repr(error)[:1000], last_event=self.numbering.last
        )
        try:
            return self._pack(now, [], record)
        except ValueError:  # The inputs are too large for a message, which is also why the step failed.
            return []

    def restore(
        self, now: float, state: Snapshot, *, publish: bool = False, away: float | None = None
    ) -> tuple[Step, list[Packet]]:
        """Rebuilds the core from `state`. Returns the step that handles `Restored`, and the messages to publish.

        With `publish`, the messages include the state, so that a replay can start here. `away` is given at the start of
        a term, and says for how many seconds the service had no leader.
        """
        parts = [StateRecorded(records=part) for part in _split_state(state)] if publish else []
        announcement = CoreRestored(
            core=self.core.name,
            configuration=self.core.configuration,
            away=away,
            parts=len(parts) or None,
            last_step=self.steps.last + len(self._held),
        )
        packets = self._pack(now, [(event, "") for event in (announcement, *parts)])
        self.core.restore(state)
        restored = Input(Restored())
        recorded = self.name(restored, "restored")
        step = self.core.step(now, [restored])
        return step, packets + self.stepped(now, [recorded], step) + self._pack(now, [])

    def _pack(self, now: float, events: list[tuple[Event, str]], *records: Event) -> list[Packet]:
        """If anything is too large for a message, this raises and uses no number."""
        last_step = self.steps.last
        packed_records = self.steps.pack(now, [*self._held, *((record, "") for record in records)])
        try:
            packets = self.numbering.pack(now, events) + packed_records
        except Exception:
            self.steps.last = last_step
            raise
        self._held = []
        self._held_bytes = 0
        return packets


def _split_state(state: Snapshot) -> Iterator[Snapshot]:
    """Splits the state into parts that fit in a message. There is at least one, and a long record spans several."""
    part: Snapshot = {}
    size = 0
    longest = PACKED_BYTES // 4
    for kind, records in state.items():
        for key, body in records.items():
            for start in range(0, len(body), longest):
                piece = body[start : start + longest]
                if part and (start or size + len(piece) > longest):
                    yield part
                    part = {}
                    size = 0
                part.setdefault(kind, {})[key] = piece
                size += len(key) + len(piece)
    yield part
