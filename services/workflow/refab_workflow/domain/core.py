"""The workflow service's inputs."""

import json

from pydantic import Field

from refab_common.contracts.base import Done, Duration, Model, Notice, Reason
from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.requests.scheduler import Changed
from refab_common.contracts.restoring import Restoration
from refab_common.contracts.workflows import (
    AddNodes,
    ChangeWorkflow,
    NodeJobChanged,
    RescueWorkflow,
    Rules,
    StartWorkflow,
    Task,
    UpcomingJobs,
    UpcomingJobsChanged,
    Work,
    WorkflowChanged,
    WorkflowStarted,
)
from refab_common.core import Core, Records, Restored, Snapshot, Tick, handles
from refab_common.errors import BadInput, Forbidden, NotFound, Refused
from refab_workflow.domain.graph import JOB_STAGES, UNSTARTED, Run, Vertex
from refab_workflow.domain.plans import Plans
from refab_workflow.domain.records import Workflow
from refab_workflow.domain.shelf import Shelf
from refab_workflow.domain.steps import NO_EXIT_CODE, Steps
from refab_workflow.domain.views import Views

MOST_WARNINGS = 50
SUCCEEDED_NODES = 2000
"""Of the latest workflows to succeed. The others are in the archive."""


class WorkflowSettings(Model):
    workflow_retention: Duration = 30 * 86400.0
    workflow_rescue_nodes: int = Field(default=250_000, ge=0)
    """Of the latest workflows that failed or were cancelled. The others are in the archive, past rescuing."""


class NodesRead(Notice, wire_type="nodes-read"):
    part: AddNodes


class NodeFileRead(Notice, wire_type="node-file-read"):
    """The file held one job, or a graph whose parts have gone ahead, or a mistake."""

    workflow: str
    ticket: str
    task: Task | None = None
    id: str | None = None
    draft: str = ""
    nodes: int = 0
    rules: Rules = Rules()
    error: str | None = None
    warnings: tuple[str, ...] = ()


class WorkflowCore(Core):
    name = "workflow"

    def __init__(self, settings: WorkflowSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self.workflows = Records(self, "workflows", Workflow)
        self._plans = Plans(self)
        self._upcoming = Records(self, "upcoming", list[UpcomingJobs])
        """What each workflow has last announced."""

    def reindex(self) -> None:
        self._plans.reindex()
        self._steps: dict[str, Steps] = {}
        self._ended: dict[str, float] = {}
        """When each workflow is forgotten. The earliest is first."""
        self._succeeded, self._rescuable = Shelf(SUCCEEDED_NODES), Shelf(self.settings.workflow_rescue_nodes)
        for workflow in sorted(self.workflows.values(), key=lambda workflow: workflow.ended_at or 0):
            steps = self._add(workflow)
            steps.run.root.progress = self._plans.progress.get(steps.run.key(steps.run.root), UNSTARTED)
            self._plans.load(steps.run, steps.run.root)
            steps.resume()
        self._stirred = dict(self._steps)
        self._delayed: dict[str, float] = {}

    def _add(self, workflow: Workflow) -> Steps:
        steps = self._steps[workflow.id] = Steps(self, Run(workflow), self.workflows, self._plans.progress)
        return steps

    def run(self, id: str) -> Run:
        return self._find(id).run

    def _find(self, id: str) -> Steps:
        if (steps := self._steps.get(str(parse_job_id(id)[0]))) is None:
            raise NotFound(f"there is no workflow {id}; `refab workflows` lists them")
        return steps

    def _to_change(self, id: str) -> Steps:
        if (steps := self._steps.get(str(parse_job_id(id)[0]))) is None:
            raise NotFound(f"{id} is no workflow, or one that has succeeded or ended too long ago to be changed")
        return steps

    def decide(self) -> None:
        stirred, self._stirred = self._stirred, {}
        for id, steps in stirred.items():
            steps.advance()
            self._announce(id, steps.upcoming_jobs())
            self._delayed.pop(id, None)
            if (ended_at := steps.run.workflow.ended_at) is not None:
                self._ended.setdefault(id, ended_at + self.settings.workflow_retention)
                shelf = self._succeeded if steps.run.root.has_succeeded else self._rescuable
                shelf.add(id, ended_at, len(steps.run.vertices))
            elif (at := steps.run.next_deadline()) is not None:
                self._delayed[id] = at

    def _announce(self, id: str, upcoming: tuple[UpcomingJobs, ...]) -> None:
        if upcoming == tuple(self._upcoming.get(id, ())):
            return
        if upcoming:
            self._upcoming.put(id, list(upcoming))
        else:
            self._upcoming.drop(id)
        self.emit(UpcomingJobsChanged(workflow=id, upcoming=upcoming))

    def take_up_backup(self, restoration: Restoration) -> None:
        super().take_up_backup(restoration)
        for id, steps in self._steps.items():
            if not steps.run.root.has_ended:
                steps.run.workflow.is_restored = True
                steps.save()
                self._stirred[id] = steps

    def next_deadline(self) -> float | None:
        first_ended = next(iter(self._ended.values()), None)
        crowded = (self._succeeded.next_deadline(), self._rescuable.next_deadline())
        deadlines = (first_ended, *crowded, *self._delayed.values(), *self._plans.unused.values())
        return min((at for at in deadlines if at is not None), default=None)

    @handles
    def restored(self, notice: Restored) -> None:
        for steps in self._steps.values():
            for vertex in steps.run.vertices.values():
                if vertex.progress.stage == "reading":
                    steps.read(vertex)

    @handles
    def tick(self, notice: Tick) -> None:
        self._stirred |= {id: self._steps[id] for id, at in self._delayed.items() if at <= self.now}
        for draft in [draft for draft, at in self._plans.unused.items() if at <= self.now]:
            self._plans.discard(draft)
        for id in [id for id, at in self._ended.items() if at <= self.now]:
            self._forget(id)
        for id in [*self._succeeded.surplus(self.now), *self._rescuable.surplus(self.now)]:
            summary = Views(self, self.now).summary(self.run(id))
            row = {"summary": summary.model_dump_json(), "records": json.dumps(self._forget(id))}
            self.archive("ended_workflows", id=int(id), ended_at=summary.ended_at, **row)

    def _forget(self, id: str) -> Snapshot:
        """Returns its records. The run stays whole, for a query that is still looking at it."""
        run, taken = self._steps.pop(id).run, Snapshot()
        for kind, key in [("workflows", id), *self._plans.give_up(run)]:
            if (record := self.kinds[kind].drop(key)) is not None:
                taken.setdefault(kind, {})[key] = self._encode(kind, record)
        self._stirred.pop(id, None)
        self._unshelve(id)
        return taken

    def _unshelve(self, id: str) -> None:
        self._ended.pop(id, None)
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
        if command.id not in self._steps:
            links = self._plans.checked(command.draft, command.nodes)
            described = command.model_dump(include={"id", "name", "owner", "unix_user", "namespace", "environment"})
            workflow = Workflow(**described, source=command.source, submitted_at=self.now)
            workflow.held_by = command.owner if command.hold else None
            steps = self._add(workflow)
            self._plans.replace(steps.run, steps.run.root, command.draft, links, command.rules)
            self._open(steps)
        return Changed(id=command.id, jobs=_left(self.run(command.id), done_too=True))

    @handles
    def rescue(self, command: RescueWorkflow) -> Changed:
        steps = self._to_change(command.id)
        run, workflow = steps.run, steps.run.workflow
        if command.key != workflow.rescue_key:
            if run.root.has_succeeded:
                raise Refused(f"workflow {workflow.id} has succeeded, so there is nothing to rescue")
            if not run.root.has_ended:
                raise Refused(f"workflow {workflow.id} has not ended; wait for that, or `refab cancel {workflow.id}`")
            if command.draft:
                links = self._plans.checked(command.draft, command.nodes)
                self._plans.replace(run, run.root, command.draft, links, command.rules)
            elif command.namespaces is not None:
                _check_namespaces(run, command.namespaces)
            workflow.rescue_key, workflow.ended_at, workflow.warnings = command.key, None, []
            workflow.rescues += 1
            workflow.is_restored = False
            self._unshelve(workflow.id)
            self._open(steps)
        return Changed(id=workflow.id, jobs=_left(run))

    def _open(self, steps: Steps) -> None:
        workflow = steps.run.workflow
        steps.save()
        self.emit(
            WorkflowStarted(
                workflow=workflow.id,
                name=workflow.name,
                owner=workflow.owner,
                nodes=len(steps.run.vertices) - 1,
                rescue=bool(workflow.rescues),
            )
        )
        steps.reopen()
        self._stirred[workflow.id] = steps

    @handles
    def change(self, command: ChangeWorkflow) -> Changed:
        steps, action = self._to_change(command.id), command.action
        run, workflow = steps.run, steps.run.workflow
        if (key := f"{action} {command.key}") == workflow.last_change[0] and command.key:
            return Changed(id=workflow.id, jobs=workflow.last_change[1])
        if run.root.has_ended:
            raise Refused(f"workflow {workflow.id} has already ended")
        has_held_jobs = any(vertex.progress.job_state == "held" for vertex in run.vertices.values())
        if action == "release" and not (workflow.held_by or has_held_jobs):
            raise Refused(f"workflow {workflow.id} is not held")
        workflow.last_change = (key, left := _left(run))
        workflow.held_by = command.user if action == "hold" else None
        workflow.is_restored &= action != "release"
        steps.save()
        if action == "cancel":
            steps.cancel(Reason(code="cancelled", message=f"cancelled by {command.user}"))
        else:
            workflow.epoch += 1
            self.emit(WorkflowChanged(workflow=workflow.id, action=action, user=command.user, epoch=workflow.epoch))
        if action != "hold":
            steps.release()
        self._stirred[workflow.id] = steps
        return Changed(id=workflow.id, jobs=left)

    # From the scheduler, and from this process

    def _awaiting(self, workflow: str, ticket: str, stages: tuple[str, ...]) -> tuple[Steps, Vertex] | None:
        steps = self._steps.get(workflow)
        vertex = steps and steps.run.vertices.get(int(ticket.partition(":")[0]))
        if not (steps and vertex and vertex.ticket == ticket and vertex.progress.stage in stages):
            return None
        self._stirred[workflow] = steps
        return steps, vertex

    @handles
    def node_job_changed(self, event: NodeJobChanged) -> None:
        if found := self._awaiting(event.workflow, event.ticket, JOB_STAGES):
            found[0].job_changed(found[1], event)

    @handles
    def nodes_read(self, notice: NodesRead) -> None:
        self._plans.add(notice.part)

    @handles
    def node_file_read(self, notice: NodeFileRead) -> None:
        if not (found := self._awaiting(notice.workflow, notice.ticket, ("reading",))):
            return
        steps, vertex = found
        run, error = steps.run, notice.error
        if new := [warning for warning in notice.warnings if warning not in run.workflow.warnings]:
            run.workflow.warnings = [*run.workflow.warnings, *new][:MOST_WARNINGS]
            steps.save()
        if notice.task:
            self._plans.empty(run, vertex)
            steps.submit(vertex, "job", notice.task, notice.id)
            return
        try:
            beside = len(run.vertices) - 1 - sum(1 for _ in vertex.inside())
            if not error:
                links = self._plans.checked(notice.draft, notice.nodes, vertex, beside)
                self._plans.replace(run, vertex, notice.draft, links, notice.rules)
        except (BadInput, Refused) as refusal:
            error = str(refusal)
        if error:
            steps.conclude(vertex, NO_EXIT_CODE, Reason(code="bad-file", message=error))
            return
        steps.save()
        steps.open(vertex)


def _check_namespaces(run: Run, allowed: tuple[str, ...]) -> None:
    """They were checked when the graph came, but the user may have left one since."""
    for vertex in run.vertices.values():
        if '"namespace"' in vertex.link.work and not vertex.has_succeeded:
            work = Work.model_validate_json(vertex.link.work)
            for task in filter(None, (work.pre, work.job, work.post)):
                if task.namespace not in (None, *allowed):
                    raise Forbidden(
                        f"the node {vertex.name} runs in the namespace {task.namespace}, which you are no longer in; "
                        "ask an operator to add you"
                    )


def _left(run: Run, done_too: bool = False) -> int:
    leaves = (vertex for vertex in run.vertices.values() if not vertex.members)
    return sum(done_too or not (vertex.has_ended or vertex.link.done) for vertex in leaves)
