"""Sums up the nodes of the cluster, for the overview and for the metrics."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from refab_common.contracts.api.watching import Overview
from refab_common.contracts.pools import PoolView
from refab_common.contracts.requests.inventory import NodePage, NodeView, Use
from refab_common.contracts.watching import Activity

MOST_NODES_SHOWN = 50


def make_overview(activity: Activity, inventory: NodePage, pools: tuple[PoolView, ...] | None) -> Overview:
    shown = sorted(inventory.nodes, key=_most_interesting_first)[:MOST_NODES_SHOWN]
    totals: dict[str, Any] = dict(activity) | sum_resources(inventory)
    return Overview(
        **totals,
        workers=Counter[str](node.state for node in inventory.nodes),
        nodes=tuple(sorted(shown, key=lambda node: node.name)),
        pools=pools,
    )


def sum_resources(inventory: NodePage) -> dict[str, Use]:
    """The total and the used amount of each resource, over the nodes that are ready."""
    ready = {node.name: node for node in inventory.nodes if node.state == "ready"}
    regions = (region for device in inventory.devices if device.node in ready for region in device.regions)
    return {
        "cpus": _sum(node.cpus for node in ready.values()),
        "memory_bytes": _sum(node.memory_bytes for node in ready.values()),
        "gpus": _sum(node.gpus for node in ready.values()),
        "instances": _sum(use for region in regions for use in region.functions.values()),
    }


def _most_interesting_first(node: NodeView) -> tuple[bool, bool, float]:
    """Nodes in trouble come first, then the ready ones from the busiest down, and stopped nodes last."""
    return node.state == "stopped", node.state == "ready", -node.cpus.used


def _sum(uses: Iterable[Use]) -> Use:
    parts = list(uses)
    return Use(total=round(sum(use.total for use in parts), 3), used=round(sum(use.used for use in parts), 3))
