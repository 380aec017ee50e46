"""Lets a test use an export as a regression test."""

from pathlib import Path

from refab_replay.engine import Replay
from refab_replay.outcome import Outcome, stop_after
from refab_scheduler.adapters.policy_loader import find_policy


def replayed(
    export: Path | str, *, until: int | str | None = None, policy: str | None = None, verify: bool = True
) -> Outcome:
    """Replays an export and returns the result.

    It raises AssertionError at the first decision that differs from the recorded one, unless `verify` is off.
    """
    __tracebackhide__ = True
    replay = Replay(Path(export), find_policy(policy) if policy else None)
    for step in replay.steps(stop_after(until)):
        replay.run(step)
        if verify and replay.difference:
            break
    if verify and replay.difference:  # A snapshot after the last step can differ too.
        raise AssertionError(f"{export}, {replay.difference}")
    outcome = Outcome(replay)
    outcome.replica("scheduler")  # A replay that could run nothing has verified nothing.
    return outcome
