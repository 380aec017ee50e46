"""Checking a workflow's graph, and cutting it into parts that fit in a message."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from refab_common.contracts.workflows import Kind, Limit, Link, Node, Rules, Work
from refab_common.errors import BadInput

PART_BYTES = 200_000
PARENTS_PER_LINK = 200
DEEPEST = 32

_WORK = set(Work.model_fields)


class Placed(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def parents(self) -> tuple[str, ...]: ...
    @property
    def within(self) -> str | None: ...
    @property
    def final(self) -> bool: ...


class BadGraph(BadInput):
    def __init__(self, message: str, node: str, parent: str | None = None) -> None:
        super().__init__(message)
        self.node, self.parent = node, parent


def check_graph(nodes: Sequence[Placed]) -> None:
    """A group comes before the nodes within it, and an edge stays inside one group."""
    by_name: dict[str, Placed] = {}
    depth: dict[str | None, int] = {None: 0}
    for node in nodes:
        if node.name in by_name:
            raise BadGraph(f"there are two nodes called {node.name}; rename one", node.name)
        if depth.get(node.within, DEEPEST) >= DEEPEST:
            problem = f"is within {node.within}, which must come first"
            problem = f"nests too deeply, past the limit of {DEEPEST} levels" if node.within in depth else problem
            raise BadGraph(f"the node {node.name} {problem}", node.name)
        by_name[node.name], depth[node.name] = node, depth[node.within] + 1
    children: dict[str, list[str]] = {}
    for node in nodes:
        for name in node.parents:
            if (parent := by_name.get(name)) is None or parent.within != node.within:
                raise BadGraph(f"the node {node.name} has the unknown parent {name}; add it", node.name, name)
            if parent.final or node.final:
                final = name if parent.final else node.name
                raise BadGraph(f"{final} is a final node, so it can have no parent or child", node.name, name)
            children.setdefault(name, []).append(node.name)
    unmet = {node.name: len(node.parents) for node in nodes}
    free = [name for name, count in unmet.items() if not count]
    for name in free:
        for child in children.get(name, ()):
            unmet[child] -= 1
            if not unmet[child]:
                free.append(child)
    if len(free) < len(nodes):
        raise _cycle(by_name, unmet)


def _cycle(by_name: dict[str, Placed], unmet: dict[str, int]) -> BadGraph:
    walk: dict[str, int] = {}
    name = next(name for name, count in unmet.items() if count)
    while name not in walk:
        walk[name] = len(walk)
        name = next(parent for parent in by_name[name].parents if unmet[parent])
    ring = [name, *reversed(list(walk)[walk[name] :])]
    shown = ring if len(ring) <= 9 else [*ring[:4], "...", *ring[-4:]]
    return BadGraph(f"these nodes form a cycle: {' -> '.join(shown)}; remove one of its edges", name, ring[-2])


def as_group(group: str, nodes: Iterable[Node], rules: Rules) -> tuple[list[Node], Rules]:
    """A workflow's nodes and rules as they are called within `group`.

    A category is the inner workflow's own unless its name starts with `+`.
    """

    def inner(name: str) -> str:
        return f"{group}+{name}"

    def category(name: str) -> str:
        return name if name.startswith("+") else inner(name)

    renamed = [
        node.model_copy(
            update={
                "name": inner(node.name),
                "parents": tuple(map(inner, node.parents)),
                "within": inner(node.within) if node.within else group,
                "category": node.category and category(node.category),
            }
        )
        for node in nodes
    ]
    groups = {inner(name): limit for name, limit in rules.groups.items()}
    if rules.max_jobs or rules.submit_delay:
        groups[group] = Limit(max_jobs=rules.max_jobs, submit_delay=rules.submit_delay)
    categories = {category(name): limit for name, limit in rules.categories.items()}
    return renamed, Rules(categories=categories, groups=groups)


def in_parts(nodes: Iterable[Node]) -> Iterator[tuple[Link, ...]]:
    part: list[Link] = []
    size = 0
    for node in nodes:
        for link in _links(node):
            # Quotes are escaped once more in a message, and text may not be ASCII.
            weight = 170 + 2 * len("".join((link.name, link.work, link.within or "", *link.parents)).encode())
            weight += 3 * len(link.parents) + len(link.category or "")
            if part and size + weight > PART_BYTES:
                yield tuple(part)
                part, size = [], 0
            part.append(link)
            size += weight
    if part:
        yield tuple(part)


def _links(node: Node) -> Iterator[Link]:
    kind: Kind = "job" if node.job else "file" if node.file else "noop"
    work = node.model_dump_json(include=_WORK, exclude_defaults=True)
    place = (node.within, node.category, node.priority, node.final, node.done, node.item, node.known_by)
    yield Link(node.name, node.parents[:PARENTS_PER_LINK], kind, work, *place)
    for start in range(PARENTS_PER_LINK, len(node.parents), PARENTS_PER_LINK):
        yield Link(node.name, node.parents[start : start + PARENTS_PER_LINK])
