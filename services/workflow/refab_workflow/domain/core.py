"""The workflow service's decisions: it takes users' commands and the scheduler's reports, and moves workflows on.

A *vertex* is a workflow's node in memory, and a *link* is its stored description. A graph arrives in *parts*, which
form a *draft*, and a draft that a workflow uses is its *plan*. A *ticket* names one step of one node, so that a late
report about an earlier step is ignored. A node in the stage `reading` waits for its file to be read.
"""

import json
from typing import Annotated

from pydantic import Field

from refab_common.contracts.base import Done, Duration, Model, Notice, Reason
from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.jobs.changes import NO_CHANGES
from refab_common.contracts.requests.scheduler import Changed
from refab_common.contracts.requests.updates import WorkflowJobsToUpdate
from refab_common.contracts.restoring import Restoration
from refab_common.contracts.sensitive import Sensitive
from refab_common.contracts.workflows import (
    AddNodes,
    ChangeWorkflow,
    NodeJobChanged,
    PreviewWorkflowUpdate,
    RescueWorkflow,
    Rules,
    StartWorkflow,
    Task,
    UpcomingJobs,
    UpcomingJobsChanged,
    UpdateWorkflow,
    WorkflowChanged,
)
from refab_common.core import Core, Records, Restored, Snapshot, Tick, handles
from refab_common.errors import BadInput, Forbidden, NotFound, Refused
from refab_workflow.domain.finished_cache import FinishedWorkflowCache
from refab_workflow.domain.graph import JOB_STAGES, UNSTARTED, Vertex, WorkflowGraph
from refab_workflow.domain.node_warnings import warnings_of_links, with_job_warning
from refab_workflow.domain.plans import PlanStore
from refab_workflow.domain.records import Workflow
from refab_workflow.domain.runner import NO_EXIT_CODE, WorkflowRunner
from refab_workflow.domain.updates import job_of, preview_rescue, preview_update, vertex_to_change, with_jobs_under_way
from refab_workflow.domain.views import WorkflowViews

REMEMBERED_UPDATES = 16
SUCCEEDED_NODES = 2000
"""The core keeps the latest succeeded workflows, up to this many nodes in all. Older ones go to the archive."""


class WorkflowSettings(Model):
    workflow_retention: Duration = 30 * 86400.0
    workflow_rescue_nodes: int = Field(default=250_000, ge=0)
    """The same limit for workflows that failed or were cancelled. One in the archive can no longer be rescued."""


class NodesRead(Notice, wire_type="nodes-read"):
    """A part of the graph that a node's file holds."""

    part: AddNodes


class NodeFileRead(Notice, wire_type="node-file-read"):
    """The result of reading a node's file: one job in `task`, a graph that came as `NodesRead`, or an `error`."""

    workflow: str
    ticket: str
    task: Task | None = None
    id: str | None = None
    draft: Annotated[str, Sensitive.USER_AND_ID] = ""
    nodes: int = 0
    rules: Rules = Rules()
    error: Annotated[str | None, Sensitive.MESSAGE] = None
    warnings: Annotated[tuple[str, ...], Sensitive.OMITTED] = ()


class WorkflowCore(Core):
    """The workflow service's core. It owns the workflows, and passes each message to the right `WorkflowRunner`.

    It stores the workflows, their graphs (through `PlanStore`) and each node's progress. The runners and `graphs` are
    derived from those records. A finished workflow stays here for a time, and then moves to the archive.
    """

    name = "workflow"

    def __init__(self, settings: WorkflowSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self.workflows = Records(self, "workflows", Workflow)
        self._plans = PlanStore(self)
        self._upcoming = Records(self, "upcoming", list[UpcomingJobs])
        """The FPGA jobs that each workflow has last announced with `upcoming-jobs-changed`."""
        self.graphs: dict[str, WorkflowGraph] = {}

    def reindex(self) -> None:
        self._plans.reindex()
        self.graphs.clear()
        self._runners: dict[str, WorkflowRunner] = {}
        self._expiries: dict[str, float] = {}
        """When each finished workflow expires, with the earliest first."""
        self._succeeded = FinishedWorkflowCache(SUCCEEDED_NODES)
        self._rescuable = FinishedWorkflowCache(self.settings.workflow_rescue_nodes)
        for workflow in sorted(self.workflows.values(), key=lambda workflow: workflow.ended_at or 0):
            runner = self._add(workflow)
            runner.graph.root.progress = self._plans.progress.get(runner.graph.key(runner.graph.root), UNSTARTED)
            self._plans.load(runner.graph, runner.graph.root)
            runner.resume()
        self._dirty = dict(self._runners)
        """The runners that may have something to start in this step."""
        self._delayed: dict[str, float] = {}
        """For each workflow that waits for a submit delay, when that delay ends."""

    def _add(self, workflow: Workflow) -> WorkflowRunner:
        runner = self._runners[workflow.id] = WorkflowRunner(self, workflow, self.workflows, self._plans)
        self.graphs[workflow.id] = runner.graph
        return runner

    def _runner_of(self, id: str) -> WorkflowRunner:
        if (runner := self._runners.get(str(parse_job_id(id)[0]))) is None:
            raise NotFound(f"{id} is no workflow, or one that has succeeded or ended too long ago to be changed")
        return runner

    def decide(self) -> None:
        for id, runner in self._dirty.items():
            runner.advance()
            self._announce(id, runner.upcoming_jobs())
            self._delayed.pop(id, None)
            if (ended_at := runner.workflow.ended_at) is not None:
                self._expiries.setdefault(id, ended_at + self.settings.workflow_retention)
                cache = self._succeeded if runner.graph.root.has_succeeded else self._rescuable
                cache.add(id, ended_at, len(runner.graph.vertices))
            elif (at := runner.graph.next_deadline()) is not None:
                self._delayed[id] = at
        self._dirty = {}

    def _announce(self, id: str, upcoming: tuple[UpcomingJobs, ...]) -> None:
        if upcoming == tuple(self._upcoming.get(id, ())):
            return
        if upcoming:
            self._upcoming.put(id, list(upcoming))
        else:
            self._upcoming.drop(id)
        self.emit(UpcomingJobsChanged(workflow=id, upcoming=upcoming))

    def resume_from_backup(self, restoration: Restoration) -> None:
        super().resume_from_backup(restoration)
        for id, runner in self._runners.items():
            if not runner.graph.root.has_ended:
                runner.workflow.is_restored = True
                runner.save()
                self._dirty[id] = runner

    def next_deadline(self) -> float | None:
        first_ended = next(iter(self._expiries.values()), None)
        evictions = (self._succeeded.next_deadline(), self._rescuable.next_deadline())
        deadlines = (first_ended, *evictions, *self._delayed.values(), *self._plans.unused.values())
        return min((at for at in deadlines if at is not None), default=None)

    @handles
    def restored(self, notice: Restored) -> None:
        for runner in self._runners.values():
            for vertex in runner.graph.vertices.values():
                if vertex.progress.stage == "reading":
                    runner.read(vertex)

    @handles
    def tick(self, notice: Tick) -> None:
        self._dirty |= {id: self._runners[id] for id, at in self._delayed.items() if at <= self.now}
        for draft in [draft for draft, at in self._plans.unused.items() if at <= self.now]:
            self._plans.discard(draft)
        for id in [id for id, at in self._expiries.items() if at <= self.now]:
            self._forget(id)
        for id in [*self._succeeded.evict(self.now), *self._rescuable.evict(self.now)]:
            summary = WorkflowViews(self.graphs, self.now).summary(self.graphs[id])
            row = {"summary": summary.model_dump_json(), "records": json.dumps(self._forget(id))}
            self.archive("ended_workflows", id=int(id), ended_at=summary.ended_at, **row)

    def _forget(self, id: str) -> Snapshot:
        """Drops a workflow and returns its records. Its graph stays intact, for a query that is still using it."""
        del self._runners[id]
        graph = self.graphs.pop(id)
        taken = Snapshot()
        for kind, key in [("workflows", id), *self._plans.release_records(graph)]:
            if (record := self.kinds[kind].drop(key)) is not None:
                taken.setdefault(kind, {})[key] = self._encode(kind, record)
        self._dirty.pop(id, None)
        self._remove_from_finished(id)
        return taken

    def _remove_from_finished(self, id: str) -> None:
        self._expiries.pop(id, None)
        self._succeeded.remove(id)
        self._rescuable.remove(id)

    # From users

    @handles
    def add_nodes(self, command: AddNodes) -> Done:
        self._plans.check_room(command.draft)
        self._plans.add(command)
        return Done()

    @handles
    def start(self, command: StartWorkflow) -> Changed:
        if command.id not in self._runners:
            links = self._plans.checked(command.draft, command.nodes)
            described = command.model_dump(include={"id", "name", "owner", "unix_user", "namespace", "environment"})
            workflow = Workflow(**described, source=command.source, submitted_at=self.now, from_job=command.from_job)
            workflow.warnings = warnings_of_links(links)
            workflow.notify = command.notify
            workflow.notify_via = command.notify_via
            workflow.never_notify = command.never_notify
            workflow.held_by = command.owner if command.hold else None
            runner = self._add(workflow)
            self._plans.replace(runner.graph, runner.graph.root, command.draft, links, command.rules)
            runner.start()
            self._dirty[workflow.id] = runner
        graph = self.graphs[command.id]
        jobs = _unfinished_nodes(graph, done_too=True)
        return Changed(id=command.id, jobs=jobs, warnings=tuple(graph.workflow.warnings))

    @handles
    def rescue(self, command: RescueWorkflow) -> Changed:
        runner = self._runner_of(command.id)
        graph, workflow = runner.graph, runner.workflow
        if command.key != workflow.rescue_key:
            _check_rescuable(graph)
            changed = vertex_to_change(graph, command.changes_for)
            links = []
            if command.draft:
                links = self._plans.checked(command.draft, command.nodes)
                self._plans.replace(graph, graph.root, command.draft, links, command.rules)
            elif command.namespaces is not None:
                _check_namespaces(graph, command.namespaces)
            workflow.rescue_key = command.key
            workflow.from_job = command.from_job
            workflow.ended_at = None
            workflow.warnings = warnings_of_links(links)
            workflow.rescues += 1
            workflow.is_restored = False
            self._remove_from_finished(workflow.id)
            if command.changes or command.new_name:
                # A corrected graph has new vertices, which keep the numbers of the old ones.
                vertex = graph.root if changed is graph.root else graph.vertices.get(changed.number)
                user = command.user or workflow.owner
                if vertex:
                    runner.update(vertex, command.changes or NO_CHANGES, command.new_name, user)
            runner.start()
            self._dirty[workflow.id] = runner
        return Changed(id=workflow.id, jobs=_unfinished_nodes(graph), warnings=tuple(workflow.warnings))

    @handles
    def change(self, command: ChangeWorkflow) -> Changed:
        runner = self._runner_of(command.id)
        action = command.action
        graph, workflow = runner.graph, runner.workflow
        key = f"{action} {command.key}"
        if command.key and key == workflow.last_change[0]:  # The client has repeated its request.
            return Changed(id=workflow.id, jobs=workflow.last_change[1])
        if graph.root.has_ended:
            raise Refused(f"workflow {workflow.id} has already ended")
        has_held_jobs = any(vertex.progress.job_state == "held" for vertex in graph.vertices.values())
        if action == "release" and not (workflow.held_by or has_held_jobs):
            raise Refused(f"workflow {workflow.id} is not held")
        left = _unfinished_nodes(graph)
        workflow.last_change = (key, left)
        workflow.held_by = command.user if action == "hold" else None
        if action == "release":
            workflow.is_restored = False
        runner.save()
        if action == "cancel":
            runner.cancel(Reason(code="cancelled", message=f"cancelled by {command.user}"))
        else:
            workflow.epoch += 1  # This number marks the scheduler's reports from before this change as out of date.
            same = command.model_dump(include={"action", "user", "stop"})
            self.emit(WorkflowChanged(**same, workflow=workflow.id, epoch=workflow.epoch))
        if action != "hold":
            runner.release()
        self._dirty[workflow.id] = runner
        return Changed(id=workflow.id, jobs=left)

    def preview_update(self, query: PreviewWorkflowUpdate) -> WorkflowJobsToUpdate:
        """Answers the query, and changes nothing."""
        graph = self._runner_of(query.id).graph
        if not query.for_rescue:
            return preview_update(graph, self._vertex_to_update(query.id), query.changes)
        if query.key == graph.workflow.rescue_key:  # The client has repeated a rescue that was accepted.
            return WorkflowJobsToUpdate(owner=graph.workflow.owner)
        _check_rescuable(graph)
        corrected = self._plans.checked(query.draft, query.nodes) if query.draft else None
        return preview_rescue(graph, vertex_to_change(graph, query.changes_for), query.changes, corrected)

    def _vertex_to_update(self, id: str) -> Vertex:
        graph, vertex = WorkflowViews(self.graphs, self.now).find(id)
        if graph.root.has_ended:
            ended = graph.workflow.id
            raise Refused(f"workflow {ended} has already ended; `refab rescue {ended}` takes the same options")
        return vertex

    @handles
    def update(self, command: UpdateWorkflow) -> Done:
        runner = self._runner_of(command.id)
        workflow = runner.workflow
        if command.key not in workflow.update_keys:
            vertex = WorkflowViews(self.graphs, self.now).find(command.id)[1]
            if command.key:
                workflow.update_keys = [*workflow.update_keys, command.key][-REMEMBERED_UPDATES:]
            updated = set(command.updated_jobs)
            late = tuple(one.ticket for one in with_jobs_under_way(vertex) if job_of(one) not in updated)
            runner.update(vertex, command.changes, command.new_name, command.user, late)
            self._dirty[workflow.id] = runner
        return Done()

    # From the scheduler, and from this process

    def _vertex_awaiting(self, report: NodeJobChanged | NodeFileRead, stages: tuple[str, ...]) -> Vertex | None:
        """The vertex that waits for the report's ticket in one of the stages. None if the report is out of date."""
        graph = self.graphs.get(report.workflow)
        vertex = graph.vertices.get(int(report.ticket.partition(":")[0])) if graph else None
        if not (vertex and vertex.ticket == report.ticket and vertex.progress.stage in stages):
            return None
        self._dirty[report.workflow] = self._runners[report.workflow]
        return vertex

    @handles
    def node_job_changed(self, event: NodeJobChanged) -> None:
        if vertex := self._vertex_awaiting(event, JOB_STAGES):
            runner = self._runners[event.workflow]
            for text in event.warnings:
                runner.set_warnings(with_job_warning(runner.workflow.warnings, vertex.name, text))
            runner.job_changed(vertex, event)

    @handles
    def nodes_read(self, notice: NodesRead) -> None:
        self._plans.add(notice.part)

    @handles
    def node_file_read(self, notice: NodeFileRead) -> None:
        if not (vertex := self._vertex_awaiting(notice, ("reading",))):
            return
        runner = self._runners[notice.workflow]
        graph = runner.graph
        new = [warning for warning in notice.warnings if warning not in graph.workflow.warnings]
        runner.set_warnings(graph.workflow.warnings + new)
        if notice.task:
            self._plans.empty(graph, vertex)
            runner.submit(vertex, "job", notice.task, notice.id)
            return
        try:
            if notice.error:
                raise BadInput(notice.error)
            other_nodes = len(graph.vertices) - 1 - sum(1 for _ in vertex.all_members())
            links = self._plans.checked(notice.draft, notice.nodes, vertex, other_nodes)
            self._plans.replace(graph, vertex, notice.draft, links, notice.rules)
        except (BadInput, Refused) as error:
            runner.after_main_work(vertex, NO_EXIT_CODE, Reason(code="bad-file", message=str(error)))
            return
        runner.save()
        runner.open(vertex)


def _check_rescuable(graph: WorkflowGraph) -> None:
    id = graph.workflow.id
    if graph.root.has_succeeded:
        raise Refused(f"workflow {id} has succeeded, so there is nothing to rescue")
    if not graph.root.has_ended:
        raise Refused(f"workflow {id} has not ended; wait for that, or `refab cancel {id}`")


def _check_namespaces(graph: WorkflowGraph, allowed: tuple[str, ...]) -> None:
    """Checks the tasks' namespaces again, because the user may have left one since submitting the workflow."""
    for vertex in graph.vertices.values():
        if '"namespace"' in vertex.link.work and not vertex.has_succeeded:
            work = vertex.work()
            for task in filter(None, (work.pre, work.job, work.post)):
                if task.namespace not in (None, *allowed):
                    raise Forbidden(
                        f"the node {vertex.name} runs in the namespace {task.namespace}, which you are no longer in; "
                        "ask an operator to add you"
                    )


def _unfinished_nodes(graph: WorkflowGraph, done_too: bool = False) -> int:
    """How many nodes have yet to end, not counting groups. With `done_too`, how many there are in all."""
    leaves = (vertex for vertex in graph.vertices.values() if not vertex.members)
    return sum(done_too or not (vertex.has_ended or vertex.link.done) for vertex in leaves)
