"""The life of a node: its pre step, its job or the nodes inside it, its post step, and perhaps all of that again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from refab_common.contracts.base import Reason
from refab_common.contracts.workflows import (
    NodeFile,
    NodeJobChanged,
    NodeJobRequested,
    Stage,
    Task,
    UpcomingJobs,
    Work,
    WorkflowChanged,
    WorkflowFinished,
    WorkflowNodeFinished,
)
from refab_common.core import Core, Records
from refab_common.units import plural
from refab_workflow.domain.graph import JOB_STAGES, UNSTARTED, Run, Vertex
from refab_workflow.domain.records import Progress, Workflow
from refab_workflow.domain.upcoming import NextNodes

Ending = Literal["succeeded", "failed", "cancelled"]

NODE_FAILED = "node-failed"
NO_EXIT_CODE = -1
TICKETS_PER_EVENT = 10_000


@dataclass(frozen=True, slots=True)
class ReadNodeFile:
    workflow: Workflow
    ticket: str
    file: NodeFile
    variables: dict[str, str]
    is_partly_done: bool = False
    """Jobs of its submit file have succeeded, so even if only one is left, that may be among them."""


class Steps:
    def __init__(self, core: Core, run: Run, workflows: Records[Workflow], progress: Records[Progress]) -> None:
        self._core, self.run, self._workflows, self._progress = core, run, workflows, progress
        self._next_nodes: NextNodes | None = None

    def save(self) -> None:
        self._workflows.put(self.run.workflow.id, self.run.workflow)

    @contextmanager
    def _changing(self, vertex: Vertex) -> Iterator[Progress]:
        self.run.tally(vertex, -1)
        if vertex.progress is UNSTARTED:
            vertex.progress = Progress()
        yield self._progress.put(self.run.key(vertex), vertex.progress)
        self.run.tally(vertex, 1)
        if self.run.changed is not None:
            self.run.changed[vertex] = None

    def upcoming_jobs(self) -> tuple[UpcomingJobs, ...]:
        """The jobs that need FPGAs, and that it will ask for when those that are running have succeeded."""
        run = self.run
        if not run.has_fpga_nodes or run.root.has_ended or run.workflow.held_by or run.workflow.is_restored:
            self._next_nodes = run.changed = None
            return ()
        self._next_nodes = self._next_nodes or NextNodes(run)
        return self._next_nodes.jobs()

    def resume(self) -> None:
        """After a restore."""
        run = self.run
        for vertex in run.vertices.values():
            run.tally(vertex, 1)
            run.jobs += [(job, vertex.number) for job in vertex.progress.jobs]
            if vertex.members and vertex.progress is not UNSTARTED:
                self._arm(vertex)
        run.jobs.sort()

    def advance(self) -> None:
        for vertex in self.run.passing(self._core.now):
            for gate in vertex.gates:
                if gate.limit.submit_delay and not (vertex.link.kind == "noop" and vertex.link.work == "{}"):
                    self.run.workflow.starts[gate.key] = self._core.now
                    self.save()
            if pre := _work(vertex).pre:
                self.submit(vertex, "pre", pre)
            else:
                self._begin(vertex)

    def _begin(self, vertex: Vertex) -> None:
        work = _work(vertex)
        if work.job:
            self.submit(vertex, "job", work.job)
        elif work.file:
            self._enter(vertex, "reading")
            self.read(vertex)
        else:
            self.open(vertex)

    def _enter(self, vertex: Vertex, stage: Stage) -> None:
        with self._changing(vertex) as progress:
            progress.stage, progress.job_state = stage, None
            progress.steps += 1

    def read(self, vertex: Vertex) -> None:
        if file := _work(vertex).file:
            is_partly_done = any(one.link.item and one.has_succeeded for one in vertex.members)
            order = ReadNodeFile(self.run.workflow, vertex.ticket, file, self._told(vertex), is_partly_done)
            self._core.out.effects.append(order)

    def submit(self, vertex: Vertex, stage: Stage, task: Task, id: str | None = None) -> None:
        workflow, spec, told = self.run.workflow, task.spec, self._told(vertex)
        self._enter(vertex, stage)
        changes: dict[str, object] = {"hold": spec.hold or bool(workflow.held_by), "variables": spec.variables | told}
        if spec.templated:
            braced = {name: value.replace("{", "{{").replace("}", "}}") for name, value in told.items()}
            changes["variables"] = spec.variables | braced
        if stage == "job":
            changes["priority"] = vertex.job_priority(spec.priority)
            changes["name"] = spec.name or vertex.name[:256]
        else:
            words = (told.get(word[1:], word) if word.startswith("$") else word for word in spec.command)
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
        )
        self._core.emit(request)

    def _told(self, vertex: Vertex) -> dict[str, str]:
        """The variables that a node's jobs get."""
        progress, group = vertex.progress, vertex.group or vertex
        aborted = group.progress.aborted
        told = {
            "WORKFLOW_ID": self.run.workflow.id,
            "WORKFLOW_NODE": vertex.name,
            "WORKFLOW_STATUS": (4 if aborted.code == "cancelled" else 3) if aborted else 2 * bool(group.failures),
            "FAILED_NODES": group.failures,
            "RETRY": progress.retry,
        }
        if progress.exit_code is not None:
            jobs = (_deciding_job(vertex) or vertex).progress.jobs
            told |= {"RETURN": progress.exit_code, "NODE_JOB": jobs[-1] if jobs else NO_EXIT_CODE}
        return {f"REFAB_{name}": str(value) for name, value in told.items()}

    def job_changed(self, vertex: Vertex, event: NodeJobChanged) -> None:
        exit_code = 0 if event.state == "succeeded" else event.exit_code or NO_EXIT_CODE
        with self._changing(vertex) as progress:
            if vertex.link.item and event.state == "failed":
                progress.exit_code = exit_code
            if event.job and int(event.job) not in progress.jobs[-1:]:
                progress.jobs.append(int(event.job))
                self.run.jobs.append((int(event.job), vertex.number))
                if self.run.jobs[-2:] != sorted(self.run.jobs[-2:]):  # Its id was reserved.
                    self.run.jobs.sort()
            if event.state != "held" or event.epoch == self.run.workflow.epoch:
                progress.job_state = event.state
        if event.state in ("pending", "running", "held"):
            return
        step = {"pre": "its pre step, job", "post": "its post step, job"}.get(progress.stage, "job")
        said = event.reason or Reason(code=event.state, message=event.state)
        reason = Reason(code=said.code, message=f"{step} {event.job}: {said.message}") if event.job else said
        if event.state == "cancelled":
            self._end(vertex, "cancelled", progress.aborted or reason)
        elif progress.stage == "job":
            self.conclude(vertex, exit_code, reason)
        elif progress.stage == "post" or exit_code == (work := _work(vertex)).pre_skip:
            self._judge(vertex, exit_code * (progress.stage == "post"), reason)
        elif exit_code or exit_code == work.abort_on:
            self._judge(vertex, exit_code, reason)
        elif progress.aborted:
            self._end(vertex, "cancelled", progress.aborted)
        else:
            self._begin(vertex)

    def conclude(self, vertex: Vertex, exit_code: int, reason: Reason | None) -> None:
        """Its job has ended, or the nodes inside it have."""
        if not (post := _work(vertex).post):
            self._judge(vertex, exit_code, reason)
        elif aborted := vertex.progress.aborted:
            self._end(vertex, "cancelled", aborted)
        else:
            with self._changing(vertex) as progress:
                progress.exit_code = exit_code
            self.submit(vertex, "post", post)

    def _judge(self, vertex: Vertex, exit_code: int, reason: Reason | None) -> None:
        work, progress = _work(vertex), vertex.progress
        if exit_code == work.abort_on and vertex.group:
            message = f"the node {vertex.name} exited with {exit_code}, which stops its workflow"
            self._stop_members(vertex.group, Reason(code="aborted", message=message), sparing=vertex)
        elif exit_code and progress.retry < work.retries and exit_code != work.unless_exit and not progress.aborted:
            self._reset(vertex, progress.retry + 1)
            self.run.wake(vertex.gates, self._core.now)
            self.run.offer(vertex)
            return
        self._end(vertex, "failed" if exit_code else "succeeded", reason if exit_code else None)

    def _end(self, vertex: Vertex, state: Ending, reason: Reason | None) -> None:
        workflow, group = self.run.workflow, vertex.group
        with self._changing(vertex) as progress:
            progress.stage, progress.reason = state, reason
        self.run.wake(vertex.gates, self._core.now)
        if group is None:
            workflow.ended_at, workflow.held_by = self._core.now, None
            self.save()
            self._core.emit(WorkflowFinished(workflow=workflow.id, state=state))
            return
        if state != "succeeded":
            self._core.emit(WorkflowNodeFinished(workflow=workflow.id, node=vertex.name, state=state, reason=reason))
            group.failures += state == "failed"
            _doom(vertex)
        for child in vertex.children if state == "succeeded" else ():
            child.unmet -= 1
            self._offer_if_free(child, group)
        group.busy -= 1
        self._close_if_idle(group)

    # The nodes inside one

    def open(self, group: Vertex) -> None:
        self._enter(group, "open")
        self.run.wake(group.gates, self._core.now)
        self._reset_members(group)
        self._arm(group)
        self._close_if_idle(group)

    def reopen(self) -> None:
        self._next_nodes = None  # The graph may have been replaced.
        self._reset(self.run.root, 0)
        self.open(self.run.root)

    def _reset_members(self, group: Vertex, whole: bool = False) -> None:
        for member in group.members:
            member.doomed_by = None
            if member.progress is not UNSTARTED and (whole or member.link.final or not member.has_succeeded):
                self._reset(member, 0)
                self._reset_members(member, whole or member.link.final)

    def _reset(self, vertex: Vertex, retry: int) -> None:
        with self._changing(vertex) as progress:
            progress.stage, progress.retry, progress.earlier = "waiting", retry, len(progress.jobs)
            progress.exit_code = progress.reason = progress.aborted = progress.job_state = None
            progress.closing = False

    def _arm(self, group: Vertex) -> None:
        group.busy = sum(member.is_under_way for member in group.members)
        group.failures = sum(member.progress.stage == "failed" for member in group.members)
        for member in group.members:
            member.unmet = sum(not parent.has_succeeded for parent in member.parents)
            if member.has_ended and not member.has_succeeded:
                _doom(member)
            if group.progress.stage == "open":
                self._offer_if_free(member, group)

    def _offer_if_free(self, vertex: Vertex, group: Vertex) -> None:
        in_turn = group.progress.closing if vertex.link.final else not group.progress.aborted
        if in_turn and not (vertex.unmet or vertex.link.done) and vertex.progress.stage == "waiting":
            group.busy += 1
            self.run.offer(vertex)

    def _close_if_idle(self, group: Vertex) -> None:
        if not (group.busy or group.progress.closing) and (finals := [one for one in group.members if one.link.final]):
            with self._changing(group) as progress:
                progress.closing = True
            for final in finals:
                self._offer_if_free(final, group)
        if group.busy:
            return
        aborted = group.progress.aborted
        failed = [one for one in group.members if one.progress.stage == "failed"]
        if not aborted:
            failed += [one for one in group.members if one.progress.stage == "cancelled"]
        if (aborted and aborted.code == "cancelled") or (
            aborted and not failed and group.group and group.group.progress.aborted
        ):
            self._end(group, "cancelled", aborted)
        elif failed:
            job = _deciding_job(group)
            self.conclude(group, (job.progress.exit_code or NO_EXIT_CODE) if job else 1, _blame(failed))
        else:
            self.conclude(group, 0, None)

    def cancel(self, reason: Reason) -> None:
        self._stop_members(self.run.root, reason)
        self._close_if_idle(self.run.root)

    def _stop_members(self, group: Vertex, reason: Reason, sparing: Vertex | None = None) -> None:
        """The final nodes still run, unless they had been let go already."""
        under_way = [one for one in group.inside() if one.is_under_way and one is not sparing]
        for vertex in (group, *under_way):
            with self._changing(vertex) as progress:
                progress.aborted = reason
            for member in vertex.members:
                vertex.busy -= member.is_ready
                if member.is_ready and member.link.final:
                    with self._changing(member) as progress:
                        progress.stage, progress.reason = "cancelled", reason
                member.is_ready = False
        workflow = self.run.workflow
        tickets = [vertex.ticket for vertex in under_way if vertex.progress.stage in JOB_STAGES]
        for start in range(0, len(tickets), TICKETS_PER_EVENT):
            some = tuple(tickets[start : start + TICKETS_PER_EVENT])
            user = f"workflow {workflow.id}"
            self._core.emit(WorkflowChanged(workflow=workflow.id, action="cancel", user=user, tickets=some))
        group.busy += 1  # The caller closes it.
        for vertex in reversed(under_way):
            if vertex.progress.stage == "reading":
                self._end(vertex, "cancelled", reason)
            elif vertex.progress.stage == "open":
                self._close_if_idle(vertex)
        group.busy -= 1

    def release(self) -> None:
        """Its held jobs count as pending at once, so that nobody who waits takes the workflow for settled."""
        for vertex in self.run.vertices.values():
            if vertex.progress.job_state == "held":
                with self._changing(vertex) as progress:
                    progress.job_state = "pending"


def _work(vertex: Vertex) -> Work:
    return Work.model_validate_json(vertex.link.work or "{}")


def _deciding_job(group: Vertex) -> Vertex | None:
    """The jobs of a submit file end as one: as the first that failed, or else the first that did not succeed."""
    jobs = (one for one in group.members if one.link.item)
    return min(jobs, key=lambda one: (one.progress.stage != "failed", one.has_succeeded), default=None)


def _doom(culprit: Vertex) -> None:
    reached = [culprit]
    for vertex in reached:
        for child in vertex.children:
            if not (child.doomed_by or child.has_succeeded):
                child.doomed_by = culprit
                reached.append(child)


def _blame(failed: list[Vertex]) -> Reason:
    first, reason = failed[0], failed[0].progress.reason
    cause = reason.message if reason else first.progress.stage
    if not (reason and reason.code == NODE_FAILED):
        cause = f"the node {first.name} {'failed' if first.progress.stage == 'failed' else 'was cancelled'}: {cause}"
    return Reason(
        code=NODE_FAILED, message=cause + (f" (and {plural(len(failed) - 1, 'other')})" if failed[1:] else "")
    )
