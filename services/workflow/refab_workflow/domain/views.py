"""Describes workflows and their nodes to users. Commands that take a job's id take these ids too.

A *vertex* is a node in memory, and its `link` is its stored description. A *group* is a vertex that contains others,
its *members*, and is in the stage `open` while they may run. The first `progress.earlier` of a vertex's jobs belong to
its earlier tries. `PACKED_BYTES` is the size that keeps a reply within one bus message.
"""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import get_args

from refab_common.bus.wire import PACKED_BYTES
from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Job, JobSpec, State, parse_job_id
from refab_common.contracts.requests.scheduler import Explanation
from refab_common.contracts.workflows import (
    Described,
    GetGraph,
    Graph,
    GraphNode,
    ListMembers,
    Members,
    WorkflowProgress,
    Workflows,
    WorkflowView,
)
from refab_common.errors import NotFound
from refab_common.submission.job_size import LARGEST_JOB_BYTES, fitted, json_bytes
from refab_common.units import format_duration, plural
from refab_workflow.domain.graph import ENDED, JOB_STAGES, MOST_QUEUED, Throttle, Vertex, WorkflowGraph
from refab_workflow.domain.runner import NODE_FAILED
from refab_workflow.domain.updates import job_of

STATES: tuple[State, ...] = get_args(State)
NAMED_PARENTS = 3
"""A reason names at most this many of the parents that a node waits for."""
PARENTS_PER_ENTRY = 10_000
"""A node with more parents than this is listed in several entries of a graph's pages."""
WORKFLOWS_PER_PAGE = 20

ADVICE = {
    "held-by-user": "`refab release {id}` lets the workflow go on",
    "job-held": "`refab release {id}` lets its held jobs run",
    NODE_FAILED: "correct the cause; `refab rescue {id}` then runs what failed or never ran",
    "parent-failed": "correct the cause; `refab rescue {id}` then runs what failed or never ran",
    "namespace-queue-full": "wait until some of the namespace's jobs end, or ask an operator to raise --max-queued",
    "bad-file": "correct the file, then `refab rescue {id}`",
    "cancelled": "`refab rescue {id}` runs what has not succeeded",
}


@dataclass(frozen=True)
class WorkflowViews:
    """The views of the given workflows as they are at one moment, for answering queries. It changes nothing.

    A workflow or a node is described as if it were a job, with a state and a reason. Both are derived from the progress
    of its vertex and of the groups around it.
    """

    graphs: Mapping[str, WorkflowGraph]
    now: float

    def _graph(self, id: str) -> WorkflowGraph:
        if (graph := self.graphs.get(str(parse_job_id(id)[0]))) is None:
            raise NotFound(f"there is no workflow {id}; `refab workflows` lists them")
        return graph

    def find(self, id: str) -> tuple[WorkflowGraph, Vertex]:
        graph = self._graph(id)
        number = parse_job_id(id)[1]
        if (vertex := graph.root if number is None else graph.vertices.get(number)) is None:
            workflow = graph.workflow.id
            raise NotFound(f"workflow {workflow} has no node {id}; `refab show {workflow}` lists them")
        return graph, vertex

    def state(self, graph: WorkflowGraph, vertex: Vertex) -> State:
        progress = vertex.progress
        if vertex.has_succeeded:
            return "succeeded"
        if progress.stage in ("failed", "cancelled"):
            return progress.stage
        if vertex.waits_for_room and graph.workflow.held_by:
            return "held"
        if progress.stage in JOB_STAGES:
            return progress.job_state or "pending"
        if progress.stage == "waiting" and (group := vertex.group):
            if vertex.failed_ancestor or (group.progress.aborted and not vertex.link.final):
                return "cancelled"
            if group.progress.stage != "open" and (outer := self.state(graph, group)) not in ("pending", "running"):
                return outer if outer != "failed" else "cancelled"
        if graph.workflow.held_by or graph.is_settled:
            return "held"
        return "running" if progress.stage == "open" else "pending"

    def counts(self, graph: WorkflowGraph, top: Vertex) -> dict[State, int]:
        """How many of the nodes within `top` are in each state.

        A group counts only if it has a step or a failure of its own.
        """
        counts = dict.fromkeys(STATES, 0)
        reached = [(top, False)]
        for vertex, in_succeeded_group in reached:
            # A `post` step can make a group succeed, and then all that is inside it counts as succeeded.
            in_succeeded_group = in_succeeded_group or vertex.has_succeeded
            progress = vertex.progress
            reached += [(member, in_succeeded_group) for member in vertex.members]
            by_itself = progress.stage == "failed" and progress.reason and progress.reason.code != NODE_FAILED
            if not vertex.members or by_itself or progress.stage in ("reading", *JOB_STAGES):
                counts["succeeded" if in_succeeded_group else self.state(graph, vertex)] += 1
        if top.has_ended and not top.has_succeeded and counts["succeeded"] == sum(counts.values()):
            counts[self.state(graph, top)] += 1
        return counts

    def reason(self, graph: WorkflowGraph, vertex: Vertex) -> Reason | None:
        progress, held_by = vertex.progress, graph.workflow.held_by
        if vertex.has_ended or vertex.has_succeeded or progress.job_state == "running":
            return progress.reason
        if ancestor := vertex.failed_ancestor:
            ended = "failed" if ancestor.progress.stage == "failed" else "was cancelled"
            return Reason(code="parent-failed", message=f"it needs the node {ancestor.name}, which {ended}")
        group = vertex.group
        if progress.stage == "waiting" and group:
            if group.progress.aborted and not vertex.link.final:
                return group.progress.aborted
            if group.progress.stage != "open":
                outer = self.reason(graph, group) or Reason(code="parent", message="it has yet to get that far")
                return Reason(code=outer.code, message=f"it is within {group.name}: {outer.message}")
        if held_by:
            return Reason(code="held-by-user", message=f"workflow {graph.workflow.id} is held by {held_by}")
        if progress.job_state == "held":
            job = progress.jobs[-1]
            return Reason(code="job-held", message=f"job {job} is held, and `refab why {job}` says why")
        if vertex.waits_for_room:
            return progress.reason
        if progress.stage in JOB_STAGES:
            job_text = f"job {progress.jobs[-1]} is queued" if progress.job_state else "its job is being submitted"
            return Reason(code="queued", message=job_text)
        if progress.stage == "reading":
            return Reason(code="reading", message="its file is being read")
        return self._group_reason(graph, vertex) if progress.stage == "open" else self._waiting_reason(graph, vertex)

    def _group_reason(self, graph: WorkflowGraph, group: Vertex) -> Reason | None:
        """Why nothing runs in the group, if nothing does."""
        if (first := _first_waiting_member(group)) is None:
            return None
        reason = self.reason(graph, first)
        return reason and Reason(code=reason.code, message=f"the node {first.name}: {reason.message}")

    def _waiting_reason(self, graph: WorkflowGraph, vertex: Vertex) -> Reason:
        if vertex.unmet_parents:
            unmet_parents = (parent.name for parent in vertex.parents if not parent.has_succeeded)
            names = ", ".join(islice(unmet_parents, NAMED_PARENTS))
            more = f" and {vertex.unmet_parents - NAMED_PARENTS} more" if vertex.unmet_parents > NAMED_PARENTS else ""
            parents = "parents" if vertex.unmet_parents > 1 else "parent"
            return Reason(code="parent", message=f"it waits for its {parents} {names}{more}")
        if not vertex.is_ready:
            return Reason(code="final", message="it is a final node, and waits until no other can run")
        if throttle := graph.blocking_throttle(vertex, self.now):
            return self._throttle_reason(graph, throttle)
        return Reason(code="queue-full", message=f"its workflow has {MOST_QUEUED} jobs queued already")

    def _throttle_reason(self, graph: WorkflowGraph, throttle: Throttle) -> Reason:
        whose = "its workflow" if throttle.category is None else f"the category {throttle.category}"
        if throttle.limit.max_jobs and throttle.used >= throttle.limit.max_jobs:
            code = "workflow-cap" if throttle.category is None else "category-cap"
            return Reason(code=code, message=f"{whose} runs at most {plural(throttle.limit.max_jobs, 'node')} at once")
        delay = format_duration(throttle.limit.submit_delay)
        left = format_duration(graph.opens_at(throttle) - self.now)
        return Reason(code="submit-delay", message=f"{whose} has a submit delay of {delay}; the next turn is in {left}")

    def workflow(self, graph: WorkflowGraph) -> WorkflowView:
        stored = graph.workflow
        copied = ("id", "name", "owner", "namespace", "submitted_at", "ended_at", "rescues", "source", "warnings")
        fields = {name: getattr(stored, name) for name in (*copied, "environment")}
        return WorkflowView(**fields, state=self.state(graph, graph.root), counts=self.counts(graph, graph.root))

    def summary(self, graph: WorkflowGraph) -> WorkflowView:
        return self.workflow(graph).model_copy(update={"warnings": ()})

    def workflows(self, after: int, archived: Sequence[WorkflowView] = ()) -> Workflows:
        """One page of workflows. `archived` has the archive's next ones after that id, more than a page if possible."""
        stored = {view.id: view for view in archived}
        ids = sorted((id for id in {*self.graphs, *stored} if int(id) > after), key=int)
        page: list[WorkflowView] = []
        size = 0
        for id in ids[:WORKFLOWS_PER_PAGE]:
            view = _fitted_workflow(stored.get(id) or self.summary(self.graphs[id]))
            size += json_bytes(view)
            if page and size > PACKED_BYTES:
                break
            page.append(view)
        return Workflows(workflows=tuple(page), next=page[-1].id if ids[len(page) :] else None)

    def graph(self, query: GetGraph) -> Graph:
        """One page of the graph. The cursor is a node's number, and how many of its parents are listed already."""
        graph = self._graph(query.id)
        number, skipped = map(int, (query.after or "0:0").split(":"))
        nodes: list[GraphNode] = []
        workflow = None if query.after else self.workflow(graph)
        size = json_bytes(workflow) if workflow else 0
        while number < graph.workflow.numbers and len(nodes) < query.limit and size < 2 * PACKED_BYTES:
            vertex = graph.vertices.get(number)
            end = skipped + PARENTS_PER_ENTRY
            if vertex:
                nodes.append(self._node(graph, vertex, vertex.parents[skipped:end]))
                size += json_bytes(nodes[-1])
            number, skipped = (number, end) if vertex and vertex.parents[end:] else (number + 1, 0)
        after = f"{number}:{skipped}" if number < graph.workflow.numbers else None
        return Graph(workflow=workflow, nodes=tuple(nodes), next=after)

    def _node(self, graph: WorkflowGraph, vertex: Vertex, parents: Sequence[Vertex]) -> GraphNode:
        progress, link = vertex.progress, vertex.link
        return GraphNode(
            id=graph.key(vertex),
            name=vertex.name,
            within=graph.key(vertex.group) if vertex.group and vertex.group is not graph.root else None,
            parents=tuple(map(graph.key, parents)),
            kind="group" if vertex.members else link.kind or "noop",
            state=self.state(graph, vertex),
            stage=progress.stage,
            reason=self.reason(graph, vertex),
            jobs=tuple(map(str, progress.jobs[progress.earlier :])),
            retry=progress.retry,
            category=link.category,
            final=link.final,
        )

    def _job(self, graph: WorkflowGraph, vertex: Vertex) -> Job:
        workflow = graph.workflow
        work = vertex.work()
        file = workflow.source if vertex is graph.root else work.file
        stand_in = JobSpec(command=(file.path if file else vertex.name,), folder=file.folder if file else "/")
        if vertex is graph.root:
            stand_in = stand_in.model_copy(update={"notify": workflow.notify, "notify_via": workflow.notify_via})
        state = self.state(graph, vertex)
        reason = self.reason(graph, vertex)
        if state in ("pending", "held") and reason is None:
            reason = Reason(code="starting", message="it is about to go on")
        return Job(
            id=workflow.id if vertex is graph.root else graph.key(vertex),
            name=vertex.name,
            owner=workflow.owner,
            unix_user=workflow.unix_user,
            namespace=workflow.namespace,
            submitted_at=workflow.submitted_at,
            state=state,
            reason=reason,
            exit_code=None,
            peak_memory_bytes=None,
            attempts=(),
            spec=graph.changes_of(vertex).applied_to(work.job.spec) if work.job else stand_in,
            counts=self.counts(graph, vertex) if vertex.members else None,
            workflow=workflow.id,
        )

    def describe(self, id: str) -> Described:
        graph, vertex = self.find(id)
        job = fitted(self._job(graph, vertex))
        progress = vertex.progress
        counts = ", ".join(f"{count} {state}" for state, count in (job.counts or {}).items() if count)
        reason = job.reason or Reason(code=job.state, message=counts or f"it {job.state}")
        advice = ADVICE.get(reason.code, ADVICE[NODE_FAILED] if job.state == "failed" else "")
        why = Explanation(id=job.id, state=job.state, **dict(reason), advice=advice.format(id=job.workflow) or None)
        latest = progress.jobs[progress.earlier :]
        has_job = progress.job_state if progress.stage in JOB_STAGES else vertex.has_ended and not vertex.members
        first = _first_waiting_member(vertex) if reason.code == "queued" and progress.stage == "open" else None
        current = str(latest[-1]) if has_job and latest else None
        return Described(job=job, why=why, current=current, queued_job=job_of(first) if first else None)

    def members(self, query: ListMembers) -> Members:
        """One page of the jobs within a workflow or node. After the last job come the nodes that have no job yet."""
        graph, top = self.find(query.id)
        job, node = parse_job_id(query.after or "0")

        def belongs(vertex: Vertex) -> bool:
            return top is graph.root or vertex is top or top in vertex.enclosing_groups()

        jobs: list[str] = []
        first = bisect.bisect(graph.jobs, (job + 1, -1)) if node is None else len(graph.jobs)
        for at in range(first, len(graph.jobs)):
            id, number = graph.jobs[at]
            vertex = graph.vertices.get(number)
            if vertex and belongs(vertex) and (query.earlier or id in vertex.progress.jobs[vertex.progress.earlier :]):
                jobs.append(str(id))
                if len(jobs) == query.limit:
                    return Members(jobs=tuple(jobs), more=True)
        if jobs or query.earlier:
            return Members(jobs=tuple(jobs), more=not query.earlier)
        unstarted: list[Job] = []
        size = 0
        for number in range(0 if node is None else node + 1, graph.workflow.numbers):
            vertex = graph.vertices.get(number)
            is_job = vertex and not vertex.members and vertex.link.kind != "noop" and not vertex.link.done
            if vertex and is_job and belongs(vertex) and len(vertex.progress.jobs) == vertex.progress.earlier:
                unstarted_job = fitted(self._job(graph, vertex))
                size += json_bytes(unstarted_job)
                if len(unstarted) == query.limit or (unstarted and size > PACKED_BYTES):
                    return Members(jobs=(), unstarted=tuple(unstarted), more=True)
                unstarted.append(unstarted_job)
        return Members(jobs=(), unstarted=tuple(unstarted))

    def is_settled(self, id: str) -> bool:
        """Whether nothing more happens to the workflow or node until a user acts."""
        graph, vertex = self.find(id)
        return graph.is_settled or (vertex is not graph.root and self.state(graph, vertex) in ENDED)

    def split(self, ids: Sequence[str]) -> tuple[list[str], list[str]]:
        """Separates the ids of workflows and their nodes from those of ordinary jobs."""
        known = {id: None for id in ids if str(parse_job_id(id)[0]) in self.graphs}
        return list(known), [id for id in ids if id not in known]

    def progress(self, ids: Sequence[str]) -> WorkflowProgress:
        own, others = self.split(ids)
        each = [self.counts(*self.find(id)) for id in own]
        totals = {state: sum(counts[state] for counts in each) for state in STATES}
        return WorkflowProgress(jobs=totals, settled=all(map(self.is_settled, own)), others=tuple(others))


def _first_waiting_member(group: Vertex) -> Vertex | None:
    """The member that the group waits for, which is one with a job if there is any. None while a job runs."""
    members = group.all_members()
    busy = [one for one in members if one.is_ready or (one.is_under_way and one.progress.stage != "open")]
    if any(one.progress.job_state == "running" for one in busy):
        return None
    return min(busy, key=lambda one: one.is_ready, default=None)


def _fitted_workflow(view: WorkflowView) -> WorkflowView:
    """Leaves out a source whose variables would fill a message. The workflow's graph still has it."""
    return view if json_bytes(view) <= LARGEST_JOB_BYTES else view.model_copy(update={"source": None})
