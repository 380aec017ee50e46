"""Workflows and their nodes as users see them. Where a job's id is wanted, theirs serve too."""

import bisect
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, get_args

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
    Work,
    WorkflowProgress,
    Workflows,
    WorkflowView,
)
from refab_common.errors import NotFound
from refab_common.units import format_duration, plural
from refab_workflow.domain.graph import JOB_STAGES, MOST_QUEUED, Gate, Run, Vertex
from refab_workflow.domain.steps import NODE_FAILED

if TYPE_CHECKING:
    from refab_workflow.domain.core import WorkflowCore

STATES: tuple[State, ...] = get_args(State)
NAMED_PARENTS = 3
PARENTS_PER_ENTRY = 10_000
WORKFLOWS_PER_PAGE = 20

ADVICE = {
    "held-by-user": "`refab release {id}` lets the workflow go on",
    "job-held": "`refab release {id}` lets its held jobs run",
    NODE_FAILED: "correct the cause; `refab rescue {id}` then runs what failed or never ran",
    "parent-failed": "correct the cause; `refab rescue {id}` then runs what failed or never ran",
    "bad-file": "correct the file, then `refab rescue {id}`",
    "cancelled": "`refab rescue {id}` runs what has not succeeded",
}


class Views:
    def __init__(self, core: "WorkflowCore", now: float, archived: Mapping[str, Run] | None = None) -> None:
        self._core, self._now, self._archived = core, now, archived or {}

    def _run(self, id: str) -> Run:
        number = str(parse_job_id(id)[0])
        is_archived = number in self._archived and number not in self._core.workflows
        return self._archived[number] if is_archived else self._core.run(id)

    def find(self, id: str) -> tuple[Run, Vertex]:
        run, number = self._run(id), parse_job_id(id)[1]
        if (vertex := run.root if number is None else run.vertices.get(number)) is None:
            raise NotFound(f"workflow {run.workflow.id} has no node {id}; `refab show {run.workflow.id}` lists them")
        return run, vertex

    def state(self, run: Run, vertex: Vertex) -> State:
        progress = vertex.progress
        if vertex.has_succeeded:
            return "succeeded"
        if progress.stage in ("failed", "cancelled"):
            return progress.stage
        if progress.stage in JOB_STAGES:
            return progress.job_state or "pending"
        if progress.stage == "waiting" and (group := vertex.group):
            if vertex.doomed_by or (group.progress.aborted and not vertex.link.final):
                return "cancelled"
            if group.progress.stage != "open" and (outer := self.state(run, group)) not in ("pending", "running"):
                return outer if outer != "failed" else "cancelled"
        if run.workflow.held_by or run.is_settled:
            return "held"
        return "running" if progress.stage == "open" else "pending"

    def counts(self, run: Run, top: Vertex) -> dict[State, int]:
        counts = dict.fromkeys(STATES, 0)
        reached = [(top, False)]
        for vertex, forgiven in reached:
            # A post step can call a node good whatever happened inside it.
            forgiven, progress = forgiven or vertex.has_succeeded, vertex.progress
            reached += [(member, forgiven) for member in vertex.members]
            by_itself = progress.stage == "failed" and progress.reason and progress.reason.code != NODE_FAILED
            if not vertex.members or by_itself or progress.stage in ("reading", *JOB_STAGES):
                counts["succeeded" if forgiven else self.state(run, vertex)] += 1
        if top.has_ended and not top.has_succeeded and counts["succeeded"] == sum(counts.values()):
            counts[self.state(run, top)] += 1
        return counts

    def reason(self, run: Run, vertex: Vertex) -> Reason | None:
        progress, held_by = vertex.progress, run.workflow.held_by
        if vertex.has_ended or vertex.has_succeeded or progress.job_state == "running":
            return progress.reason
        if culprit := vertex.doomed_by:
            ended = "failed" if culprit.progress.stage == "failed" else "was cancelled"
            return Reason(code="parent-failed", message=f"it needs the node {culprit.name}, which {ended}")
        group = vertex.group
        if progress.stage == "waiting" and group:
            if group.progress.aborted and not vertex.link.final:
                return group.progress.aborted
            if group.progress.stage != "open":
                outer = self.reason(run, group) or Reason(code="parent", message="it has yet to get that far")
                return Reason(code=outer.code, message=f"it is within {group.name}: {outer.message}")
        if held_by:
            return Reason(code="held-by-user", message=f"workflow {run.workflow.id} is held by {held_by}")
        if progress.job_state == "held":
            job = progress.jobs[-1]
            return Reason(code="job-held", message=f"job {job} is held, and `refab why {job}` says why")
        if progress.stage in JOB_STAGES:
            job_text = f"job {progress.jobs[-1]} is queued" if progress.job_state else "its job is being submitted"
            return Reason(code="queued", message=job_text)
        if progress.stage == "reading":
            return Reason(code="reading", message="its file is being read")
        return self._inside(run, vertex) if progress.stage == "open" else self._waiting(run, vertex)

    def _inside(self, run: Run, group: Vertex) -> Reason | None:
        """Why nothing runs in it, if nothing does."""
        busy = [one for one in group.inside() if one.is_ready or (one.is_under_way and one.progress.stage != "open")]
        if not busy or any(one.progress.job_state == "running" for one in busy):
            return None
        first = min(busy, key=lambda one: one.is_ready)
        reason = self.reason(run, first)
        return reason and Reason(code=reason.code, message=f"the node {first.name}: {reason.message}")

    def _waiting(self, run: Run, vertex: Vertex) -> Reason:
        if vertex.unmet:
            unmet = (parent.name for parent in vertex.parents if not parent.has_succeeded)
            names = ", ".join(islice(unmet, NAMED_PARENTS))
            more = f" and {vertex.unmet - NAMED_PARENTS} more" if vertex.unmet > NAMED_PARENTS else ""
            return Reason(code="parent", message=f"it waits for its parent{'s' * (vertex.unmet > 1)} {names}{more}")
        if not vertex.is_ready:
            return Reason(code="final", message="it is a final node, and waits until no other can run")
        if gate := run.barrier(vertex, self._now):
            return self._at_gate(run, gate)
        return Reason(code="queue-full", message=f"its workflow has {MOST_QUEUED} jobs queued already")

    def _at_gate(self, run: Run, gate: Gate) -> Reason:
        whose = "its workflow" if gate.category is None else f"the category {gate.category}"
        if gate.limit.max_jobs and gate.used >= gate.limit.max_jobs:
            code = "workflow-cap" if gate.category is None else "category-cap"
            return Reason(code=code, message=f"{whose} runs at most {plural(gate.limit.max_jobs, 'node')} at once")
        delay, left = format_duration(gate.limit.submit_delay), format_duration(run.opens_at(gate) - self._now)
        return Reason(code="submit-delay", message=f"{whose} has a submit delay of {delay}; the next turn is in {left}")

    def workflow(self, run: Run) -> WorkflowView:
        stored = run.workflow
        same = ("id", "name", "owner", "namespace", "submitted_at", "ended_at", "rescues", "source", "warnings")
        state, counts = self.state(run, run.root), self.counts(run, run.root)
        return WorkflowView(
            **{name: getattr(stored, name) for name in (*same, "environment")}, state=state, counts=counts
        )

    def summary(self, run: Run) -> WorkflowView:
        return self.workflow(run).model_copy(update={"warnings": ()})

    def workflows(self, after: int, archived: Sequence[WorkflowView] = ()) -> Workflows:
        """`archived` are the first of those after that id: over a page of them, if there are so many."""
        stored = {view.id: view for view in archived}
        ids = sorted((id for id in (*self._core.workflows, *stored) if int(id) > after), key=int)
        page = tuple(stored.get(id) or self.summary(self._core.run(id)) for id in ids[:WORKFLOWS_PER_PAGE])
        return Workflows(workflows=page, next=page[-1].id if ids[WORKFLOWS_PER_PAGE:] else None)

    def graph(self, query: GetGraph) -> Graph:
        run = self._run(query.id)
        number, skipped = map(int, (query.after or "0:0").split(":"))
        nodes: list[GraphNode] = []
        size = 0
        while number < run.workflow.numbers and len(nodes) < query.limit and size < 2 * PACKED_BYTES:
            vertex, end = run.vertices.get(number), skipped + PARENTS_PER_ENTRY
            if vertex:
                nodes.append(self._node(run, vertex, vertex.parents[skipped:end]))
                size += len(nodes[-1].model_dump_json())
            number, skipped = (number, end) if vertex and vertex.parents[end:] else (number + 1, 0)
        after = f"{number}:{skipped}" if number < run.workflow.numbers else None
        return Graph(workflow=None if query.after else self.workflow(run), nodes=tuple(nodes), next=after)

    def _node(self, run: Run, vertex: Vertex, parents: Sequence[Vertex]) -> GraphNode:
        progress, link = vertex.progress, vertex.link
        return GraphNode(
            id=run.key(vertex),
            name=vertex.name,
            within=run.key(vertex.group) if vertex.group and vertex.group is not run.root else None,
            parents=tuple(map(run.key, parents)),
            kind="group" if vertex.members else link.kind or "noop",
            state=self.state(run, vertex),
            stage=progress.stage,
            reason=self.reason(run, vertex),
            jobs=tuple(map(str, progress.jobs[progress.earlier :])),
            retry=progress.retry,
            category=link.category,
            final=link.final,
        )

    def _job(self, run: Run, vertex: Vertex) -> Job:
        workflow, work = run.workflow, Work.model_validate_json(vertex.link.work or "{}")
        file = workflow.source if vertex is run.root else work.file
        stand_in = JobSpec(command=(file.path if file else vertex.name,), folder=file.folder if file else "/")
        state, reason = self.state(run, vertex), self.reason(run, vertex)
        if state in ("pending", "held") and reason is None:
            reason = Reason(code="starting", message="it is about to go on")
        return Job(
            id=workflow.id if vertex is run.root else run.key(vertex),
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
            spec=work.job.spec if work.job else stand_in,
            counts=self.counts(run, vertex) if vertex.members else None,
            workflow=workflow.id,
        )

    def describe(self, id: str) -> Described:
        run, vertex = self.find(id)
        job, progress = self._job(run, vertex), vertex.progress
        counts = ", ".join(f"{count} {state}" for state, count in (job.counts or {}).items() if count)
        reason = job.reason or Reason(code=job.state, message=counts or f"it {job.state}")
        advice = ADVICE.get(reason.code, ADVICE[NODE_FAILED] if job.state == "failed" else "")
        why = Explanation(id=job.id, state=job.state, **dict(reason), advice=advice.format(id=run.workflow.id) or None)
        latest = progress.jobs[progress.earlier :]
        has_job = progress.job_state if progress.stage in JOB_STAGES else vertex.has_ended and not vertex.members
        return Described(job=job, why=why, current=str(latest[-1]) if has_job and latest else None)

    def members(self, query: ListMembers) -> Members:
        run, top = self.find(query.id)
        job, node = parse_job_id(query.after or "0")

        def belongs(vertex: Vertex) -> bool:
            return top is run.root or vertex is top or top in vertex.around()

        jobs: list[str] = []
        for at in range(bisect.bisect(run.jobs, (job + 1, -1)), len(run.jobs)) if node is None else ():
            id, vertex = run.jobs[at][0], run.vertices.get(run.jobs[at][1])
            if vertex and belongs(vertex) and (query.earlier or id in vertex.progress.jobs[vertex.progress.earlier :]):
                jobs.append(str(id))
                if len(jobs) == query.limit:
                    return Members(jobs=tuple(jobs), more=True)
        if jobs or query.earlier:
            return Members(jobs=tuple(jobs), more=not query.earlier)
        unstarted: list[Job] = []
        size = 0
        for number in range(0 if node is None else node + 1, run.workflow.numbers):
            vertex = run.vertices.get(number)
            is_job = vertex and not vertex.members and vertex.link.kind != "noop" and not vertex.link.done
            if vertex and is_job and belongs(vertex) and len(vertex.progress.jobs) == vertex.progress.earlier:
                unstarted.append(self._job(run, vertex))
                size += len(unstarted[-1].model_dump_json())
                if len(unstarted) == query.limit or size > PACKED_BYTES:
                    return Members(jobs=(), unstarted=tuple(unstarted), more=True)
        return Members(jobs=(), unstarted=tuple(unstarted))

    def is_settled(self, run: Run, vertex: Vertex) -> bool:
        return run.is_settled or (vertex is not run.root and self.state(run, vertex) in STATES[3:])

    def split(self, ids: Sequence[str]) -> tuple[list[str], list[str]]:
        """Those of workflows and nodes, and the others."""
        numbers = {id: str(parse_job_id(id)[0]) for id in ids}
        known = {id: None for id, key in numbers.items() if key in self._core.workflows or key in self._archived}
        return list(known), [id for id in ids if id not in known]

    def progress(self, ids: Sequence[str]) -> WorkflowProgress:
        own, others = self.split(ids)
        found = [self.find(id) for id in own]
        each = [self.counts(*one) for one in found]
        totals = {state: sum(counts[state] for counts in each) for state in STATES}
        return WorkflowProgress(jobs=totals, settled=all(self.is_settled(*one) for one in found), others=tuple(others))
