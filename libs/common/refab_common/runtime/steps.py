"""Turns a batch of inputs into one commit, and keeps a bad input from stopping the rest."""

import hashlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

from refab_common.contracts.base import Command, Event, Model
from refab_common.contracts.events import LocalInput, StepRecorded
from refab_common.contracts.requests import BadEvent
from refab_common.core import Core, Input, Restored, Snapshot, StepRaised, Tick, apply_changes
from refab_common.errors import RefabError
from refab_common.runtime.store import Commit
from refab_common.wire import PACKED_BYTES, Numbering, source_of

MAX_INPUTS = 1000

log = logging.getLogger(__name__)


@dataclass
class Batch:
    """The steps of one commit."""

    core: Core
    numbering: Numbering
    commit: Commit
    load: Callable[[], Awaitable[Snapshot]]
    replies: dict[str, Model | RefabError] = field(default_factory=dict)
    effects: list[object] = field(default_factory=list)

    async def take(self, inputs: list[Input]) -> None:
        recorded = [self._record(taken, at) for at, taken in enumerate(inputs)]
        for part in _parts(inputs):
            if await self._try(inputs[part], recorded[part]):
                for taken, record in zip(inputs[part], recorded[part], strict=True):
                    if error := await self._try([taken], [record]):
                        await self._set_aside(taken, error)

    def _record(self, taken: Input, place: int | str) -> str | LocalInput:
        if isinstance(taken.body, Event):
            source, number = source_of(taken.id)
            self.commit.causes[source] = max(number, self.commit.causes.get(source, 0))
            return taken.id
        taken.id = f"{self.numbering.source}/{self.numbering.last + 1}.{place}"
        return LocalInput(id=taken.id, type=taken.body.type, data=taken.body.model_dump(mode="json"))

    async def _try(self, inputs: list[Input], recorded: list[str | LocalInput]) -> Exception | None:
        try:
            self._step(inputs, recorded)
        except Exception as error:
            log.exception("a step of %d inputs raised", len(inputs))
            snapshot = await self.load()
            apply_changes(snapshot, self.commit.records)
            self.core.restore(snapshot)
            restored = Input(Restored())
            self._step([restored], [self._record(restored, "restored")])
            return error
        return None

    def _step(self, inputs: list[Input], recorded: list[str | LocalInput]) -> None:
        step = self.core.step(self.commit.at, inputs)
        if step.events or step.records or step.rows or step.effects:
            changes = self.core.changes(step)
            source, last = self.numbering.source, self.numbering.last
            record = StepRecorded(
                settings=hashlib.sha256(self.core.settings_json.encode()).hexdigest()[:12],
                inputs=tuple(recorded),
                outputs=(f"{source}/{last + 1}", f"{source}/{last + len(step.events)}") if step.events else None,
            )
            self.commit.packets += self.numbering.pack(self.commit.at, [*step.events, (record, "")])
            self.commit.records |= changes
            for table, rows in step.rows.items():
                self.commit.rows.setdefault(table, []).extend(rows)
            self.effects += step.effects
        self.replies |= step.replies

    async def _set_aside(self, taken: Input, error: Exception) -> None:
        body = taken.body
        if isinstance(body, Command):
            self.replies[taken.id] = RefabError(f"{body.type} failed inside Refab ({error!r}); nothing was changed")
        elif isinstance(body, Tick | Restored):
            raise error  # It would come straight back, and a crash loop at least shows.
        else:
            bad = BadEvent(
                id=taken.id, type=body.type, data=body.model_dump_json(), error=repr(error), at=self.commit.at
            )
            notice = Input(body if isinstance(body, StepRaised) else StepRaised(event=bad))
            self._step([notice], [self._record(notice, "raised")])


def _parts(inputs: list[Input]) -> Iterator[slice]:
    """A step's record holds its commands in full, and has to fit in one message."""
    start = size = 0
    for at, taken in enumerate(inputs):
        weight = 0 if isinstance(taken.body, Event) else len(taken.body.model_dump_json())
        if at > start and (at - start >= MAX_INPUTS or size + weight > PACKED_BYTES):
            yield slice(start, at)
            start, size = at, 0
        size += weight
    if inputs:
        yield slice(start, len(inputs))
