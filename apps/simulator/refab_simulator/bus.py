"""Cores on an in-memory bus and a fake clock. As on the real one, events arrive once, in order, after the commit."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from refab_common.bus.wire import Numbering, unpack
from refab_common.contracts.base import Command, Event, Message, Reply, WorkerEvent
from refab_common.core import Core, Input, Restored, Snapshot, Step, Tick, apply_changes, stored_row
from refab_common.errors import RefabError
from refab_simulator.violation import Violation

MAX_ROUNDS = 100_000


class Published(NamedTuple):
    id: str
    at: float
    cause: str
    event: Event


@dataclass(eq=False)
class Part:
    name: str
    make: Callable[[], Core]
    core: Core
    perform: Callable[[object], None] = lambda effect: None
    node: str | None = None
    inbox: list[Input] = field(default_factory=list)
    stored: Snapshot = field(default_factory=dict)
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    paused: bool = False


class Bus:
    def __init__(self, checked: bool) -> None:
        """`checked` puts every event through its wire form, and compares each core with what it has stored."""
        self.now, self._checked = 0.0, checked
        self.parts: dict[str, Part] = {}
        self.events: list[Published] = []
        self._services: list[Part] = []
        self._readers: dict[type, list[Part]] = {}
        """The services that take each type of event."""
        self._stirred: dict[str, Part] = {}
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = itertools.count(1)

    def add(self, name: str, make: Callable[[], Core], node: str | None = None) -> Part:
        part = self.parts[name] = Part(name, make, make(), node=node)
        if node is None:
            self._services.append(part)
            self._readers.clear()
        self.restart(name)
        return part

    def remove(self, name: str) -> None:
        self._services.remove(self.parts.pop(name))
        self._stirred.pop(name, None)
        self._readers.clear()

    def restart(self, name: str) -> None:
        """As after `kill -9`: only what was committed remains. Events that it had not taken are read again."""
        part = self.parts[name]
        snapshot = part.stored if self._checked else part.core.snapshot()
        part.core = part.make()
        part.core.restore(snapshot)
        part.inbox = [taken for taken in part.inbox if isinstance(taken.body, Event)]
        self._step(part, [Input(Restored(), self._id(name))])

    def _id(self, name: str) -> str:
        return f"{name}/{next(self._numbers)}"

    def tell(self, name: str, message: Message, *, first: bool = False) -> None:
        part = self._stirred[name] = self.parts[name]
        part.inbox.insert(0 if first else len(part.inbox), Input(message, self._id(name)))

    def ask(self, command: Command[Reply], service: str | None = None) -> Reply:
        taken = Input(command, self._id("user"))
        reply: Any = self._step(self.parts[service or command.service], [taken]).replies[taken.id]
        if isinstance(reply, RefabError):
            raise reply
        return reply  # type: ignore[no-any-return]

    def later(self, seconds: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (self.now + seconds, next(self._numbers), action))

    def deliver(self, name: str, limit: int | None = None) -> None:
        """One step of one part, with all that waits for it or only the first few inputs."""
        part = self.parts[name]
        inputs, part.inbox = (part.inbox, []) if limit is None else (part.inbox[:limit], part.inbox[limit:])
        if inputs:
            self._step(part, inputs)

    def settle(self) -> None:
        """Deliver until all is quiet. The clock stands still."""
        for _ in range(MAX_ROUNDS):
            if not (ready := [name for name, part in self._stirred.items() if not part.paused]):
                return
            for name in ready:
                del self._stirred[name]
                self.deliver(name)
        raise Violation(f"the services never go quiet: {[sent.event.type for sent in self.events[-12:]]}")

    def advance(self, seconds: float, *, settle: bool = True, until: Callable[[], bool] = lambda: False) -> None:
        """Let the time pass. With infinity, return once nothing more is going to happen."""
        end = self.now + seconds
        while True:
            if settle:
                self.settle()
            awake = [part for part in self._services if not (part.paused or part.inbox)]
            deadlines = [(at, part.name) for part in awake if (at := part.core.next_deadline()) is not None]
            at = min([*(at for at, _ in deadlines), *(timer[0] for timer in self._timers[:1])], default=float("inf"))
            if until():
                return
            if at > end or at == float("inf"):
                self.now = end if end < float("inf") else self.now
                return
            self.now = max(self.now, at)
            while self._timers and self._timers[0][0] <= self.now:
                heapq.heappop(self._timers)[2]()
            for deadline, name in deadlines:
                if deadline <= self.now:
                    self.tell(name, Tick())

    def _step(self, part: Part, inputs: list[Input]) -> Step:
        step = part.core.step(self.now, inputs)
        if self._checked:
            self._check(part, step)
        for table, rows in step.rows.items():
            part.rows.setdefault(table, []).extend(rows)
        for event, cause in step.events:
            self.events.append(sent := Published(self._id(part.name), self.now, cause, event))
            for reader in self._readers_of(event):
                reader.inbox.append(Input(event, sent.id))
                self._stirred[reader.name] = reader
        for effect in step.effects:
            part.perform(effect)
        return step

    def _readers_of(self, event: Event) -> list[Part]:
        kind = type(event)
        if WorkerEvent in kind.__mro__ and (worker := self.parts.get(f"worker:{cast(WorkerEvent, event).node}")):
            return [worker] if kind in worker.core.handlers else []
        if kind not in self._readers:
            self._readers[kind] = [part for part in self._services if kind in part.core.handlers]
        return self._readers[kind]

    def _check(self, part: Part, step: Step) -> None:
        step.rows = {table: list(map(stored_row, rows)) for table, rows in step.rows.items()}
        apply_changes(part.stored, part.core.changes(step))
        if part.stored != (live := part.core.snapshot()):
            kinds = [kind for kind in live | part.stored if live.get(kind) != part.stored.get(kind)]
            raise Violation(f"the {part.name} changed {kinds} without storing it")
        for at, (event, cause) in enumerate(step.events):
            (packet,) = Numbering("checked/0").pack(self.now, [(event, cause)])
            step.events[at] = (unpack(event.type, packet.data)[0].data, cause)
