"""Stores workflows' graphs, from the arrival of their parts until they are replaced or archived.

A *link* is the stored description of one node, and a *vertex* is that node in memory.
"""

from collections.abc import Iterator

from refab_common.contracts.workflows import AddNodes, Link, Rules
from refab_common.core import Core, Records
from refab_common.errors import BadInput
from refab_common.limits import MOST_EDGES, MOST_NODES, check_count
from refab_common.submission.graphs import DEEPEST, check_graph
from refab_workflow.domain.graph import UNSTARTED, Vertex, WorkflowGraph, merged
from refab_workflow.domain.records import Part, Plan, Progress
from refab_workflow.domain.rescue_matching import kept_numbers

DRAFT_SECONDS = 3600
"""A draft that no workflow has used within this time is deleted."""
MOST_PARTS = 10_000
"""The most parts in one draft. A graph that is within the other limits has fewer."""


class PlanStore:
    """The owner of the stored parts, plans and progress records, from which it builds vertices.

    A graph is too large for one message, so it arrives in *parts*, which together form a *draft*. Once a draft has been
    checked, a `Plan` ties it to its *container*: a workflow's root, or a vertex that has read a file. Only
    `WorkflowCore` calls this class.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self._parts = Records(core, "parts", Part)
        self._plans = Records(core, "plans", Plan)
        self.progress = Records(core, "progress", Progress)
        self.earlier_jobs = Records(core, "earlier-jobs", list[int])
        """The ids of the jobs of a node's earlier tries in batches, so that its `Progress` stays small."""

    def reindex(self) -> None:
        self._keys: dict[str, set[str]] = {}
        """The keys of each draft's parts."""
        for key in self._parts:
            self._keys.setdefault(key.rpartition(" ")[0], set()).add(key)
        used = {plan.draft for plan in self._plans.values()}
        self.unused = {
            draft: max(self._parts[key].at for key in keys) + DRAFT_SECONDS
            for draft, keys in self._keys.items()
            if draft not in used
        }
        """The drafts that no plan uses, each with the time at which it is deleted."""

    def add(self, part: AddNodes) -> None:
        if part.draft in self.unused or part.draft not in self._keys:
            key = f"{part.draft} {part.part}"
            self._parts.put(key, Part(part.links, self._core.now))
            self._keys.setdefault(part.draft, set()).add(key)
            self.unused[part.draft] = self._core.now + DRAFT_SECONDS

    def check_room(self, draft: str) -> None:
        check_count("parts in this draft", len(self._keys.get(draft, ())) + 1, MOST_PARTS, "split the workflow")

    def discard(self, draft: str) -> None:
        self.unused.pop(draft, None)
        for key in sorted(self._keys.pop(draft, ())):
            self._parts.drop(key)

    def _links(self, draft: str) -> list[Link]:
        return merged(link for key in sorted(self._keys.get(draft, ())) for link in self._parts[key].links)

    def checked(self, draft: str, count: int, container: Vertex | None = None, other_nodes: int = 0) -> list[Link]:
        """The draft's links, if it is complete and valid. `other_nodes` is how many more nodes the workflow has."""
        check_count("nodes in the workflow", count + other_nodes, MOST_NODES, "split it into several")
        links = self._links(draft) if draft in self.unused else []
        if len(links) != count:
            raise BadInput(f"{len(links)} of the workflow's {count} nodes have arrived; submit it again")
        if container and len(list(container.enclosing_groups())) >= DEEPEST:
            raise BadInput(f"workflows nest too deeply here, past the limit of {DEEPEST}; does one of them run itself?")
        check_count("edges", sum(len(link.parents) for link in links), MOST_EDGES, "split the workflow")
        check_graph(links)
        _check_groups(links)
        return links

    def load(self, graph: WorkflowGraph, container: Vertex, links: list[Link] | None = None) -> None:
        """Builds the vertices inside the container from its stored plan, and those of the files that they have read."""
        if plan := self._plans.get(graph.key(container)):
            for vertex in graph.attach(container, plan, self._links(plan.draft) if links is None else links):
                vertex.progress = self.progress.get(graph.key(vertex), UNSTARTED)
                if vertex.link.kind == "file" and vertex.progress is not UNSTARTED:
                    self.load(graph, vertex)

    def replace(self, graph: WorkflowGraph, container: Vertex, draft: str, links: list[Link], rules: Rules) -> None:
        """Gives the container a new graph. A node that was in the old one keeps its number and its progress.

        No step inside the container may be under way. If the new graph is refused, nothing has changed.
        """
        old = self._plans.get(graph.key(container))
        numbers = kept_numbers([graph.vertices[number] for number in (old.numbers if old else ())], links)
        for link in links:
            if link.name not in numbers:
                numbers[link.name] = graph.workflow.numbers
                graph.workflow.numbers += 1
        if old:
            self.discard(old.draft)
        self.unused.pop(draft, None)
        self._plans.put(graph.key(container), Plan(draft, [numbers[link.name] for link in links], rules))
        self._reload(graph, container, links)

    def empty(self, graph: WorkflowGraph, container: Vertex) -> None:
        """Removes all that is inside the container, whose file now holds a single job."""
        self._drop_plan(graph, container)
        self._reload(graph, container, [])

    def _reload(self, graph: WorkflowGraph, container: Vertex, links: list[Link]) -> None:
        """Builds the container's members again after its plan has changed, and drops the records of those that went."""
        before = list(container.all_members())
        container.members = []
        for vertex in before:
            del graph.vertices[vertex.number]
        self.load(graph, container, links)
        for vertex in before:
            successor = graph.vertices.get(vertex.number)
            if successor is None or successor.link.kind != "file":
                self._drop_plan(graph, vertex)
            if successor is None:
                self.progress.drop(graph.key(vertex))
                for key in graph.job_batch_keys(vertex):
                    self.earlier_jobs.drop(key)

    def release_records(self, graph: WorkflowGraph) -> Iterator[tuple[str, str]]:
        """Forgets a workflow's drafts, and yields the kind and key of each record that the caller should drop."""
        for vertex in graph.vertices.values():
            key = graph.key(vertex)
            yield "progress", key
            yield from (("earlier-jobs", batch) for batch in graph.job_batch_keys(vertex))
            if plan := self._plans.get(key):
                yield "plans", key
                yield from (("parts", part) for part in sorted(self._keys.pop(plan.draft, ())))

    def _drop_plan(self, graph: WorkflowGraph, container: Vertex) -> None:
        if plan := self._plans.drop(graph.key(container)):
            self.discard(plan.draft)


def _check_groups(links: list[Link]) -> None:
    """A node with a job or a file does not start other nodes, so the workflow would succeed without those within it."""
    kinds = {link.name: link.kind for link in links}
    for link in links:
        if link.within and (kind := kinds[link.within]) != "noop":
            raise BadInput(
                f"the node {link.name} is within {link.within}, which has a {kind} and so cannot be a group; "
                f"give the {kind} a node of its own"
            )
