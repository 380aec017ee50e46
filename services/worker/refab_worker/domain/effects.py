"""What the worker's core asks its machine to do, and what the machine tells it.

A shift is one launcher's service of one allocation. If the launcher is lost, the allocation gets a new shift.
"""

from dataclasses import dataclass
from typing import NamedTuple

from refab_common.contracts.base import Notice
from refab_common.contracts.events import Batch
from refab_common.contracts.files import Results
from refab_common.contracts.jobs import Outcome
from refab_common.contracts.resources import Allocation, Image, Node, RegionId
from refab_common.contracts.usage import Resource, Usage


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
    grace: float | None = None
    """Seconds between SIGTERM and SIGKILL, if not the worker's own."""


@dataclass(slots=True)
class Resume:
    shift: str
    ticket: int
    resource: Resource


@dataclass(slots=True)
class StopRunner:
    shift: str


@dataclass(slots=True)
class ForgetRunner:
    """Its end is committed, so its journal can go."""

    shift: str


@dataclass(slots=True)
class LoadImage:
    """With `reset`, reset first. With no image, only reset, and see whether `kept` is still there."""

    region: RegionId
    image: Image | None
    cause: str
    reset: bool = False
    kept: Image | None = None


@dataclass(slots=True)
class InspectRegion:
    """A job has had the whole region: see whether `expected` is still there, after a reset if it hung."""

    region: RegionId
    expected: Image | None
    reset: bool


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
    usage: Usage | None = None
    results: Results | None = None
    """It stays last: the launcher's journal has those before it, in this order."""


class Suspension(NamedTuple):
    ticket: int
    resource: Resource
    peak_memory_bytes: int


class LauncherReported(Notice, wire_type="launcher-reported"):
    """After a restart a journal is read again from its start, so any of this may be old news."""

    shift: str
    started: tuple[Start, ...] = ()
    exited: tuple[Exit, ...] = ()
    suspended: tuple[Suspension, ...] = ()
    returned: tuple[int, ...] = ()
    ended: bool = False
    """No process of the shift remains."""
    complete: bool = True
    """False after a reboot, which may have cost the journal its last lines."""


class NodeProbed(Notice, wire_type="node-probed"):
    node: Node
    boot: str


class LoadEnded(Notice, wire_type="load-ended"):
    region: RegionId
    image: Image | None
    """What was read back."""
    seconds: float
    error: str | None = None
    blames_image: bool = False


class RegionInspected(Notice, wire_type="region-inspected"):
    region: RegionId
    image: Image | None
    fault: str | None = None


class RegionChecked(Notice, wire_type="region-checked"):
    """A health check found other than what the core believes. It is dropped if the generation has moved on."""

    region: RegionId
    generation: int
    image: Image | None
    fault: str | None


class GpusChecked(Notice, wire_type="gpus-checked"):
    faults: dict[str, str]


class Drain(Notice, wire_type="drain"):
    """Take no more jobs, and leave once those that have started are done."""


class Leave(Notice, wire_type="leave"):
    """The worker was told to stop."""
