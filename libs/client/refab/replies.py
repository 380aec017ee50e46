"""The replies that the gateway puts together itself. All others are the services' own."""

from refab_common.contracts.base import Digest, Model
from refab_common.contracts.requests import BadEvent, Counts, DeviceView, NodeView, OutputChunk


class Status(Counts):
    workers: int
    """How many are ready."""


class Nodes(Model):
    nodes: tuple[NodeView, ...]


class Devices(Model):
    devices: tuple[DeviceView, ...]


class StoredFile(Model):
    digest: Digest
    size: int


class SetAside(Model):
    events: dict[str, tuple[BadEvent, ...]]
    """By service."""
    unreachable: tuple[str, ...] = ()


class LogPiece(Model):
    model_config = OutputChunk.model_config

    job: str
    attempt: int
    data: bytes = b""
    missing: int = 0
    """Bytes that the attempt wrote after `data`, and that the monitor does not have."""
    path: str | None = None
    """The file on the monitor's machine."""
    cursor: str
    """Pass it back to go on after this piece."""
