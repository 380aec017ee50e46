"""The inventory's decisions: which nodes exist, which allocations fit on them, and which FPGA regions are locked."""

from refab_common.contracts import events
from refab_common.contracts.base import Done, Duration, Message, Model, Notice, Reason
from refab_common.contracts.image_builds import ImageSourceAdded, NodeDescriptionsRequested
from refab_common.contracts.pools import PilotEnded
from refab_common.contracts.requests.inventory import ChangeNode, NodeView, RemoveNode
from refab_common.contracts.resources import Allocation, Node, NodeState, Region, RegionId
from refab_common.contracts.restoring import Restoration
from refab_common.core import Core, Records, handles
from refab_common.errors import NotFound
from refab_common.tree import NodeInfo, map_regions, regions_of, with_region
from refab_inventory.domain.built_images import BuiltImages
from refab_inventory.domain.overrides import Overrides
from refab_inventory.domain.views import node_view


class InventorySettings(Model):
    unreachable_after: Duration = 30.0
    """How long a worker may be silent before its node counts as unreachable."""


class WorkerSilent(Notice, wire_type="worker-silent"):
    """A node's worker has sent no heartbeat for `unreachable_after`."""

    node: str


class WorkerHeard(Notice, wire_type="worker-heard"):
    """A heartbeat has come from a node that is unreachable."""

    node: str


class InventoryCore(Core):
    """The authority on nodes, allocations and region locks.

    The scheduler proposes allocations from a cache that may be out of date. This core checks each against the real
    state and grants or refuses it, so that no resource is given out twice. An *early* allocation, which has only CPUs
    and memory, is in use before its request arrives, and `_grant_early` records it.

    `nodes` and `allocations` are stored, and `node_infos` is derived from them. Only this class changes them, and each
    change to a node goes through `_publish`.
    """

    name = "inventory"

    def __init__(self, settings: InventorySettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self.nodes = Records(self, "nodes", Node)
        self.allocations = Records(self, "allocations", Allocation)
        self._overrides = Overrides(self)
        self._built_images = BuiltImages(self)

    def reindex(self) -> None:
        self.node_infos = {name: NodeInfo(node) for name, node in self.nodes.items()}
        for allocation in self.allocations.values():
            self.node_infos[allocation.node].add(allocation)

    def node_info(self, name: str) -> NodeInfo:
        if name not in self.node_infos:
            raise NotFound(f"there is no node {name}; `refab nodes` lists them")
        return self.node_infos[name]

    def resume_from_backup(self, restoration: Restoration) -> None:
        """Drops all allocations and locks. The scheduler then names the allocations that workers still have."""
        # No event is sent, because it could reach the other services after they have adopted the allocation again.
        for allocation in list(self.allocations.values()):
            self.allocations.drop(allocation.id)
            self.node_infos[allocation.node].remove(allocation)
        super().resume_from_backup(restoration)
        for node_info in self.node_infos.values():
            self._publish(map_regions(node_info.node, lambda device, region: {"state": "ready"}))
            self._finish_draining(node_info)

    @handles
    def allocations_adopted(self, event: events.AllocationsAdopted) -> None:
        for allocation in event.allocations:
            if self._has_its_worker(allocation):
                self._record_in_use(allocation)
            else:
                self.emit(events.AllocationReleased(allocation=allocation.id))

    @handles
    def node_reported(self, report: events.NodeReported) -> None:
        node = report.node
        node_info = self.node_infos.setdefault(node.name, NodeInfo(node))
        replaced = node_info.node.worker != node.worker
        # A lock survives a restart of the same worker, which then repeats the load. Whether a region is barred or
        # pinned survives even a new worker.
        kept_fields = ("barred", "pinned") if replaced else ("barred", "pinned", "state")

        def kept(device: str, region: Region) -> dict[str, object]:
            return {name: getattr(node_info.regions.get((device, region.index), region), name) for name in kept_fields}

        if replaced:
            self.emit(events.WorkerDismissed(node=node.name, worker=node_info.node.worker, replaced=True))
        self._publish(self._overrides.apply_to_report(map_regions(node, kept)))
        if replaced:
            self._release(*node_info.allocations.values())

    @handles
    def change_node(self, command: ChangeNode) -> NodeView:
        node_info = self.node_info(command.node)
        self._publish(self._overrides.change(self.nodes[command.node], command))
        return node_view(node_info)

    @handles
    def node_leaving(self, event: events.NodeLeaving) -> None:
        if (node := self.nodes.get(event.node)) and node.worker == event.worker:
            self._set_state(node.name, "leaving")
            self._finish_draining(self.node_infos[node.name])

    @handles
    def pilot_ended(self, event: PilotEnded) -> None:
        """Removes the pilot's nodes, since no worker ever comes back under their names."""
        self._remove_nodes(event.nodes)

    @handles
    def remove_node(self, command: RemoveNode) -> Done:
        self._remove_nodes((command.node,))
        return Done()

    def _remove_nodes(self, names: tuple[str, ...]) -> None:
        for node in filter(None, map(self.nodes.get, names)):
            if node.state != "stopped":
                self.emit(events.WorkerDismissed(node=node.name, worker=node.worker, replaced=True))
                self._set_state(node.name, "stopped")
            self._release(*self.node_infos[node.name].allocations.values())
            self.nodes.drop(node.name)
            del self.node_infos[node.name]
            self._overrides.forget(node.name)
            self.emit(events.NodeRemoved(node=node.name))

    @handles
    def worker_silent(self, notice: WorkerSilent) -> None:
        if (node := self.nodes.get(notice.node)) and node.state in ("ready", "leaving"):
            self._set_state(notice.node, "unreachable")

    @handles
    def worker_heard(self, notice: WorkerHeard) -> None:
        if (node := self.nodes.get(notice.node)) and node.state == "unreachable":
            self.emit(events.NodeReportRequested(node=node.name, worker=node.worker))

    @handles
    def allocation_requested(self, request: events.AllocationRequested) -> None:
        if early := [allocation for allocation in request.allocations if allocation.is_early]:
            self._grant_early(early)
        if waiting := tuple(allocation for allocation in request.allocations if not allocation.is_early):
            self._grant_all_or_none(waiting)

    def _grant_early(self, allocations: list[Allocation]) -> None:
        """Grants allocations whose jobs have already been sent, unless their worker has been replaced or removed.

        Those jobs may be running, so their resources must count whatever has become of the node meanwhile. A worker
        that is leaving, or that has restarted with other resources, returns the jobs itself.
        """
        granted = []
        for allocation in allocations:
            if not self._has_its_worker(allocation):
                reason = Reason(code="node-not-ready", message=f"{allocation.node} is gone, or has a new worker")
                self.emit(events.AllocationRefused(allocations=(allocation.id,), reason=reason))
            else:
                self._record_in_use(allocation)
                granted.append(allocation)
        if granted:
            self.emit(events.AllocationGranted(allocations=tuple(granted)))

    def _has_its_worker(self, allocation: Allocation) -> bool:
        return allocation.node in self.nodes and self.nodes[allocation.node].worker == allocation.worker

    def _record_in_use(self, allocation: Allocation) -> None:
        if allocation.id in self.allocations:  # A request that was set aside can be both adopted and retried.
            return
        self.node_infos[allocation.node].add(self.allocations.put(allocation.id, allocation))
        if allocation.is_early and self.nodes[allocation.node].state == "stopped":
            self._set_state(allocation.node, "leaving")  # Its worker has yet to return the jobs and close it.

    def _grant_all_or_none(self, allocations: tuple[Allocation, ...]) -> None:
        for position, allocation in enumerate(allocations):
            if obstacle := self._obstacle(allocation):
                for earlier in allocations[:position]:
                    self.node_infos[earlier.node].remove(earlier)
                refused = tuple(allocation.id for allocation in allocations)
                self.emit(events.AllocationRefused(allocations=refused, reason=obstacle))
                return
            self.node_infos[allocation.node].add(allocation)
        for allocation in allocations:
            self.allocations.put(allocation.id, allocation)
        self.emit(events.AllocationGranted(allocations=allocations))

    def _obstacle(self, allocation: Allocation) -> Reason | None:
        """Why the allocation cannot be granted, or None if it can."""
        if (node_info := self.node_infos.get(allocation.node)) is None:
            return Reason(code="node-not-ready", message=f"there is no node {allocation.node}")
        return node_info.obstacle(allocation)

    @handles
    def allocation_closed(self, closed: events.AllocationClosed) -> None:
        if allocation := self.allocations.get(closed.allocation):
            if self.cause.startswith("worker:") and not self.cause.startswith(f"worker:{allocation.node}/"):
                return  # A worker may close only the allocations of its own node.
            self._release(allocation)
            self._finish_draining(self.node_infos[allocation.node])

    def _release(self, *allocations: Allocation) -> None:
        for allocation in allocations:
            self.allocations.drop(allocation.id)
            self.node_infos[allocation.node].remove(allocation)
            self.emit(events.AllocationReleased(allocation=allocation.id))

    @handles
    def region_lock_requested(self, request: events.RegionLockRequested) -> None:
        """Locks an idle region for a load. A busy one drains first: it takes no new jobs, and is locked once idle."""
        where = request.region
        if problem := self._why_not_lock(where):
            reason = Reason(code="cannot-lock", message=f"{where} {problem}")
            self.emit(events.RegionLockRefused(region=where, reason=reason))
        elif self.node_infos[where.node].is_idle((where.device, where.index)):
            self._lock(where)
        else:
            self._change_region(where, state="draining")

    def _why_not_lock(self, where: RegionId) -> str | None:
        node_info = self.node_infos.get(where.node)
        if node_info is None or (where.device, where.index) not in node_info.regions:
            return "does not exist"
        if any(device.fixed for device in node_info.node.devices if device.name == where.device):
            return "is on a fixed device"
        return None if node_info.node.state == "ready" else f"is on a node that is {node_info.node.state}"

    def _lock(self, where: RegionId) -> None:
        self._change_region(where, state="locked")
        node_info = self.node_infos[where.node]
        generation = node_info.regions[where.device, where.index].generation
        self.emit(events.RegionLocked(region=where, worker=node_info.node.worker, generation=generation))

    @handles
    def region_read_back(self, report: events.RegionReadBack) -> None:
        if (node := self.nodes.get(report.region.node)) and node.worker == report.worker:
            self._change_region(report.region, **report.content)

    @handles
    def region_marked(self, mark: events.RegionMarked) -> None:
        self._change_region(mark.region, barred=mark.barred, pinned=mark.pinned)

    @handles
    def region_unlock_requested(self, request: events.RegionUnlockRequested) -> None:
        self._change_region(request.region, state="ready")

    @handles
    def image_source_added(self, event: ImageSourceAdded) -> None:
        self._built_images.source_added(event.image)
        self._mark_outdated_regions()

    @handles
    def image_added(self, event: events.ImageAdded) -> None:
        if self._built_images.image_added(event.image):
            self._mark_outdated_regions()

    def _mark_outdated_regions(self) -> None:
        for node in [node for node in self.nodes.values() if node.devices]:
            self._publish(node)

    @handles
    def node_descriptions_requested(self, request: NodeDescriptionsRequested) -> None:
        for node in self.nodes.values():
            self.emit(events.NodeChanged(node=node))

    def _finish_draining(self, node_info: NodeInfo) -> None:
        """Locks the draining regions that have become idle, and stops a leaving node that has become empty."""
        name = node_info.node.name
        for device, region in regions_of(node_info.node):
            if region.state == "draining" and node_info.is_idle((device.name, region.index)):
                self._lock(RegionId(node=name, device=device.name, index=region.index))
        if node_info.node.state == "leaving" and not node_info.allocations:
            self._set_state(name, "stopped")

    def _set_state(self, name: str, state: NodeState) -> None:
        self._publish(self.nodes[name].model_copy(update={"state": state}))

    def _change_region(self, where: RegionId, **values: object) -> None:
        if node := self.nodes.get(where.node):
            self._publish(with_region(node, where, **values))

    def _publish(self, node: Node) -> None:
        """Stores the node and announces it, if it has changed."""
        before = self.nodes.get(node.name)
        if (node := self._built_images.with_outdated_marks(self._overrides.with_taint_times(node, before))) != before:
            self.node_infos[node.name].describe(self.nodes.put(node.name, node))
            self.emit(events.NodeChanged(node=node))

    def hold_subject_of(self, event: Message, problem: str) -> None:
        """Refuses a request for allocations that was set aside, so that the scheduler does not wait for ever."""
        if isinstance(event, events.AllocationRequested):
            ids = tuple(allocation.id for allocation in event.allocations)
            self.emit(events.AllocationRefused(allocations=ids, reason=Reason(code="set-aside", message=problem)))
