"""Adds the client's methods for namespaces and the scheduling policy."""

from refab.connection import Connection, path_segment
from refab_common.contracts.api.slurm_site import SlurmSite
from refab_common.contracts.base import Done
from refab_common.contracts.policy import Namespace
from refab_common.contracts.requests.scheduler import Namespaces, NamespaceView, PolicyView
from refab_common.units import parse_size
from refab_common.validation import checked


class NamespaceCalls(Connection):
    """The part of `Client` that is about namespaces, their quotas, and the scheduler's plugins."""

    def namespaces(self) -> list[NamespaceView]:
        return list(self._call(Namespaces, "/namespaces").namespaces)

    def set_namespace(self, name: str, **limits: object) -> Namespace:
        """Makes the namespace if it is new, and changes only the limits that are given. None lifts one.

        They are `max_cpus`, `max_memory`, `max_gpus`, `max_jobs`, `max_priority`, `require`, `tolerations`,
        `max_reservation_duration` and `max_reservation_ahead`.
        """
        return self._call(Namespace, f"/namespaces/{path_segment(name)}", namespace_changes(name, limits))

    def remove_namespace(self, name: str) -> None:
        self._call(Done, f"/namespaces/{path_segment(checked(Namespace, name=name).name)}/remove", {})

    def slurm_site(self) -> SlurmSite:
        """Returns the partitions, accounts and QOS that the operator has set for batch scripts."""
        return self._call(SlurmSite, "/slurm-site")

    def policy(self) -> PolicyView:
        return self._call(PolicyView, "/policy")


def namespace_changes(name: str, limits: dict[str, object]) -> dict[str, object]:
    """Checks the limits, and returns them as the gateway takes them. None stays, and means that a limit is lifted."""
    fields = {field: value for field, value in limits.items() if field != "max_memory"}
    if "max_memory" in limits:
        fields["max_memory_bytes"] = None if limits["max_memory"] is None else parse_size(str(limits["max_memory"]))
    given = checked(Namespace, name=name, **{field: value for field, value in fields.items() if value is not None})
    return dict.fromkeys(fields) | given.model_dump(mode="json", exclude_unset=True, exclude={"name"})
