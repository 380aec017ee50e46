"""What the worker's core asks its machine to do, and what the machine tells it.

A shift is one launcher's service of one allocation. If the launcher is lost, the allocation gets a new shift.
"""

from dataclasses import dataclass
from typing import NamedTuple

from refab_common.contracts.base import Notice
from refab_common.contracts.events import Batch
from refab_common.contracts.jobs import Outcome
from refab_common.contracts.resources import Allocation, Image, Node, RegionId


@dataclass(slots=True)
class Launch:
    shift: str
    allocation: Allocation
    batches: tuple[Batch, ...]


@dataclass(slots=True)
class Adopt:
    """Find the launcher of a shift that began before a restart."""

    shift: str
    boot: str


@dataclass(slots=True)
class Recall:
    """The launcher returns those that it has not started, even if it has never heard of them."""

    shift: str
    tickets: list[int]
    stop: bool


@dataclass(slots=True)
class EndShift:
    shift: str


@dataclass(slots=True)
class ForgetShift:
    """Its end is committed, so its journal can go."""

    shift: str


@dataclass(slots=True)
class LoadImage:
    region: RegionId
    image: Image
    cause: str


@dataclass(slots=True)
class Quit:
    replaced: bool


class Start(NamedTuple):
    ticket: int
    at: float


class Exit(NamedTuple):
    ticket: int
    at: float
    outcome: Outcome
    exit_code: int | None = None
    detail: str | None = None
    peak_memory_bytes: int | None = None
    stdout_bytes: int | None = None
    stderr_bytes: int | None = None


class LauncherReported(Notice):
    """After a restart a journal is read again from its start, so any of this may be old news."""

    shift: str
    started: tuple[Start, ...] = ()
    exited: tuple[Exit, ...] = ()
    returned: tuple[int, ...] = ()
    ended: bool = False
    """No process of the shift remains."""
    complete: bool = True
    """False after a reboot, which may have cost the journal its last lines."""


class NodeProbed(Notice):
    node: Node
    boot: str


class LoadEnded(Notice):
    region: RegionId
    seconds: float
    error: str | None = None


class Leave(Notice):
    """The worker was told to stop."""
