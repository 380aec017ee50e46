"""The scheduler's request that changes the options of jobs after their submission, with its reply."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from refab_common.contracts.base import LEFT_OUT_IF_EMPTY, LEFT_OUT_IF_NONE, Command, Model
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.requests.job_filters import JobFilter
from refab_common.contracts.requests.scheduler import Changed
from refab_common.contracts.sensitive import Sensitive

UpdateResult = Literal["changed", "unsubmitted", "recalled", "running-changed", "running-unchanged", "ended"]


class UpdatedGroup(Model):
    """The jobs on which an update had the same effect."""

    result: UpdateResult
    """`changed` jobs were waiting or held, and `unsubmitted` ones are nodes of a workflow that have no job yet. Both
    have all the changes. `recalled` jobs get them when their worker has given them back. `running-changed` jobs have
    only the new time limit or name. The others are as they were.
    """
    jobs: int
    """How many jobs are in the group."""
    ids: str = ""
    """The jobs' ids, such as `42.[1-5,9]`. A long list is cut short, and ends with `...`."""
    message: Annotated[str, Sensitive.TEXT]
    """The effect, in words."""


class Updated(Changed):
    """Says what an update has changed and what it has not. `jobs` counts the jobs that got at least one change."""

    groups: tuple[UpdatedGroup, ...] = ()
    """The jobs, grouped by what the update did to them."""
    warnings: Annotated[tuple[str, ...], Sensitive.OMITTED] = ()


class UnsubmittedJob(Model):
    """The job that a workflow's node will submit, as it would be after an update."""

    spec: JobSpec
    namespace: str


class WorkflowJobsToUpdate(Model):
    """The jobs for which the id of a workflow, or of one of its nodes, stands in an update."""

    owner: Annotated[str, Sensitive.USER]
    submitted: tuple[str, ...] = ()
    """The ids of the jobs that the scheduler has. The steps before and after a node's job are not among them."""
    unsubmitted: int = 0
    """How many nodes have yet to submit their job."""
    examples: tuple[UnsubmittedJob, ...] = ()
    """One of those jobs for each different set of needs, for the admission plugins to check."""
    ended: int = 0
    """How many nodes have ended."""


class UpdateJobs(Command[Updated], wire_type="update-jobs"):
    """Changes the options of a job, an array or a workflow's jobs. If it is refused, no job has changed."""

    service = "scheduler"
    action: ClassVar[str] = "update"
    job: str
    changes: SpecChanges
    user: Annotated[str, Sensitive.USER]
    by_operator: bool = False
    """An operator may extend a time limit although a plugin objects."""
    waiting_only: bool = False
    """Leaves running jobs as they are."""
    workflow_jobs: WorkflowJobsToUpdate | None = None
    """Set if `job` is a workflow or one of its nodes."""
    filter: JobFilter | None = None
    """If this is set, it selects the jobs, and `job` only names them in the reply."""
    namespaces: tuple[str, ...] | None = None
    """With a filter, only the jobs in these namespaces are selected. None for an operator, who may use all."""
    admission_notes: Annotated[tuple[str, ...], Sensitive.OMITTED, LEFT_OUT_IF_EMPTY] = ()
    """What the admission webhook has amended. The reply has these among its warnings, and so has a repeated one."""
    reviewed_options: Annotated[SpecChanges | None, LEFT_OUT_IF_NONE] = None
    """The options that the admission webhook has allowed together. No job may end up with any others."""
    key: str | None = Field(default=None, min_length=1, max_length=128)
    """An idempotency key. Sending the same key again within an hour gives the same reply, and changes nothing."""
