"""Handles the accelerator's events about loaded regions, images and image builds."""

from dataclasses import dataclass

from refab_common.contracts import events, image_builds
from refab_common.contracts.base import Reason
from refab_common.contracts.requests import scheduler as requests
from refab_common.core import Core, handles
from refab_common.errors import RefabError
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.cluster.advance_reservations import AdvanceReservations
from refab_scheduler.domain.cluster.image_catalogue import ImageCatalogue
from refab_scheduler.domain.cluster.region_reservations import RegionReservations
from refab_scheduler.domain.job_commands import JobCommands
from refab_scheduler.domain.jobs.image_builds import ImageBuildJobs
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.pending import PendingWork
from refab_scheduler.domain.queues.table import QueueTable
from refab_scheduler.domain.settings import SchedulerSettings


@dataclass(eq=False, repr=False)
class AcceleratorEvents:
    """The part that passes each of the accelerator's events to the parts that own the state which it concerns."""

    _core: Core
    _settings: SchedulerSettings
    _store: JobStore
    _queues: QueueTable
    _allocations: AllocationTable
    _pending: PendingWork
    _job_commands: JobCommands
    _catalogue: ImageCatalogue
    _image_builds: ImageBuildJobs
    _region_reservations: RegionReservations
    _advance_reservations: AdvanceReservations

    @handles
    def build_requested(self, event: events.BuildRequested) -> None:
        """If the accelerator has loaded a region for a waiting shape, the region is reserved for that shape."""
        queue = self._queues.by_id.get(event.shape)
        if event.region and queue and queue.unplaced:
            self._region_reservations.reserve(event.region, queue.id)
            self._queues.note_cause(queue)

    @handles
    def build_deferred(self, event: events.BuildDeferred) -> None:
        """The accelerator has put off loading an image for the shape. Its reason is kept to show to users."""
        if (queue := self._queues.by_id.get(event.shape)) and queue.unplaced:
            queue.record.deferred = event.reason
            self._queues.save(queue)

    @handles
    def allocation_abandoned(self, event: events.AllocationAbandoned) -> None:
        """The accelerator could not prepare the allocation's whole region, so its job must look for another."""
        allocation = self._allocations.by_id.get(event.allocation)
        if allocation and allocation.resources.whole:
            self._region_reservations.avoid(allocation.resources, self._settings.region_keep)
            self._allocations.close(allocation)

    @handles
    def image_added(self, event: events.ImageAdded) -> None:
        if not event.image.owner:
            self._catalogue.images.put(event.image.key, event.image)
        self._set_image_fault(event.image.key, None)

    @handles
    def image_source_added(self, event: image_builds.ImageSourceAdded) -> None:
        name = event.image.name
        self._catalogue.images.put(name, event.image)
        self._set_image_fault(name, Reason(code=image_builds.NOT_BUILT, message=f"the image {name} is not built yet"))
        # An open allocation would go on giving new jobs the image that was built from the earlier sources.
        for allocation in self._allocations.by_id.values():
            resources = allocation.resources
            regions = self._allocations.nodes[resources.node].regions
            loaded = [regions[key].image for key in resources.regions if key in regions]
            if any(image and image.key == name for image in (*loaded, resources.whole and resources.whole.image)):
                self._allocations.retire(allocation)

    @handles
    def image_build_requested(self, event: image_builds.ImageBuildRequested) -> None:
        same = {name: getattr(event, name) for name in ("spec", "owner", "unix_user", "namespace")}
        if self._advance_reservations.index.by_name and event.spec.rerun:
            # A reservation may wait for this very image, and a build without a time limit could not use its nodes.
            same["spec"] = event.spec.model_copy(update={"evictable": True})
        try:
            submitted = self._job_commands.submit(requests.SubmitJob(**same, key=f"image build {self._core.cause}"))
        except RefabError as refusal:
            self._image_builds.refuse(event.build, Reason(code="refused", message=str(refusal)))
        else:
            self._image_builds.add(event.build, submitted.id)

    @handles
    def image_build_cancel_requested(self, event: image_builds.ImageBuildCancelRequested) -> None:
        job = self._image_builds.job_of(event.build)
        if job and job in self._store.submissions:
            cancel = requests.ChangeJob(job=job, action="cancel", user="the accelerator, as not needed")
            self._job_commands.change_job(cancel)

    @handles
    def image_removed(self, event: events.ImageRemoved) -> None:
        self._catalogue.images.drop(event.image)
        shapes = (queue.shape for queue in self._queues.by_id.values())
        is_wanted = any(shape.image and shape.image.key == event.image for shape in shapes)
        removed = Reason(code="no-image", message="its image has been removed")
        self._set_image_fault(event.image, removed if is_wanted else None)

    @handles
    def image_quarantined(self, event: events.ImageQuarantined) -> None:
        self._set_image_fault(event.image, event.reason)

    def _set_image_fault(self, key: str, reason: Reason | None) -> None:
        if reason:
            self._catalogue.unusable.put(key, reason)
        else:
            self._catalogue.unusable.drop(key)
        for queue in self._queues.by_id.values():
            if queue.shape.functions or queue.shape.image:
                self._pending.retry(queue)
