"""One node's decisions: which launcher gets which job, and what is reported."""

from dataclasses import dataclass, field
from typing import NamedTuple

from refab_common.contracts import events
from refab_common.contracts.base import Duration, Event, Model, WorkerEvent
from refab_common.contracts.jobs import Run
from refab_common.contracts.pools import WorkerDrainRequested
from refab_common.contracts.resources import Allocation, Node
from refab_common.contracts.usage import Resource
from refab_common.core import Core, Records, Restored, handles
from refab_worker.domain import effects
from refab_worker.domain.devices import DeviceState

CUT_SHORT = ("time-limit", "memory-limit", "idle", "stopped", "interrupted", "lost")
"""The outcomes after which a device may still be busy with the job's work."""


class WorkerSettings(Model):
    stop_grace: Duration = 5.0
    """The time between SIGTERM and SIGKILL."""
    queue_patience: Duration = 0.5
    """How long a job may run before those queued behind it are returned."""
    health_interval: Duration = 30.0
    memory_cgroups: bool = True
    """Whether to measure jobs with cgroups where the worker may make them."""


class AssignedJob(NamedTuple):
    job: str
    attempt: int
    cause: str
    started: bool = False
    stop: bool = False
    grace: float | None = None
    suspended: tuple[Resource, ...] = ()
    """Each suspends it at most once."""
    resumed: bool = False


@dataclass(slots=True)
class WorkerAllocation:
    allocation: Allocation
    boot: str
    jobs: dict[int, AssignedJob] = field(default_factory=dict)
    closing: bool = False
    cut_short: bool = False


class WorkerCore(Core):
    name = "worker"

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self._devices = DeviceState(self)
        self.allocations = Records(self, "shifts", WorkerAllocation)
        self.loads = self._devices.loads
        self._work_wanted = Records(self, "work-wanted", str)
        """The restore that waits for a report."""
        self._leaving = False

    def reindex(self) -> None:
        self._shift_of = {shift.allocation.id: name for name, shift in self.allocations.items()}
        self._report_due = False
        self._reports: list[tuple[Event, str]] = []

    def is_restorable(self) -> bool:
        return not (self._leaving or self._report_due)

    @property
    def is_leaving(self) -> bool:
        return self._leaving

    @property
    def node(self) -> Node:
        return self._devices.machine.node

    @property
    def known_node(self) -> Node | None:
        return self.node if self._devices.is_probed else None

    def decide(self) -> None:
        # Events of one type share a message only if they are neighbours. No job's own order changes.
        order: list[type] = [
            events.JobStarted,
            events.JobSuspended,
            events.JobExited,
            events.JobsReturned,
            events.AllocationClosed,
        ]
        for report in sorted(self._reports, key=lambda report: order.index(type(report[0]))):
            self.emit(*report)
        self._reports = []
        if self._work_wanted and self.known_node and not any(shift.closing for shift in self.allocations.values()):
            self._report_work()
        if self._report_due and not any(shift.closing for shift in self.allocations.values()):
            self._report_due = False
            node = self.node
            self.emit(events.NodeReported(node=node))
            if self._leaving:
                self.emit(events.NodeLeaving(node=node.name, worker=node.worker))

    def _report_work(self) -> None:
        work = tuple(
            events.Work(
                allocation=shift.allocation,
                runs=tuple(
                    Run(ticket=t, job=job.job, attempt=job.attempt) for t, job in shift.jobs.items() if not job.stop
                ),
                started=tuple(ticket for ticket, job in shift.jobs.items() if job.started),
                suspended={t: job.suspended[-1] for t, job in shift.jobs.items() if job.suspended and not job.resumed},
            )
            for shift in self.allocations.values()
        )
        restore, node = self._work_wanted.drop("this") or "", self.node
        self.emit(events.WorkReported(node=node.name, worker=node.worker, restore=restore, work=work))
        self._report_due = True  # Its regions may hold other images than the backup has.

    def _do(self, effect: object) -> None:
        self.out.effects.append(effect)

    def _is_mine(self, event: WorkerEvent) -> bool:
        return event.worker == self.node.worker

    def _report_closed(self, allocations: list[str]) -> None:
        self._reports += [(events.AllocationClosed(allocation=allocation), self.cause) for allocation in allocations]

    def _held(self) -> list[Allocation]:
        return [shift.allocation for shift in self.allocations.values()]

    # The worker's own life

    @handles
    def restored(self, notice: Restored) -> None:
        for name, shift in self.allocations.items():
            self._do(effects.Adopt(name, shift.boot))
            # Whether these reached the launcher is unknown, and it alone can say.
            self._do(effects.Recall(name, [ticket for ticket, job in shift.jobs.items() if not job.stop], False))
            for ticket, job in shift.jobs.items():
                if job.stop:
                    self._do(effects.Recall(name, [ticket], True, job.grace))
                if job.resumed:
                    self._do(effects.Resume(name, ticket, job.suspended[-1]))
            if shift.closing:
                self._do(effects.StopRunner(name))

    @handles
    def node_probed(self, notice: effects.NodeProbed) -> None:
        self._report_closed(self._devices.probed(notice))
        self._report_due = True

    @handles
    def report_requested(self, event: events.NodeReportRequested) -> None:
        self._report_due |= self._is_mine(event)

    @handles
    def work_report_requested(self, event: events.WorkReportRequested) -> None:
        if self._is_mine(event):
            self._work_wanted.put("this", event.restore)

    @handles
    def drain(self, notice: effects.Drain) -> None:
        self._leaving = True
        self.emit(events.NodeLeaving(node=self.node.name, worker=self.node.worker))

    @handles
    def drain_requested(self, event: WorkerDrainRequested) -> None:
        if self._is_mine(event):
            self.drain(effects.Drain())

    @handles
    def leave(self, notice: effects.Leave) -> None:
        self.drain(effects.Drain())
        for name in self.allocations:
            self._do(effects.StopRunner(name))

    @handles
    def dismissed(self, event: events.WorkerDismissed) -> None:
        # A dismissal that an earlier process did not wait for is no reason for this one to go.
        if self._is_mine(event) and (self._leaving or event.replaced):
            self._do(effects.Quit(event.replaced))

    # Jobs

    @handles
    def jobs_assigned(self, event: events.JobsAssigned) -> None:
        if not self._is_mine(event):
            return
        allocation, runs = event.allocation, tuple(run for batch in event.batches for run in batch.runs)
        if self._leaving or not self._devices.can_serve(allocation) or self._is_shared(allocation):
            self._reports.append((events.JobsReturned(node=event.node, runs=runs, unusable=True), self.cause))
            return
        name = self._shift_of.setdefault(allocation.id, f"{allocation.id}-{runs[0].ticket}")
        shift = self.allocations.put(
            name, self.allocations.get(name) or WorkerAllocation(allocation, self._devices.machine.boot)
        )
        shift.jobs |= {run.ticket: AssignedJob(run.job, run.attempt, self.cause) for run in runs}
        self._devices.lend(allocation)
        self._do(effects.Launch(name, allocation, event.batches))

    def _is_shared(self, allocation: Allocation) -> bool:
        """Whether a region that is to be one job's alone has another job."""
        return bool(allocation.whole) and any(allocation.regions & other.regions for other in self._held())

    @handles
    def recall_requested(self, event: events.JobsRecallRequested) -> None:
        if self._is_mine(event) and (name := self._shift_of.get(event.allocation)):
            shift = self.allocations.put(name, self.allocations[name])
            tickets = [run.ticket for run in event.runs if run.ticket in shift.jobs]
            if event.stop:
                shift.jobs |= {ticket: shift.jobs[ticket]._replace(stop=True, grace=event.grace) for ticket in tickets}
            self._do(effects.Recall(name, tickets, event.stop, event.grace))

    @handles
    def resume_requested(self, event: events.JobResumeRequested) -> None:
        if self._is_mine(event) and (name := self._shift_of.get(event.allocation)):
            shift = self.allocations.put(name, self.allocations[name])
            if (job := shift.jobs.get(event.ticket)) and job.suspended:
                shift.jobs[event.ticket] = job._replace(resumed=True)
                self._do(effects.Resume(name, event.ticket, job.suspended[-1]))

    @handles
    def close_requested(self, event: events.AllocationCloseRequested) -> None:
        if not self._is_mine(event):
            return
        if name := self._shift_of.get(event.allocation):
            self.allocations.put(name, self.allocations[name]).closing = True
            # After an outage, jobs can arrive together with the word that they have been run elsewhere.
            self.out.effects = [e for e in self.out.effects if not (isinstance(e, effects.Launch) and e.shift == name)]
            self._do(effects.StopRunner(name))
        else:
            self._report_closed(self._devices.close(event.allocation, used=False))

    @handles
    def launcher_reported(self, report: effects.LauncherReported) -> None:
        if not (shift := self.allocations.get(report.shift)):
            return
        self.allocations.put(report.shift, shift)
        for ticket, at in report.started:
            if (job := shift.jobs.get(ticket)) and not job.started:
                shift.jobs[ticket] = job._replace(started=True)
                node = shift.allocation.node
                started = events.JobStarted(job=job.job, attempt=job.attempt, ticket=ticket, node=node, at=at)
                self._reports.append((started, job.cause))
        for suspension in report.suspended:
            self._suspend(shift, suspension)
        for exited in report.exited:
            self._exit(shift, exited)
        if not report.complete:
            for ticket in list(shift.jobs):
                self._exit(shift, effects.Exit(ticket, self.now, "lost", detail="lost in a reboot"))
        self._return(shift, list(shift.jobs if report.ended else report.returned))
        if report.ended:
            self.allocations.drop(report.shift)
            del self._shift_of[shift.allocation.id]
            self._do(effects.ForgetRunner(report.shift))
            self._devices.take_back(shift.allocation, reset=shift.cut_short)
            if shift.closing:
                self._report_closed(self._devices.close(shift.allocation.id, used=True))

    def _suspend(self, shift: WorkerAllocation, news: effects.Suspension) -> None:
        if (job := shift.jobs.get(news.ticket)) and news.resource not in job.suspended:
            shift.jobs[news.ticket] = job._replace(suspended=(*job.suspended, news.resource), resumed=False)
            event = events.JobSuspended(job=job.job, node=shift.allocation.node, **news._asdict())
            self._reports.append((event, job.cause))

    def _exit(self, shift: WorkerAllocation, exited: effects.Exit) -> None:
        if job := shift.jobs.pop(exited.ticket, None):
            shift.cut_short |= exited.outcome in CUT_SHORT
            event = events.JobExited(job=job.job, attempt=job.attempt, node=shift.allocation.node, **exited._asdict())
            self._reports.append((event, job.cause))

    def _return(self, shift: WorkerAllocation, tickets: list[int]) -> None:
        jobs = {ticket: shift.jobs.pop(ticket) for ticket in tickets if ticket in shift.jobs}
        if runs := tuple(Run(ticket=ticket, job=job.job, attempt=job.attempt) for ticket, job in jobs.items()):
            self._reports.append((events.JobsReturned(node=shift.allocation.node, runs=runs), self.cause))

    # Devices

    @handles
    def reprogram_requested(self, request: events.ReprogramRequested) -> None:
        if self._is_mine(request):
            self._devices.load(request, self._held(), self._leaving)

    @handles
    def load_ended(self, notice: effects.LoadEnded) -> None:
        self._report_closed(self._devices.load_ended(notice))

    @handles
    def region_inspected(self, notice: effects.RegionInspected) -> None:
        self._report_closed(self._devices.inspected(notice))

    @handles
    def region_checked(self, notice: effects.RegionChecked) -> None:
        self._devices.region_checked(notice, self._held())

    @handles
    def gpus_checked(self, notice: effects.GpusChecked) -> None:
        self._report_due |= self._devices.gpus_checked(notice)
