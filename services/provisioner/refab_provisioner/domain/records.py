"""What the provisioner remembers, what it asks of a site, and what a site tells it."""

from dataclasses import dataclass, field
from math import inf
from typing import Literal

from pydantic import Field

from refab_common.contracts.base import Duration, Model, Notice, Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.pools import Pool

SiteState = Literal["queued", "running", "ended"]
PilotState = Literal["submitting", "queued", "running", "unknown", "ending"]


class ProvisionerSettings(Model):
    pilot_interval: Duration = 1.0
    """The least time between two submissions of one pool."""
    pilot_backoff: Duration = 10.0
    """The pause after a failed pilot. Each further one is three times as long."""
    pilot_tries: int = 5
    """So many failures in a row stop a pool."""
    pilot_missing_patience: Duration = 120.0
    """For how long a site may leave a pilot out of its listing before the pilot is cancelled."""
    pilot_start_patience: Duration = 600.0
    """For how long a pilot may run before its workers have joined."""


@dataclass(slots=True)
class Demand:
    needs: Shape
    waiting: int
    since: float
    """When jobs of the shape began to wait."""
    code: str = ""


@dataclass(slots=True)
class Worker:
    key: str
    incarnation: str | None = None
    """Set once it has reported."""
    state: str = "joining"
    since: float = 0
    ends_at: float | None = None
    running: int = 0
    has_run: bool = False
    draining: bool = False
    has_left: bool = False
    """In order, as against dying."""

    @property
    def is_alive(self) -> bool:
        return self.state in ("ready", "leaving")

    @property
    def stay(self) -> float:
        """The time that it had left when it joined."""
        return inf if self.ends_at is None else max(0.0, self.ends_at - self.since)


@dataclass(slots=True)
class Pilot:
    """It counts against its pool's cap from before its submission until the site has confirmed its end."""

    name: str
    pool: str
    nodes: int
    walltime: float
    round: int
    """How many failures came before it. Pilots that fail together count as one failure."""
    since: float
    """Of its state."""
    state: PilotState = "submitting"
    workers: dict[str, Worker] = field(default_factory=dict)
    started_at: float | None = None
    gone: bool = False
    """The site has said that it ended."""
    fault: str | None = None
    exits: int = 0
    """On so many nodes its script has ended."""

    @property
    def places(self) -> int:
        """Of the cap. A worker frees its own once it is known to be gone, and only the site's word frees the last."""
        stopped = sum(worker.state == "stopped" for worker in self.workers.values())
        return max(1, self.alive, self.nodes - max(stopped, self.exits))

    @property
    def has_joined(self) -> bool:
        return any(worker.incarnation for worker in self.workers.values())

    @property
    def number(self) -> int:
        return int(self.name.rpartition("-")[2])

    @property
    def alive(self) -> int:
        return sum(worker.is_alive for worker in self.workers.values())

    @property
    def coming(self) -> int:
        joined = sum(bool(worker.incarnation) for worker in self.workers.values())
        return 0 if self.state == "ending" else min(self.nodes - joined, self.places - self.alive)


@dataclass(slots=True)
class PoolRecord:
    spec: Pool
    key: str
    pilots_made: int = 0
    next_at: float = 0
    """No pilot is submitted before this."""
    failures: int = 0
    failure: Reason | None = None
    early_deaths: int = 0
    """Pilots in a row whose workers joined and died at once. Those that were made together count as one."""
    made_at_death: int = 0
    """`pilots_made` at the last of these."""
    site_error: str | None = None
    ends_at: float | None = None
    """Of a static pool, from its first worker on."""
    ended: bool = False
    removal: Literal["remove", "remove-now"] | None = None
    declined: list[str] = field(default_factory=list)
    """Shapes that waited while one of its workers sat idle."""
    short_stay: float | None = None
    """The time that workers had, if the latest of these was declined for needing more."""
    succeeded: int = 0
    failed: int = 0
    announced: str = ""

    @property
    def prefix(self) -> str:
        """Of its pilots' names."""
        return f"{self.spec.name}-{self.key[:6]}-"


# Effects


@dataclass(slots=True)
class Submit:
    """Never repeated: after a crash, the pilot is looked for by its name."""

    pool: Pool
    pilot: str
    nodes: int
    walltime: float


@dataclass(slots=True)
class Withdraw:
    """Cancel the pilot, read its stderr and remove its files. With `regardless`, even if the cancel fails."""

    pool: Pool
    pilot: str
    regardless: bool


# Their results


class PilotSubmitted(Notice, wire_type="pilot-submitted"):
    pilot: str
    error: str | None = None


class PilotWithdrawn(Notice, wire_type="pilot-withdrawn"):
    pilot: str
    stderr: str = ""


class SiteListed(Notice, wire_type="site-listed"):
    pool: str
    pilots: dict[str, tuple[SiteState, str]]
    """Each with the site's own word on it."""
    exits: dict[str, int] = Field(default_factory=dict)
    """By pilot, on how many nodes its script has ended."""


class SiteFailed(Notice, wire_type="site-failed"):
    pool: str
    error: str
