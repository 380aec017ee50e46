"""The cluster at a glance, and the search for jobs."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

from refab.connection import Connection, with_query
from refab_common.contracts.base import Model
from refab_common.contracts.health import Health
from refab_common.contracts.pools import PoolView
from refab_common.contracts.requests.inventory import NodePage, NodeView, Use
from refab_common.contracts.requests.scheduler import JobPage
from refab_common.contracts.watching import Activity

BUSIEST_NODES = 50


class EventTypes(Model):
    types: tuple[str, ...]


class Overview(Activity):
    workers: dict[str, int]
    """By state."""
    cpus: Use
    memory_bytes: Use
    gpus: Use
    instances: Use
    """Of functions in FPGA regions. This and the three above are sums over the nodes that are ready."""
    nodes: tuple[NodeView, ...]
    """Those that are not ready and those that are busiest, if there are many."""
    pools: tuple[PoolView, ...] | None = None
    """None while the provisioner does not answer."""

    @classmethod
    def of(cls, activity: Activity, inventory: NodePage, pools: tuple[PoolView, ...] | None = None) -> Self:
        shown = sorted(inventory.nodes, key=_interest)[:BUSIEST_NODES]
        taken_over: dict[str, Any] = dict(activity) | sum_resources(inventory)
        return cls(
            **taken_over,
            workers=Counter[str](node.state for node in inventory.nodes),
            nodes=tuple(sorted(shown, key=lambda node: node.name)),
            pools=pools,
        )


def sum_resources(inventory: NodePage) -> dict[str, Use]:
    ready = {node.name: node for node in inventory.nodes if node.state == "ready"}
    regions = (region for device in inventory.devices if device.node in ready for region in device.regions)
    return {
        "cpus": _sum(node.cpus for node in ready.values()),
        "memory_bytes": _sum(node.memory_bytes for node in ready.values()),
        "gpus": _sum(node.gpus for node in ready.values()),
        "instances": _sum(use for region in regions for use in region.functions.values()),
    }


def _interest(node: NodeView) -> tuple[bool, bool, float]:
    return node.state == "stopped", node.state == "ready", -node.cpus.used


def _sum(uses: Iterable[Use]) -> Use:
    parts = list(uses)
    return Use(total=round(sum(use.total for use in parts), 3), used=round(sum(use.used for use in parts), 3))


class WatchingCalls(Connection):
    def overview(self) -> Overview:
        return self._call(Overview, "/overview")

    def health(self) -> Health:
        """What `refab doctor` judges. For operators."""
        return self._call(Health, "/health", retry_timeout=0)

    def search(
        self,
        text: str = "",
        *,
        state: str | None = None,
        user: str | None = None,
        namespace: str | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> JobPage:
        """Jobs and whole arrays with the text in their name, the newest first. Pass `next` as `before` for more."""
        filters = {"text": text, "state": state, "user": user, "namespace": namespace}
        return self._call(JobPage, with_query("/search", **filters, before=before, limit=limit))
