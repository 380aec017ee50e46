"""The scheduler's inputs, and the one pass that follows them."""

from refab_common.contracts import events
from refab_common.contracts.base import Message, Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.requests import Changed, ChangeJob, SubmitJob, Submitted
from refab_common.contracts.resources import RegionId
from refab_common.core import Core, Restored, Tick, handles
from refab_common.errors import Refused
from refab_common.indexes import Indexes
from refab_common.units import format_duration
from refab_scheduler.domain.book import Book
from refab_scheduler.domain.catalogue import Catalogue
from refab_scheduler.domain.claims import Claims
from refab_scheduler.domain.dispatch import Dispatch
from refab_scheduler.domain.endings import end_attempt
from refab_scheduler.domain.filters import LargeEnough
from refab_scheduler.domain.lanes import Lanes
from refab_scheduler.domain.placement import Placement
from refab_scheduler.domain.queues import Lane
from refab_scheduler.domain.records import Keep, Submission, Tried, Try
from refab_scheduler.domain.settings import SchedulerSettings

NOTHING_TO = {
    "cancel": "has already ended",
    "hold": "is not waiting, and a hold only keeps jobs from starting; `refab cancel` ends a running one",
    "release": "is not held",
}


class SchedulerCore(Core):
    name = "scheduler"

    def __init__(self, settings: SchedulerSettings, placement: Placement | None = None) -> None:
        super().__init__(settings)
        self.settings, self.placement = settings, placement or Placement()
        self.book = Book(self)
        self.catalogue = Catalogue(self, settings.flow)
        self.lanes = Lanes(self, self.book, self.catalogue)

    def reindex(self) -> None:
        self.book.reindex()
        self.lanes.reindex()
        self._claims = Claims(self, self.book, self.lanes, self.placement)
        self._dispatch = Dispatch(self.book, self.lanes, self.settings)
        self._give_up_at: dict[str, float] = {}

    def decide(self) -> None:
        while self.book.touched or self.lanes.touched or self.lanes.freed:
            self._claims.place()
            self._dispatch.run(self.now, self._claims.blocked)
            self._claims.announce()

    def next_deadline(self) -> float | None:
        keeps = (keep.until for keep in self.lanes.keeps.values())
        deadlines = (*self._give_up_at.values(), *keeps, self._dispatch.next_deadline())
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

    @handles
    def restored(self, notice: Restored) -> None:
        # The time for which this service was away does not count against a node.
        for ledger in self.lanes.nodes.ledgers:
            if ledger.node.state == "unreachable" and ledger.allocations:
                self._give_up_at[ledger.node.name] = self.now + self.settings.unreachable_toleration

    @handles
    def tick(self, notice: Tick) -> None:
        self._dispatch.close_lingering(self.now)
        for key, keep in list(self.lanes.keeps.items()):
            if keep.until <= self.now:
                self.lanes.keeps.drop(key)
                self.lanes.free(keep.region.node)
        for node in [node for node, deadline in self._give_up_at.items() if deadline <= self.now]:
            del self._give_up_at[node]
            for lane in self.lanes.on(node):
                self.lanes.close(lane)
                self._lose_jobs(lane, f"no word for over {format_duration(self.settings.unreachable_toleration)}")

    # From users

    @handles
    def submit(self, request: SubmitJob) -> Submitted:
        receipt = self.book.accept(request)
        submission = self.book.submissions.get(str(receipt.submission))
        warnings = self._warnings(self.book.queues[submission.shape].shape) if submission else ()
        return Submitted(id=str(receipt.submission), jobs=receipt.jobs, warnings=warnings)

    def _warnings(self, shape: Shape) -> tuple[str, ...]:
        nodes = self.lanes.nodes
        nodes.refresh()
        ready, check = nodes.ready > 0, LargeEnough()
        if not ready.any() or check.room(shape, nodes, ready)[ready].any():
            return ()
        return (f"the job {check.explain(shape, nodes, ready).message}; it will wait for a larger node",)

    @handles
    def change_job(self, request: ChangeJob) -> Changed:
        submission, index = self.book.find(request.job)
        count = 0
        if submission:
            indexes = submission.indexes if index is None else Indexes.one(index)
            on_workers = [job for job in self.book.tried_among(submission, indexes) if job.slot]
            action = {"cancel": self._cancel, "hold": self._hold, "release": self._release}[request.action]
            count = action(submission, indexes, on_workers, request.user)
        if not count:
            raise Refused(f"job {request.job} {NOTHING_TO[request.action if submission else 'cancel']}")
        return Changed(id=request.job, jobs=count)

    def _cancel(self, submission: Submission, indexes: Indexes, on_workers: list[Tried], user: str) -> int:
        self.book.sign(submission, user)
        for job in on_workers:
            job.wish = "cancel"
        self.lanes.recall(on_workers, stop=True)
        return len(on_workers) + self.book.cancel(submission, indexes)

    def _hold(self, submission: Submission, indexes: Indexes, on_workers: list[Tried], user: str) -> int:
        unstarted = [job for job in on_workers if job.started_at is None and job.wish != "cancel"]
        waiting = self.book.dequeue(submission, indexes)
        if unstarted or waiting:
            self.book.sign(submission, user)
        for job in unstarted:
            job.wish = "hold"
        self.lanes.recall(unstarted)
        if waiting:
            self.book.hold(submission, waiting, submission.hold_reason)
        return len(unstarted) + len(submission.held & indexes)

    def _release(self, submission: Submission, indexes: Indexes, on_workers: list[Tried], user: str) -> int:
        wished = [job for job in on_workers if job.wish == "hold"]
        for job in wished:
            job.wish = None
            self.book.tried.put(job.id, job)
        return len(wished) + self.book.release(submission, indexes)

    # From the inventory

    @handles
    def node_changed(self, event: events.NodeChanged) -> None:
        node, known = event.node, self.lanes.nodes
        before = known[node.name].node if node.name in known.row else None
        self.lanes.describe(node)
        if before and (before.state, before.cpus, before.memory_bytes) == (node.state, node.cpus, node.memory_bytes):
            return
        self._claims.reconsider_all = True
        self._give_up_at.pop(node.name, None)
        if node.state == "unreachable":
            self._give_up_at[node.name] = self.now + self.settings.unreachable_toleration
        elif node.state == "stopped":
            # Everything that the worker reported came earlier in the stream, so it is committed with this.
            self.emit(events.WorkerDismissed(node=node.name, worker=node.worker))

    @handles
    def allocation_granted(self, event: events.AllocationGranted) -> None:
        for allocation in event.allocations:
            if (lane := self.lanes.by_id.get(allocation.id)) and lane.slot.state == "proposed":
                self.lanes.open(lane)

    @handles
    def allocation_refused(self, event: events.AllocationRefused) -> None:
        for lane in filter(None, map(self.lanes.by_id.get, event.allocations)):
            self.lanes.remove(lane)
            if event.reason.code == "set-aside" and lane.queue.waiting:
                # Asking again would only fail again.
                self._hold_for(self.book.take(lane.queue, 1)[1][0], event.reason)

    @handles
    def allocation_released(self, event: events.AllocationReleased) -> None:
        if lane := self.lanes.by_id.get(event.allocation):
            self._lose_jobs(lane, "its worker was replaced")
            self.lanes.remove(lane)

    def _lose_jobs(self, lane: Lane, detail: str) -> None:
        for job in list(lane.jobs.values()):
            attempt = Try(lane.slot.allocation.node, job.started_at, self.now, "lost")
            self.lanes.take_off(job)
            end_attempt(self, self.book, job, attempt, detail)

    # From the accelerator

    @handles
    def build_requested(self, event: events.BuildRequested) -> None:
        if event.region and (queue := self.book.queues.get(event.shape)) and queue.unplaced:
            self.lanes.keeps.put(str(event.region), Keep(event.region, queue.id, self.now + self.settings.region_keep))
            queue.line.cause = self.cause
            self.book.save_line(queue)

    @handles
    def build_deferred(self, event: events.BuildDeferred) -> None:
        if (queue := self.book.queues.get(event.shape)) and queue.unplaced:
            queue.line.deferred = event.reason
            self.book.save_line(queue)

    @handles
    def allocation_abandoned(self, event: events.AllocationAbandoned) -> None:
        if (lane := self.lanes.by_id.get(event.allocation)) and (whole := lane.slot.allocation.whole):
            region = RegionId(node=lane.slot.allocation.node, device=whole.device, index=whole.region)
            until = self.now + self.settings.region_keep
            self.lanes.keeps.put(f"{region} {lane.queue.id}", Keep(region, lane.queue.id, until, avoided=True))
            self.lanes.close(lane)

    @handles
    def image_added(self, event: events.ImageAdded) -> None:
        if not event.image.owner:
            self.catalogue.images.put(event.image.key, event.image)
        self._mark_image(event.image.key, None)

    @handles
    def image_removed(self, event: events.ImageRemoved) -> None:
        self.catalogue.images.drop(event.image)
        named = any(queue.shape.image and queue.shape.image.key == event.image for queue in self.book.queues.values())
        removed = Reason(code="no-image", message="its image has been removed")
        self._mark_image(event.image, removed if named else None)

    @handles
    def image_quarantined(self, event: events.ImageQuarantined) -> None:
        self._mark_image(event.image, event.reason)

    def _mark_image(self, key: str, reason: Reason | None) -> None:
        if reason:
            self.catalogue.unusable.put(key, reason)
        else:
            self.catalogue.unusable.drop(key)
        for queue in self.book.queues.values():
            if queue.shape.functions or queue.shape.image:
                queue.full = False
                self.book.touch(queue)

    # From workers

    @handles
    def job_started(self, event: events.JobStarted) -> None:
        if job := self.lanes.current(event.job, event.ticket):
            self.lanes.settle_recall(job)
            job.started_at = event.at
            self.lanes.begin(job)
            self.book.tried.put(job.id, job)

    @handles
    def job_exited(self, event: events.JobExited) -> None:
        if not (job := self.lanes.current(event.job, event.ticket)):
            return
        started, usage = job.started_at, (event.peak_memory_bytes, event.stdout_bytes, event.stderr_bytes)
        lane = self.lanes.take_off(job)
        lane.slow = False
        if started is not None:
            line, runtime = lane.queue.line, max(0, event.at - started)
            line.runtime = runtime if line.runtime is None else 0.8 * line.runtime + 0.2 * runtime
            self.book.save_line(lane.queue)
        end_attempt(
            self,
            self.book,
            job,
            Try(event.node, started, event.at, event.outcome, event.exit_code, *usage),
            event.detail,
        )

    @handles
    def jobs_returned(self, event: events.JobsReturned) -> None:
        for run in event.runs:
            if job := self.lanes.current(run.job, run.ticket):
                lane = self.lanes.take_off(job)
                lane.slow = bool(lane.jobs)
                lane.spent |= event.unusable
                self.book.put_back(job)

    def hold_subject_of(self, event: Message, problem: str) -> None:
        if isinstance(event, events.JobExited) and (job := self.lanes.current(event.job, event.ticket)):
            started = job.started_at
            job.attempts.append(Try(self.lanes.take_off(job).slot.allocation.node, started, self.now, "lost"))
            self._hold_for(job, Reason(code="set-aside", message=problem))

    def _hold_for(self, job: Tried, reason: Reason) -> None:
        job.reason = reason
        self.book.put_back(job)
