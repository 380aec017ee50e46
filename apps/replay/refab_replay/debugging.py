"""Lets a developer watch a replay step by step, or stop it in the debugger."""

from collections.abc import Sequence

from refab_common.contracts.base import Model, Time
from refab_common.core import Core, Input, Snapshot, Step, apply_changes
from refab_replay.differences import changed_records
from refab_replay.engine import RecordedStep, Replay, Replica, Runner


def break_before(core: Core, now: float, inputs: Sequence[Input]) -> Step:
    """Runs a step as usual, but stops in the debugger first."""
    breakpoint()
    return core.step(now, inputs)  # `s` enters the step; `core`, `now` and `inputs` are at hand.


class ShownStep(Model):
    """One step as `refab events replay --step` prints it."""

    line: int
    time: Time
    service: str
    inputs: tuple[str, ...]
    events: tuple[str, ...]
    changes: tuple[str, ...]
    raised: str | None


class Stepper:
    """Runs a replay's steps, and reports how each one changed its service's records.

    A *replica* is a service's core as the replay has rebuilt it.
    """

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._states: dict[str, tuple[Replica, Snapshot]] = {}
        """For each service, its replica and that replica's records after the last step."""

    def run(self, recorded: RecordedStep, runner: Runner | None) -> ShownStep:
        replica = recorded.replica
        previous_replica, state = self._states.get(recorded.service, (None, {}))
        if previous_replica is not replica:
            state = replica.core.snapshot()
            self._states[recorded.service] = replica, state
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
