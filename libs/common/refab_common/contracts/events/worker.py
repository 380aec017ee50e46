"""The events that workers publish.

A worker's credential may publish exactly the events that are defined here and in `runtime.py`. `bus/permissions.py`
reads both modules, so a new event needs no entry there.
"""

from typing import Any

from refab_common.contracts.base import Event, Model, Time
from refab_common.contracts.files import Results
from refab_common.contracts.jobs import Outcome, Run
from refab_common.contracts.resources import Allocation, Image, Node, RegionId
from refab_common.contracts.usage import Resource, Usage


class NodeReported(Event, wire_type="node-reported"):
    """What a node has, with its regions as they were read back."""

    node: Node


class Work(Model):
    allocation: Allocation
    runs: tuple[Run, ...]
    started: tuple[int, ...]
    """By ticket, as are the suspended."""
    suspended: dict[int, Resource]


class WorkReported(Event, wire_type="work-reported"):
    """Every allocation that the worker has, with the jobs that it runs or has queued."""

    node: str
    worker: str
    restore: str
    work: tuple[Work, ...]


class NodeLeaving(Event, wire_type="node-leaving"):
    node: str
    worker: str


class RegionReadBack(Event, wire_type="region-read-back"):
    """What a region holds, most often after a load was tried or refused."""

    region: RegionId
    worker: str
    generation: int
    image: Image | None
    used_by: str | None = None
    fault: str | None = None
    requested: bool = True
    """False if it answers no request: a health check, or the look after a whole-region job, found a change."""
    seconds: float = 0
    error: str | None = None
    blames_image: bool = False
    """The driver knows that the image is at fault. Otherwise either it or the region may be."""
    refused: bool = False
    """The worker did not try the load, so `error` says nothing about the image or the region."""
    allocation: str | None = None
    """The whole-region allocation that the load was for or, if unrequested, whose job has just taken the region."""

    @property
    def content(self) -> dict[str, Any]:
        """The fields of the region that its worker knows best."""
        return {"generation": self.generation, "image": self.image, "used_by": self.used_by, "fault": self.fault}


class JobStarted(Event, wire_type="job-started"):
    job: str
    attempt: int
    ticket: int
    node: str
    at: Time


class JobUsageSampled(Event, wire_type="job-usage-sampled"):
    job: str
    attempt: int
    node: str
    at: Time
    memory_bytes: int
    """The most since the last sample."""
    peak_memory_bytes: int
    usage: Usage | None = None
    age: float = 0
    """Seconds since the attempt started."""
    final: bool = False
    profile: str | None = None
    """Set on a final sample that shows what jobs of its owner and name need."""


class JobSuspended(Event, wire_type="job-suspended"):
    """It went beyond its request, and its processes are stopped until it is released or cancelled."""

    job: str
    ticket: int
    node: str
    resource: Resource
    peak_memory_bytes: int


class JobExited(Event, wire_type="job-exited"):
    job: str
    attempt: int
    ticket: int
    node: str
    at: Time
    outcome: Outcome
    exit_code: int | None = None
    detail: str | None = None
    peak_memory_bytes: int | None = None
    stdout_bytes: int | None = None
    stderr_bytes: int | None = None
    results: Results | None = None
    usage: Usage | None = None


class JobsReturned(Event, wire_type="jobs-returned"):
    """These jobs did not start here and never will."""

    node: str
    runs: tuple[Run, ...]
    unusable: bool = False
    """Set when their allocation can run no job at all, and should be closed."""


class AllocationClosed(Event, wire_type="allocation-closed"):
    """No process of the allocation remains."""

    allocation: str
