"""The namespaces that exist, and what each is using. Plugins and `NamespaceLimits` enforce their limits."""

from refab_common.contracts import events
from refab_common.contracts.policy import DEFAULT_NAMESPACE, Namespace
from refab_common.contracts.requests.scheduler import NamespaceView
from refab_common.core import Core, Records
from refab_common.errors import NotFound, Refused
from refab_common.validation import checked
from refab_scheduler.domain.model.queues import Queue
from refab_scheduler.domain.queues.table import QueueTable


class Namespaces:
    """The namespaces that operators have defined. The default namespace exists even without a record."""

    def __init__(self, core: Core, queues: QueueTable) -> None:
        self._core = core
        self._queues = queues
        self.by_name = Records(core, "namespaces", Namespace)

    def check(self, name: str) -> None:
        if name != DEFAULT_NAMESPACE and name not in self.by_name:
            raise NotFound(f"there is no namespace {name!r}; `refab namespaces list` shows those that there are")

    def max_processes(self, name: str) -> int | None:
        return self.by_name[name].max_processes if name in self.by_name else None

    def max_queued_jobs(self, name: str) -> int | None:
        return self.by_name[name].max_queued_jobs if name in self.by_name else None

    def queued_jobs(self, name: str) -> int:
        return self._queues.unfinished_jobs[name]

    def queues(self, name: str) -> list[Queue]:
        return [queue for queue in self._queues.by_id.values() if queue.shape.namespace == name]

    def with_changes(self, wanted: Namespace, fields: tuple[str, ...]) -> Namespace:
        """Returns the present namespace of that name, with the values that `wanted` has for these fields."""
        present = self.by_name.get(wanted.name) or Namespace(name=wanted.name)
        return checked(Namespace, **dict(present) | {field: value for field, value in wanted if field in fields})

    def set(self, namespace: Namespace) -> None:
        self.by_name.put(namespace.name, namespace)
        self._core.emit(events.NamespaceChanged(name=namespace.name, namespace=namespace))

    def remove(self, name: str) -> None:
        self.check(name)
        if name != DEFAULT_NAMESPACE and any(queue.unfinished for queue in self.queues(name)):
            raise Refused(f"the namespace {name} has unfinished jobs; wait for them, or cancel them")
        self.by_name.drop(name)
        self._core.emit(events.NamespaceChanged(name=name, namespace=None))

    def views(self) -> tuple[NamespaceView, ...]:
        defined = {DEFAULT_NAMESPACE: Namespace(name=DEFAULT_NAMESPACE)} | self.by_name
        return tuple(self._view(defined[name]) for name in sorted(defined))

    def _view(self, namespace: Namespace) -> NamespaceView:
        queues = self.queues(namespace.name)
        busy = [one.charged_shape for queue in queues for one in queue.allocations.values() if one.jobs]
        used = {
            name: round(sum(getattr(shape, name) for shape in busy), 3) for name in ("cpus", "memory_bytes", "gpus")
        }
        waiting = sum(queue.waiting + queue.prefetched for queue in queues)
        counts = {"jobs": len(busy), "waiting": waiting, "queued_jobs": self.queued_jobs(namespace.name)}
        return NamespaceView.model_validate(namespace.model_dump() | used | counts)
