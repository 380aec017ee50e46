"""Changes the options of the jobs that a workflow has yet to submit.

A *vertex* is a node in memory, and its `link` is its stored description. An update is stored for the vertex that it
names, and applies to every job within that vertex. So it costs the same however large the workflow is.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import islice

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.jobs import JobSpec, Shape, parse_job_id
from refab_common.contracts.jobs.changes import SpecChanges, check_changed_spec
from refab_common.contracts.requests.updates import UnsubmittedJob, WorkflowJobsToUpdate
from refab_common.contracts.workflows import Link, Work
from refab_common.errors import BadInput, NotFound, Refused
from refab_common.job_options.updatable import UPDATABLE_FIELDS
from refab_common.submission.job_size import json_bytes
from refab_workflow.domain.graph import Vertex, WorkflowGraph

MOST_EXAMPLES = 200
MOST_NODES_CHECKED = 10_000
"""These two keep a preview from holding up the service. Further jobs are checked only when they are submitted."""
_CHECKED_FIELDS = (*(name for name in UPDATABLE_FIELDS if name != "name"), *Shape.model_fields, "sandbox")


def store_update(graph: WorkflowGraph, top: Vertex, changes: SpecChanges) -> None:
    """The caller saves the workflow."""
    workflow = graph.workflow
    for number, earlier in list(workflow.updates.items()):
        vertex = graph.vertices.get(number)
        if vertex and top in vertex.enclosing_groups():  # An inner update would otherwise override this later one.
            workflow.updates[number] = earlier.without(*changes.values)
    workflow.updates[top.number] = workflow.updates.get(top.number, changes) | changes
    workflow.updates = {number: one for number, one in workflow.updates.items() if one}


def with_jobs_under_way(top: Vertex) -> Iterator[Vertex]:
    """The vertices within `top` whose main job has been requested and has not ended."""
    return (vertex for vertex in (top, *top.all_members()) if vertex.progress.stage == "job")


def job_of(vertex: Vertex) -> str | None:
    """The id of the job of the vertex's current step, once the scheduler has reported it."""
    return str(vertex.progress.jobs[-1]) if vertex.progress.job_state and vertex.progress.jobs else None


def preview_update(graph: WorkflowGraph, top: Vertex, changes: SpecChanges) -> WorkflowJobsToUpdate:
    with_jobs = [one for one in (top, *top.all_members()) if one.link.kind in ("job", "file") and not one.members]
    ended = {one for one in with_jobs if _is_past_its_job(one)}
    submitted = {one: job for one in with_jobs_under_way(top) if (job := job_of(one))}
    unsubmitted = [one for one in with_jobs if one not in ended and one not in submitted]
    return WorkflowJobsToUpdate(
        owner=graph.workflow.owner,
        submitted=tuple(submitted.values()),
        unsubmitted=len(unsubmitted),
        examples=_examples(graph, ((one.link, graph.changes_of(one) | changes) for one in unsubmitted)),
        ended=len(ended),
    )


def _is_past_its_job(vertex: Vertex) -> bool:
    has_ended = vertex.has_succeeded or any(one.has_ended for one in (vertex, *vertex.enclosing_groups()))
    return has_ended or vertex.failed_ancestor is not None or vertex.progress.stage == "post"


def vertex_to_change(graph: WorkflowGraph, id: str | None) -> Vertex:
    """The vertex that gets a rescue's options. `id` is that of a node or of one of its jobs, and None means all."""
    if id is None:
        return graph.root
    number, index = parse_job_id(id)
    if str(number) != graph.workflow.id:
        index = next((node for job, node in graph.jobs if job == number), None)
    if index is None or index not in graph.vertices:
        raise NotFound(f"{id} is neither a node of workflow {graph.workflow.id} nor a job of one")
    if (vertex := graph.vertices[index]).has_succeeded:
        raise Refused(f"the node {vertex.name} has succeeded, so a rescue does not run it again")
    return vertex


def preview_rescue(
    graph: WorkflowGraph, top: Vertex, changes: SpecChanges, corrected: list[Link] | None
) -> WorkflowJobsToUpdate:
    """The changes are for the jobs within `top`. `corrected` is the graph that the rescue brings, if it brings one."""
    vertices = {vertex.name: vertex for vertex in graph.root.all_members()}
    if corrected is None:
        nodes = [(vertex.link, vertex) for vertex in vertices.values()]
    else:
        nodes = [(link, vertices.get(link.name, graph.root)) for link in corrected]
    if top is not graph.root:
        if not any(vertex in (top, *top.enclosing_groups()) for _, vertex in nodes if vertex is not graph.root):
            raise Refused(f"the corrected workflow no longer has the node {top.name}; rescue it without options")
        within = {top, *top.all_members()}
        nodes = [(link, vertex) for link, vertex in nodes if vertex in within]
    to_run = [(link, vertex) for link, vertex in nodes if not vertex.has_succeeded]
    examples = _examples(graph, ((link, graph.changes_of(vertex) | changes) for link, vertex in to_run))
    return WorkflowJobsToUpdate(owner=graph.workflow.owner, unsubmitted=len(to_run), examples=examples)


def _examples(graph: WorkflowGraph, nodes: Iterable[tuple[Link, SpecChanges]]) -> tuple[UnsubmittedJob, ...]:
    """Checks one changed job for each different set of needs, and returns those jobs."""
    examples: dict[str, UnsubmittedJob] = {}
    size = 0
    for link, changes in islice(nodes, MOST_NODES_CHECKED):
        if link.kind != "job":
            continue
        # Plain JSON is compared, because making a model for every node would be slow in a large workflow.
        task = json.loads(link.work)["job"]
        key = repr(([task["spec"].get(name) for name in _CHECKED_FIELDS], task.get("namespace"), changes.values))
        if key not in examples:
            spec = _changed_spec(link, changes)
            examples[key] = UnsubmittedJob(spec=spec, namespace=task.get("namespace") or graph.workflow.namespace)
            size += json_bytes(spec)
        if len(examples) == MOST_EXAMPLES or size > PACKED_BYTES:
            break
    return tuple(examples.values())


def _changed_spec(link: Link, changes: SpecChanges) -> JobSpec:
    task = Work.model_validate_json(link.work).job
    assert task
    changed = changes.applied_to(task.spec)
    try:
        check_changed_spec(task.spec, changed)
    except BadInput as error:
        raise BadInput(f"the node {link.name}: {error}") from None
    return changed
