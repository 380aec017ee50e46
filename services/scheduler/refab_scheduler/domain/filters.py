"""The built-in filters and scorers. Each judges all nodes in one call."""

from math import ceil
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from refab_common.contracts.jobs import Shape
from refab_common.tree import WHOLE, Ledger, RegionKey, millis
from refab_common.units import format_size, plural
from refab_scheduler.domain.nodes import Column, Mask, Nodes
from refab_scheduler.domain.regions import Cost, region_costs

UNLIMITED = 2**31
WAIT = "it starts when running jobs end"


class Rejection(NamedTuple):
    message: str
    advice: str


class Filter(Protocol):
    code: str

    def room(self, shape: Shape, nodes: Nodes, among: Mask) -> Column | None:
        """How many allocations of the shape each node could take, or None if this filter has no say."""

    def explain(self, shape: Shape, nodes: Nodes, among: Mask) -> Rejection:
        """Why it left no room on any of these nodes."""


class Scorer(Protocol):
    def score(self, shape: Shape, nodes: Nodes, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        """From 0 to 1 for each of the rows. Higher is better."""


class NodeReady:
    code = "node-not-ready"

    def room(self, shape: Shape, nodes: Nodes, among: Mask) -> Column:
        return nodes.ready * UNLIMITED

    def explain(self, shape: Shape, nodes: Nodes, among: Mask) -> Rejection:
        message = "no node is ready" if nodes.ledgers else "the cluster has no nodes"
        return Rejection(message, "start a worker; `refab nodes` shows each node's state")


class LargeEnough:
    code = "too-large"

    def room(self, shape: Shape, nodes: Nodes, among: Mask) -> Column:
        fits = (nodes.millicpus >= millis(shape.cpus)) & (nodes.memory >= shape.memory_bytes)
        return (fits & (nodes.gpus >= ceil(shape.gpus))) * UNLIMITED

    def explain(self, shape: Shape, nodes: Nodes, among: Mask) -> Rejection:
        cpus, memory, gpus = (int(column[among].max()) for column in (nodes.millicpus, nodes.memory, nodes.gpus))
        asked = [plural(shape.cpus, "CPU"), f"{format_size(shape.memory_bytes)} of memory", plural(shape.gpus, "GPU")]
        most = [plural(cpus / WHOLE, "CPU"), format_size(memory), plural(gpus, "GPU")]
        over = [millis(shape.cpus) > cpus, shape.memory_bytes > memory, shape.gpus > gpus]
        short = [f"{asked[at]}, but the largest node has {most[at]}" for at in range(3) if over[at]]
        if not short:
            count = 3 if shape.gpus else 2
            short = [f"{' and '.join(asked[:count])}, but no one node has both; the most are {', '.join(most[:count])}"]
        return Rejection("needs " + "; needs ".join(short), "cancel it and ask for less, or add a larger node")


class FunctionLoaded:
    code = "function-not-loaded"

    def room(self, shape: Shape, nodes: Nodes, among: Mask) -> Column | None:
        def loaded(ledger: Ledger) -> bool:
            return all(ledger.offers(name) >= count for name, count in shape.functions.items())

        return nodes.each(among & (nodes.regions > 0), loaded) * UNLIMITED if shape.functions else None

    def explain(self, shape: Shape, nodes: Nodes, among: Mask) -> Rejection:
        return Rejection(f"no device offers {describe_functions(shape)} now", "it starts once an image is loaded")


class FunctionFree:
    code = "function-busy"

    def room(self, shape: Shape, nodes: Nodes, among: Mask) -> Column | None:
        if not shape.functions:
            return None
        return nodes.each(among, lambda ledger: ledger.function_room(shape, nodes.barred(ledger.node.name, shape)))

    def explain(self, shape: Shape, nodes: Nodes, among: Mask) -> Rejection:
        loaded = nodes.each(among, lambda ledger: sum(map(ledger.offers, shape.functions))).sum()
        message = f"needs {describe_functions(shape)}, and too few of {plural(loaded, 'loaded instance')} are free"
        return Rejection(message, WAIT)


class RegionOfType:
    code = "no-device"

    def room(self, shape: Shape, nodes: Nodes, among: Mask) -> Column | None:
        if not shape.wants_whole_region:
            return None
        return nodes.each(among & (nodes.regions > 0), lambda ledger: len(ledger.whole_regions(shape)))

    def explain(self, shape: Shape, nodes: Nodes, among: Mask) -> Rejection:
        wanted = shape.image.type if shape.image else shape.device_type
        return Rejection(f"no ready node has a region of type {wanted} in service", "`refab devices` lists them")


class ImageUsable:
    code = "image-quarantined"

    def room(self, shape: Shape, nodes: Nodes, among: Mask) -> Column | None:
        return nodes.ready * 0 if shape.image and shape.image.key in nodes.unusable_images else None

    def explain(self, shape: Shape, nodes: Nodes, among: Mask) -> Rejection:
        assert shape.image
        return Rejection(nodes.unusable_images[shape.image.key].message, "`refab images resume` lifts a quarantine")


class RegionFree:
    code = "regions-busy"

    def room(self, shape: Shape, nodes: Nodes, among: Mask) -> Column | None:
        if not shape.wants_whole_region:
            return None
        return nodes.each(among, lambda ledger: len(ledger.free_regions(shape, nodes.barred(ledger.node.name, shape))))

    def explain(self, shape: Shape, nodes: Nodes, among: Mask) -> Rejection:
        return Rejection("needs a whole region, and all are in use", WAIT)


class PackRegions:
    def score(self, shape: Shape, nodes: Nodes, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        if not shape.functions:
            return np.zeros(len(rows))
        best = [min(free_region_costs(shape, nodes, nodes.ledgers[row]).values()) for row in rows.tolist()]
        order = sorted(set(best), reverse=True)
        return np.array([float(order.index(cost)) for cost in best])


def free_region_costs(shape: Shape, nodes: Nodes, ledger: Ledger) -> dict[RegionKey, Cost]:
    barred = nodes.barred(ledger.node.name, shape)
    regions = [key for name in shape.functions for key, _ in ledger.free_instances(name, barred)]
    return region_costs(dict.fromkeys(regions), nodes.busy(ledger), shape.duration or 0)


class NotEarmarked:
    code = "higher-priority-waits"

    def room(self, shape: Shape, nodes: Nodes, among: Mask) -> Column | None:
        if not (rows := [nodes.row[node] for priority, node in nodes.earmarks.values() if priority > shape.priority]):
            return None
        room = np.full(len(among), UNLIMITED)
        room[rows] = 0
        return room

    def explain(self, shape: Shape, nodes: Nodes, among: Mask) -> Rejection:
        top = max(priority for priority, _ in nodes.earmarks.values())
        return Rejection(f"a job of priority {top} is next, and this one has {shape.priority}", WAIT)


class GpusFree:
    code = "gpus-busy"

    def room(self, shape: Shape, nodes: Nodes, among: Mask) -> Column | None:
        return nodes.each(among, lambda ledger: ledger.gpu_room(shape)) if shape.gpus else None

    def explain(self, shape: Shape, nodes: Nodes, among: Mask) -> Rejection:
        return Rejection(f"needs {plural(shape.gpus, 'GPU')}, and no node has as much free", WAIT)


class CpusFree:
    code = "cpus-busy"

    def room(self, shape: Shape, nodes: Nodes, among: Mask) -> Column:
        return nodes.free_millicpus // millis(shape.cpus)

    def explain(self, shape: Shape, nodes: Nodes, among: Mask) -> Rejection:
        free = max(0, nodes.free_millicpus[among].max()) / WHOLE
        return Rejection(f"needs {plural(shape.cpus, 'CPU')}, and the most free on one node is {free:g}", WAIT)


class MemoryFree:
    code = "memory-busy"

    def room(self, shape: Shape, nodes: Nodes, among: Mask) -> Column:
        return nodes.free_memory // shape.memory_bytes

    def explain(self, shape: Shape, nodes: Nodes, among: Mask) -> Rejection:
        asked, free = format_size(shape.memory_bytes), format_size(max(0, int(nodes.free_memory[among].max())))
        return Rejection(f"needs {asked} of memory, and the most free on one node is {free}", WAIT)


class Pack:
    """Fill nodes that are in use, so that others stay whole for large jobs."""

    def score(self, shape: Shape, nodes: Nodes, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        return 1 - nodes.free_millicpus[rows] / nodes.millicpus[rows]


class SpareAccelerators:
    """Keep plain jobs off the CPUs that accelerator jobs will need."""

    def score(self, shape: Shape, nodes: Nodes, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        plain = not (shape.gpus or shape.functions or shape.wants_whole_region)
        return np.where(nodes.gpus[rows] + nodes.regions[rows] == 0, float(plain), 0.0)


def describe_functions(shape: Shape) -> str:
    return " and ".join(name if count == 1 else f"{count} x {name}" for name, count in shape.functions.items())


# Lasting obstacles come first, so that the filter which rules out the last node names the nearest miss.
FILTERS: tuple[Filter, ...] = (
    NodeReady(),
    LargeEnough(),
    ImageUsable(),
    RegionOfType(),
    FunctionLoaded(),
    FunctionFree(),
    RegionFree(),
    GpusFree(),
    CpusFree(),
    MemoryFree(),
    NotEarmarked(),
)
SCORERS: tuple[tuple[Scorer, float], ...] = ((PackRegions(), 4.0), (SpareAccelerators(), 2.0), (Pack(), 1.0))
