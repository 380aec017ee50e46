"""Completes the spec of a batch script with what only the cluster knows."""

from collections.abc import Iterable
from math import ceil

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.resources import Node
from refab_common.units import parse_size, plural, size_argument


def with_default_memory(spec: JobSpec, memory_per_cpu: str | None) -> tuple[JobSpec, list[str]]:
    """Gives the operator's default to a script that names no memory. Returns the spec, and any warning."""
    if not spec.tasks or spec.tasks.memory_per != "default":
        return spec, []
    is_named_since = spec.exclusive or spec.memory_bytes != JobSpec.model_fields["memory_bytes"].default
    if memory_per_cpu and not is_named_since:
        tasks = spec.tasks.model_copy(update={"memory_per": "cpu"})
        return spec.model_copy(
            update={"tasks": tasks, "memory_bytes": ceil(spec.cpus * parse_size(memory_per_cpu))}
        ), []
    warning = (
        f"the script names no memory, so its job gets {size_argument(spec.memory_bytes)}; add --mem, "
        "or have the operator set REFAB_DEFAULT_MEMORY_PER_CPU"
    )
    tasks = spec.tasks.model_copy(update={"memory_per": "node"})
    return spec.model_copy(update={"tasks": tasks}), [] if is_named_since else [warning]


def warn_of_other_gpus(spec: JobSpec, nodes: Iterable[Node]) -> list[str]:
    """Slurm gives an exclusive job all the GPUs of its node, so a script may rely on some that it does not name."""
    if spec.tasks and spec.exclusive and any(len(node.gpus) > spec.gpus for node in nodes):
        return [f"the job takes a whole node, but gets only the {plural(spec.gpus, 'GPU')} that it asks for"]
    return []
