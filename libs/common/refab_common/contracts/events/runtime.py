"""The events that every service and every worker publishes about its own steps, so that they can be replayed."""

from typing import Annotated, Any

from refab_common.contracts.base import Event, Model, Time
from refab_common.contracts.sensitive import Sensitive


class InputSetAside(Event, wire_type="input-set-aside"):
    """An input made a service's step raise an error. The input waits for an operator to retry or discard it."""

    input: str
    error: Annotated[str, Sensitive.MESSAGE]


class LocalInput(Model):
    """An input that is not an event, such as a command or a timer, written out in full."""

    id: str
    type: str
    data: Annotated[dict[str, Any], Sensitive.NESTED]


class StepRecorded(Event, wire_type="step-recorded"):
    """Holds all that is needed to run one step of a service again. The step's time is the time of this event."""

    settings: str
    """A hash of the core's configuration."""
    inputs: tuple[str | LocalInput, ...]
    """The inputs in the order in which they were taken. Events are given by id, and the others in full."""
    outputs: tuple[str, str] | None
    """The ids of the step's first and last event. Those between are numbered without a gap."""
    at: Time | None = None
    """The time of the step, if it changed nothing and its record was published with that of a later step."""
    raised: Annotated[str | None, Sensitive.TEXT] = None
    """The error, if the step raised one and was undone."""
    last_event: int | None = None
    """The number of the service's last event at the end of the step. The first release did not record it."""


class CoreRestored(Event, wire_type="core-restored"):
    """A service has rebuilt its state from its records: at its start, for a snapshot, or after a step raised."""

    core: str
    """The name of the core, such as `scheduler`."""
    configuration: dict[str, Any]
    away: float | None = None
    """Set at a start. It says for how many seconds the service had no leader."""
    parts: int | None = None
    """Set for a snapshot. It says how many `state-recorded` events follow."""
    last_step: int | None = None
    """The number of the service's last step record before this event. The first release did not record it."""


class StateRecorded(Event, wire_type="state-recorded"):
    """A part of a snapshot of a service's state."""

    records: dict[str, dict[str, str]]
    """The records as JSON, by kind and key. A long record continues in the next part."""
