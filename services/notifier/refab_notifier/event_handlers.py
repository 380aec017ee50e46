"""Says what each event means to the notifier. The handlers only write to the store, and never wait for anything."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from refab_common.contracts import events, workflows
from refab_common.contracts.base import Message, Reason
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.jobs.notify import Notify, Occasion
from refab_notifier.channels import NotificationsFile
from refab_notifier.consumer import CloudEvent
from refab_notifier.store import Store, Watch
from refab_notifier.text import one_line, title_of


def watch_of(id: str, owner: str, spec: JobSpec) -> Watch:
    kind = "array" if spec.array else "job"
    return Watch(
        id, owner, title_of(kind, id, spec.name or spec.command[0].rpartition("/")[2]), kind, Notify.union([spec])
    )


def _quarantine(reason: Reason | None) -> str | None:
    return f"Quarantine: {one_line(reason.message)}" if reason else None


class EventHandlers:
    """The notifier's handlers, which turn events into watches, changes of watches, short messages and alerts.

    An event that a job has ended only marks its watch as changed. `summaries.py` then asks what has become of the job.
    """

    def __init__(self, store: Store, file: NotificationsFile) -> None:
        self._store = store
        self._file = file
        self._event_id = ""
        self.by_type: dict[str, Callable[[Any], None]] = {
            events.JobSubmitted.type: self._job_submitted,
            events.JobStarted.type: self._job_started,
            events.JobRequeued.type: self._job_requeued,
            events.JobHeld.type: self._job_stopped,
            events.JobFinished.type: self._job_stopped,
            workflows.WorkflowStarted.type: self._workflow_started,
            workflows.NodeJobRequested.type: self._workflow_job_requested,
            workflows.NodeJobChanged.type: self._workflow_job_changed,
            workflows.WorkflowFinished.type: self._workflow_finished,
            events.NodeChanged.type: self._node_changed,
            events.NodeRemoved.type: self._node_removed,
            events.RegionMarked.type: self._region_marked,
            events.ImageQuarantined.type: self._image_quarantined,
        }

    def handle(self, event: CloudEvent) -> None:
        # A bus that has lost its store gets the last hour's events again, which may be older than this notifier.
        if datetime.fromisoformat(event["time"]).timestamp() < self._store.since:
            return
        if event["type"] == events.JobSubmitted.type and event.get("cause", "").startswith("workflow/"):
            return  # The workflow's summary speaks for its jobs.
        self._event_id = event["id"]
        self.by_type[event["type"]](Message.registry[event["type"]].model_validate(event["data"], extra="ignore"))

    def _job_submitted(self, event: events.JobSubmitted) -> None:
        if event.spec.notify:
            self._store.put_watch(watch_of(event.job, event.owner, event.spec))

    def _job_started(self, event: events.JobStarted) -> None:
        self._announce(event.job.partition(".")[0], "begin", "has started", f"{event.job} started on {event.node}.")

    def _job_requeued(self, event: events.JobRequeued) -> None:
        # The jobs of an array and the members of a gang have a dot in their ids, and so match no watch.
        body = f"Cause: {one_line(event.reason.message)}"
        self._announce(event.job, "requeue", "will run again", body, key=self._event_id)

    def _job_stopped(self, event: events.JobHeld | events.JobFinished) -> None:
        self._store.note_change(event.job.partition(".")[0])

    def _workflow_started(self, event: workflows.WorkflowStarted) -> None:
        if event.notify:
            wanted = Notify(notify=event.notify, notify_via=event.notify_via)
            self._watch_workflow(event.workflow, event.owner, event.name, wanted)

    def _workflow_job_requested(self, event: workflows.NodeJobRequested) -> None:
        if event.spec.notify:
            self._watch_workflow(event.workflow, event.owner, None, event.spec)

    def _watch_workflow(self, id: str, owner: str, name: str | None, wanted: Notify) -> None:
        watch = self._store.watch(id) or Watch(id, owner, title_of("workflow", id, name), "workflow", Notify())
        self._store.put_watch(watch._replace(wanted=Notify.union([watch.wanted, wanted])))

    def _workflow_job_changed(self, event: workflows.NodeJobChanged) -> None:
        if event.job and event.state in ("running", "succeeded", "failed"):
            self._announce(event.workflow, "begin", "has started", f"Its job {event.job} has started.")
        if event.state not in ("pending", "running"):  # What remains of the workflow may now wait for a held job.
            self._store.note_change(event.workflow)

    def _workflow_finished(self, event: workflows.WorkflowFinished) -> None:
        self._store.note_change(event.workflow)

    def _announce(self, id: str, occasion: Occasion, news: str, body: str, key: str = "") -> None:
        if (watch := self._store.watch(id)) and occasion in watch.wanted.notify:
            channels = self._file.chosen(watch.wanted.notify_via)
            self._store.queue(f"{id} {occasion} {key}", channels, watch.owner, f"{watch.title} {news}", one_line(body))

    def _node_changed(self, event: events.NodeChanged) -> None:
        name = event.node.name
        problem = f"The node {name} is unreachable." if event.node.state == "unreachable" else None
        self._store.set_alert(f"node {name}", problem)

    def _node_removed(self, event: events.NodeRemoved) -> None:
        self._store.set_alert(f"node {event.node}", None)

    def _region_marked(self, event: events.RegionMarked) -> None:
        reason = event.barred if event.barred and event.barred.code == "quarantined" else None  # Not a drain.
        self._store.set_alert(f"region {event.region}", _quarantine(reason))

    def _image_quarantined(self, event: events.ImageQuarantined) -> None:
        self._store.set_alert(f"image {event.image}", _quarantine(event.reason))
