"""Watching a replay's steps."""

from collections.abc import Sequence

from refab_common.contracts.base import Model, Time
from refab_common.core import Core, Input, Snapshot, Step, apply_changes
from refab_replay.differences import changed_records
from refab_replay.engine import RecordedStep, Replay, Runner


def break_before(core: Core, now: float, inputs: Sequence[Input]) -> Step:
    breakpoint()
    return core.step(now, inputs)  # `s` enters the step; `core`, `now` and `inputs` are at hand.


class ShownStep(Model):
    line: int
    time: Time
    service: str
    inputs: tuple[str, ...]
    events: tuple[str, ...]
    changes: tuple[str, ...]
    raised: str | None


class Stepper:
    """Runs steps, and says what each did to its service's records."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._known: dict[str, tuple[object, Snapshot]] = {}

    def run(self, recorded: RecordedStep, runner: Runner | None) -> ShownStep:
        replica = recorded.replica
        owner, state = self._known.get(recorded.service, (None, {}))
        if owner is not replica:
            self._known[recorded.service] = replica, (state := replica.core.snapshot())
        step = self._replay.run(recorded, runner) or Step()
        changes = replica.core.changes(step)
        shown = ShownStep(
            line=recorded.record.number,
            time=recorded.at,
            service=recorded.service,
            inputs=tuple(f"{taken.body.type} {taken.id}" for taken in recorded.inputs),
            events=tuple(event.type for event, _ in step.events),
            changes=tuple(changed_records(state, changes)),
            raised=recorded.record.event["data"]["raised"],
        )
        apply_changes(state, changes)
        return shown
