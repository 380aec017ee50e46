"""The in-memory cluster, recorded as the live runtime records it."""

import json

from refab_common.bus.wire import Numbering, read_event
from refab_common.contracts.base import Event, WorkerEvent
from refab_common.core import Input
from refab_common.runtime.recording import Recorder
from refab_replay.files import sealed
from refab_simulator.cluster import MemoryCluster


class RecordedCluster(MemoryCluster):
    """A MemoryCluster that keeps in `stream` the events that a real cluster would export, for tests of replay."""

    def __init__(self, **options):
        self.stream, self.recorders = [], {}
        super().__init__(checked=False, **options)

    @property
    def _clock(self):
        """In microseconds, as events tell the time, and never before a deadline that has come."""
        return rounded if (rounded := round(self.now, 6)) >= self.now else round(rounded + 1e-6, 6)

    def restart(self, name):
        part, before = self.parts[name], self.recorders.get(name)
        state, part.core = part.core.snapshot(), part.make()
        part.inbox = [taken for taken in part.inbox if isinstance(taken.body, Event)]
        numbers = (before.numbering, before.steps.last) if before else (Numbering(f"{name}/1"),)
        recorder = self.recorders[name] = Recorder(part.core, *numbers)
        self._commit(part, *recorder.restore(self._clock, state, publish=not before, away=0))
        if before and part.node:
            self.machines[part.node].cards.interrupt()
        if part.node:
            self.tell(name, self.machines[part.node].probe(), first=True)

    def take_snapshots(self):
        for name, part in self.parts.items():
            if part.core.is_restorable():
                step, packets = self.recorders[name].restore(self._clock, part.core.snapshot(), publish=True)
                step.effects.clear()
                self._commit(part, step, packets)

    def _step(self, part, inputs):
        recorder, given = self.recorders[part.name], [taken.id for taken in inputs]
        inputs = [Input(taken.body, taken.id) for taken in inputs]
        named = [recorder.name(taken, at) for at, taken in enumerate(inputs)]
        step = part.core.step(self._clock, inputs)
        self._commit(part, step, recorder.stepped(self._clock, named, step))
        step.replies = {id: step.replies.get(taken.id) for id, taken in zip(given, inputs, strict=True)}
        return step

    def _commit(self, part, step, packets):
        published = [event for packet in packets for event in json.loads(packet.data)]
        self.stream += published
        for table, rows in step.rows.items():
            part.rows.setdefault(table, []).extend(rows)
        for sent in (sent for sent in published if sent["type"] not in RECORDS):
            id, event = sent["id"], read_event(sent["type"], json.dumps(sent))
            worker = self.parts.get(f"worker:{event.node}") if isinstance(event, WorkerEvent) else None
            for reader in [worker] if worker else self._services:
                if type(event) in reader.core.handlers:
                    reader.inbox.append(Input(event, id))
                    self._has_inputs[reader.name] = reader
        for effect in step.effects:
            part.perform(effect)


RECORDS = ("step-recorded", "core-restored", "state-recorded")


def write_export(path, events):
    path.write_bytes(b"".join(sealed(events)))
    return path
