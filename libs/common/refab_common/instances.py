"""How many function instances nodes could hold at best, for telling a job that it asks for too many."""

from collections.abc import Collection, Iterable, Mapping

from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image, Node
from refab_common.tree import capacity, regions_of


def describe(functions: Mapping[str, int]) -> str:
    return " and ".join(f"{count} x {name}" for name, count in functions.items())


def _most(node: Node, wanted: Mapping[str, int], images: Collection[Image]) -> int:
    """Of the wanted instances, if each region got the image with most of them. For several functions, a bound."""
    total = 0
    for device, region in regions_of(node):
        contents = [region.offers]
        if not (device.fixed or region.pinned):
            contents += [one.functions for one in images if device.accepts(one) and wanted.keys() & one.functions]
        total += max(sum(min(count, has.get(name, 0)) for name, count in wanted.items()) for has in contents)
    return total


def _holds(node: Node, shape: Shape, jobs: int, images: Collection[Image]) -> bool:
    wanted = {name: jobs * count for name, count in shape.functions.items()}
    parts = [wanted, *({name: count} for name, count in wanted.items() if len(wanted) > 1)]
    return all(_most(node, part, images) >= sum(part.values()) for part in parts)


def shortfall(shape: Shape, nodes: Iterable[Node], images: Collection[Image]) -> str | None:
    """In words, with both numbers. None if the nodes may hold the job, or its whole gang."""
    seen, held = [], 0
    for node in nodes:
        seen.append(node)
        for jobs in range(1, capacity(node, shape) + 1 if shape.gang else 2):
            if not _holds(node, shape, jobs, images):
                break
            if (held := held + 1) == (shape.gang or 1):
                return None
    if held:
        return f"needs room for {shape.gang} members with {describe(shape.functions)} each, but the nodes hold {held}"
    for part in (*({name: count} for name, count in shape.functions.items()), shape.functions):
        if (most := max((_most(node, part, images) for node in seen), default=0)) < sum(part.values()):
            return f"needs {describe(part)}, but the most that one node can be programmed with is {most}"
    return f"needs {describe(shape.functions)}, but no node that fits it can be programmed with all that"
