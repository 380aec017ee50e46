"""The provisioner's stored records, the effects that it orders at a site, and the notices that report their results.

To *withdraw* a pilot is to cancel it and remove its files. A pool's *cap* is the most workers that it may have, and a
*static* pool is one that keeps a fixed number of them.
"""

from dataclasses import dataclass, field
from math import inf
from typing import Annotated, Literal

from pydantic import Field

from refab_common.contracts.base import Duration, Model, Notice, Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.pools import Pool
from refab_common.contracts.sensitive import Sensitive

SiteState = Literal["queued", "running", "ended"]
PilotState = Literal["submitting", "queued", "running", "unknown", "ending"]


class ProvisionerSettings(Model):
    """The settings that affect the provisioner's decisions."""

    pilot_interval: Duration = 1.0
    """The least time between two submissions of one pool."""
    pilot_backoff: Duration = 10.0
    """The pause after a failed pilot. Each further one is three times as long."""
    pilot_tries: int = 5
    """A pool stops submitting after this many failures in a row."""
    pilot_missing_patience: Duration = 120.0
    """For how long a site may leave a pilot out of its listing before the pilot is cancelled."""
    pilot_start_patience: Duration = 600.0
    """For how long a pilot may run before its workers have joined."""


@dataclass(slots=True)
class Demand:
    """The jobs of one shape that wait for a node, as the scheduler last announced them."""

    needs: Shape
    waiting: int
    since: float
    """When jobs of the shape began to wait."""
    code: str = ""
    """The code of the reason why they wait."""


@dataclass(slots=True)
class PilotWorker:
    """One of a pilot's workers, from the moment that it asks to join."""

    key: str
    """The key of its request to join, by which a repeated request is recognised."""
    incarnation: str | None = None
    """The id of the worker, which is known once the inventory has announced its node."""
    state: str = "joining"
    since: float = 0
    """When it joined."""
    ends_at: float | None = None
    """When its wall time ends."""
    running: int = 0
    """The number of jobs that it is running."""
    has_run: bool = False
    draining: bool = False
    has_left: bool = False
    """Whether it left in an orderly way, and did not die."""

    @property
    def is_alive(self) -> bool:
        return self.state in ("ready", "leaving")

    @property
    def time_left_at_join(self) -> float:
        """The seconds of wall time that it had left when it joined."""
        return inf if self.ends_at is None else max(0.0, self.ends_at - self.since)


@dataclass(slots=True)
class Pilot:
    """A job at a site that starts one worker on each of its nodes.

    It counts against its pool's cap from before its submission until the site has confirmed its end.
    """

    name: str
    pool: str
    nodes: int
    walltime: float
    round: int
    """The pool's `failures` when it was made. Pilots of the same round that fail count as one failure."""
    since: float
    """When it entered its state."""
    state: PilotState = "submitting"
    workers: dict[str, PilotWorker] = field(default_factory=dict)
    started_at: float | None = None
    gone: bool = False
    """Whether the site has said that it ended."""
    fault: Annotated[str | None, Sensitive.TEXT] = None
    """Why it is being cancelled, if that is a failure."""
    exits: int = 0
    """The number of nodes on which its script has ended."""

    @property
    def counted_workers(self) -> int:
        """How many workers it counts as against the pool's cap.

        A worker stops counting once it is known to be gone. The last one counts until the site confirms the pilot's
        end.
        """
        stopped = sum(worker.state == "stopped" for worker in self.workers.values())
        return max(1, self.live_workers, self.nodes - max(stopped, self.exits))

    @property
    def has_joined(self) -> bool:
        return any(worker.incarnation for worker in self.workers.values())

    @property
    def number(self) -> int:
        return int(self.name.rpartition("-")[2])

    @property
    def live_workers(self) -> int:
        return sum(worker.is_alive for worker in self.workers.values())

    @property
    def expected_workers(self) -> int:
        """The number of its workers that have yet to join, and still can."""
        joined = sum(bool(worker.incarnation) for worker in self.workers.values())
        return 0 if self.state == "ending" else min(self.nodes - joined, self.counted_workers - self.live_workers)


@dataclass(slots=True)
class PoolRecord:
    """A pool's description, and all that the provisioner has learnt about it."""

    spec: Pool
    key: str
    """The key of the request that added it, by which a repeated request is recognised."""
    pilots_made: int = 0
    next_at: float = 0
    """No pilot is submitted before this."""
    failures: int = 0
    """The number of failed pilots in a row. `failure` describes the latest."""
    failure: Reason | None = None
    early_deaths: int = 0
    """The number of pilots in a row whose workers died soon after joining. Those made together count as one."""
    made_at_death: int = 0
    """The value of `pilots_made` at the last early death."""
    site_error: Annotated[str | None, Sensitive.TEXT] = None
    ends_at: float | None = None
    """When a static pool ends. It is set when the first worker joins."""
    ended: bool = False
    removal: Literal["remove", "remove-now"] | None = None
    declined: list[str] = field(default_factory=list)
    """The ids of the shapes that it no longer grows for, because they waited while one of its workers sat idle."""
    short_stay: float | None = None
    """The wall time that its workers had left on joining, if the latest shape was declined for needing more."""
    succeeded: int = 0
    failed: int = 0
    announced: str = ""
    """The state that the last `pool-changed` event gave."""

    @property
    def prefix(self) -> str:
        """The beginning of its pilots' names, which differs from that of an earlier pool of the same name."""
        return f"{self.spec.name}-{self.key[:6]}-"


# Effects


@dataclass(slots=True)
class SubmitPilot:
    """Submits a pilot. It is never repeated: after a crash, the pilot is looked for at the site by its name."""

    pool: Pool
    pilot: str
    nodes: int
    walltime: float


@dataclass(slots=True)
class WithdrawPilot:
    """Cancels a pilot, reads its stderr and removes its files. With `regardless`, a failed cancel is ignored."""

    pool: Pool
    pilot: str
    regardless: bool


# Their results


class PilotSubmitted(Notice, wire_type="pilot-submitted"):
    """The site has taken the pilot, unless there is an `error`."""

    pilot: str
    error: Annotated[str | None, Sensitive.MESSAGE] = None


class PilotWithdrawn(Notice, wire_type="pilot-withdrawn"):
    """The pilot is cancelled and its files are removed. `stderr` is the end of its log."""

    pilot: str
    stderr: Annotated[str, Sensitive.TEXT] = ""


class SiteListed(Notice, wire_type="site-listed"):
    """The result of polling a pool's site."""

    pool: str
    pilots: dict[str, tuple[SiteState, str]]
    """Each pilot's state, and the site's own text about it."""
    exits: dict[str, int] = Field(default_factory=dict)
    """For each pilot, the number of nodes on which its script has ended."""


class SiteFailed(Notice, wire_type="site-failed"):
    """The site did not answer a listing or a cancel."""

    pool: str
    error: Annotated[str, Sensitive.MESSAGE]
