"""What a service publishes about itself, so that each of its steps can be run again."""

import hashlib
from collections.abc import Iterator

from pydantic_core import to_json

from refab_common.bus.wire import PACKED_BYTES, Numbering, source_of
from refab_common.contracts.base import Event
from refab_common.contracts.events import CoreRestored, LocalInput, StateRecorded, StepRecorded
from refab_common.core import Core, Input, Restored, Snapshot, Step
from refab_common.storage.outbox import Packet

HELD_BYTES = 64 * 1024

Named = str | LocalInput


class Recorder:
    """A step that shows nothing may still change what a core has derived, so every step is recorded.

    Such a record is held until there is a commit to share. If the process dies first, so does what was derived.
    """

    def __init__(self, core: Core, numbering: Numbering) -> None:
        self.core, self.numbering = core, numbering
        self._settings = hashlib.sha256(to_json(core.configuration)).hexdigest()[:12]
        self._held: list[tuple[Event, str]] = []
        self._held_bytes = 0
        self._causes: dict[str, int] = {}

    def name(self, taken: Input, place: int | str) -> Named:
        """An input that is no event gets its id here."""
        if isinstance(taken.body, Event):
            source, number = source_of(taken.id)
            self._causes[source] = max(number, self._causes.get(source, 0))
            return taken.id
        taken.id = f"{self.numbering.source}/{self.numbering.last + 1}.{place}"
        return LocalInput(id=taken.id, type=taken.body.type, data=taken.body.model_dump(mode="json"))

    def take_causes(self) -> dict[str, int]:
        """The highest number of each source among the inputs since the last call."""
        causes, self._causes = self._causes, {}
        return causes

    def stepped(self, now: float, inputs: list[Named], step: Step) -> list[Packet]:
        if not (step.events or step.records or step.rows or step.effects):
            quiet = StepRecorded(settings=self._settings, inputs=tuple(inputs), outputs=None, at=now)
            if (size := self._held_bytes + len(quiet.model_dump_json())) <= HELD_BYTES:
                self._held.append((quiet, ""))
                self._held_bytes = size
                return []
        source, last = self.numbering.source, self.numbering.last
        outputs = (f"{source}/{last + 1}", f"{source}/{last + len(step.events)}") if step.events else None
        return self._pack(
            now, step.events, StepRecorded(settings=self._settings, inputs=tuple(inputs), outputs=outputs)
        )

    def raised(self, now: float, inputs: list[Named], error: Exception) -> list[Packet]:
        text = repr(error)[:1000]
        try:
            return self._pack(
                now, [], StepRecorded(settings=self._settings, inputs=tuple(inputs), outputs=None, raised=text)
            )
        except ValueError:  # The size of the inputs is what it failed of.
            return []

    def restore(
        self, now: float, state: Snapshot, *, publish: bool = False, away: float | None = None
    ) -> tuple[Step, list[Packet]]:
        """Returns the step that follows every restore. `away` is for a core that is new."""
        parts = [StateRecorded(records=part) for part in _parts(state)] if publish else []
        mark = CoreRestored(
            core=self.core.name, configuration=self.core.configuration, away=away, parts=len(parts) or None
        )
        packets = self._pack(now, [], mark, *parts)
        self.core.restore(state)
        restored = Input(Restored())
        named = self.name(restored, "restored")
        step = self.core.step(now, [restored])
        return step, packets + self.stepped(now, [named], step) + self._pack(now, [])

    def _pack(self, now: float, events: list[tuple[Event, str]], *records: Event) -> list[Packet]:
        packets = self.numbering.pack(now, [*events, *self._held, *((record, "") for record in records)])
        self._held, self._held_bytes = [], 0
        return packets


def _parts(state: Snapshot) -> Iterator[Snapshot]:
    """There is always one. A long record goes on in the next."""
    part: Snapshot = {}
    size, longest = 0, PACKED_BYTES // 4
    for kind, records in state.items():
        for key, body in records.items():
            for start in range(0, len(body), longest):
                piece = body[start : start + longest]
                if part and (start or size + len(piece) > longest):
                    yield part
                    part, size = {}, 0
                part.setdefault(kind, {})[key] = piece
                size += len(key) + len(piece)
    yield part
