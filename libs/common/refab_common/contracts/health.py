"""The facts about a cluster's health that `refab doctor` judges."""

from typing import Literal

from refab_common.contracts.base import Model, Query, Time


class Disk(Model):
    folder: str
    free_bytes: int
    total_bytes: int


class DatabaseVitals(Model):
    kind: Literal["sqlite", "postgresql"]
    superuser: bool = False
    syncs: bool = True
    """Whether a commit survives a power cut."""


class Vitals(Model):
    """What one service or worker reports about itself."""

    version: str
    clock: Time
    disk: Disk
    database: DatabaseVitals | None = None
    has_standby: bool = False
    set_aside: int = 0
    """How many inputs made a step raise, and wait for an operator."""
    memory_cgroups: bool | None = None
    """Whether a worker can create memory cgroups. None for a service, and for a worker that was told not to."""


class GetVitals(Query[Vitals], wire_type="get-vitals"):
    """Asks for the vitals of any service that has a core, or of a worker. The sender says which one."""


class PartHealth(Model):
    """The health of one service or worker, as the gateway sees it."""

    name: str
    vitals: Vitals | None = None
    """None if the service or worker does not answer."""
    skew_seconds: float = 0
    """Its clock is ahead of the gateway's by at least this much."""
    refusal: str | None = None
    """The error of a service that does not answer because it has found its database missing or out of date."""


class BusServer(Model):
    address: str
    problem: str | None = None
    version: str | None = None
    certificate_ends_at: Time | None = None
    """None if the server does not use TLS."""


class StreamHealth(Model):
    name: str
    problem: str | None = None
    replicas: int = 0
    behind: tuple[str, ...] = ()
    """The servers whose copy of the stream is offline or out of date."""


class Health(Model):
    parts: tuple[PartHealth, ...]
    """The gateway comes first, then the services, and then the workers of the nodes that are ready."""
    connected: bool
    """Whether the gateway is connected to the bus."""
    servers: tuple[BusServer, ...]
    streams: tuple[StreamHealth, ...]
