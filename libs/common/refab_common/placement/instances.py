"""Works out how many function instances nodes could hold at best, in order to tell a job that it asks for too many."""

from collections.abc import Collection, Iterable, Mapping

from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image, Node
from refab_common.tree import capacity, regions_of


def describe(functions: Mapping[str, int]) -> str:
    return " and ".join(f"{count} x {name}" for name, count in functions.items())


def _most_instances(node: Node, wanted: Mapping[str, int], images: Collection[Image]) -> int:
    """Counts the wanted instances that the node has if each region gets the image with the most of them.

    For several functions at once, this is only an upper bound.
    """
    total = 0
    for device, region in regions_of(node):
        contents = [region.offers]
        if not (device.fixed or region.pinned):
            contents += [one.functions for one in images if device.accepts(one) and wanted.keys() & one.functions]
        total += max(sum(min(count, has.get(name, 0)) for name, count in wanted.items()) for has in contents)
    return total


def _has_instances_for(node: Node, shape: Shape, jobs: int, images: Collection[Image]) -> bool:
    wanted = {name: jobs * count for name, count in shape.functions.items()}
    parts = [wanted, *({name: count} for name, count in wanted.items() if len(wanted) > 1)]
    return all(_most_instances(node, part, images) >= sum(part.values()) for part in parts)


def jobs_held(node: Node, shape: Shape, at_most: int, images: Collection[Image]) -> int:
    """For how many jobs of the shape the node can be programmed to have instances."""
    return next((jobs for jobs in range(at_most) if not _has_instances_for(node, shape, jobs + 1, images)), at_most)


def shortfall(shape: Shape, nodes: Iterable[Node], images: Collection[Image]) -> str | None:
    """Says in words what the job needs and what the nodes can hold. Returns None if the job, or its gang, may fit."""
    seen = []
    held = 0  # How many of the gang's members the nodes seen so far can hold.
    for node in nodes:
        seen.append(node)
        for jobs in range(1, capacity(node, shape) + 1 if shape.gang else 2):
            if not _has_instances_for(node, shape, jobs, images):
                break
            held += 1
            if held == (shape.gang or 1):
                return None
    if held:
        return f"needs room for {shape.gang} members with {describe(shape.functions)} each, but the nodes hold {held}"
    for part in (*({name: count} for name, count in shape.functions.items()), shape.functions):
        if (most := max((_most_instances(node, part, images) for node in seen), default=0)) < sum(part.values()):
            return f"needs {describe(part)}, but the most that one node can be programmed with is {most}"
    return f"needs {describe(shape.functions)}, but no node that fits it can be programmed with all that"
