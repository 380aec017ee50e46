"""Steps a core through a batch of inputs, and keeps one bad input from stopping the others."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.base import Command, Event, Model
from refab_common.contracts.requests.runtime import BadEvent
from refab_common.core import Changes, Input, Snapshot, Step, StepRaised, Tick, apply_changes, stored_row
from refab_common.errors import RefabError
from refab_common.runtime.recording import RecordedInput, Recorder
from refab_common.storage.outbox import Packet
from refab_common.storage.store import Commit

MAX_INPUTS = 1000
"""The most inputs in one step."""

log = logging.getLogger(__name__)


@dataclass
class CommitBuilder:
    """The collector of the records, events, effects and replies of the steps that go into one commit.

    A step that raises may have left the core half changed. The core is then rebuilt from the database, and the input
    that caused the error is set aside for an operator.
    """

    recorder: Recorder
    commit: Commit
    load: Callable[[], Awaitable[Snapshot]]
    """Reads the committed records from the database."""
    replies: dict[str, Model | RefabError] = field(default_factory=dict)
    effects: list[object] = field(default_factory=list)
    _steps_need_sync: list[bool] = field(default_factory=list)

    async def take(self, inputs: list[Input]) -> None:
        """Runs the core on the inputs, in as few steps as possible, and collects the results."""
        recorded = [self.recorder.name(given, at) for at, given in enumerate(inputs)]
        for part in _split_into_steps(inputs):
            if await self._try_step(inputs[part], recorded[part]):
                # One of the inputs is bad. Each now gets a step of its own, which shows which one.
                for given, name in zip(inputs[part], recorded[part], strict=True):
                    if error := await self._try_step([given], [name]):
                        await self._set_aside(given, error)

    def restore(self, state: Snapshot, *, publish: bool = False, away: float | None = None) -> None:
        """Rebuilds the core from records. `Recorder.restore` explains the options."""
        self._add_to_commit(*self.recorder.restore(self.commit.at, state, publish=publish, away=away))

    async def _try_step(self, inputs: list[Input], recorded: list[RecordedInput]) -> Exception | None:
        """Runs one step. If it raises, this undoes it and returns the error."""
        try:
            self._step(inputs, recorded)
        except Exception as error:
            log.exception("a step of %d inputs raised", len(inputs))
            self.commit.packets += self.recorder.raised(self.commit.at, recorded, error)
            snapshot = await self.load()
            apply_changes(snapshot, self.commit.records)
            self.restore(snapshot)
            return error
        return None

    def _step(self, inputs: list[Input], recorded: list[RecordedInput]) -> None:
        step = self.recorder.core.step(self.commit.at, inputs)
        changes = self.recorder.core.changes(step)  # This may raise, so it comes before any event number is used.
        self._add_to_commit(step, self.recorder.stepped(self.commit.at, recorded, step), changes)

    def _add_to_commit(self, step: Step, packets: list[Packet], changes: Changes | None = None) -> None:
        self.commit.packets += packets
        self.commit.records |= self.recorder.core.changes(step) if changes is None else changes
        for table, rows in step.rows.items():
            self.commit.rows.setdefault(table, []).extend(map(stored_row, rows))
        self.effects += step.effects
        self._steps_need_sync.append(step.needs_sync)
        self.commit.needs_sync = any(self._steps_need_sync)
        self.replies |= step.replies

    async def _set_aside(self, given: Input, error: Exception) -> None:
        """Answers a command that raised with an error, and hands any other input to the core as a `StepRaised`."""
        body = given.body
        if isinstance(body, Command):
            self.replies[given.id] = RefabError(f"{body.type} failed inside Refab ({error!r}); nothing was changed")
        elif isinstance(body, Tick):
            raise error  # The same tick would come again at once. A service that keeps crashing is at least noticed.
        else:
            data = body.model_dump_json()
            bad = BadEvent(id=given.id, type=body.type, data=data, error=repr(error), at=self.commit.at)
            notice = Input(body if isinstance(body, StepRaised) else StepRaised(event=bad))
            self._step([notice], [self.recorder.name(notice, "raised")])


def _split_into_steps(inputs: list[Input]) -> Iterator[slice]:
    """Splits the inputs into steps. A step's record holds its commands in full, and has to fit in one message."""
    if len(inputs) == 1:  # The usual case needs no measuring.
        yield slice(0, 1)
        return
    start = size = 0
    for at, given in enumerate(inputs):
        input_bytes = 0 if isinstance(given.body, Event) else len(given.body.model_dump_json())
        if at > start and (at - start >= MAX_INPUTS or size + input_bytes > PACKED_BYTES):
            yield slice(start, at)
            start = at
            size = 0
        size += input_bytes
    if inputs:
        yield slice(start, len(inputs))
