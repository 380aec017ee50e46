"""What the scheduler answers."""

from typing import Any, Literal

from pydantic import Field

from refab_common.contracts.base import Command, Digest, Done, Model, Name, Query, Reason, Time
from refab_common.contracts.jobs import Job, JobSpec, State
from refab_common.contracts.policy import Namespace


class Submitted(Model):
    id: str
    jobs: int
    warnings: tuple[str, ...] = ()


class SubmitJob(Command[Submitted], wire_type="submit-job"):
    service = "scheduler"
    spec: JobSpec
    environment: Digest | None = None
    """A JSON object of variables, in the file store."""
    owner: str
    unix_user: str | None = None
    """Whom a root worker runs it as. The gateway takes it from the owner's record, and never from a request."""
    namespace: Name = "default"
    key: str = Field(min_length=1, max_length=128)
    """Sending the same key again within an hour gives the same job."""
    id: str | None = None
    """One that was reserved for it."""
    ended: dict[str, State] = Field(default_factory=dict)
    """How those of the jobs in `spec.after` that have ended did so."""


class Reserved(Model):
    id: str


class ReserveId(Command[Reserved], wire_type="reserve-id"):
    """For a workflow, or a job that has to know its id beforehand. With `claim`, it only checks an earlier one."""

    service = "scheduler"
    owner: str
    namespace: Name = "default"
    claim: str | None = None


class Rescued(Model):
    jobs: int
    is_stale: bool = False
    """The submission has changed since the command was made. Find it anew."""


class RescueJobs(Command[Rescued], wire_type="rescue-jobs"):
    """As `FindRescuable` made it, with `ended` brought up to date for the conditions in `after`."""

    service = "scheduler"
    submission: int
    round: int
    body: str | None
    index: int | None
    jobs: tuple[tuple[State, str], ...]
    last: int | None
    """Where to go on looking."""
    after: tuple[str, ...]
    ended: dict[str, State] = Field(default_factory=dict)


class FindRescuable(Query[RescueJobs], wire_type="find-rescuable"):
    service = "scheduler"
    job: str
    after: int = -1


class Changed(Model):
    id: str
    jobs: int


class ChangeJob(Command[Changed], wire_type="change-job"):
    """Refused if none of the id's jobs is in a state that the action applies to."""

    service = "scheduler"
    job: str
    action: Literal["cancel", "hold", "release"]
    user: str
    key: str | None = Field(default=None, min_length=1, max_length=128)
    """Sending the same key again within an hour gives the same reply, and changes nothing."""


class GetJob(Query[Job], wire_type="get-job"):
    service = "scheduler"
    job: str


class JobPage(Model):
    jobs: tuple[Job, ...]
    next: str | None = None
    """Pass it as `after` for more. A page can be empty and still have a next."""


class ListJobs(Query[JobPage], wire_type="list-jobs"):
    """Jobs in the order of their ids. With `fold`, an array is one entry."""

    service = "scheduler"
    job: str | None = None
    state: State | None = None
    user: str | None = None
    namespace: str | None = None
    name: str | None = None
    since: Time | None = None
    fold: bool = False
    tried: bool = False
    """Only jobs that have been on a worker."""
    among: tuple[int, ...] | None = Field(default=None, max_length=1000)
    """Only these jobs and arrays."""
    after: str | None = None
    limit: int = Field(default=500, ge=1, le=1000)


class Counts(Model):
    jobs: dict[State, int]
    """Has every state, with 0 where there is none."""


class CountJobs(Query[Counts], wire_type="count-jobs"):
    service = "scheduler"


class ExpiredJobs(Model):
    submissions: tuple[int, ...]


class FindExpiredJobs(Query[ExpiredJobs], wire_type="find-expired-jobs"):
    """Those of the jobs and arrays whose records have expired."""

    service = "scheduler"
    submissions: tuple[int, ...] = Field(max_length=5000)


class Progress(Counts):
    settled: bool
    """Whether every job has ended or is held."""


class AwaitJobs(Query[Progress], wire_type="await-jobs"):
    """Answered as soon as the jobs have settled, or after `patience` seconds."""

    service = "scheduler"
    jobs: tuple[str, ...] = Field(min_length=1, max_length=50_000)
    patience: float = Field(default=0, ge=0, le=2)


class Explanation(Reason):
    id: str
    state: State
    advice: str | None = None
    """What would change it."""
    nodes: dict[str, int] = Field(default_factory=dict)
    """For a pending job: how many nodes each reason rules out."""
    nearest_miss: str | None = None
    """The node that comes closest, and what it lacks."""
    ahead: str | None = None
    """The job that it waits behind."""
    jobs_ahead: int = 0
    """How many of its own kind are before it."""
    expected_start: Time | None = None
    change: str | None = None
    """The smallest change that would let it run now."""
    pools: dict[str, Reason] = Field(default_factory=dict)
    """How each pool fares whose workers could run it. The code is `ready`, or names the pool's trouble."""


class ExplainJob(Query[Explanation], wire_type="explain-job"):
    service = "scheduler"
    job: str


class NamespaceView(Namespace):
    cpus: int | float
    memory_bytes: int
    gpus: int | float
    jobs: int
    """What is allocated now, as are the three above."""
    waiting: int


class Namespaces(Model):
    namespaces: tuple[NamespaceView, ...]


class ListNamespaces(Query[Namespaces], wire_type="list-namespaces"):
    service = "scheduler"


class SetNamespace(Command[Namespace], wire_type="set-namespace"):
    """Makes it, or replaces all that was said of it. Running jobs are left alone."""

    service = "scheduler"
    namespace: Namespace


class RemoveNamespace(Command[Done], wire_type="remove-namespace"):
    """Refused while it has unfinished jobs. Removing `default` only lifts its limits."""

    service = "scheduler"
    name: str


class PolicyView(Model):
    points: dict[str, tuple[str, ...]]
    """The plugins at each point, in order."""
    weights: dict[str, float]
    options: dict[str, dict[str, Any]]


class GetPolicy(Query[PolicyView], wire_type="get-policy"):
    service = "scheduler"
