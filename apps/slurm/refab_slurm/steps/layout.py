"""Decides on which of a job's nodes the tasks of a step run, and which CPUs and GPUs the step takes there."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from refab_slurm.steps.nodes import JobNode


class StepRequest(NamedTuple):
    """What a step asks of its job. A node is named by its *position* in the job's list of nodes."""

    tasks: int
    least_nodes: int
    most_nodes: int
    allowed: Sequence[int]
    required: Sequence[int] = ()
    tasks_per_node: int | None = None
    cpus_per_task: int = 1
    gpus_per_node: int | None = None
    """If this and the next two are None, the step takes all of the job's GPUs on its nodes."""
    gpus_per_task: int | None = None
    tasks_per_gpu: int | None = None
    is_exact: bool = False
    """Whether it takes only its tasks' CPUs. Otherwise it takes all of the job's CPUs on its nodes."""
    overlaps: bool = False
    """Whether it shares CPUs and GPUs with other steps, so that it neither waits for them nor makes them wait."""
    overcommits: bool = False
    """Whether a node may run more tasks than it has CPUs for."""


class NodeShare(NamedTuple):
    """What a step has on one node."""

    position: int
    tasks: int
    cpus: int
    gpus: Sequence[int]
    """Indexes into the job's GPUs on that node."""


def lay_out(request: StepRequest, nodes: Sequence[JobNode], in_use: Sequence[NodeShare]) -> list[NodeShare] | None:
    """Returns the step's share of each of its nodes, or None if it does not fit beside the shares in use."""
    free_cpus = [node.cpus for node in nodes]
    free_gpus = [list(range(node.gpus)) for node in nodes]
    for share in () if request.overlaps else in_use:
        free_cpus[share.position] -= share.cpus
        free_gpus[share.position] = [gpu for gpu in free_gpus[share.position] if gpu not in share.gpus]
    room = {at: _room(request, nodes[at], free_cpus[at], len(free_gpus[at])) for at in request.allowed}
    chosen = list(request.required)
    for at in sorted(room, key=lambda at: -room[at]):
        has_enough = len(chosen) >= request.least_nodes and sum(map(room.__getitem__, chosen)) >= request.tasks
        if has_enough or len(chosen) >= request.most_nodes:
            break
        if at not in chosen:
            chosen.append(at)
    rooms = [room[at] for at in chosen]
    if len(chosen) < request.least_nodes or not all(rooms) or sum(rooms) < request.tasks:
        return None
    shares = []
    for at, tasks in _spread(request.tasks, {at: room[at] for at in sorted(chosen)}).items():
        cpus = min(tasks * request.cpus_per_task, free_cpus[at]) if request.is_exact else free_cpus[at]
        shares.append(NodeShare(at, tasks, cpus, free_gpus[at][: _gpus_needed(request, nodes[at], tasks)]))
    return shares


def _gpus_needed(request: StepRequest, node: JobNode, tasks: int) -> int:
    if request.gpus_per_task:
        return max(tasks * request.gpus_per_task, request.gpus_per_node or 0)
    if request.gpus_per_node is not None:
        return request.gpus_per_node
    return ceil(tasks / request.tasks_per_gpu) if request.tasks_per_gpu else node.gpus


def _room(request: StepRequest, node: JobNode, free_cpus: int, free_gpus: int) -> int:
    """How many of the step's tasks the node can take now."""
    is_short_of_cpus = free_cpus < (1 if request.is_exact else node.cpus)
    if is_short_of_cpus or free_gpus < _gpus_needed(request, node, 1):
        return 0
    limits = [request.tasks_per_node or request.tasks]
    if not request.overcommits:
        limits.append(free_cpus // request.cpus_per_task)
    if request.gpus_per_task:
        limits.append(free_gpus // request.gpus_per_task)
    elif request.tasks_per_gpu:
        limits.append(free_gpus * request.tasks_per_gpu)
    return min(limits)


def _spread(tasks: int, room: dict[int, int]) -> dict[int, int]:
    """Shares out the tasks as evenly as the nodes' room allows. The first nodes get what is left over."""
    counts = dict.fromkeys(room, 0)
    while tasks:
        for at in [at for at in room if counts[at] < room[at]][:tasks]:
            counts[at] += 1
            tasks -= 1
    return counts


def number_tasks(shares: Sequence[NodeShare], is_cyclic: bool) -> list[list[int]]:
    """Returns the ranks on each node. Two nodes have 0, 1 and 2, 3, or else 0, 2 and 1, 3 if `is_cyclic`."""
    places = [(node, local) for node, share in enumerate(shares) for local in range(share.tasks)]
    if is_cyclic:
        places.sort(key=lambda place: place[1])
    ranks: list[list[int]] = [[] for _ in shares]
    for rank, (node, _) in enumerate(places):
        ranks[node].append(rank)
    return ranks
