"""The facts that `refab doctor` judges."""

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
    version: str
    clock: Time
    disk: Disk
    database: DatabaseVitals | None = None
    has_standby: bool = False
    set_aside: int = 0
    memory_cgroups: bool | None = None
    """Whether a worker may make them. None for a service, and for a worker that was told not to."""


class GetVitals(Query[Vitals], wire_type="get-vitals"):
    """For any service that has a core. The sender names it."""


class PartHealth(Model):
    name: str
    vitals: Vitals | None = None
    """None if it does not answer."""
    skew_seconds: float = 0
    """By at least this much its clock is ahead of the gateway's."""


class BusServer(Model):
    address: str
    problem: str | None = None
    version: str | None = None
    certificate_ends_at: Time | None = None
    """None without TLS."""


class StreamHealth(Model):
    name: str
    problem: str | None = None
    replicas: int = 0
    behind: tuple[str, ...] = ()
    """The servers whose copy is offline or not current."""


class Health(Model):
    parts: tuple[PartHealth, ...]
    """The gateway first, then the services, then the workers of the nodes that are ready."""
    connected: bool
    """Whether the gateway is on the bus."""
    servers: tuple[BusServer, ...]
    streams: tuple[StreamHealth, ...]
