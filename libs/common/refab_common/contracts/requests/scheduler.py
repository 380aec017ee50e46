"""The requests that the scheduler answers, which are about jobs, namespaces and the policy."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from refab_common.contracts.base import (
    LEFT_OUT_IF_EMPTY,
    LEFT_OUT_IF_NONE,
    Command,
    Digest,
    Done,
    Model,
    Name,
    Query,
    Reason,
    Time,
)
from refab_common.contracts.jobs import Attempt, Job, JobSpec, State, split_states
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.jobs.failures import FailureGroup
from refab_common.contracts.policy import Namespace
from refab_common.contracts.sensitive import Sensitive
from refab_common.errors import RefabError
from refab_common.limits import LONGEST_WAIT_SECONDS

UnsuccessfulIndexes = Annotated[dict[str, str], Field(exclude_if=lambda value: not value)]
"""For each array in a condition such as `each:42`, the indexes of its jobs that have failed or were cancelled."""


class Submitted(Model):
    id: str
    """The id of the new job or array."""
    jobs: int
    """How many jobs were submitted."""
    warnings: tuple[str, ...] = ()
    """What the submitter should know, although the submission was accepted."""


class SubmitJob(Command[Submitted], wire_type="submit-job"):
    """Submits a job or an array."""

    service = "scheduler"
    spec: JobSpec
    environment: Annotated[Digest | None, Sensitive.OMITTED] = None
    """The job's environment variables, as a JSON object in the file store."""
    owner: Annotated[str, Sensitive.USER]
    unix_user: Annotated[str | None, Sensitive.OMITTED] = None
    """The Unix user as whom a root worker runs the job. The gateway takes it from the owner's account."""
    namespace: Name = "default"
    key: str = Field(min_length=1, max_length=128)
    """An idempotency key. Sending the same key again within an hour gives the same job."""
    id: str | None = None
    """An id that `ReserveId` has reserved for this job."""
    ended: dict[str, State] = Field(default_factory=dict)
    """The final state of each job in `spec.after` that has already ended."""
    unsuccessful: UnsuccessfulIndexes = Field(default_factory=dict)


class SubmittedBatch(Model):
    """What became of a batch of submissions, which are accepted in order until one is refused."""

    accepted: tuple[Submitted, ...]
    """The submissions that are now queued, in the order of the batch."""
    refusal: Reason | None = None
    """Why the submission after the accepted ones was refused. Those after it were not looked at."""

    @classmethod
    def cut_short(cls, accepted: list[Submitted], error: RefabError) -> Self:
        return cls(accepted=tuple(accepted), refusal=Reason(code=error.code, message=str(error)))


class SubmitBatch(Command[SubmittedBatch], wire_type="submit-batch"):
    """Submits several jobs or arrays, which then share one request and one commit."""

    service = "scheduler"
    submissions: tuple[SubmitJob, ...]


class Reserved(Model):
    id: str
    """The id that is now reserved for the caller."""


class ReserveId(Command[Reserved], wire_type="reserve-id"):
    """Reserves an id for a workflow, or for a job that must know its id beforehand.

    With `claim`, it only checks that this id was reserved earlier.
    """

    service = "scheduler"
    owner: Annotated[str, Sensitive.USER]
    namespace: Name = "default"
    claim: str | None = None


class Rescued(Model):
    jobs: int
    is_stale: bool = False
    """The submission has changed since the command was made. Send `FindRescuable` again."""
    warnings: Annotated[tuple[str, ...], LEFT_OUT_IF_EMPTY] = ()


class RescueJobs(Command[Rescued], wire_type="rescue-jobs"):
    """Runs again the jobs of a submission that did not succeed.

    `FindRescuable` makes this command from the archive, which the core cannot read. The sender only brings `ended` up
    to date for the conditions in `after`.
    """

    service = "scheduler"
    submission: int
    round: int
    """How many rescues of this submission the scheduler had counted when the command was made. It shows a stale one."""
    body: Annotated[str | None, Sensitive.NESTED]
    """The submission's record as JSON, if it has ended and so is only in the archive."""
    index: int | None
    """The one job of an array that is meant, or None for all of them."""
    jobs: Annotated[tuple[tuple[State, str], ...], Sensitive.NESTED]
    """The final state and the archived record, as JSON, of each job to run again."""
    last: int | None
    """If there may be more such jobs, pass this as `after` to the next `FindRescuable`."""
    after: tuple[str, ...]
    """The jobs that the submission waits for, as in `JobSpec.after`. `ended` has the final states of such jobs."""
    ended: dict[str, State] = Field(default_factory=dict)
    unsuccessful: UnsuccessfulIndexes = Field(default_factory=dict)
    only_shortens: bool = False
    """A gang's records must all fit in one command. If they do not, commands of this kind first move the members'
    attempts out of those records. They run nothing again, and their reply is `is_stale`.
    """
    changes: Annotated[SpecChanges | None, LEFT_OUT_IF_NONE] = None
    """New options for the jobs that run again. The sender adds this and the fields below."""
    user: Annotated[str | None, Sensitive.USER, LEFT_OUT_IF_NONE] = None
    reviewed_options: Annotated[SpecChanges | None, LEFT_OUT_IF_NONE] = None
    """As in `UpdateJobs`."""


class FindRescuable(Query[RescueJobs], wire_type="find-rescuable"):
    """Returns the command that rescues a job or an array, or the next part of a large array."""

    service = "scheduler"
    job: str
    after: int = -1
    """Continues after the job with this index."""


class TrackArrayFailures(Command[Done], wire_type="track-array-failures"):
    """Has the scheduler remember for a minute which jobs of an array fail or are cancelled from now on.

    Send it before `FindUnsuccessful`. That reply can then be used in a command although more jobs have failed since.
    """

    service = "scheduler"
    job: str


class Unsuccessful(Model):
    indexes: str
    """It is written like `1,3,10-20`, and is empty if there are none."""


class FindUnsuccessful(Query[Unsuccessful], wire_type="find-unsuccessful"):
    """Returns the indexes of an array's jobs that have failed or were cancelled."""

    service = "scheduler"
    job: str


class Changed(Model):
    """Says how many jobs a command has changed."""

    id: str
    """The id of the job, array or workflow that the command was about."""
    jobs: int
    """How many jobs it has changed."""
    warnings: Annotated[tuple[str, ...], LEFT_OUT_IF_EMPTY] = ()
    """After a rescue or an update, the admission plugins' warnings about the new options."""


class ChangeJob(Command[Changed], wire_type="change-job"):
    """Cancels, holds or releases jobs. It is refused if none of the id's jobs is in a state that allows that."""

    service = "scheduler"
    job: str
    action: Literal["cancel", "hold", "release"]
    user: Annotated[str, Sensitive.USER]
    key: str | None = Field(default=None, min_length=1, max_length=128)
    """An idempotency key. Sending the same key again within an hour gives the same reply, and changes nothing."""
    stop: Annotated[bool, LEFT_OUT_IF_EMPTY] = False
    """For a hold: also ends the attempts of running jobs, which does not count against their retries."""


class FoundId(Model):
    id: str


class FindBySlurmId(Query[FoundId], wire_type="find-by-slurm-id"):
    """Finds the job of an array that has this integer as its Slurm id. If none has, the reply is the integer itself."""

    service = "scheduler"
    slurm_id: int


class GetJob(Query[Job], wire_type="get-job"):
    """Describes one job. Like a list of jobs, it has only the latest attempts, and `ListAttempts` gives the others."""

    service = "scheduler"
    job: str


class AttemptPage(Model):
    attempts: tuple[Attempt, ...]
    """The attempts of this page, the oldest first."""
    next: int | None = None
    """Pass this as `after` to get the next page."""


class ListAttempts(Query[AttemptPage], wire_type="list-attempts"):
    """Lists a page of a job's attempts in the order of their numbers."""

    service = "scheduler"
    job: str
    after: int = Field(default=0, ge=0, lt=2**31)
    """Begins after the attempt with this number."""
    limit: int = Field(default=200, ge=1, le=1000)
    """The most attempts that the page may have."""


class JobPage(Model):
    jobs: tuple[Job, ...]
    """The jobs of this page."""
    next: str | None = None
    """Pass this as `after` to get the next page. A page can be empty and still have a next one."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_omitted_arrays(cls, page: Any) -> Any:
        """Reads the JSON of a `CompactJobPage`. The jobs of an array then share one spec, which is validated once."""
        jobs = page.get("jobs") if isinstance(page, dict) else None
        for previous, job in pairwise(jobs if isinstance(jobs, list) else ()):
            is_omitted = isinstance(job, dict) and isinstance(job.get("spec"), dict) and "array" not in job["spec"]
            if is_omitted and job["id"].partition(".")[0] == previous["id"].partition(".")[0]:
                job["spec"] = previous["spec"] = JobSpec.model_validate(previous["spec"], extra="ignore")
        return page


class CompactJobPage(JobPage):
    """A page whose JSON gives `spec.array` only for the first of several jobs with one spec, as it can be very long."""

    def model_dump_json(self, **options: Any) -> str:
        pairs = enumerate(pairwise(self.jobs), 1)
        repeated = {at: {"spec": {"array"}} for at, (previous, job) in pairs if job.repeats_spec_of(previous)}
        return super().model_dump_json(exclude={"jobs": repeated}, **options)


class ListJobs(Query[JobPage], wire_type="list-jobs"):
    """Lists a page of jobs in the order of their ids. With `fold`, a whole array is one entry."""

    service = "scheduler"
    job: str | None = None
    """Lists only the jobs that belong to this id, such as those of one array."""
    state: Annotated[State | tuple[State, ...], BeforeValidator(split_states)] | None = None
    """Lists only the jobs that are in this state, or in one of these."""
    user: str | None = None
    """Lists only the jobs of this owner."""
    namespace: str | None = None
    """Lists only the jobs in this namespace."""
    name: str | None = None
    """Lists only the jobs with this name."""
    since: Time | None = None
    active_since: Annotated[Time | None, LEFT_OUT_IF_NONE] = None
    """Leaves out the jobs and whole arrays that had ended before this time. It has no effect together with `job`."""
    fold: bool = False
    """Lists a whole array as one entry."""
    tried: bool = False
    """Lists only the jobs that have been given to a worker."""
    among: tuple[int, ...] | None = Field(default=None, max_length=1000)
    """Lists only the jobs and arrays with these ids."""
    after: str | None = None
    """Continues a list. Pass the `next` of the page before."""
    limit: int = Field(default=500, ge=1, le=1000)
    """The most jobs that the page may have."""
    compact: bool = False
    """Asks for a `CompactJobPage`."""

    @property
    def states(self) -> tuple[State, ...]:
        """The states that are asked for. It is empty if any will do."""
        return (self.state,) if isinstance(self.state, str) else self.state or ()


class Counts(Model):
    jobs: dict[State, int]
    """The number of jobs in each state, including the states that have none."""


class CountJobs(Query[Counts], wire_type="count-jobs"):
    service = "scheduler"


class ExpiredJobs(Model):
    submissions: tuple[int, ...]


class FindExpiredJobs(Query[ExpiredJobs], wire_type="find-expired-jobs"):
    """Returns those of the jobs and arrays whose records have expired."""

    service = "scheduler"
    submissions: tuple[int, ...] = Field(max_length=5000)


class Progress(Counts):
    settled: bool
    """Whether every job has ended or is held."""


class AwaitJobs(Query[Progress], wire_type="await-jobs"):
    """Is answered as soon as all the jobs have ended or are held, or else after `patience` seconds."""

    service = "scheduler"
    jobs: tuple[str, ...] = Field(min_length=1, max_length=50_000)
    """The ids of the jobs, arrays or workflows to wait for."""
    patience: float = Field(default=0, ge=0, le=LONGEST_WAIT_SECONDS)
    """The longest time to wait."""
    until_change: bool = False
    """Also answers as soon as any of the jobs changes, which suits a progress bar."""


class AwaitJob(Query[Job], wire_type="await-job"):
    """Gives the job as soon as it has ended or is held, or else after `patience` seconds. An array is one entry."""

    service = "scheduler"
    job: str
    attempt: int | None = None
    """Also answers as soon as the attempt with this number has ended."""
    patience: float = Field(default=0, ge=0, le=LONGEST_WAIT_SECONDS)


class Explanation(Reason):
    """Why a job is in its state, as `refab why` shows it."""

    id: str
    """The id of the job that is explained."""
    state: State
    """The job's state."""
    advice: str | None = None
    """What the user can do about it."""
    nodes: dict[str, int] = Field(default_factory=dict)
    """For a pending job, how many nodes each reason rules out."""
    nearest_miss: str | None = None
    """The node that comes closest to fitting the job, and what it lacks."""
    ahead: str | None = None
    """The job that this one waits behind."""
    jobs_ahead: int = 0
    """How many jobs of the same shape are before this one."""
    expected_start: Time | None = None
    """When the job should start, if the scheduler can tell."""
    change: str | None = None
    """The smallest change to the job that would let it run now."""
    pools: dict[str, Reason] = Field(default_factory=dict)
    """The state of each pool whose workers could run the job. The code is `ready`, or names the pool's problem."""
    failures: tuple[FailureGroup, ...] = ()
    """The jobs that have failed so far, in groups of those that failed alike. The largest group comes first."""
    has_more_failures: bool = False
    """There are too many failures to group them all, so `failures` has only the first."""


class ExplainJob(Query[Explanation], wire_type="explain-job"):
    service = "scheduler"
    job: str


class NamespaceView(Namespace):
    """A namespace with what its jobs use now."""

    cpus: int | float
    """The CPUs that are allocated to its jobs now."""
    memory_bytes: int
    """The memory that is allocated to its jobs now."""
    gpus: int | float
    """The GPUs that are allocated to its jobs now."""
    jobs: int
    """How many of its jobs have an allocation now."""
    waiting: int
    """How many of its jobs wait."""
    queued_jobs: int = 0
    """All its unfinished jobs."""
    stored_bytes: int | None = None
    """What it keeps in the file store. The gateway fills this in, unless its database is away."""


class Namespaces(Model):
    namespaces: tuple[NamespaceView, ...]
    """All namespaces."""


class ListNamespaces(Query[Namespaces], wire_type="list-namespaces"):
    service = "scheduler"


class SetNamespace(Command[Namespace], wire_type="set-namespace"):
    """Creates a namespace, or replaces all of its settings. Running jobs are left alone."""

    service = "scheduler"
    namespace: Namespace


class ChangeNamespace(Command[Namespace], wire_type="change-namespace"):
    """Changes some settings of a namespace, which it creates if it is new. Running jobs are left alone."""

    service = "scheduler"
    namespace: Namespace
    fields: tuple[str, ...]
    """The fields of `namespace` that are meant. The others keep their present values."""


class RemoveNamespace(Command[Done], wire_type="remove-namespace"):
    """Removes a namespace, unless it has unfinished jobs. Removing `default` only lifts its limits."""

    service = "scheduler"
    name: str


class ExpectNodeChange(Command[Done], wire_type="expect-node-change"):
    """Says that the inventory has changed a node. New allocations wait for their grants until that is read."""

    service = "scheduler"
    node: str


class PolicyView(Model):
    """The policy that the scheduler is running with."""

    points: dict[str, tuple[str, ...]]
    """The plugins at each extension point, in order."""
    weights: dict[str, float]
    """The weight of each plugin that scores nodes."""
    options: dict[str, dict[str, Any]]
    """The options of each plugin, by the plugin's name."""


class GetPolicy(Query[PolicyView], wire_type="get-policy"):
    service = "scheduler"
