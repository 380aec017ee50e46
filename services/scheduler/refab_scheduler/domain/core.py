"""The scheduler's inputs, and the one pass that follows them."""

from refab.plugins import Started
from refab.plugins import Submission as Applicant
from refab_common.contracts import events, image_builds, workflows
from refab_common.contracts.base import Done, Message, Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.policy import Namespace
from refab_common.contracts.requests import scheduler as requests
from refab_common.contracts.requests.scheduler import (
    Changed,
    ChangeJob,
    RemoveNamespace,
    SetNamespace,
    SubmitJob,
    Submitted,
)
from refab_common.contracts.resources import RegionId
from refab_common.contracts.restoring import Restoration
from refab_common.core import Core, Restored, Tick, handles
from refab_common.errors import RefabError, Refused
from refab_common.indexes import Indexes
from refab_scheduler.domain.allocations.dispatch import Dispatch
from refab_scheduler.domain.allocations.table import Lanes
from refab_scheduler.domain.attempts.outcomes import Endings
from refab_scheduler.domain.attempts.restore import Restoring
from refab_scheduler.domain.attempts.taints import Taints
from refab_scheduler.domain.cluster.image_catalogue import Catalogue
from refab_scheduler.domain.cluster.namespaces import Namespaces
from refab_scheduler.domain.cluster.node_cache import outline
from refab_scheduler.domain.framework import PluginProfile, Plugins
from refab_scheduler.domain.jobs.dependencies import Gates
from refab_scheduler.domain.jobs.image_builds import ImageBuildJobs
from refab_scheduler.domain.jobs.image_reads import ImageFileRead, ImageReads
from refab_scheduler.domain.jobs.rescue import Rescues
from refab_scheduler.domain.jobs.runtimes import Runtimes
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.jobs.workflows import Workflows
from refab_scheduler.domain.model.jobs import Keep, Submission, Tried, Try
from refab_scheduler.domain.placement.plugin_access import Cache, Controls
from refab_scheduler.domain.placement.scheduling_pass import Claims
from refab_scheduler.domain.queues.order import Order
from refab_scheduler.domain.settings import SchedulerSettings

NOTHING_TO = {
    "cancel": "has already ended",
    "hold": "is not waiting, and a hold only keeps jobs from starting; `refab cancel` ends a running one",
    "release": "is not held or suspended",
}


class SchedulerCore(Core):
    name = "scheduler"

    def __init__(self, settings: SchedulerSettings, profile: PluginProfile) -> None:
        super().__init__(settings)
        self.configuration["policy"] = profile.policy.model_dump(mode="json")
        self.settings, self.plugins = settings, Plugins(self, profile)
        self.store = JobStore(self)
        self.catalogue = Catalogue(self, settings.flow)
        self.lanes = Lanes(self, self.store, self.catalogue, self.plugins)
        self.namespaces = Namespaces(self, self.store)
        self.runtimes = Runtimes(self)
        self.workflows = Workflows(self, self.store)
        self.image_reads = ImageReads(self, self.store, self.plugins)
        self.gates = Gates(self, self.store, self.image_reads, lambda number: str(number) in self.workflows.running)
        self._image_build_jobs = ImageBuildJobs(self, self.store)
        self.rescues = Rescues(self, self.store)
        self.endings = Endings(self, self.store, self.lanes)
        self._restoring = Restoring(self, self.store, self.lanes, self.endings)

    def reindex(self) -> None:
        self.store.reindex()
        self.workflows.reindex()
        self.gates.reindex()
        self.cache = Cache(self)
        self.lanes.reindex(self.cache)
        self.order = Order(self, self.store, self.plugins)
        self.claims = Claims(self, self.store, self.lanes, self.order, self.plugins)
        self._dispatch = Dispatch(self.store, self.lanes, self.order, self.settings)
        self._taints = Taints(self, self.lanes, self.endings, self.namespaces, self.settings)
        self._started: list[Started] = []
        self._removed: list[str] = []
        self.endings.ended = []
        self.cache.refresh()
        self.plugins.reindex(self.cache, Controls(self))

    def decide(self) -> None:
        self.gates.open()
        self.lanes.nodes.refresh()
        started, ended, self._started, self.endings.ended = tuple(self._started), tuple(self.endings.ended), [], []
        if started:
            self.plugins.tell(self.plugins.at["after-start"], "after_start", started)
        if ended:
            self.plugins.tell(self.plugins.at["after-end"], "after_end", ended)
        while self._removed:  # Last, or the news of a node's jobs would bring it back.
            self.plugins.tell(self.plugins.members, "forget_node", self._removed.pop())
        claims, lanes = self.claims, self.lanes
        while self.store.touched or lanes.touched or lanes.freed or claims.stirred or claims.reconsider_all:
            self.order.refresh()
            self._dispatch.close_spent(self.now)
            claims.place()
            self._dispatch.run()
            claims.announce()
        self.workflows.report()
        self._image_build_jobs.report()

    def next_deadline(self) -> float | None:
        keeps = (keep.until for keep in self.lanes.keeps.values())
        deadlines = (*self.claims.deadlines(), self._taints.timers.next(), *keeps, self._dispatch.next_deadline())
        return min((deadline for deadline in deadlines if deadline is not None), default=None)

    @handles
    def restored(self, notice: Restored) -> None:
        for name in self.lanes.nodes.row:
            self._taints.watch_node(name)
        self.image_reads.repeat_unfinished()

    @handles
    def image_file_read(self, notice: ImageFileRead) -> None:
        self.lanes.nodes.refresh()
        self.image_reads.finish(notice)

    def take_up_backup(self, restoration: Restoration) -> None:
        self._restoring.skip_numbers(restoration)
        super().take_up_backup(restoration)
        self.workflows.forget_reserved()
        for workflow in self.workflows.running:
            self._restoring.workflows.put(workflow, True)
        for node in self._restoring.hold_everything(restoration):
            self.node_changed(events.NodeChanged(node=node))

    @handles
    def tick(self, notice: Tick) -> None:
        self._dispatch.close_lingering(self.now)
        for key, keep in list(self.lanes.keeps.items()):
            if keep.until <= self.now:
                self.lanes.keeps.drop(key)
                self.lanes.free(keep.region.node)
        self._taints.tick()
        self.claims.tick()

    # From users

    @handles
    def submit(self, request: SubmitJob) -> Submitted:
        if (receipt := self.store.receipt(request)) is None:
            self.namespaces.check(request.namespace)
            self.gates.check(request.spec, request.ended)
            if request.id:
                self.workflows.check_reserved(request.id, request.owner)
            shape = Shape.of(request.spec, request.owner, request.namespace)
            indexes = Indexes.parse(request.spec.indexes or "0")
            self.lanes.nodes.refresh()
            warnings = self.plugins.admit(Applicant(request.spec, shape, len(indexes)))
            receipt = self.store.accept(request, shape, indexes, warnings)
            self.workflows.use_reserved(str(receipt.submission))
            if request.spec.after:
                self.gates.begin(self.store.submissions[str(receipt.submission)], request.ended)
        return Submitted(id=str(receipt.submission), jobs=receipt.jobs, warnings=receipt.warnings)

    @handles
    def reserve_id(self, request: requests.ReserveId) -> requests.Reserved:
        self.namespaces.check(request.namespace)
        if request.claim and self.workflows.running.get(request.claim) != request.owner:
            self.workflows.check_reserved(request.claim, request.owner)
        return requests.Reserved(id=request.claim or self.workflows.reserve(request.owner))

    @handles
    def rescue(self, request: requests.RescueJobs) -> requests.Rescued:
        if (submission := self.rescues.subject(request)) is None:
            return requests.Rescued(jobs=0, is_stale=True)
        self.namespaces.check(submission.namespace)
        self.gates.check(submission.spec, request.ended)
        if count := self.rescues.revive(submission, request):
            self.gates.begin(submission, request.ended)
        return requests.Rescued(jobs=count)

    @handles
    def set_namespace(self, request: SetNamespace) -> Namespace:
        self.namespaces.set(request.namespace)
        self._apply_namespace(request.namespace.name)
        return request.namespace

    @handles
    def remove_namespace(self, request: RemoveNamespace) -> Done:
        self.namespaces.remove(request.name)
        self._apply_namespace(request.name)
        return Done()

    def _apply_namespace(self, name: str) -> None:
        self.claims.reconsider_all = True
        for queue in self.namespaces.queues(name):
            for lane in queue.lanes.values():
                self.lanes.retire(lane)
                self._taints.watch(lane)

    @handles
    def change_job(self, request: ChangeJob) -> Changed:
        if request.key and (receipt := self.store.receipt(request)):
            return Changed(id=request.job, jobs=receipt.jobs)
        submission, index = self.store.find(request.job)
        count = 0
        if submission:
            indexes = submission.indexes if index is None or submission.spec.gang else Indexes.one(index)
            on_workers = [job for job in self.store.tried_among(submission, indexes) if job.slot or job.parked]
            action = {"cancel": self._cancel, "hold": self._hold, "release": self._release}[request.action]
            count = action(submission, indexes, on_workers, request.user)
        if not count:
            raise Refused(f"job {request.job} {NOTHING_TO[request.action if submission else 'cancel']}")
        if submission and request.key:
            self.store.note_change(request, submission, count)
        return Changed(id=request.job, jobs=count)

    def _cancel(self, submission: Submission, indexes: Indexes, on_workers: list[Tried], user: str) -> int:
        self.store.sign(submission, user)
        for job in on_workers:
            job.wish = "cancel"
            self.store.tried.put(job.id, job)
        self.lanes.recall([job for job in on_workers if job.slot], stop=True)
        return len(on_workers) + self.store.cancel(submission, indexes)

    def _hold(self, submission: Submission, indexes: Indexes, on_workers: list[Tried], user: str) -> int:
        unstarted = [job for job in on_workers if job.started_at is None and job.wish != "cancel"]
        unstarted *= not submission.spec.gang  # Other members may have started.
        waiting = self.store.dequeue(submission, indexes)
        if unstarted or waiting:
            self.store.sign(submission, user)
        for job in unstarted:
            job.wish = "hold"
        self.lanes.recall(unstarted)
        if waiting:
            self.store.hold(submission, waiting, submission.hold_reason)
        return len(unstarted) + len(submission.held & indexes)

    def _release(self, submission: Submission, indexes: Indexes, on_workers: list[Tried], user: str) -> int:
        wished = [job for job in on_workers if job.wish == "hold"]
        for job in wished:
            job.wish = None
            self.store.tried.put(job.id, job)
        return len(wished) + self.endings.resume(on_workers) + self.store.release(submission, indexes)

    # From the workflow service

    @handles
    def workflow_started(self, event: workflows.WorkflowStarted) -> None:
        self.workflows.use_reserved(event.workflow)
        self.workflows.running.put(event.workflow, event.owner)

    @handles
    def workflow_finished(self, event: workflows.WorkflowFinished) -> None:
        self.workflows.running.drop(event.workflow)
        self._restoring.workflows.drop(event.workflow)
        self.gates.ended(int(event.workflow), event.state)

    @handles
    def node_job_requested(self, event: workflows.NodeJobRequested) -> None:
        same = {name: getattr(event, name) for name in ("spec", "environment", "owner", "unix_user", "namespace", "id")}
        try:
            submitted = self.submit(SubmitJob(**same, key=f"node {event.workflow} {event.ticket}"))
        except RefabError as refusal:
            self.workflows.refuse(event, Reason(code="refused", message=str(refusal)))
        else:
            self.workflows.join(event, submitted.id)
            if event.workflow in self._restoring.workflows:
                self.store.hold_in_doubt(self.store.submissions[submitted.id])

    @handles
    def workflow_changed(self, event: workflows.WorkflowChanged) -> None:
        action = {"cancel": self._cancel, "hold": self._hold, "release": self._release}[event.action]
        if event.action == "release":
            self._restoring.workflows.drop(event.workflow)
        for submission in self.workflows.affected(event):
            on_workers = [job for job in self.store.tried_of[submission.id].values() if job.slot or job.parked]
            action(submission, submission.indexes, on_workers, event.user)
            for job in on_workers if event.action == "hold" else ():
                self.store.sign(submission, event.user)
                job.wish = job.wish or "hold"  # If it fails, its retry waits for the release too.
                self.store.tried.put(job.id, job)

    # From the inventory

    @handles
    def node_changed(self, event: events.NodeChanged) -> None:
        node, known = self._restoring.screen(event.node), self.lanes.nodes
        before = known[node.name].node if node.name in known.row else None
        self.lanes.describe(node)
        if before and outline(before) == outline(node):
            return
        self.claims.reconsider_all = True
        self._taints.watch_node(node.name)
        for lane in self.lanes.on(node.name):
            self.lanes.retire(lane)
        if node.state == "stopped" and not (before and before.state == "stopped"):
            # Everything that the worker reported came earlier in the stream, so it is committed with this.
            self.emit(events.WorkerDismissed(node=node.name, worker=node.worker))

    @handles
    def node_removed(self, event: events.NodeRemoved) -> None:
        self._restoring.standings.drop(event.node)
        if self.lanes.forget(event.node):
            self._removed.append(event.node)

    @handles
    def allocation_granted(self, event: events.AllocationGranted) -> None:
        for allocation in event.allocations:
            if (lane := self.lanes.by_id.get(allocation.id)) and lane.slot.state == "proposed":
                self.lanes.open(lane)
                self._taints.watch(lane)

    @handles
    def allocation_refused(self, event: events.AllocationRefused) -> None:
        for lane in filter(None, map(self.lanes.by_id.get, event.allocations)):
            self.lanes.remove(lane)
            if event.reason.code == "set-aside" and lane.queue.waiting:
                # Asking again would only fail again.
                for job in self.store.take(lane.queue, lane.queue.shape.gang or 1)[1]:
                    job.reason = event.reason
                    self.store.put_back(job)

    @handles
    def allocation_released(self, event: events.AllocationReleased) -> None:
        if lane := self.lanes.by_id.get(event.allocation):
            for job in list(lane.jobs.values()):
                self.endings.lose(job, detail="its worker was replaced")
            self.lanes.remove(lane)
            self._taints.timers.set(lane.id, None)

    # From the accelerator

    @handles
    def build_requested(self, event: events.BuildRequested) -> None:
        if event.region and (queue := self.store.queues.get(event.shape)) and queue.unplaced:
            self.lanes.keeps.put(str(event.region), Keep(event.region, queue.id, self.now + self.settings.region_keep))
            queue.line.cause = self.cause
            self.store.save_line(queue)

    @handles
    def build_deferred(self, event: events.BuildDeferred) -> None:
        if (queue := self.store.queues.get(event.shape)) and queue.unplaced:
            queue.line.deferred = event.reason
            self.store.save_line(queue)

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
    def image_source_added(self, event: image_builds.ImageSourceAdded) -> None:
        name = event.image.name
        self.catalogue.images.put(name, event.image)
        self._mark_image(name, Reason(code=image_builds.NOT_BUILT, message=f"the image {name} is not built yet"))
        # An open allocation would go on giving new jobs the image that was built from the earlier sources.
        for lane in list(self.lanes.by_id.values()):
            allocation = lane.slot.allocation
            regions = self.lanes.nodes[allocation.node].regions if allocation.regions else {}
            held = [regions[key].image for key in allocation.regions if key in regions]
            if any(image and image.key == name for image in (*held, allocation.whole and allocation.whole.image)):
                self.lanes.retire(lane)

    @handles
    def image_build_requested(self, event: image_builds.ImageBuildRequested) -> None:
        same = {name: getattr(event, name) for name in ("spec", "owner", "unix_user", "namespace")}
        try:
            submitted = self.submit(SubmitJob(**same, key=f"image build {self.cause}"))
        except RefabError as refusal:
            self._image_build_jobs.refuse(event.build, Reason(code="refused", message=str(refusal)))
        else:
            self._image_build_jobs.add(event.build, submitted.id)

    @handles
    def image_build_cancel_requested(self, event: image_builds.ImageBuildCancelRequested) -> None:
        job = self._image_build_jobs.job_of(event.build)
        if job and job in self.store.submissions:
            self.change_job(ChangeJob(job=job, action="cancel", user="the accelerator, as not needed"))

    @handles
    def image_removed(self, event: events.ImageRemoved) -> None:
        self.catalogue.images.drop(event.image)
        named = any(queue.shape.image and queue.shape.image.key == event.image for queue in self.store.queues.values())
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
        for queue in self.store.queues.values():
            if queue.shape.functions or queue.shape.image:
                self.claims.retry(queue)

    # From workers

    @handles
    def job_started(self, event: events.JobStarted) -> None:
        if job := self.lanes.current(event.job, event.ticket, event.node):
            self.lanes.settle_recall(job)
            job.started_at = event.at
            if job.attempts and self.store.submission_of(job).spec.retry_output == "replace":
                last = max((at for at, one in enumerate(job.attempts) if one.started_at is not None), default=0)
                self.store.discard_output(job, Reason(code="replaced", message="replaced by a later attempt"), last)
            self._started.append(Started(job.id, self.lanes.begin(job).queue.shape, event.node))
            self.store.tried.put(job.id, job)
        else:
            self._restoring.take_start(event)

    @handles
    def work_reported(self, event: events.WorkReported) -> None:
        if node := self._restoring.take_report(event):
            self.node_changed(events.NodeChanged(node=node))

    @handles
    def job_exited(self, event: events.JobExited) -> None:
        if not (job := self.lanes.current(event.job, event.ticket, event.node)):
            self._restoring.take_exit(event)
            return
        lane, usage = (
            self.lanes.by_id[job.slot or ""],
            (event.peak_memory_bytes, event.stdout_bytes, event.stderr_bytes),
        )
        line, seconds = lane.queue.line, 0.0 if job.started_at is None else max(0, event.at - job.started_at)
        lane.slow = False
        if job.started_at is not None:
            line.runtime = seconds if line.runtime is None else 0.8 * line.runtime + 0.2 * seconds
            self.store.save_line(lane.queue)
            if event.outcome in ("exited", "time-limit"):
                self.runtimes.learn(line.shape, seconds)
        attempt = Try(event.node, job.started_at, event.at, event.outcome, event.exit_code, *usage, usage=event.usage)
        self.endings.end(job, attempt, event.detail, event.results)

    @handles
    def job_suspended(self, event: events.JobSuspended) -> None:
        if job := self.lanes.current(event.job, event.ticket, event.node):
            self.endings.suspended(job, event.resource, event.peak_memory_bytes)

    @handles
    def jobs_returned(self, event: events.JobsReturned) -> None:
        for run in event.runs:
            if job := self.lanes.current(run.job, run.ticket, event.node):
                lane = self.lanes.by_id[job.slot or ""]
                self.endings.give_back(job)
                lane.slow = bool(lane.jobs)
                if event.unusable:
                    self.lanes.retire(lane)

    def hold_subject_of(self, event: Message, problem: str) -> None:
        if isinstance(event, events.JobExited) and (job := self.lanes.current(event.job, event.ticket, event.node)):
            self.endings.lose(job, Reason(code="set-aside", message=problem))
