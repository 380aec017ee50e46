"""The routes that submit, list and rescue workflows.

A graph can be too large for one request. The client sends its nodes in parts to a draft, and then starts the draft.
"""

import hashlib
from typing import Annotated, Any

from fastapi import Path
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from refab_common.contracts.base import Done
from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.jobs.notify import Notify
from refab_common.contracts.requests.admission import ReviewNodePriorities
from refab_common.contracts.requests.scheduler import Changed, Reserved, ReserveId
from refab_common.contracts.workflows import (
    AddNodes,
    GetGraph,
    Graph,
    ListWorkflows,
    Node,
    PrepareTask,
    RescueWorkflow,
    StartWorkflow,
    Task,
    Workflows,
    WorkflowView,
)
from refab_common.errors import BadInput
from refab_common.submission.graphs import in_parts
from refab_common.validation import checked
from refab_gateway.admission.reviews import review_changes, review_group_priorities
from refab_gateway.admission.workflows import NodeStep, review_nodes, review_steps
from refab_gateway.auth.callers import Caller
from refab_gateway.auth.privacy import visible_graph, visible_workflow
from refab_gateway.backend import Backend
from refab_gateway.filestore.environments import load_environment, load_process_settings, store_environment
from refab_gateway.http.inputs import RouteInput, fields_of
from refab_gateway.http.routing import RouteGroup
from refab_gateway.images.choice import check_image_path, with_image
from refab_gateway.queries.job_updates import rescue_workflow
from refab_gateway.queries.jobs import get_job
from refab_gateway.queries.notifications import NotifyCheck
from refab_gateway.queries.slurm_names import resolve_slurm_names
from refab_gateway.routes.parameters import CurrentBackend, CurrentCaller, Environment, FromQuery, RequestedNamespace
from refab_gateway.routes.updates import ChangesInput
from refab_gateway.storage.stored_files import Uploader

group = RouteGroup("Workflows")

WorkflowId = Annotated[str, Path(description="The id of the workflow, or of one of its nodes.")]
DraftName = Annotated[str, Field(coerce_numbers_to_str=True)]
"""A caller that has sent its nodes to `/drafts/7` may name the draft with the number 7."""


@fields_of(ReserveId, without=("owner",))
class ReserveIdInput(RouteInput):
    """The namespace that the job or workflow will be submitted to."""

    namespace: RequestedNamespace = None
    claim: SkipJsonSchema[str | None] = None


@group.post("/ids", role="user")
async def reserve_id(body: ReserveIdInput, backend: CurrentBackend, caller: CurrentCaller) -> Reserved:
    """Reserve an id for a workflow, or for a job that must know its id beforehand."""
    namespace = caller.choose_namespace(body.namespace)
    return await backend.ask(ReserveId(owner=caller.name, namespace=namespace, claim=body.claim))


class AddNodesInput(RouteInput):
    """One part of a graph. For a rescue, `workflow` names the one whose environment the nodes inherit."""

    part: int = Field(default=0, ge=0, lt=10**6)
    """The number of this part. A draft's parts are joined in the order of their numbers."""
    nodes: tuple[Node, ...] = Field(max_length=5000)
    """The nodes of this part."""
    environment: Environment = None
    """The environment variables that the nodes' jobs inherit."""
    workflow: str | None = None
    """For a rescue, the id of the workflow whose environment the nodes inherit."""
    namespace: RequestedNamespace = None


@group.post("/drafts/{draft}", role="user")
async def add_nodes(
    draft: Annotated[str, Path(description="The name that you have made up for the draft.")],
    body: AddNodesInput,
    backend: CurrentBackend,
    caller: CurrentCaller,
) -> Done:
    """Add nodes to the draft of a workflow.

    Make up the draft's name from up to 64 letters and digits. If the site has an admission webhook, the draft can
    be used only in the `namespace` that is given here, or for a rescue of the `workflow`.
    """
    namespace = caller.choose_namespace(body.namespace)
    environment = await store_environment(
        backend.files, backend.quotas, caller.as_uploader(namespace), body.environment
    )
    owner = caller.name
    if body.workflow:
        rescued = await _get_workflow(backend, body.workflow)
        caller.check_may_change(rescued)
        environment = rescued.environment
        namespace = rescued.namespace
        owner = rescued.owner
    nodes = [await _prepare_node(backend, caller, node, environment, namespace) for node in body.nodes]
    if backend.admission:
        nodes = await review_nodes(backend, caller, nodes, owner, namespace)
    key = _draft_key(backend, caller, draft, owner, namespace)
    # A link is a node in the form in which the workflow service stores it. Each part fits into one bus message.
    for number, links in enumerate(in_parts(nodes)):
        await backend.ask(AddNodes(draft=key, part=f"{body.part:06}.{number:04}", links=links))
    return Done()


@fields_of(StartWorkflow, without=("owner", "unix_user", "from_job"))
class StartWorkflowInput(RouteInput):
    """The reserved id, the draft, and the number of nodes that the draft must have."""

    keys_from_token = ("owner", "unix_user")

    namespace: RequestedNamespace = None
    environment: Environment = None
    """The environment variables that the workflow's jobs inherit."""
    draft: DraftName
    """The name of the draft that has the workflow's nodes."""


@group.post("/workflows", role="user")
async def start(body: StartWorkflowInput, backend: CurrentBackend, caller: CurrentCaller) -> Changed:
    """Start a draft as a workflow."""
    namespace = caller.choose_namespace(body.namespace)
    filled_in: dict[str, Any] = {
        "namespace": namespace,
        "from_job": caller.job,
        "draft": _draft_key(backend, caller, body.draft, caller.name, namespace),
        "environment": await store_environment(
            backend.files, backend.quotas, caller.as_uploader(body.namespace), body.environment
        ),
    }
    command = StartWorkflow(**dict(body) | filled_in, owner=caller.name, unix_user=caller.unix_user)
    # With `claim`, ReserveId only checks that the id was reserved. With an empty one it would reserve a new id.
    parse_job_id(command.id)
    await backend.ask(ReserveId(owner=caller.name, namespace=command.namespace, claim=command.id))
    wanted = checked(Notify, notify=command.notify, notify_via=command.notify_via)
    warnings = await NotifyCheck(backend, caller.name).warnings(wanted)
    started = await backend.ask(command)
    return started.model_copy(update={"warnings": warnings + started.warnings})


@group.get("/workflows", role="viewer")
async def list_workflows(query: FromQuery[ListWorkflows], backend: CurrentBackend, caller: CurrentCaller) -> Workflows:
    """List workflows."""
    page = await backend.ask(query)
    return Workflows(workflows=tuple(visible_workflow(caller, view) for view in page.workflows), next=page.next)


@fields_of(GetGraph, without=("id",))
class GetGraphInput(RouteInput):
    """Which page of the graph to give. Pass the `next` of one page as `after` for the following one."""


@group.get("/workflows/{id}/graph", role="viewer")
async def graph(
    id: WorkflowId, query: FromQuery[GetGraphInput], backend: CurrentBackend, caller: CurrentCaller
) -> Graph:
    """List a workflow's nodes and edges."""
    page = await backend.ask(GetGraph(**dict(query), id=_workflow_id(id)))
    return visible_graph(caller, page.workflow or await _get_workflow(backend, id), page)


@fields_of(RescueWorkflow, without=("id", "namespaces", "user", "from_job", "new_name"))
class RescueWorkflowInput(RouteInput):
    """A `draft` replaces the workflow's graph. Nodes that have succeeded are recognised by their names."""

    draft: DraftName | None = None
    """The name of a draft that replaces the workflow's graph."""
    changes: ChangesInput | None = None


@group.post("/workflows/{id}/rescue", role="user")
async def rescue(id: WorkflowId, body: RescueWorkflowInput, backend: CurrentBackend, caller: CurrentCaller) -> Changed:
    """Run the nodes of a workflow that failed or never ran.

    `changes` gives their jobs new options, as an update does. With `changes_for`, only one node gets those.
    """
    id = _workflow_id(id)
    workflow = await get_job(backend, id)
    caller.check_may_rescue(workflow)
    reviewed = await review_changes(backend, caller, "rescue", workflow, body.changes)
    filled_in: dict[str, Any] = {
        "changes": reviewed.changes or None,
        "user": caller.name if reviewed.changes else None,
        "from_job": caller.job,
        "draft": body.draft and _draft_key(backend, caller, body.draft, workflow.owner, workflow.namespace),
        "namespaces": None if caller.is_operator else caller.user.namespaces,
    }
    rescued = await rescue_workflow(backend, RescueWorkflow(**dict(body) | filled_in, id=id))
    return rescued.model_copy(update={"warnings": reviewed.admission_notes + rescued.warnings})


async def _prepare_node(backend: Backend, caller: Caller, node: Node, environment: str | None, namespace: str) -> Node:
    tasks = [task for task in (node.pre, node.job, node.post) if task]
    if any(task.environment or task.spec.image or task.spec.after or task.spec.terminal for task in tasks):
        raise BadInput(f"the node {node.name}: a job in a workflow has no environment, spec.image, after or terminal")
    for task in tasks:
        check_image_path(backend, task.spec, task.image)
    prepared = {
        step: await _prepare_task(backend, caller, task, environment, namespace)
        for step, task in node.unprepared().items()
    }
    return node.model_copy(update=prepared) if prepared else node


async def prepare_task(backend: Backend, query: PrepareTask) -> Task:
    """Answers the workflow service, which reads some of a workflow's jobs from files."""
    owner = await _owner_of(backend, query)
    task = await _prepare_task(backend, owner, query.task, query.environment, query.namespace)
    step = NodeStep(query.node, task, query.added_priority)
    (task,) = await review_steps(backend, owner, [step], owner.name, query.namespace)
    return task


async def review_priorities_from_file(backend: Backend, query: ReviewNodePriorities) -> Done:
    owner = await _owner_of(backend, query)
    await review_group_priorities(backend, owner, query.priorities, owner.name, query.namespace)
    return Done()


async def _owner_of(backend: Backend, query: PrepareTask | ReviewNodePriorities) -> Caller:
    owner = Caller(await backend.accounts.user(query.owner))
    return owner.within_job(query.from_job, query.namespace) if query.from_job else owner


async def _prepare_task(backend: Backend, owner: Caller, task: Task, inherited: str | None, namespace: str) -> Task:
    """Checks that the owner may run one of a workflow's jobs, looks up its image and stores its variables."""
    job = await resolve_slurm_names(backend, owner, task.spec, task.namespace)
    task = task.model_copy(update={"spec": job.spec, "namespace": job.namespace})
    if task.namespace:
        owner.check_may_submit(task.namespace)
    await backend.file_ownership.check_inputs(owner, task.spec)
    spec = await with_image(backend, owner, task.spec, task.image, may_be_path=True) if task.image else task.spec
    variables = task.env
    if task.export == "none":
        variables = await load_process_settings(backend.files, inherited) | variables
    elif variables:
        variables = await load_environment(backend.files, inherited) | variables
    environment = await store_environment(
        backend.files, backend.quotas, Uploader(task.namespace or namespace, owner.name), variables
    )
    return task.model_copy(update={"spec": spec, "env": {}, "image": None, "environment": environment})


async def _get_workflow(backend: Backend, id: str) -> WorkflowView:
    view = (await backend.ask(GetGraph(id=_workflow_id(id), limit=0))).workflow
    assert view  # The first page of a graph always has it.
    return view


def _workflow_id(id: str) -> str:
    """The id of a node, such as 42.7, stands for its workflow, 42."""
    return str(parse_job_id(id)[0])


def _draft_key(backend: Backend, caller: Caller, name: str, owner: str, namespace: str) -> str:
    """Each user's drafts are kept apart, so that nobody can add nodes to another's.

    A webhook has reviewed the nodes for one owner and namespace, so under any other the draft is not found.
    """
    if not (name.isascii() and name.isalnum() and len(name) <= 64):
        raise BadInput("draft: make up a name of up to 64 letters and digits")
    if backend.admission:
        name += "-" + hashlib.sha256(f"{owner} {namespace}".encode()).hexdigest()[:16]
    return f"{caller.name}/{name}"
