"""The HTTP API's models of jobs, nodes, files and logs, where they differ from the services' own."""

from typing import Literal

from refab_common.contracts.base import BYTES_AS_BASE64, Digest, Model, Name, Reason, Text
from refab_common.contracts.image_builds import ImageBuildStatus
from refab_common.contracts.pools import PoolView
from refab_common.contracts.requests.inventory import DeviceView, NodeView
from refab_common.contracts.requests.runtime import BadEvent
from refab_common.contracts.requests.scheduler import Counts
from refab_common.contracts.resources import FunctionCounts, Image


class Status(Counts):
    workers: int
    """How many are ready."""
    pools: tuple[PoolView, ...] | None = None
    """None while the provisioner does not answer."""


class Nodes(Model):
    nodes: tuple[NodeView, ...]


class Devices(Model):
    devices: tuple[DeviceView, ...]


class StoredFile(Model):
    digest: Digest
    size: int


class OwnFile(Model):
    """A job's image, when it is an uploaded file. `type` and `functions` stand in for its manifest."""

    file: Digest
    name: Name = "image"
    type: Text | None = None
    functions: FunctionCounts | None = None


class ListedImage(Image):
    quarantined: Reason | None = None
    build: ImageBuildStatus | None = None
    """Set if the image has sources."""


WaitCause = Literal["jobs-ahead", "load", "outage", "held", "no-place", "dispatch"]


class WaitPart(Model):
    cause: WaitCause
    seconds: float
    detail: str
    """What took the most of them."""


class Wait(Model):
    """From a job's submission to its last start, less what its earlier attempts ran."""

    seconds: float
    parts: tuple[WaitPart, ...]
    """The longest first."""


class SetAside(Model):
    events: dict[str, tuple[BadEvent, ...]]
    """By service."""
    unreachable: tuple[str, ...] = ()


class LogPiece(Model):
    model_config = BYTES_AS_BASE64

    job: str
    attempt: int
    data: bytes = b""
    missing: int = 0
    """Bytes that the attempt wrote here, and that the monitor does not have."""
    cause: str | None = None
    """Why they are gone for good. Without one, they may yet arrive. With no count, all the job's output is gone."""
    path: str | None = None
    """The file on the monitor's machine."""
    cursor: str
    """Pass it back to go on after this piece."""
