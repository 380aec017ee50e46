"""The messages with which the options of a workflow's jobs are changed. A *node* is a vertex of a workflow's graph.

The gateway first sends `PreviewWorkflowUpdate`, then has the scheduler check and apply the update, and only then sends
`UpdateWorkflow`. So an update that the scheduler refuses changes no node either.
"""

from typing import Annotated

from refab_common.contracts.base import LEFT_OUT_IF_NONE, Command, Done, Event, Query
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.requests.updates import WorkflowJobsToUpdate
from refab_common.contracts.sensitive import Sensitive


class PreviewWorkflowUpdate(Query[WorkflowJobsToUpdate], wire_type="preview-workflow-update"):
    """Lists the jobs that an update of a workflow or a node would change, and checks the changes against them."""

    service = "workflow"
    id: str
    changes: SpecChanges
    for_rescue: bool = False
    """Looks at the nodes that a rescue would run. The fields below are then as in `RescueWorkflow`."""
    changes_for: Annotated[str | None, LEFT_OUT_IF_NONE] = None
    draft: str | None = None
    nodes: int = 0
    key: str | None = None


class UpdateWorkflow(Command[Done], wire_type="update-workflow"):
    """Changes the jobs that a workflow or a node submits from now on."""

    service = "workflow"
    id: str
    changes: SpecChanges
    user: Annotated[str, Sensitive.USER]
    new_name: str | None = None
    """Renames the workflow. It is not among the `changes`, because an export redacts only the names of jobs."""
    updated_jobs: tuple[str, ...] = ()
    """The jobs that the scheduler has already updated."""
    key: str | None = None
    """An idempotency key. A request with the key of one of the workflow's latest updates changes nothing."""


class WorkflowUpdated(Event, wire_type="workflow-updated"):
    """The options of a workflow's jobs, or of those within one of its nodes, have been changed."""

    workflow: str
    node: str | None = None
    """The name of the node, or None for the whole workflow."""
    changes: SpecChanges
    user: Annotated[str, Sensitive.USER]
    new_name: str | None = None
    """Set if the workflow itself was renamed."""
    late_tickets: tuple[str, ...] = ()
    """The jobs that were requested while the update was under way, and that the scheduler has yet to update."""
