"""Connects cores through an in-memory bus with a simulated clock.

As on the real bus, each event arrives once, in order, and only after its step was committed.
"""

import copy
import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from refab_common.bus.wire import Numbering, unpack
from refab_common.contracts.base import Command, Event, Message, Reply, WorkerEvent
from refab_common.core import Core, Input, Restored, Snapshot, Step, Tick, apply_changes, stored_row
from refab_common.errors import RefabError
from refab_simulator.violation import Violation

MAX_ROUNDS = 100_000
"""Services that still exchange events after this many rounds of delivery are in an endless loop."""


class Published(NamedTuple):
    """An event as it went over the bus."""

    id: str
    at: float
    cause: str
    event: Event


@dataclass(eq=False)
class CoreHost:
    """A service or a worker on the bus: its core, the inputs that wait for it, and what it has committed."""

    name: str
    make: Callable[[], Core]
    core: Core
    perform: Callable[[object], None] = lambda effect: None
    """Carries out one of the core's effects."""
    node: str | None = None
    """The node's name if this is a worker, and None if it is a service."""
    inbox: list[Input] = field(default_factory=list)
    stored: Snapshot = field(default_factory=dict)
    """The records that its database would hold. They are kept only if the bus is `checked`."""
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """The rows of its archive, by table."""
    unsynced_inputs: list[Input] = field(default_factory=list)
    """The inputs of the commits that a power loss would undo. They too are kept only if the bus is `checked`."""
    last_synced: Snapshot = field(default_factory=dict)
    """While there are such inputs, the records as they were before them."""
    paused: bool = False
    """While this is set, inputs pile up in the inbox, as they would during an outage."""


class Bus:
    """The bus, the clock and the runtime of a cluster in memory.

    It owns the cores and runs their steps. Nothing happens by itself: `settle` delivers the waiting inputs, and
    `advance` moves the clock.
    """

    def __init__(self, checked: bool) -> None:
        """If `checked` is set, events pass through their wire form, and each core is compared with what it stored."""
        self.now = 0.0
        self._checked = checked
        self.parts: dict[str, CoreHost] = {}
        """The services and workers, by name."""
        self.events: list[Published] = []
        self._services: list[CoreHost] = []
        self._readers: dict[type, list[CoreHost]] = {}
        """The services that take each type of event."""
        self._has_inputs: dict[str, CoreHost] = {}
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = itertools.count(1)

    def add(self, name: str, make: Callable[[], Core], node: str | None = None) -> CoreHost:
        """Starts a service, or the worker of `node`."""
        part = self.parts[name] = CoreHost(name, make, make(), node=node)
        if node is None:
            self._services.append(part)
            self._readers.clear()
        self.restart(name)
        return part

    def remove(self, name: str) -> None:
        self._services.remove(self.parts.pop(name))
        self._has_inputs.pop(name, None)
        self._readers.clear()

    def restart(self, name: str) -> None:
        """Restarts a core as after `kill -9`.

        It keeps only what it committed, and the events that it has yet to read.
        """
        part = self.parts[name]
        snapshot = part.stored if self._checked else part.core.snapshot()
        part.core = part.make()
        part.core.restore(snapshot)
        part.inbox = [taken for taken in part.inbox if isinstance(taken.body, Event)]
        self._step(part, [Input(Restored(), self._id(name))])

    def drop_unsynced_commits(self, name: str) -> None:
        """Does to a core's database what a power loss can do. After a restart, the core gets those inputs again."""
        part = self.parts[name]
        if part.unsynced_inputs:
            part.stored = part.last_synced
            part.inbox = part.unsynced_inputs + part.inbox
            part.unsynced_inputs = []

    def _id(self, name: str) -> str:
        return f"{name}/{next(self._numbers)}"

    def tell(self, name: str, message: Message, *, first: bool = False) -> None:
        """Queues a message for a core."""
        part = self._has_inputs[name] = self.parts[name]
        part.inbox.insert(0 if first else len(part.inbox), Input(message, self._id(name)))

    def ask(self, command: Command[Reply], service: str | None = None) -> Reply:
        """Runs a command at once, and returns its reply or raises its error."""
        taken = Input(command, self._id("user"))
        reply: Any = self._step(self.parts[service or command.service], [taken]).replies[taken.id]
        if isinstance(reply, RefabError):
            raise reply
        return reply  # type: ignore[no-any-return]

    def later(self, seconds: float, action: Callable[[], object]) -> None:
        """Calls `action` after this many simulated seconds."""
        heapq.heappush(self._timers, (self.now + seconds, next(self._numbers), action))

    def deliver(self, name: str, limit: int | None = None) -> None:
        """Runs one step of one core, with all its waiting inputs or only the first `limit`."""
        part = self.parts[name]
        inputs, part.inbox = (part.inbox, []) if limit is None else (part.inbox[:limit], part.inbox[limit:])
        if inputs:
            self._step(part, inputs)

    def settle(self) -> None:
        """Delivers inputs until none is left. The clock stands still."""
        for _ in range(MAX_ROUNDS):
            if not (ready := [name for name, part in self._has_inputs.items() if not part.paused]):
                return
            for name in ready:
                del self._has_inputs[name]
                self.deliver(name)
        raise Violation(f"the services never go quiet: {[sent.event.type for sent in self.events[-12:]]}")

    def advance(self, seconds: float, *, settle: bool = True, until: Callable[[], bool] = lambda: False) -> None:
        """Lets time pass, or stops early once `until` is true.

        Given infinity, it returns when nothing more will happen.
        """
        end = self.now + seconds
        while True:
            if settle:
                self.settle()
            awake = [part for part in self._services if not (part.paused or part.inbox)]
            deadlines = [(at, part.name) for part in awake if (at := part.core.next_deadline()) is not None]
            next_timer = self._timers[0][0] if self._timers else math.inf
            at = min([next_timer, *(deadline for deadline, _ in deadlines)])
            if until():
                return
            if at > end or at == math.inf:
                self.now = end if end < math.inf else self.now
                return
            self.now = max(self.now, at)
            while self._timers and self._timers[0][0] <= self.now:
                heapq.heappop(self._timers)[2]()
            for deadline, name in deadlines:
                if deadline <= self.now:
                    self.tell(name, Tick())

    def _step(self, part: CoreHost, inputs: list[Input]) -> Step:
        step = part.core.step(self.now, inputs)
        if self._checked:
            self._note_sync(part, inputs, step)
            self._check(part, step)
        for table, rows in step.rows.items():
            part.rows.setdefault(table, []).extend(rows)
        for event, cause in step.events:
            sent = Published(self._id(part.name), self.now, cause, event)
            self.events.append(sent)
            for reader in self._readers_of(event):
                reader.inbox.append(Input(event, sent.id))
                self._has_inputs[reader.name] = reader
        for effect in step.effects:
            part.perform(effect)
        return step

    def _note_sync(self, part: CoreHost, inputs: list[Input], step: Step) -> None:
        if step.needs_sync:
            part.unsynced_inputs = []
            return
        if not part.unsynced_inputs:
            part.last_synced = copy.deepcopy(part.stored)
        part.unsynced_inputs += inputs

    def _readers_of(self, event: Event) -> list[CoreHost]:
        kind = type(event)
        # This test is much faster than `isinstance`, which is slow for pydantic models.
        if WorkerEvent in kind.__mro__ and (worker := self.parts.get(f"worker:{cast(WorkerEvent, event).node}")):
            return [worker] if kind in worker.core.handlers else []
        if kind not in self._readers:
            self._readers[kind] = [part for part in self._services if kind in part.core.handlers]
        return self._readers[kind]

    def _check(self, part: CoreHost, step: Step) -> None:
        """Raises Violation if the step changed a record without storing it, and passes its events through their wire
        form.
        """
        step.rows = {table: list(map(stored_row, rows)) for table, rows in step.rows.items()}
        apply_changes(part.stored, part.core.changes(step))
        if part.stored != (live := part.core.snapshot()):
            kinds = [kind for kind in live | part.stored if live.get(kind) != part.stored.get(kind)]
            raise Violation(f"the {part.name} changed {kinds} without storing it")
        for at, (event, cause) in enumerate(step.events):
            (packet,) = Numbering("checked/0").pack(self.now, [(event, cause)])
            step.events[at] = (unpack(event.type, packet.data)[0].data, cause)
