"""Submitting and rescuing workflows, and their graphs."""

from fastapi import APIRouter, Request, Response
from pydantic import Field

from refab_common.contracts.base import Done, UserModel
from refab_common.contracts.jobs import job_id, parse_job_id
from refab_common.contracts.requests.scheduler import GetJob, ReserveId
from refab_common.contracts.workflows import (
    AddNodes,
    GetGraph,
    ListWorkflows,
    Node,
    PrepareTask,
    RescueWorkflow,
    StartWorkflow,
    Task,
    WorkflowView,
)
from refab_common.errors import BadInput
from refab_common.graphs import in_parts
from refab_gateway.auth.callers import Caller, caller_of
from refab_gateway.auth.privacy import shown_graph, shown_workflow
from refab_gateway.backend import Backend, backend_of
from refab_gateway.filestore.environments import load_environment, store_environment
from refab_gateway.http.io import parse, query_of, read_object, reply
from refab_gateway.images.choice import check_image_path, with_image

router = APIRouter()


class _Part(UserModel):
    part: int = Field(default=0, ge=0, lt=10**6)
    nodes: tuple[Node, ...] = Field(max_length=5000)
    workflow: str | None = None
    """For a rescue: the nodes' own variables go on top of this one's environment."""


async def prepare_task(backend: Backend, query: PrepareTask) -> Task:
    """Also for the jobs that the workflow service reads from files, which no request has shown."""
    task, owner = query.task, Caller(backend.accounts.user(query.owner))
    if task.namespace:
        owner.check_submitting(task.namespace)
    await backend.holdings.check_inputs(owner, task.spec)
    spec = await with_image(backend, owner, task.spec, task.image, waits=True) if task.image else task.spec
    inherited = await load_environment(backend.files, query.environment if task.env and task.export == "all" else None)
    digest = await store_environment(backend.files, task.env and inherited | task.env)
    return task.model_copy(update={"spec": spec, "env": {}, "image": None, "environment": digest})


@router.post("/ids")
async def reserve_id(request: Request) -> Response:
    caller, fields = caller_of(request), await read_object(request)
    asked = parse(ReserveId, fields | {"owner": caller.name, "namespace": caller.namespace_of(fields)})
    return reply(await backend_of(request).ask(asked))


@router.post("/drafts/{draft}")
async def add_nodes(request: Request, draft: str) -> Response:
    backend, caller, fields = backend_of(request), caller_of(request), await read_object(request)
    environment = await store_environment(backend.files, fields.pop("environment", None))
    part, nodes = parse(_Part, fields), []
    if part.workflow:
        caller.check_changing(known := await _view(backend, part.workflow))
        environment = known.environment
    for node in part.nodes:
        tasks = [task for task in (node.pre, node.job, node.post) if task]
        if any(task.environment or task.spec.image or task.spec.after or task.spec.terminal for task in tasks):
            raise BadInput(
                f"the node {node.name}: a job in a workflow has no environment, spec.image, after or terminal"
            )
        for task in tasks:
            check_image_path(backend, task.spec, task.image)
        prepared = {
            step: await prepare_task(backend, PrepareTask(owner=caller.name, task=task, environment=environment))
            for step, task in node.unprepared().items()
        }
        nodes.append(node.model_copy(update=prepared) if prepared else node)
    for at, links in enumerate(in_parts(nodes)):
        await backend.ask(AddNodes(draft=_draft(caller, draft), part=f"{part.part:06}.{at:04}", links=links))
    return reply(Done())


@router.post("/workflows")
async def start(request: Request) -> Response:
    backend, caller, fields = backend_of(request), caller_of(request), await read_object(request)
    own = caller.stamp(fields) | {"draft": _draft(caller, str(fields.get("draft")))}
    environment = await store_environment(backend.files, fields.get("environment"))
    command = parse(StartWorkflow, fields | own | {"environment": environment})
    parse_job_id(command.id)  # An empty one would claim nothing, and so pass.
    claim = ReserveId(owner=caller.name, namespace=command.namespace, claim=command.id)
    await backend.ask(claim)
    return reply(await backend.ask(command))


@router.post("/workflows/{id}/rescue")
async def rescue(request: Request, id: str) -> Response:
    backend, caller, fields = backend_of(request), caller_of(request), await read_object(request)
    draft = fields.get("draft") and _draft(caller, str(fields["draft"]))
    namespaces = None if caller.is_operator else caller.user.namespaces
    asked = parse(RescueWorkflow, fields | {"id": _checked(id), "draft": draft, "namespaces": namespaces})
    if not caller.is_operator:
        caller.check_rescuing(await backend.ask(GetJob(job=asked.id)))
    return reply(await backend.ask(asked))


@router.get("/workflows")
async def list_workflows(request: Request) -> Response:
    page = await backend_of(request).ask(parse(ListWorkflows, query_of(request)))
    shown = tuple(shown_workflow(caller_of(request), view) for view in page.workflows)
    return reply(page.model_copy(update={"workflows": shown}))


@router.get("/workflows/{id}/graph")
async def graph(request: Request, id: str) -> Response:
    page = await (backend := backend_of(request)).ask(parse(GetGraph, query_of(request) | {"id": _checked(id)}))
    return reply(shown_graph(caller_of(request), page.workflow or await _view(backend, id), page))


async def _view(backend: Backend, id: str) -> WorkflowView:
    view = (await backend.ask(GetGraph(id=_checked(id), limit=0))).workflow
    assert view
    return view


def _checked(id: str) -> str:
    return job_id(parse_job_id(id)[0], None)


def _draft(caller: Caller, name: str) -> str:
    if not (name.isascii() and name.isalnum() and len(name) <= 64):
        raise BadInput("draft: make up a name of up to 64 letters and digits")
    return f"{caller.name}/{name}"
