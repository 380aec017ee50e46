"""The events that every service and every worker publishes about its own steps, so that they can be replayed."""

from typing import Any

from refab_common.contracts.base import Event, Model, Time


class InputSetAside(Event, wire_type="input-set-aside"):
    """An input made a service's step raise. It waits for an operator to retry or discard it."""

    input: str
    error: str


class LocalInput(Model):
    id: str
    type: str
    data: dict[str, Any]


class StepRecorded(Event, wire_type="step-recorded"):
    """All that is needed to run a step again. The step's time is the event's."""

    settings: str
    inputs: tuple[str | LocalInput, ...]
    """In the order taken: events by id, and commands, timers and results in full."""
    outputs: tuple[str, str] | None
    """The ids of its first and last event. Those between are numbered without a gap."""
    at: Time | None = None
    """The time of a step that changed nothing, whose record waited for that of a later one."""
    raised: str | None = None
    """The error that made the step void."""


class CoreRestored(Event, wire_type="core-restored"):
    """A service has rebuilt its state from its records: at its start, for a snapshot, or after a step raised."""

    core: str
    configuration: dict[str, Any]
    away: float | None = None
    """Set at a start: for how many seconds no process had led the service."""
    parts: int | None = None
    """Set for a snapshot: how many `state-recorded` follow."""


class StateRecorded(Event, wire_type="state-recorded"):
    """A part of a snapshot."""

    records: dict[str, dict[str, str]]
    """As JSON, by kind and key. A long one goes on in the next part."""
