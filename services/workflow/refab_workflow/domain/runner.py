"""Moves a workflow's nodes through their stages, from waiting to succeeded, failed or cancelled.

A *vertex* is a node in memory, and its `link` is its stored description. A *group* is a vertex that contains others,
its *members*, and it is in the stage `open` while they may run. A *final* member runs after all the others. A *ticket*
names one step of one vertex. A link with an `item` is one job of an HTCondor submit file.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.workflows import (
    NodeFile,
    NodeJobChanged,
    NodeJobRequested,
    Stage,
    Task,
    UpcomingJobs,
    WorkflowChanged,
    WorkflowFinished,
    WorkflowNodeFinished,
    WorkflowStarted,
    WorkflowUpdated,
)
from refab_common.core import Core, Records
from refab_common.units import plural
from refab_workflow.domain.graph import JOB_STAGES, UNSTARTED, Vertex, WorkflowGraph
from refab_workflow.domain.plans import PlanStore
from refab_workflow.domain.records import Progress, Workflow
from refab_workflow.domain.upcoming import UpcomingJobFinder
from refab_workflow.domain.updates import store_update

Ending = Literal["succeeded", "failed", "cancelled"]

NODE_FAILED = "node-failed"
NO_EXIT_CODE = -1
TICKETS_PER_EVENT = 10_000
JOBS_PER_BATCH = 100
MOST_WARNINGS = 50


@dataclass(frozen=True, slots=True)
class ReadNodeFile:
    """The effect that has the service read a node's file. The result comes back as `NodeFileRead`."""

    workflow: Workflow
    ticket: str
    file: NodeFile
    variables: dict[str, str]
    is_partly_done: bool = False
    """Whether jobs of its submit file have succeeded. Then even a file with a single job is treated as a graph."""
    added_priority: int = 0
    """What the node and its groups add to the priority of each job in the file."""


class WorkflowRunner:
    """The runner of one workflow. It is the only class that changes the progress of that workflow's vertices.

    A vertex waits for its parents and throttles, runs its `pre` step, then its main work, and then its `post` step. The
    main work is a job, or the members of a group, or a file that is read and turns out to be one of those. After a
    failure the vertex may go through all of that again. Each step's job is requested from the scheduler with an event.
    """

    def __init__(self, core: Core, workflow: Workflow, workflows: Records[Workflow], plans: PlanStore) -> None:
        self._core = core
        self.workflow = workflow
        self.graph = WorkflowGraph(workflow)
        self._workflows = workflows
        self._progress = plans.progress
        self._earlier_jobs = plans.earlier_jobs
        self._upcoming: UpcomingJobFinder | None = None

    def save(self) -> None:
        self._workflows.put(self.workflow.id, self.workflow)

    def set_warnings(self, warnings: list[str]) -> None:
        if warnings[:MOST_WARNINGS] != self.workflow.warnings:
            self.workflow.warnings = warnings[:MOST_WARNINGS]
            self.save()

    @contextmanager
    def _changing(self, vertex: Vertex) -> Iterator[Progress]:
        """Yields the vertex's progress for changing, marks it to be stored, and keeps the graph's counts right."""
        self.graph.count_usage(vertex, -1)
        if vertex.progress is UNSTARTED:
            vertex.progress = Progress()
        yield self._progress.put(self.graph.key(vertex), vertex.progress)
        self.graph.count_usage(vertex, 1)
        if self.graph.changed is not None:
            self.graph.changed[vertex] = None

    def upcoming_jobs(self) -> tuple[UpcomingJobs, ...]:
        """The jobs that need FPGAs, and that the workflow will ask for once those that are running have succeeded."""
        graph = self.graph
        if not graph.has_fpga_nodes or graph.root.has_ended or self.workflow.held_by or self.workflow.is_restored:
            self._upcoming = graph.changed = None
            return ()
        self._upcoming = self._upcoming or UpcomingJobFinder(graph)
        return self._upcoming.jobs()

    def update(
        self, vertex: Vertex, changes: SpecChanges, new_name: str | None, user: str, late_tickets: tuple[str, ...] = ()
    ) -> None:
        """Changes the jobs that the vertex and its members submit from now on."""
        store_update(self.graph, vertex, changes)
        if new_name:
            self.workflow.name = self.graph.root.name = new_name
        self.save()
        self._upcoming = None  # It has cached the shapes of the next jobs.
        node = None if vertex is self.graph.root else vertex.name
        about: dict[str, Any] = {"workflow": self.workflow.id, "node": node, "user": user, "late_tickets": late_tickets}
        self._core.emit(WorkflowUpdated(**about, changes=changes, new_name=new_name))

    def resume(self) -> None:
        """Rebuilds the counts and the ready queue after the records have been loaded."""
        graph = self.graph
        for vertex in graph.vertices.values():
            graph.count_usage(vertex, 1)
            for jobs in (*(self._earlier_jobs[key] for key in graph.job_batch_keys(vertex)), vertex.progress.jobs):
                graph.jobs += [(job, vertex.number) for job in jobs]
            if vertex.members and vertex.progress is not UNSTARTED:
                self._recount_members(vertex)
        graph.jobs.sort()

    def advance(self) -> None:
        """Starts every vertex that may start now."""
        for vertex in self.graph.startable(self._core.now):
            for throttle in vertex.throttles:
                if throttle.limit.submit_delay and not vertex.is_join:
                    self.workflow.starts[throttle.key] = self._core.now
                    self.save()
            if pre := vertex.work().pre:
                self.submit(vertex, "pre", pre)
            else:
                self._start_main_work(vertex)

    def _start_main_work(self, vertex: Vertex) -> None:
        work = vertex.work()
        if work.job:
            self.submit(vertex, "job", work.job)
        elif work.file:
            self._enter(vertex, "reading")
            self.read(vertex)
        else:
            self.open(vertex)

    def _enter(self, vertex: Vertex, stage: Stage) -> None:
        with self._changing(vertex) as progress:
            progress.stage = stage
            progress.job_state = None
            progress.steps += 1

    def read(self, vertex: Vertex) -> None:
        if file := vertex.work().file:
            is_partly_done = any(one.link.item and one.has_succeeded for one in vertex.members)
            effect = ReadNodeFile(
                self.workflow, vertex.ticket, file, self._variables(vertex), is_partly_done, vertex.added_priority
            )
            self._core.out.effects.append(effect)

    def submit(self, vertex: Vertex, stage: Stage, task: Task, id: str | None = None) -> None:
        """Asks the scheduler for the job of one step."""
        workflow = self.workflow
        spec = task.spec
        variables = self._variables(vertex)
        self._enter(vertex, stage)
        changes: dict[str, object] = {"variables": spec.variables | variables}
        changes["hold"] = spec.hold or bool(workflow.held_by)
        if workflow.never_notify:  # The notifier adds what each job asks for to what the workflow asks for.
            changes |= {"notify": (), "notify_via": ()}
        if spec.templated:
            braced = {name: value.replace("{", "{{").replace("}", "}}") for name, value in variables.items()}
            changes["variables"] = spec.variables | braced
        if stage == "job":
            changes["priority"] = vertex.job_priority(spec.priority)
            changes["name"] = spec.name or vertex.name[:256]
        else:
            words = (variables.get(word[1:], word) if word.startswith("$") else word for word in spec.command)
            changes |= {"name": f"{vertex.name[:240]} ({stage})", "command": tuple(words)}
        request = NodeJobRequested(
            workflow=workflow.id,
            ticket=vertex.ticket,
            epoch=workflow.epoch,
            spec=spec.model_copy(update=changes),
            environment=task.environment or (workflow.environment if task.export == "all" else None),
            owner=workflow.owner,
            unix_user=workflow.unix_user,
            namespace=task.namespace or workflow.namespace,
            id=id,
            changes=(self.graph.changes_of(vertex) or None) if stage == "job" else None,
        )
        self._core.emit(request)

    def _variables(self, vertex: Vertex) -> dict[str, str]:
        """The `REFAB_*` variables that a vertex's jobs get."""
        progress = vertex.progress
        group = vertex.group or vertex
        aborted = group.progress.aborted
        status = 2 if group.failed_members else 0  # DAGMan's codes: 2 is failed, 3 aborted and 4 cancelled.
        if aborted:
            status = 4 if aborted.code == "cancelled" else 3
        variables = {
            "WORKFLOW_ID": self.workflow.id,
            "WORKFLOW_NODE": vertex.name,
            "WORKFLOW_STATUS": status,
            "FAILED_NODES": group.failed_members,
            "RETRY": progress.retry,
        }
        if progress.exit_code is not None:
            jobs = (_deciding_job(vertex) or vertex).progress.jobs
            variables |= {"RETURN": progress.exit_code, "NODE_JOB": jobs[-1] if jobs else NO_EXIT_CODE}
        return {f"REFAB_{name}": str(value) for name, value in variables.items()}

    def job_changed(self, vertex: Vertex, event: NodeJobChanged) -> None:
        """Applies the scheduler's report about the job of the vertex's current step."""
        exit_code = 0 if event.state == "succeeded" else event.exit_code or NO_EXIT_CODE
        with self._changing(vertex) as progress:
            if not event.job and event.state == "pending":  # The job will be submitted once its namespace has room.
                progress.reason = event.reason
                return
            progress.reason = None
            if vertex.link.item and event.state == "failed":
                progress.exit_code = exit_code
            if event.job and int(event.job) not in progress.jobs[-1:]:
                progress.jobs.append(int(event.job))
                self.graph.jobs.append((int(event.job), vertex.number))
                if self.graph.jobs[-2:] != sorted(self.graph.jobs[-2:]):  # An id that was reserved earlier is lower.
                    self.graph.jobs.sort()
            # A report of `held` from before the latest hold or release, which `epoch` counts, is out of date.
            if event.state != "held" or event.epoch == self.workflow.epoch:
                progress.job_state = event.state
        if event.state in ("pending", "running", "held"):
            return
        step = {"pre": "its pre step, job", "post": "its post step, job"}.get(progress.stage, "job")
        reason = event.reason or Reason(code=event.state, message=event.state)
        if event.job:
            reason = Reason(code=reason.code, message=f"{step} {event.job}: {reason.message}")
        if event.state == "cancelled":
            self._end(vertex, "cancelled", progress.aborted or reason)
        elif progress.stage == "job":
            self.after_main_work(vertex, exit_code, reason)
        elif progress.stage == "post":
            self._retry_or_end(vertex, exit_code, reason)
        elif exit_code == (work := vertex.work()).pre_skip:  # With this status, `pre` skips the other steps.
            self._retry_or_end(vertex, 0, reason)
        elif exit_code or exit_code == work.abort_on:
            self._retry_or_end(vertex, exit_code, reason)
        elif progress.aborted:
            self._end(vertex, "cancelled", progress.aborted)
        else:
            self._start_main_work(vertex)

    def after_main_work(self, vertex: Vertex, exit_code: int, reason: Reason | None) -> None:
        """The vertex's main work has ended. Runs its `post` step if it has one, and otherwise decides its outcome."""
        if not (post := vertex.work().post):
            self._retry_or_end(vertex, exit_code, reason)
        elif aborted := vertex.progress.aborted:
            self._end(vertex, "cancelled", aborted)
        else:
            with self._changing(vertex) as progress:
                progress.exit_code = exit_code
            self.submit(vertex, "post", post)

    def _retry_or_end(self, vertex: Vertex, exit_code: int, reason: Reason | None) -> None:
        work = vertex.work()
        progress = vertex.progress
        if exit_code == work.abort_on and vertex.group:
            message = f"the node {vertex.name} exited with {exit_code}, which stops its workflow"
            self._stop_members(vertex.group, Reason(code="aborted", message=message), sparing=vertex)
        elif exit_code and progress.retry < work.retries and exit_code != work.unless_exit and not progress.aborted:
            self._reset(vertex, progress.retry + 1)
            self.graph.wake(vertex.throttles, self._core.now)
            self.graph.mark_ready(vertex)
            return
        self._end(vertex, "failed" if exit_code else "succeeded", reason if exit_code else None)

    def _end(self, vertex: Vertex, state: Ending, reason: Reason | None) -> None:
        workflow = self.workflow
        with self._changing(vertex) as progress:
            progress.stage, progress.reason = state, reason
        self.graph.wake(vertex.throttles, self._core.now)
        if (group := vertex.group) is None:
            workflow.ended_at = self._core.now
            workflow.held_by = None
            self.save()
            self._core.emit(WorkflowFinished(workflow=workflow.id, state=state))
            return
        if state == "succeeded":
            for child in vertex.children:
                child.unmet_parents -= 1
                self._mark_ready_if_free(child, group)
        else:
            self._core.emit(WorkflowNodeFinished(workflow=workflow.id, node=vertex.name, state=state, reason=reason))
            if state == "failed":
                group.failed_members += 1
            _mark_descendants(vertex)
        group.busy_members -= 1
        self._close_if_idle(group)

    # Groups

    def open(self, group: Vertex) -> None:
        """Lets the group's members start."""
        self._enter(group, "open")
        self.graph.wake(group.throttles, self._core.now)
        self._reset_members(group)
        self._recount_members(group)
        self._close_if_idle(group)

    def start(self) -> None:
        """Starts the workflow, either for the first time or for a rescue."""
        workflow = self.workflow
        self.save()
        about: dict[str, Any] = {"workflow": workflow.id, "name": workflow.name, "owner": workflow.owner}
        about |= {"notify": workflow.notify, "notify_via": workflow.notify_via}
        self._core.emit(WorkflowStarted(**about, nodes=len(self.graph.vertices) - 1, rescue=bool(workflow.rescues)))
        self._upcoming = None  # The graph may have been replaced.
        self._reset(self.graph.root, 0)
        self.open(self.graph.root)

    def _reset_members(self, group: Vertex, succeeded_too: bool = False) -> None:
        """Resets the members that must run again. Without `succeeded_too`, those that have succeeded stay so."""
        for member in group.members:
            member.failed_ancestor = None
            if member.progress is not UNSTARTED and (succeeded_too or member.link.final or not member.has_succeeded):
                self._reset(member, 0)
                self._reset_members(member, succeeded_too or member.link.final)

    def _reset(self, vertex: Vertex, retry: int) -> None:
        with self._changing(vertex) as progress:
            progress.stage = "waiting"
            progress.retry = retry
            if len(progress.jobs) > JOBS_PER_BATCH:  # The last id stays, because `REFAB_NODE_JOB` may need it.
                self._earlier_jobs.put(self.graph.job_batch_key(vertex, progress.job_batches), progress.jobs[:-1])
                progress.job_batches += 1
                progress.jobs = progress.jobs[-1:]
            progress.earlier = len(progress.jobs)
            progress.exit_code = progress.reason = progress.aborted = progress.job_state = None
            progress.closing = False

    def _recount_members(self, group: Vertex) -> None:
        """Derives the counts of the group and its members from their progress, and queues those that are ready."""
        group.busy_members = sum(member.is_under_way for member in group.members)
        group.failed_members = sum(member.progress.stage == "failed" for member in group.members)
        for member in group.members:
            member.unmet_parents = sum(not parent.has_succeeded for parent in member.parents)
            if member.has_ended and not member.has_succeeded:
                _mark_descendants(member)
            if group.progress.stage == "open":
                self._mark_ready_if_free(member, group)

    def _mark_ready_if_free(self, vertex: Vertex, group: Vertex) -> None:
        in_turn = group.progress.closing if vertex.link.final else not group.progress.aborted
        if in_turn and not (vertex.unmet_parents or vertex.link.done) and vertex.progress.stage == "waiting":
            group.busy_members += 1
            self.graph.mark_ready(vertex)

    def _close_if_idle(self, group: Vertex) -> None:
        """Once no member can run, starts the final members. Once those are done too, ends the group's main work."""
        is_idle = not (group.busy_members or group.progress.closing)
        if is_idle and (finals := [one for one in group.members if one.link.final]):
            with self._changing(group) as progress:
                progress.closing = True
            for final in finals:
                self._mark_ready_if_free(final, group)
        if group.busy_members:
            return
        aborted = group.progress.aborted
        failed = [one for one in group.members if one.progress.stage == "failed"]
        if not aborted:
            failed += [one for one in group.members if one.progress.stage == "cancelled"]
        is_cancelled = aborted and aborted.code == "cancelled"
        is_stopped_from_outside = aborted and not failed and group.group and group.group.progress.aborted
        if is_cancelled or is_stopped_from_outside:
            self._end(group, "cancelled", aborted)
        elif failed:
            job = _deciding_job(group)
            self.after_main_work(group, (job.progress.exit_code or NO_EXIT_CODE) if job else 1, _failure_reason(failed))
        else:
            self.after_main_work(group, 0, None)

    def cancel(self, reason: Reason) -> None:
        self._stop_members(self.graph.root, reason)
        self._close_if_idle(self.graph.root)

    def _stop_members(self, group: Vertex, reason: Reason, sparing: Vertex | None = None) -> None:
        """Cancels all that is under way in the group. Its final members still run, unless it was already their turn."""
        under_way = [one for one in group.all_members() if one.is_under_way and one is not sparing]
        for vertex in (group, *under_way):
            with self._changing(vertex) as progress:
                progress.aborted = reason
            for member in vertex.members:
                if member.is_ready:
                    member.is_ready = False
                    vertex.busy_members -= 1
                    if member.link.final:
                        with self._changing(member) as progress:
                            progress.stage, progress.reason = "cancelled", reason
        tickets = [vertex.ticket for vertex in under_way if vertex.progress.stage in JOB_STAGES]
        for start in range(0, len(tickets), TICKETS_PER_EVENT):
            some = tuple(tickets[start : start + TICKETS_PER_EVENT])
            user = f"workflow {self.workflow.id}"
            self._core.emit(WorkflowChanged(workflow=self.workflow.id, action="cancel", user=user, tickets=some))
        group.busy_members += 1  # This keeps the group open meanwhile, since the caller is the one to close it.
        for vertex in reversed(under_way):
            if vertex.progress.stage == "reading":
                self._end(vertex, "cancelled", reason)
            elif vertex.progress.stage == "open":
                self._close_if_idle(vertex)
        group.busy_members -= 1

    def release(self) -> None:
        """Counts the held jobs as pending at once, or `refab wait` could return before the scheduler reports."""
        for vertex in self.graph.vertices.values():
            if vertex.progress.job_state == "held":
                with self._changing(vertex) as progress:
                    progress.job_state = "pending"


def _deciding_job(group: Vertex) -> Vertex | None:
    """For a submit file, the job that stands for all: the first that failed, or else the first that did not succeed."""
    jobs = (one for one in group.members if one.link.item)
    return min(jobs, key=lambda one: (one.progress.stage != "failed", one.has_succeeded), default=None)


def _mark_descendants(ancestor: Vertex) -> None:
    """Marks the descendants of a vertex that did not succeed, since they can no longer run."""
    reached = [ancestor]
    for vertex in reached:
        for child in vertex.children:
            if not (child.failed_ancestor or child.has_succeeded):
                child.failed_ancestor = ancestor
                reached.append(child)


def _failure_reason(failed: list[Vertex]) -> Reason:
    first, reason = failed[0], failed[0].progress.reason
    cause = reason.message if reason else first.progress.stage
    if not (reason and reason.code == NODE_FAILED):
        cause = f"the node {first.name} {'failed' if first.progress.stage == 'failed' else 'was cancelled'}: {cause}"
    others = f" (and {plural(len(failed) - 1, 'other')})" if len(failed) > 1 else ""
    return Reason(code=NODE_FAILED, message=cause + others)
