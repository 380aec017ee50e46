"""An in-memory cluster in which publishes lag, fail and are repeated, and services crash just after a commit."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from refab_common.bus.readers import Reader
from refab_common.bus.wire import Numbering, Span, type_in, unpack
from refab_common.contracts.requests.scheduler import SubmitJob
from refab_common.core import Input
from refab_common.storage.store import Position
from refab_common.subjects import EVERYONE
from refab_simulator.bus import Published
from refab_simulator.cluster import MemoryCluster


@dataclass
class Outbox:
    packets: list = field(default_factory=list)
    stored: int = 0
    """How many of them the bus is known to have."""


class UnreliableCluster(MemoryCluster):
    """A MemoryCluster whose events pass through the runtime's real readers, which must drop duplicates and gaps.

    It injects no faults while `eager` is true.
    """

    def __init__(self, chance, **options):
        self._chance, self._outboxes, self._numberings, self._listeners = chance, defaultdict(Outbox), {}, {}
        self._dying, self.eager = None, True
        super().__init__(**options)

    def add(self, name, make, node=None):
        self._numberings[name] = Numbering(f"{name}/0")
        self._listeners[name] = Reader("", Position(), {}, partial(self._hand_over, name))
        self._listeners[name].as_target = node is not None
        return super().add(name, make, node)

    def ask(self, command, service=None):
        reply = super().ask(command, service)
        if isinstance(command, SubmitJob) and self._chance.random() < 0.3:
            if self._chance.random() < 0.5:
                self.restart("scheduler")
            assert super().ask(command).id == reply.id, "a retried submit got another job"
        return reply

    def deliver(self, name, limit=None):
        self._dying = name if not self.eager and self._chance.random() < 0.01 else None
        super().deliver(name, limit)
        if self._dying:
            self._dying = None
            self.restart(name)

    def settle(self):
        while True:
            super().settle()
            if not (lagging := [name for name, box in self._outboxes.items() if box.stored < len(box.packets)]):
                return
            for name in lagging:
                self._publish(name)

    def _check(self, part, step):
        super()._check(part, step)
        self.events += [Published("", self.now, cause, event) for event, cause in step.events]
        self._outboxes[part.name].packets += self._numberings[part.name].pack(self.now, step.events)
        step.events = []
        if self._dying == part.name:
            step.effects = []
        elif self.eager or self._chance.random() < 0.8:
            self._publish(part.name)

    def _publish(self, name):
        box, chance, is_unlucky = self._outboxes[name], self._chance, not self.eager and self._chance.random() < 0.2
        if is_unlucky:  # The bus has lost its tail, or a deposed leader sends what it still had.
            box.stored = chance.randint(max(0, box.stored - 10), box.stored)
        batch = box.packets[box.stored :]
        failing = chance.randint(0, len(batch)) if is_unlucky else len(batch)
        for packet in batch[:failing] + batch[failing + 1 :]:
            span = Span.read(packet.headers(self._numberings[name].source, batch[0].first - 1))
            for reader, listener in self._listeners.items():
                if not listener.as_target or packet.subject.endswith(f".{reader.removeprefix('worker:')}"):
                    listener._take(0, packet.subject, span, packet.data)
        box.stored += failing

    def _hand_over(self, name, subject, span, data):
        part = self.parts[name]
        if part.node or subject.endswith(f".{EVERYONE}") or f"worker:{subject.rpartition('.')[2]}" not in self.parts:
            for number, envelope in enumerate(unpack(type_in(subject), data), span.first):
                if type(envelope.data) in part.core.handlers:
                    part.inbox.append(Input(envelope.data, f"{span.source}/{number}"))
                    self._has_inputs[name] = part
