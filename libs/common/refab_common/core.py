"""Defines a *core*, the part of a service that decides. The runtime, a test, a simulation or a replay can run it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar, cast, get_type_hints

from pydantic import TypeAdapter, ValidationError

from refab_common.contracts.base import Done, Event, Message, Model, Notice
from refab_common.contracts.events import InputSetAside
from refab_common.contracts.requests.runtime import BadEvent, ResolveSetAside
from refab_common.contracts.restoring import RESTORATION, Restoration
from refab_common.errors import NotFound, RefabError, Refused

Snapshot = dict[str, dict[str, str]]
"""Records as JSON, by kind and key."""

Changes = dict[tuple[str, str], str | None]
"""Records as JSON by kind and key, with None for one that was deleted."""

Record = TypeVar("Record")
Method = TypeVar("Method", bound=Callable[..., Any])


class Restored(Notice, wire_type="restored"):
    """The first input after `restore`. A restart may have cut effects short, so the core should now repeat them."""


class Tick(Notice, wire_type="tick"):
    """The time that `next_deadline` named has come."""


class StepRaised(Notice, wire_type="step-raised"):
    """Tells the core that an input was malformed or made a step raise, so that the core sets it aside."""

    event: BadEvent


@dataclass(slots=True)
class Input:
    """One message for a core. An event's id is `SOURCE/NUMBER`, and `Recorder.name` gives the others theirs."""

    body: Message
    id: str = ""


@dataclass(slots=True)
class Step:
    """Everything that one call of `Core.step` decided. The runtime commits all of it or none of it."""

    events: list[tuple[Event, str]] = field(default_factory=list)
    """The events to publish, each with the id of the input that caused it."""
    replies: dict[str, Model | RefabError] = field(default_factory=dict)
    """The reply to each command, by the id of its input."""
    effects: list[object] = field(default_factory=list)
    """Work that the service starts after the commit, such as launching a job."""
    records: dict[tuple[str, str], object | None] = field(default_factory=dict)
    """The changed records by kind and key, with None for one that was deleted."""
    rows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """New rows for each archive table. Queries read them, and the core never does. See `stored_row`."""
    needs_sync: bool = True
    """False if a power loss may undo the step, because it emits nothing and the core can take its inputs again."""


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def stored_row(row: dict[str, Any]) -> dict[str, Any]:
    """Returns an archive row as the database takes it.

    The core may give a finished record as the row's `body`. It is turned into JSON only here, because simulations and
    replays seldom need the text.
    """
    body = row.get("body")
    return row | {"body": _adapter(type(body)).dump_json(body).decode()} if is_dataclass(body) else row


class Records(dict[str, Record], Generic[Record]):
    """A dict of one kind of a core's stored records, by key.

    Whoever changes a record must call `put` or `drop`, even after changing it in place. That adds it to the commit.
    `kind` is the name under which the records are stored, so it stays even when their class is renamed.
    """

    def __init__(self, core: "Core", kind: str, record_type: type[Record]) -> None:
        self._core = core
        self._kind = kind
        self.record_type = record_type
        core.kinds[kind] = self

    def put(self, key: str, record: Record) -> Record:
        self[key] = self._core.out.records[self._kind, key] = record
        return record

    def drop(self, key: str) -> Record | None:
        if key in self:
            self._core.out.records[self._kind, key] = None
        return self.pop(key, None)


def handles(method: Method) -> Method:
    """Marks a method as the handler of the message type that its argument is annotated with."""
    method.handles = next(iter(get_type_hints(method).values()))  # type: ignore[attr-defined]
    return method


def handlers_of(owner: object) -> dict[type, Callable[[Any], Any]]:
    """Returns the object's methods that are marked with `handles`, by message type."""
    names = _handler_names(type(owner))  # type: ignore[arg-type]  # mypy does not see that a class is hashable.
    return {kind: getattr(owner, name) for kind, name in names.items()}


@cache
def _handler_names(owner_class: type) -> dict[type, str]:
    members = {name: getattr(owner_class, name) for name in dir(owner_class)}
    return {member.handles: name for name, member in members.items() if hasattr(member, "handles")}


class Core:
    """The base class of a service's decisions. It owns the service's state, which only `step` and `restore` change.

    A core does no I/O and uses no clock and no randomness, so the same inputs always give the same results. A subclass
    declares its state as `Records`, and marks a method with `handles` for each message that it takes.

    A command's handler returns the reply, or raises a RefabError before it has changed anything.
    """

    name: ClassVar[str]

    def __init__(self, settings: Model) -> None:
        self.configuration: dict[str, Any] = {"settings": settings.model_dump(mode="json")}
        """All that a replay needs to make this core again."""
        self.kinds: dict[str, Records[Any]] = {}
        """The core's collections of records, by the name under which each is stored."""
        self.set_aside = Records(self, "set-aside", BadEvent)
        """The inputs that made a step raise. They wait for an operator to retry or discard them."""
        self._restoration = Records(self, RESTORATION, Restoration)
        """Has a record only between a restore from a backup and the first step after it."""
        self.handlers: dict[type, Callable[[Any], Any]] = {}
        self.add_handlers_of(self)
        self.out = Step()
        """The step that is being decided."""
        self.now = 0.0
        self.cause = ""
        """The id of the input that is being handled."""

    def add_handlers_of(self, part: object) -> None:
        """Lets a part of the core take messages itself, through its methods that are marked with `handles`."""
        handlers = handlers_of(part)
        if repeated := handlers.keys() & self.handlers.keys():
            raise TypeError(f"{self.name} has a second handler for {repeated}, which would replace the first")
        self.handlers |= handlers
        self._commands = {kind for kind in self.handlers if not issubclass(kind, Event | Notice)}

    def step(self, now: float, inputs: Sequence[Input]) -> Step:
        """Handles the inputs in order, calls `decide` once, and returns all that was decided."""
        self.out = Step()
        self.now = now
        for given in inputs:
            self.cause = given.id
            handler = self.handlers[kind := type(given.body)]
            if kind not in self._commands:
                handler(given.body)
                continue
            try:
                self.out.replies[given.id] = handler(given.body)
            except RefabError as refusal:
                self.out.replies[given.id] = refusal
        if self._restoration:
            self.resume_from_backup(self._restoration[RESTORATION])
            self._restoration.drop(RESTORATION)
        self.decide()
        self.out.needs_sync = bool(self.out.events) or not all(self.can_take_again(given.body) for given in inputs)
        return self.out

    def next_deadline(self) -> float | None:
        """Returns the time at which the core wants a Tick, if any."""
        return None

    def can_take_again(self, message: Message) -> bool:
        """Says whether it is safe to get this event again after a power loss has undone the step that handled it.

        The step's effects will have happened. If all inputs of a step are like that, its commit need not be synced.
        The fault simulations and `tests/chaos/power.py` must cover each event for which this is true.
        """
        return False

    def is_restorable(self) -> bool:
        """Returns False while the core knows something that its records do not. A snapshot then waits."""
        return True

    def snapshot(self) -> Snapshot:
        return {
            kind: {key: self._encode(kind, record) for key, record in records.items()}
            for kind, records in self.kinds.items()
            if records
        }

    def restore(self, snapshot: Mapping[str, Mapping[str, str]]) -> None:
        self.out = Step()
        self.now = 0.0
        self.cause = ""
        for kind, records in self.kinds.items():
            records.clear()
            # Sorted, so that decisions do not depend on the order in which a database returns rows. Sorting by length
            # first puts numeric keys in numeric order.
            for key, body in sorted(snapshot.get(kind, {}).items(), key=lambda item: (len(item[0]), item[0])):
                try:
                    records[key] = _adapter(records.record_type).validate_json(body)
                except ValidationError as error:
                    raise RefabError(
                        f"the {self.name} cannot read its record {kind}/{key} ({error.errors()[0]['msg']}): a newer "
                        "Refab wrote it, or it is damaged; run that release, or restore a backup"
                    ) from None
        self.reindex()

    def changes(self, step: Step) -> Changes:
        return {key: None if record is None else self._encode(key[0], record) for key, record in step.records.items()}

    def _encode(self, kind: str, record: object) -> str:
        return _adapter(self.kinds[kind].record_type).dump_json(record).decode()

    def emit(self, event: Event, cause: str | None = None) -> None:
        self.out.events.append((event, cause or self.cause))

    def archive(self, table: str, **row: object) -> None:
        """Adds a row to an archive table, or replaces the row that has its key."""
        self.out.rows.setdefault(table, []).append(row)

    def reindex(self) -> None:
        """Rebuilds whatever is derived from the records, after they have been loaded."""

    def decide(self) -> None:
        """Runs once in each step, after its inputs, so that one pass serves a whole burst of them."""

    def resume_from_backup(self, restoration: Restoration) -> None:
        """Runs once after the records were restored from a backup, before anything is decided from them."""
        for event in restoration.unapplied:
            kind = Message.registry[event.type]
            self.handlers[kind](kind.model_validate(event.data, extra="ignore"))

    def hold_subject_of(self, event: Message, problem: str) -> None:
        """Stops work on whatever an event was about, because the event was set aside.

        `problem` is the reason to show to users.
        """

    @handles
    def restored(self, notice: Restored) -> None:
        pass

    @handles
    def tick(self, notice: Tick) -> None:
        pass

    @handles
    def step_raised(self, notice: StepRaised) -> None:
        bad = self.set_aside.put(notice.event.id, notice.event)
        self.emit(InputSetAside(input=bad.id, error=bad.error))
        if event := _parse_again(bad):
            self.hold_subject_of(event, f"the {self.name} could not apply {bad.type} {bad.id} ({bad.error})")

    @handles
    def resolve_set_aside(self, command: ResolveSetAside) -> Done:
        if (bad := self.set_aside.get(command.input)) is None:
            raise NotFound(f"the {self.name} has not set {command.input} aside")
        if command.action == "retry":
            if (event := _parse_again(bad)) is None:
                raise Refused(f"{bad.id} is still not a valid {bad.type}; discard it")
            self.handlers[type(event)](event)
        self.set_aside.drop(bad.id)
        return Done()


def apply_changes(snapshot: Snapshot, changes: Changes) -> None:
    for (kind, key), body in changes.items():
        if body is not None:
            snapshot.setdefault(kind, {})[key] = body
        elif snapshot.get(kind, {}).pop(key, None) and not snapshot[kind]:
            del snapshot[kind]


def _parse_again(bad: BadEvent) -> Message | None:
    try:
        return cast(Message, Message.registry[bad.type].model_validate_json(bad.data))
    except ValueError:
        return None
