"""The namespaces that exist. Plugins enforce what they say."""

from refab_common.contracts import events
from refab_common.contracts.policy import DEFAULT_NAMESPACE, Namespace
from refab_common.contracts.requests.scheduler import NamespaceView
from refab_common.core import Core, Records
from refab_common.errors import NotFound, Refused
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.queues import Queue


class Namespaces:
    def __init__(self, core: Core, store: JobStore) -> None:
        self._core, self._book = core, store
        self.described = Records(core, "namespaces", Namespace)

    def check(self, name: str) -> None:
        if name != DEFAULT_NAMESPACE and name not in self.described:
            raise NotFound(f"there is no namespace {name!r}; `refab namespaces list` shows those that there are")

    def queues(self, name: str) -> list[Queue]:
        return [queue for queue in self._book.queues.values() if queue.shape.namespace == name]

    def set(self, namespace: Namespace) -> None:
        self.described.put(namespace.name, namespace)
        self._core.emit(events.NamespaceChanged(name=namespace.name, namespace=namespace))

    def remove(self, name: str) -> None:
        self.check(name)
        if name != DEFAULT_NAMESPACE and any(queue.unfinished for queue in self.queues(name)):
            raise Refused(f"the namespace {name} has unfinished jobs; wait for them, or cancel them")
        self.described.drop(name)
        self._core.emit(events.NamespaceChanged(name=name, namespace=None))

    def views(self) -> tuple[NamespaceView, ...]:
        described = {DEFAULT_NAMESPACE: Namespace(name=DEFAULT_NAMESPACE)} | self.described
        return tuple(self._view(described[name]) for name in sorted(described))

    def _view(self, namespace: Namespace) -> NamespaceView:
        queues = self.queues(namespace.name)
        busy = [(queue.shape, sum(bool(lane.jobs) for lane in queue.lanes.values())) for queue in queues]
        used = {
            name: round(sum(getattr(shape, name) * count for shape, count in busy), 3)
            for name in ("cpus", "memory_bytes", "gpus")
        }
        counts = {"jobs": sum(count for _, count in busy), "waiting": sum(one.waiting + one.ahead for one in queues)}
        return NamespaceView.model_validate(namespace.model_dump() | used | counts)
