"""Filters that check whether a node has GPUs that suit a job, and whether enough of them are free.

Arrays have one row for each node, and `among` marks the nodes that earlier filters have left. Most jobs are judged on
the table of free GPUs. Those that tell GPUs apart by size or by label are judged node by node.
"""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from refab.plugins import (
    WHOLE,
    Change,
    Column,
    Cycle,
    Gpu,
    Mask,
    Node,
    Plugin,
    Rejection,
    Shape,
    Submission,
    format_size,
    gpu_capacity,
    gpu_demand,
    millis,
    plural,
)
from refab_scheduler.plugins.caching import cached_until_nodes_change
from refab_scheduler.plugins.resources import WAIT_ADVICE, best_row, jobs_on_empty_gpus, round_down, suggest_less

MOST_NAMED = 8
LIST_ADVICE = "`refab nodes` lists the GPUs"


def _tells_gpus_apart(shape: Shape) -> bool:
    return bool(shape.gpu_memory_bytes or shape.gpu_selectors)


def _suitable_gpus(plugin: Plugin, shape: Shape, among: Mask) -> Iterator[tuple[Node, Gpu]]:
    nodes = (host.node for host in compress(plugin.cluster.hosts, among))
    return ((node, gpu) for node in nodes for gpu in node.gpus if gpu_demand(gpu, shape))


def _outside_use(plugin: Plugin, shape: Shape, among: Mask) -> str | None:
    """Says which of the GPUs that would suit the job are used outside Refab, if any are."""
    uses = [
        f"about {format_size(gpu.bytes_of(gpu.outside_share))} ({gpu.outside_share:.0%}) of {node.name}/{gpu.name}"
        for node, gpu in _suitable_gpus(plugin, shape, among)
        if gpu.outside_share
    ]
    return f"processes outside Refab are using {', '.join(uses[:MOST_NAMED])}" if uses else None


def _describe_request(shape: Shape, noun: str = "GPU") -> str:
    wanted = plural(shape.gpus, noun)
    if shape.gpu_memory_bytes:
        size = format_size(shape.gpu_memory_bytes)
        wanted = f"{size} on one {noun}" if shape.gpu_share_is_by_size else f"{wanted} with {size} or more"
    return wanted


class GpuModel(Plugin):
    """The filter that rules out the nodes with too few suitable GPUs, even if Refab ran nothing on them.

    A GPU suits a job if it works, has the right model, size and labels, and is not used too much outside Refab.
    """

    code = "no-gpu-model"
    stage = 18
    lasting = True

    @cached_until_nodes_change
    def _rows_with_outside_use(self) -> list[int]:
        return [host.row for host in self.cluster.hosts if any(gpu.outside_share for gpu in host.node.gpus)]

    def admit(self, submission: Submission) -> str | None:
        shape = submission.shape
        ready = self.cluster.ready > 0
        if not (shape.gpu_memory_bytes and self.cluster.gpus[ready].any()) or any(_suitable_gpus(self, shape, ready)):
            return None
        return f"the job {self.explain(Cycle(shape), ready).message}; it will wait for such a node"

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        shape = cycle.shape
        if not shape.gpus:
            return None
        if _tells_gpus_apart(shape):
            return self.cluster.each(among, lambda host: gpu_capacity(host.node, shape))
        room = jobs_on_empty_gpus((self.cluster.free_gpus(shape.gpu_model) >= 0).sum(axis=1), shape)
        for row in self._rows_with_outside_use():
            room[row] = gpu_capacity(self.cluster.hosts[row].node, shape)
        return room

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        shape = cycle.shape
        room = self.cluster.each(among, lambda host: gpu_capacity(host.node, shape, ignore_outside_use=True))
        if room.any() and (outside := _outside_use(self, shape, room > 0)):
            advice = "it starts when those processes end; `nvidia-smi` on the node lists them"
            return Rejection(f"needs {_describe_request(shape)}, and {outside}", advice, "gpus-used-outside")
        wanted = _describe_request(shape, "working GPU") + (f" of model {shape.gpu_model}" if shape.gpu_model else "")
        if shape.gpu_selectors:
            wanted += f" that meets {' and '.join(map(str, shape.gpu_selectors))}"
        any_size = shape.model_copy(update={"gpu_memory_bytes": None, "gpu_share_is_by_size": False})
        largest = max((gpu.memory_bytes or 0 for _, gpu in _suitable_gpus(self, any_size, among)), default=0)
        if 0 < largest < (shape.gpu_memory_bytes or 0):
            message = f"needs {wanted}, and the largest has {format_size(largest)}"
            less = suggest_less(gpu_memory_bytes=round_down(largest))
            return Rejection(message, LIST_ADVICE, "gpus-too-small", change=less)
        hosts = compress(self.cluster.hosts, among)
        models = sorted({gpu.model for host in hosts for gpu in host.node.gpus if not gpu.fault})
        message = (
            f"needs {wanted}, and no node has that; the models are {', '.join(models[:MOST_NAMED]) or 'all faulty'}"
        )
        change = Change("no --gpu-model", {"gpu_model": None}) if shape.gpu_model else None
        return Rejection(message, LIST_ADVICE, change=change)


class GpusFree(Plugin):
    """Limits each node to the jobs that its free GPUs, or free parts of GPUs, can take."""

    code = "gpus-busy"
    stage = 62
    crowding = True

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        shape = cycle.shape
        if not shape.gpus:
            return None
        if _tells_gpus_apart(shape):
            return self.cluster.each(among, lambda host: host.gpu_room(shape))
        free = np.maximum(self.cluster.free_gpus(shape.gpu_model), 0)
        shares: Column = (free // min(millis(shape.gpus), WHOLE)).sum(axis=1)
        return shares // max(1, int(shape.gpus))

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        shape = cycle.shape
        outside = _outside_use(self, shape, among)
        also = f"; {outside}" if outside else ""
        if _tells_gpus_apart(shape):
            return Rejection(
                f"needs {_describe_request(shape)}, and {self._most_free(shape, among)}{also}", WAIT_ADVICE
            )
        table = self.cluster.free_gpus(shape.gpu_model)
        # Fractions cannot be added up across GPUs.
        free = np.maximum((table == WHOLE).sum(axis=1) * WHOLE, table.max(axis=1))
        row = best_row(free, among)
        most = free[row].item() / WHOLE
        message = f"needs {plural(shape.gpus, 'GPU')}, and the most free on one node is {most:g}{also}"
        miss = f"{self.cluster.hosts[row].node.name} has {plural(most, 'GPU')} free"
        return Rejection(message, WAIT_ADVICE, nearest_miss=miss, change=suggest_less(gpus=most))

    def _most_free(self, shape: Shape, among: Mask) -> str:
        if not shape.gpu_share_is_by_size:
            return "too few of the GPUs that suit it are free"
        free = {host.node.name: host.free_gpus() for host in compress(self.cluster.hosts, among)}
        sizes = (gpu.bytes_of(free[node.name][gpu.name] / WHOLE) for node, gpu in _suitable_gpus(self, shape, among))
        return f"the most free on one that is large enough is {format_size(max(sizes, default=0))}"
