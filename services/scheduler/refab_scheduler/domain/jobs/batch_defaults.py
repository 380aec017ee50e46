"""Completes the spec of a batch script with what only the cluster knows."""

from collections.abc import Container, Iterable
from math import ceil

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.matching import Selector
from refab_common.contracts.resources import Node
from refab_common.units import parse_size, plural, size_argument


def with_default_memory(spec: JobSpec, memory_per_cpu: str | None) -> tuple[JobSpec, list[str]]:
    """Gives the operator's default to a script that names no memory. Returns the spec, and any warning."""
    if not spec.tasks or spec.tasks.memory_per != "default":
        return spec, []
    # An option on the command line, such as `--memory`, may have given the job what its script lacks.
    is_overridden = spec.exclusive or spec.memory_bytes != JobSpec.model_fields["memory_bytes"].default
    if memory_per_cpu and not is_overridden:
        tasks = spec.tasks.model_copy(update={"memory_per": "cpu"})
        memory_bytes = ceil(spec.cpus * parse_size(memory_per_cpu))
        return spec.model_copy(update={"tasks": tasks, "memory_bytes": memory_bytes}), []
    warning = (
        f"the script names no memory, so its job gets {size_argument(spec.memory_bytes)}; add --mem, "
        "or have the operator set REFAB_DEFAULT_MEMORY_PER_CPU"
    )
    tasks = spec.tasks.model_copy(update={"memory_per": "node"})
    return spec.model_copy(update={"tasks": tasks}), [] if is_overridden else [warning]


def with_all_gpus(spec: JobSpec, nodes: Iterable[Node]) -> tuple[JobSpec, list[str]]:
    """Gives a script with `--exclusive` the GPUs of its nodes, as Slurm does. Returns the spec, and any warning.

    The node is not chosen yet, so the job gets as many GPUs as every node has that it could run on.
    """
    tasks = spec.tasks
    if not tasks or tasks.named_gpus is None:
        return spec, []
    if not spec.exclusive or spec.gpus != tasks.named_gpus:  # An override such as `--gpus 1` wins.
        return spec.model_copy(update={"tasks": tasks.model_copy(update={"named_gpus": None})}), []
    selectors = [Selector.parse(text) for text in spec.require]
    allowed = (node for node in nodes if all(selector.selects(node.name, node.labels) for selector in selectors))
    counts = [len(node.gpus) for node in allowed if len(node.gpus) >= tasks.named_gpus] or [tasks.named_gpus]
    # Not all of a node's GPUs need be of the model that the job asks for.
    gpus = tasks.named_gpus if spec.gpu_model else min(counts)
    warning = f"the job takes a whole node, but gets only {plural(gpus, 'GPU')}; ask for more with --gpus-per-node"
    return spec.model_copy(update={"gpus": gpus}), [warning] if max(counts) > gpus else []


def without_unknown_reservation(spec: JobSpec, known: Container[str]) -> tuple[JobSpec, list[str]]:
    """A script from another site may name one of that site's reservations, which only says where and when it runs."""
    if not spec.reservation or spec.reservation in known:
        return spec, []
    warning = f"there is no reservation {spec.reservation!r}, so the job runs outside of any"
    return spec.model_copy(update={"reservation": None}), [warning]
