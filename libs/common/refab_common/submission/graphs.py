"""Checks a workflow's graph, nests one workflow in another, and splits a graph into parts that fit in a message.

A *node* here is a step of a workflow. A *group* is a node that contains others, each of which names it in `within`. A
`final` node runs after all others. A `Link` is a node in the form in which it is sent and stored.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from refab_common.contracts.workflows import Kind, Limit, Link, Node, Rules, Work
from refab_common.errors import BadInput

PART_BYTES = 200_000
PARENTS_PER_LINK = 200
DEEPEST = 32
"""How deeply groups may be nested."""

_WORK_FIELDS = set(Work.model_fields)


class GraphPosition(Protocol):
    """A node's place in a graph. Both `Node` and `Link` have these fields."""

    @property
    def name(self) -> str: ...
    @property
    def parents(self) -> tuple[str, ...]: ...
    @property
    def within(self) -> str | None: ...
    @property
    def final(self) -> bool: ...


class BadGraph(BadInput):
    """A fault in a graph. It names the node, and the parent if an edge is wrong, so that a reader can find the line."""

    def __init__(self, message: str, node: str, parent: str | None = None) -> None:
        super().__init__(message)
        self.node = node
        self.parent = parent


def check_graph(nodes: Sequence[GraphPosition]) -> None:
    """Raises BadGraph for a duplicate name, an unknown parent or a cycle.

    A group must come before the nodes within it, and both ends of an edge must be in the same group.
    """
    by_name: dict[str, GraphPosition] = {}
    depth: dict[str | None, int] = {None: 0}
    for node in nodes:
        if node.name in by_name:
            raise BadGraph(f"there are two nodes called {node.name}; rename one", node.name)
        if depth.get(node.within, DEEPEST) >= DEEPEST:
            problem = f"is within {node.within}, which must come first"
            if node.within in depth:
                problem = f"nests too deeply, past the limit of {DEEPEST} levels"
            raise BadGraph(f"the node {node.name} {problem}", node.name)
        by_name[node.name] = node
        depth[node.name] = depth[node.within] + 1
    children: dict[str, list[str]] = {}
    for node in nodes:
        for name in node.parents:
            if (parent := by_name.get(name)) is None or parent.within != node.within:
                raise BadGraph(f"the node {node.name} has the unknown parent {name}; add it", node.name, name)
            if parent.final or node.final:
                final = name if parent.final else node.name
                raise BadGraph(f"{final} is a final node, so it can have no parent or child", node.name, name)
            children.setdefault(name, []).append(node.name)
    # Sort the nodes topologically. Those that are never reached lie on a cycle, or behind one.
    parents_left = {node.name: len(node.parents) for node in nodes}
    reached = [name for name, count in parents_left.items() if not count]
    for name in reached:
        for child in children.get(name, ()):
            parents_left[child] -= 1
            if not parents_left[child]:
                reached.append(child)
    if len(reached) < len(nodes):
        raise _cycle(by_name, parents_left)


def _cycle(by_name: dict[str, GraphPosition], parents_left: dict[str, int]) -> BadGraph:
    """Follows unreached parents until a node comes again, and describes that cycle."""
    visited: dict[str, int] = {}
    name = next(name for name, count in parents_left.items() if count)
    while name not in visited:
        visited[name] = len(visited)
        name = next(parent for parent in by_name[name].parents if parents_left[parent])
    cycle = [name, *reversed(list(visited)[visited[name] :])]
    shown = cycle if len(cycle) <= 9 else [*cycle[:4], "...", *cycle[-4:]]
    return BadGraph(f"these nodes form a cycle: {' -> '.join(shown)}; remove one of its edges", name, cycle[-2])


def as_group(group: str, nodes: Iterable[Node], rules: Rules) -> tuple[list[Node], Rules]:
    """Renames a workflow's nodes and rules for use inside another workflow, where `a` becomes `GROUP+a`.

    Categories are renamed too, unless their name starts with `+`. Such a category is shared with the outer workflow.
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
    """Converts the nodes to links, and groups those into parts that each fit in one `AddNodes`."""
    part: list[Link] = []
    size = 0
    for node in nodes:
        for link in _links(node):
            # An estimate of the link's JSON. Its text counts twice, because quotes are escaped again in a message.
            link_bytes = 170 + 2 * len("".join((link.name, link.work, link.within or "", *link.parents)).encode())
            link_bytes += 3 * len(link.parents) + len(link.category or "")
            if part and size + link_bytes > PART_BYTES:
                yield tuple(part)
                part = []
                size = 0
            part.append(link)
            size += link_bytes
    if part:
        yield tuple(part)


def _links(node: Node) -> Iterator[Link]:
    kind: Kind = "job" if node.job else "file" if node.file else "noop"
    work = node.model_dump_json(include=_WORK_FIELDS, exclude_defaults=True)
    place = (node.within, node.category, node.priority, node.final, node.done, node.item, node.known_by)
    yield Link(node.name, node.parents[:PARENTS_PER_LINK], kind, work, *place)
    for start in range(PARENTS_PER_LINK, len(node.parents), PARENTS_PER_LINK):
        yield Link(node.name, node.parents[start : start + PARENTS_PER_LINK])
