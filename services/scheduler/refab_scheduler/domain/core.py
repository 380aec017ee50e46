"""The scheduler's core: it builds the parts, passes each input to them, and then runs the scheduling loop."""

from refab_common.contracts import events, workflows
from refab_common.contracts.base import Done, Message, Reason
from refab_common.contracts.policy import Namespace
from refab_common.contracts.requests import scheduler as requests
from refab_common.contracts.resources import Node
from refab_common.contracts.restoring import Restoration
from refab_common.core import Core, Records, Restored, Tick, handles
from refab_scheduler.domain.accelerator_events import AcceleratorEvents
from refab_scheduler.domain.accounting.attempts import AttemptAccounts
from refab_scheduler.domain.accounting.bookings import BookingAccounts
from refab_scheduler.domain.allocations.dispatch import Dispatcher
from refab_scheduler.domain.allocations.early import BusDisconnected
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.attempts.actions import JobActions
from refab_scheduler.domain.attempts.outcomes import AttemptOutcomes
from refab_scheduler.domain.attempts.restore import BackupRecovery
from refab_scheduler.domain.attempts.taints import TaintEvictions
from refab_scheduler.domain.cluster.advance_reservations import AdvanceReservations
from refab_scheduler.domain.cluster.image_catalogue import ImageCatalogue
from refab_scheduler.domain.cluster.namespaces import Namespaces
from refab_scheduler.domain.cluster.region_reservations import RegionReservations
from refab_scheduler.domain.conditions.dependencies import Dependencies
from refab_scheduler.domain.conditions.recent_failures import RecentFailures
from refab_scheduler.domain.filter_commands import FilterCommands
from refab_scheduler.domain.framework import PluginProfile, Plugins
from refab_scheduler.domain.job_commands import JobCommands
from refab_scheduler.domain.jobs.archive import Archive
from refab_scheduler.domain.jobs.idempotency import IdempotencyKeys
from refab_scheduler.domain.jobs.image_builds import ImageBuildJobs
from refab_scheduler.domain.jobs.image_reads import ImageFileRead, ImageReads
from refab_scheduler.domain.jobs.namespace_limits import NamespaceLimits
from refab_scheduler.domain.jobs.rescue import Rescues
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.jobs.workflows import ReservedIds, WorkflowJobs
from refab_scheduler.domain.model.pending import PendingWork
from refab_scheduler.domain.model.queues import LiveAllocation
from refab_scheduler.domain.placement.cycle import CycleRunner
from refab_scheduler.domain.placement.demand import DemandReporter
from refab_scheduler.domain.placement.plugin_access import PluginCluster, PluginControls
from refab_scheduler.domain.placement.scheduling_pass import SchedulingPass
from refab_scheduler.domain.queries.explain import Explainer
from refab_scheduler.domain.queries.start_order import StartOrder
from refab_scheduler.domain.queries.views import JobViews
from refab_scheduler.domain.queues.order import QueueOrder
from refab_scheduler.domain.queues.runtimes import Runtimes
from refab_scheduler.domain.queues.table import QueueTable
from refab_scheduler.domain.reservations.commands import ReservationCommands
from refab_scheduler.domain.reservations.evictions import ReservationEvictions
from refab_scheduler.domain.reservations.lifecycle import ReservationLifecycle
from refab_scheduler.domain.settings import SchedulerSettings
from refab_scheduler.domain.updates.commands import JobUpdates
from refab_scheduler.domain.workflow_events import WorkflowEvents

UNUSABLE_REGION_SECONDS = 1.0
"""How long a shape avoids a whole region that its worker refused, so that the job is not sent straight back.

The worker can know more than the services. After a restore, for example, it may be in a load that the backup lacks.
"""


class SchedulerCore(Core):
    """The scheduler's decisions, as one function from a step's inputs to its events and changed records.

    This is the only class that knows all the parts. Each part is given the others that it needs, and sees the core
    only as a `Core`: the time of the step, and somewhere to put events and records.
    """

    name = "scheduler"

    def __init__(self, settings: SchedulerSettings, profile: PluginProfile) -> None:
        """Builds the parts that own records. `reindex` builds those that hold only what is derived from them."""
        super().__init__(settings)
        self.configuration["policy"] = profile.policy.model_dump(mode="json")
        self.settings = settings
        plugins = self.plugins = Plugins(self, profile)
        pending = self._pending = PendingWork()
        queues = self.queues = QueueTable(self, pending)
        store = self.store = JobStore(self, queues)
        namespaces = self.namespaces = Namespaces(self, queues)
        allocations = self.allocations = AllocationTable(self, store, queues, pending, plugins, namespaces)
        limits = NamespaceLimits(namespaces)
        self.image_reads = ImageReads(self, store, plugins)
        nodes = self._node_records = Records(self, "nodes", Node)
        self._kept_removed_nodes = Records(self, "removed-nodes", bool)
        """The nodes that have left the cluster, but stay in `_node_records` because another record named them."""
        regions = self._region_reservations = RegionReservations(self, pending, settings.region_keep)
        catalogue = self._catalogue = ImageCatalogue(self, settings.flow)
        self._runtimes = Runtimes(self, queues)
        keys = self.keys = IdempotencyKeys(self)
        reserved_ids = self._reserved_ids = ReservedIds(self, store)
        workflow_jobs = self._workflows = WorkflowJobs(self, store)
        builds = self._image_builds = ImageBuildJobs(self, store)
        self._recent_failures = RecentFailures(self, store)
        self.rescues = Rescues(self, store, plugins, limits)
        booked = self.advance_reservations = AdvanceReservations(self, queues)
        charges = self._bookings = BookingAccounts(self, booked, nodes, queues)
        self.accounts = AttemptAccounts(self, store, nodes, charges)
        outcomes = self._outcomes = AttemptOutcomes(self, store, allocations, self._runtimes, self.accounts, settings)
        actions = JobActions(store, allocations, outcomes)
        evictions = ReservationEvictions(self, booked, allocations, outcomes, store, settings)
        self._reservation_lifecycle = ReservationLifecycle(
            self, booked, evictions, nodes, catalogue, namespaces, queues, store, allocations, actions, pending, charges
        )
        self.recovery = BackupRecovery(self, store, allocations, outcomes, self.accounts)
        commands = self._job_commands = JobCommands(
            self, store, keys, reserved_ids, workflow_jobs, self.rescues, actions, namespaces, limits, plugins, settings
        )
        self._updates = JobUpdates(self, store, allocations, keys, workflow_jobs, namespaces, plugins, limits)
        self._workflow_events = WorkflowEvents(
            self, store, workflow_jobs, reserved_ids, commands, actions, self._updates, limits, self.recovery
        )
        accelerator_events = AcceleratorEvents(
            self, settings, store, queues, allocations, pending, commands, catalogue, builds, regions, booked
        )
        for part in (
            self._recent_failures,
            self._reservation_lifecycle,
            ReservationCommands(self, booked, self._reservation_lifecycle, namespaces, settings),
            commands,
            accelerator_events,
            FilterCommands(self, store, allocations, keys, actions, limits),
            self._updates,
            self._workflow_events,
        ):
            self.add_handlers_of(part)

    def reindex(self) -> None:
        store, queues, allocations, pending = self.store, self.queues, self.allocations, self._pending
        catalogue, plugins, settings = self._catalogue, self.plugins, self.settings
        pending.clear()
        for part in (store, self.keys, self._workflows, self._workflow_events, self._outcomes):
            part.reindex()
        self.advance_reservations.reindex()
        self._reservation_lifecycle.reindex()
        self._dependencies = Dependencies(
            self, store, allocations, self.image_reads, self._recent_failures, self._workflows.running
        )
        order = self._order = QueueOrder(self, queues, pending, plugins)
        cycles = self._cycles = CycleRunner(plugins, allocations)
        readable = (store.counters, queues, allocations, order, cycles, catalogue, self.namespaces, self._runtimes)
        self._nodes = PluginCluster(self._region_reservations, self, *readable, self.advance_reservations)
        for node in self._node_records.values():
            self._nodes.update(node)
        self._nodes.removed.update(self._kept_removed_nodes)
        allocations.reindex(self._nodes, self.advance_reservations)
        self._job_commands.reindex(self._dependencies, self._nodes)
        self._updates.reindex(self._dependencies.start_times, order)
        demand = DemandReporter(self, queues, self._nodes, cycles, catalogue, plugins, self.advance_reservations)
        self._pass = SchedulingPass(self, queues, allocations, order, cycles, demand, catalogue, pending, plugins)
        self._dispatcher = Dispatcher(self, store, allocations, order, catalogue, pending, settings)
        self._taints = TaintEvictions(self, allocations, self._outcomes, self.namespaces, settings)
        self._removed_nodes: list[str] = []
        self._nodes.refresh()
        plugins.reindex(self._nodes, PluginControls(allocations, self._outcomes, self._pass))

    def views(self, archive: Archive, now: float = 0) -> JobViews:
        """For queries. The views are valid until the next step."""
        self.now = max(self.now, now)  # Why a job waits depends on the time, and the last step may be long ago.
        parts = (self.store, self.queues, self.allocations, self._order, self._pass, self._cycles, self._catalogue)
        reasons = Explainer(*parts, self._dependencies, self._nodes, self.plugins)
        return JobViews(archive, self.store, self.allocations, self.rescues, reasons)

    def start_order(self, views: JobViews) -> StartOrder:
        return StartOrder(views, self.store, self.queues, self.allocations, self._order)

    def decide(self) -> None:
        self._workflow_events.submit_waiting()
        self._reservation_lifecycle.review()
        self._dependencies.enqueue_ready()
        self._reservation_lifecycle.review()  # A failed dependency may have cancelled a reservation's last job.
        self._nodes.refresh()
        self.allocations.show_adopted_to_plugins()
        self._outcomes.notify(self.plugins)
        while self._removed_nodes:  # Last, since hearing of a node's jobs makes a plugin remember the node again.
            self.plugins.notify(self.plugins.entries, "forget_node", self._removed_nodes.pop())
        while self._pending:
            self._order.refresh(self.store.counters.submission)
            self._dispatcher.close_unusable()
            self._pass.place()
            self._dispatcher.run()
            self._pass.announce()
            for allocation in self.allocations.open_early():
                self._taints.watch(allocation)
        self._workflows.report()
        self._image_builds.report()

    def next_deadline(self) -> float | None:
        reservations = (reservation.until for reservation in self._region_reservations.by_key.values())
        timers = (*self._pass.deadlines(), self._taints.timers.next(), *reservations, self._dispatcher.next_deadline())
        timers += (self._reservation_lifecycle.next_deadline, self._dependencies.start_times.next_deadline())
        if self._workflow_events.next_with_room():  # The last step has ended jobs after it looked for room.
            return self.now
        return min((deadline for deadline in timers if deadline is not None), default=None)

    # From the runtime

    @handles
    def tick(self, notice: Tick) -> None:
        self._dispatcher.close_lingering(self.now)
        self._region_reservations.end_where(lambda reservation: reservation.until <= self.now)
        self._taints.tick()
        self._pass.tick()

    @handles
    def restored(self, notice: Restored) -> None:
        """The records have been loaded from the database, as at every start. This is not about backups."""
        for name in self._nodes.row:
            self._taints.watch_node(name)
        self.image_reads.repeat_unfinished()
        for reservation in self.advance_reservations.index.by_name.values():  # An earlier release kept no bookings.
            self._bookings.update(reservation, self.now)

    @handles
    def bus_disconnected(self, notice: BusDisconnected) -> None:
        self.allocations.early.pause()

    @handles
    def image_file_read(self, notice: ImageFileRead) -> None:
        self._nodes.refresh()
        self.image_reads.finish(notice)

    def resume_from_backup(self, restoration: Restoration) -> None:
        self.recovery.skip_numbers(restoration)
        super().resume_from_backup(restoration)
        for id in list(self._reserved_ids.reservations):  # Any of them may have been used since.
            self._reserved_ids.reservations.drop(id)
        for workflow in self._workflows.running:
            self.recovery.workflows.put(workflow, True)
        self._region_reservations.end_where(lambda reservation: True, frees_room=False)
        for node in self.recovery.hold_everything(restoration):
            self._update_node(node)

    def hold_subject_of(self, event: Message, problem: str) -> None:
        """If the event that was set aside reports a job's exit, that attempt counts as lost."""
        job = isinstance(event, events.JobExited) and self.allocations.reported_job(event.job, event.ticket, event.node)
        if job:
            self._outcomes.lost(job, Reason(code="set-aside", message=problem))

    # From operators. `JobCommands` takes the commands about jobs.

    @handles
    def set_namespace(self, request: requests.SetNamespace) -> Namespace:
        self.namespaces.set(request.namespace)
        self._apply_namespace(request.namespace.name)
        return request.namespace

    @handles
    def change_namespace(self, request: requests.ChangeNamespace) -> Namespace:
        changed = self.namespaces.with_changes(request.namespace, request.fields)
        return self.set_namespace(requests.SetNamespace(namespace=changed))

    @handles
    def remove_namespace(self, request: requests.RemoveNamespace) -> Done:
        self.namespaces.remove(request.name)
        self._apply_namespace(request.name)
        return Done()

    @handles
    def expect_node_change(self, request: requests.ExpectNodeChange) -> Done:
        self.allocations.early.pause()
        return Done()

    def _apply_namespace(self, name: str) -> None:
        """Its allocations were made under the old rules, so they take no more jobs."""
        self._pending.retry_all = True
        for queue in self.namespaces.queues(name):
            for allocation in queue.allocations.values():
                self.allocations.retire(allocation)
                self._taints.watch(allocation)

    # From the workflow service. `WorkflowEvents` takes the events about its jobs.

    @handles
    def workflow_started(self, event: workflows.WorkflowStarted) -> None:
        self._reserved_ids.reservations.drop(event.workflow)
        self._workflows.running.put(event.workflow, event.owner)

    @handles
    def workflow_finished(self, event: workflows.WorkflowFinished) -> None:
        self._workflows.running.drop(event.workflow)
        self.recovery.workflows.drop(event.workflow)
        self._dependencies.target_ended(int(event.workflow), event.state)

    # From the inventory

    @handles
    def node_changed(self, event: events.NodeChanged) -> None:
        self._update_node(event.node)

    def _update_node(self, node: Node) -> None:
        node = self.recovery.withhold_until_reported(node)
        was_stopped = node.name in self._nodes.row and self._nodes[node.name].node.state == "stopped"
        self.allocations.note_features(node)
        self._kept_removed_nodes.drop(node.name)
        suits_other_jobs = self._nodes.update(self._node_records.put(node.name, node))
        self._reservation_lifecycle.note_node_change(node.name)
        self._pending.freed_nodes.add(node.name)
        self._pending.allocations |= {allocation.id: allocation for allocation in self.allocations.on(node.name)}
        if not suits_other_jobs:
            return
        self._pending.retry_all = True
        self._taints.watch_node(node.name)
        for allocation in self.allocations.on(node.name):
            self.allocations.retire(allocation)
        # If an early allocation is still on its way, the inventory will wait for it and then stop the node again.
        has_early_allocation = any(allocation.resources.is_early for allocation in self.allocations.on(node.name))
        if node.state == "stopped" and not (was_stopped or has_early_allocation):
            # Everything that the worker reported came earlier in the stream, so it is committed with this.
            self.emit(events.WorkerDismissed(node=node.name, worker=node.worker))

    @handles
    def node_removed(self, event: events.NodeRemoved) -> None:
        """The node stays in the cache until the next `reindex`. It is kept for good if a record still names it."""
        self.recovery.nodes.drop(event.node)
        self._nodes.removed.add(event.node)
        self._reservation_lifecycle.note_node_change(event.node)
        is_clearing = any(event.node in queue.record.clearing for queue in self._pass.clearing.values())
        if event.node in self._node_records and not is_clearing and not self.allocations.on(event.node):
            self._region_reservations.end_where(
                lambda reservation: reservation.region.node == event.node, frees_room=False
            )
            self._node_records.drop(event.node)
            self._removed_nodes.append(event.node)
        elif event.node in self._node_records:
            self._kept_removed_nodes.put(event.node, True)

    @handles
    def allocation_granted(self, event: events.AllocationGranted) -> None:
        for granted in event.allocations:
            if allocation := self.allocations.by_id.get(granted.id):
                self.allocations.granted(allocation)
                self._taints.watch(allocation)

    @handles
    def allocation_refused(self, event: events.AllocationRefused) -> None:
        for allocation in filter(None, map(self.allocations.by_id.get, event.allocations)):
            is_set_aside = event.reason.code == "set-aside"
            if is_set_aside and allocation.resources.is_early:
                self.allocations.keep_without_grant(allocation)
                continue
            self._remove_allocation(allocation)
            if is_set_aside and allocation.queue.waiting:
                # The inventory could not process the request. Asking again would fail again, so the job is held.
                for job in self.store.take(allocation.queue, allocation.queue.shape.gang or 1)[1]:
                    job.move_to("unassigned")
                    job.reason = event.reason
                    self.store.put_back(job)

    @handles
    def allocation_released(self, event: events.AllocationReleased) -> None:
        if allocation := self.allocations.by_id.get(event.allocation):
            self._remove_allocation(allocation)

    def _remove_allocation(self, allocation: LiveAllocation) -> None:
        for job in list(allocation.jobs.values()):
            self._outcomes.lost(job, detail="its worker was replaced")
        self.allocations.remove(allocation)
        self._taints.timers.set(allocation.id, None)

    # From workers

    @handles
    def job_started(self, event: events.JobStarted) -> None:
        if job := self.allocations.reported_job(event.job, event.ticket, event.node):
            self._outcomes.started(job, event)
            self._dependencies.check_starts(job.submission)
        else:
            self.recovery.take_start(event)

    @handles
    def job_exited(self, event: events.JobExited) -> None:
        if job := self.allocations.reported_job(event.job, event.ticket, event.node):
            if event.outcome == "lost":  # The node may have rebooted. Without a pause, the job could be lost again.
                self.allocations.early.pause()
            self._outcomes.exited(job, event)
        else:
            self.recovery.take_exit(event)

    @handles
    def job_suspended(self, event: events.JobSuspended) -> None:
        if job := self.allocations.reported_job(event.job, event.ticket, event.node):
            self._outcomes.suspended(job, event.resource, event.peak_memory_bytes)

    @handles
    def jobs_returned(self, event: events.JobsReturned) -> None:
        for run in event.runs:
            if job := self.allocations.reported_job(run.job, run.ticket, event.node):
                if event.unusable:
                    self.allocations.early.pause()  # The worker is leaving, or knows something else about its node.
                    self._region_reservations.avoid(self.allocations.of(job).resources, UNUSABLE_REGION_SECONDS)
                self._outcomes.returned(job, event.unusable)

    @handles
    def work_reported(self, event: events.WorkReported) -> None:
        if node := self.recovery.take_report(event):
            self._update_node(node)
