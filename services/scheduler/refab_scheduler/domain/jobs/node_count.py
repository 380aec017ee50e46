"""Chooses the number of nodes for a batch script that names its tasks but leaves its nodes open."""

from collections import Counter
from collections.abc import Iterable
from math import ceil

from refab_common.contracts.jobs import JobSpec, Tasks
from refab_common.contracts.resources import Node


def with_enough_nodes(spec: JobSpec, nodes: Iterable[Node]) -> JobSpec:
    """Returns the spec on the fewest nodes that are large enough for their share of its tasks, when they are empty.

    For example, 8 tasks of one CPU stay on one node if any node has 8 CPUs, and get two nodes if the largest have 4.
    If no number of nodes would do, the spec stays as it is, and the job waits for a larger cluster.
    """
    tasks = spec.tasks
    is_plain_gang = spec.gang and not spec.spans_nodes
    if not tasks or tasks.most_nodes <= tasks.nodes or is_plain_gang or spec.why_only_one_node:
        return spec
    sizes = Counter((node.cpus, node.memory_bytes, len(node.gpus)) for node in nodes)
    for count in range(tasks.nodes, min(tasks.most_nodes, sizes.total()) + 1):
        spread = spec if count == tasks.nodes else _on_nodes(spec, tasks, count)
        large_enough = sum(
            alike
            for (cpus, memory_bytes, gpus), alike in sizes.items()
            if cpus >= spread.cpus and memory_bytes >= spread.memory_bytes and gpus >= spread.gpus
        )
        if large_enough >= count:
            return spread
    return spec


def _on_nodes(spec: JobSpec, tasks: Tasks, count: int) -> JobSpec:
    spread = tasks.model_copy(update={"nodes": count})
    cpus = ceil(spec.cpus * spread.largest_share / tasks.largest_share)
    gpus = spec.gpus if tasks.gpus_are_per_node else ceil(spec.gpus * spread.largest_share / tasks.largest_share)
    memory_bytes = spec.memory_bytes
    if tasks.memory_per == "cpu":
        memory_bytes = ceil(memory_bytes * cpus / spec.cpus)
    elif tasks.memory_per == "gpu" and gpus:
        memory_bytes = ceil(memory_bytes * gpus / spec.gpus)
    if tasks.named_gpus == spec.gpus:
        spread = spread.model_copy(update={"named_gpus": gpus})
    changes = {"tasks": spread, "gang": count, "cpus": cpus, "gpus": gpus, "memory_bytes": memory_bytes}
    return spec.model_copy(update=changes)
