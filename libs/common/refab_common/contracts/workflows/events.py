"""The events about workflows. A *node* here is a vertex of a workflow's graph.

A node has up to three *steps*: a command before its job, the job, and a command after it. A workflow's *epoch* is a
number that rises with each hold or release, so that a report from before that is recognised.
"""

from typing import Annotated, Literal

from refab_common.contracts.base import (
    LEFT_OUT_IF_EMPTY,
    LEFT_OUT_IF_NONE,
    Digest,
    Event,
    Model,
    Reason,
    WorkerEvent,
)
from refab_common.contracts.jobs import JobSpec, Shape, State
from refab_common.contracts.jobs.changes import SpecChanges, check_changed_spec
from refab_common.contracts.jobs.notify import ChannelNames, Occasions
from refab_common.contracts.sensitive import Sensitive

WORKFLOW_TARGET = "+workflow"
"""Stands in a subject where a machine's name would, so that the workflow service reads only the events meant for it.

No machine's name starts with `+`. The name must not contain `@`, at which NATS 2.9 cuts a subject that passes between
servers.
"""


class NodeJobRequested(Event, wire_type="node-job-requested"):
    """The scheduler is to run one step of a workflow's node as a job."""

    workflow: str
    ticket: str
    """Identifies the step. It is made of the node's number and the step's number."""
    epoch: int
    spec: JobSpec
    environment: Annotated[Digest | None, Sensitive.OMITTED]
    owner: Annotated[str, Sensitive.USER]
    unix_user: Annotated[str | None, Sensitive.OMITTED] = None
    namespace: str
    id: str | None = None
    """An id that was reserved for the job."""
    changes: Annotated[SpecChanges | None, LEFT_OUT_IF_NONE] = None
    """What updates of the workflow have changed. The scheduler applies it to `spec`."""

    def changed_spec(self) -> JobSpec:
        """Raises BadInput if the changes do not suit the job, as can happen to one that was read from a file."""
        if not self.changes:
            return self.spec
        changed = self.changes.applied_to(self.spec)
        check_changed_spec(self.spec, changed)
        return changed


class WorkflowChanged(Event, wire_type="workflow-changed"):
    """A workflow was cancelled, held or released, and the scheduler is to do the same to its jobs."""

    workflow: str
    action: Literal["cancel", "hold", "release"]
    user: Annotated[str, Sensitive.USER]
    epoch: int | None = None
    tickets: tuple[str, ...] | None = None
    """Set if only the jobs with these tickets are meant."""
    stop: Annotated[bool, LEFT_OUT_IF_EMPTY] = False
    """For a hold: the running jobs are stopped and held too."""


class WorkflowStarted(Event, wire_type="workflow-started"):
    """A workflow was submitted, or is being rescued."""

    workflow: str
    name: str
    owner: Annotated[str, Sensitive.USER]
    nodes: int
    rescue: bool = False
    notify: Occasions = ()
    notify_via: ChannelNames = ()


class WorkflowNodeFinished(Event, wire_type="workflow-node-finished"):
    """A node has ended without succeeding. There is no such event for a node that succeeds."""

    workflow: str
    node: str
    state: State
    reason: Reason | None = None


class WorkflowFinished(Event, wire_type="workflow-finished"):
    """A workflow has succeeded, failed or been cancelled."""

    workflow: str
    state: State


class UpcomingJobs(Model):
    needs: Shape
    jobs: int


class UpcomingJobsChanged(Event, wire_type="upcoming-jobs-changed"):
    """Lists the jobs that a workflow will soon submit and that need functions or an image of the catalogue.

    These are the jobs of the nodes whose unfinished parents are all running. The list replaces the workflow's previous
    one, so an empty list withdraws them all.
    """

    workflow: str
    upcoming: tuple[UpcomingJobs, ...]


class NodeJobChanged(WorkerEvent, wire_type="node-job-changed"):
    """The scheduler reports on the job of a workflow's node. One that it refused, or has no room for yet, has no id."""

    node: str = WORKFLOW_TARGET
    worker: str = ""
    workflow: str
    ticket: str
    epoch: int
    """The `epoch` of the last `workflow-changed` that held or released this job."""
    job: str | None
    state: State
    exit_code: int | None = None
    reason: Reason | None = None
    warnings: Annotated[tuple[str, ...], Sensitive.OMITTED] = ()
    """In the first report about a job, the warnings that a user would have got for submitting it."""
