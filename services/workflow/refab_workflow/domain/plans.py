"""Graphs: arriving in parts, checked, joined to a workflow, and replaced by a corrected one."""

from collections.abc import Iterator

from refab_common.contracts.workflows import AddNodes, Link, Rules
from refab_common.core import Core, Records
from refab_common.errors import BadInput
from refab_common.graphs import DEEPEST, check_graph
from refab_common.limits import MOST_EDGES, MOST_NODES, check_count
from refab_workflow.domain.graph import UNSTARTED, Run, Vertex, merged
from refab_workflow.domain.matching import kept_numbers
from refab_workflow.domain.records import Part, Plan, Progress

DRAFT_SECONDS = 3600
MOST_PARTS = 10_000
"""Of one draft. A graph that is within the other limits has fewer."""


class Plans:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._parts = Records(core, "parts", Part)
        self._plans = Records(core, "plans", Plan)
        self.progress = Records(core, "progress", Progress)

    def reindex(self) -> None:
        self._keys: dict[str, set[str]] = {}
        for key in self._parts:
            self._keys.setdefault(key.rpartition(" ")[0], set()).add(key)
        used = {plan.draft for plan in self._plans.values()}
        self.unused = {
            draft: max(self._parts[key].at for key in keys) + DRAFT_SECONDS
            for draft, keys in self._keys.items()
            if draft not in used
        }
        """Drafts, each with the time at which it counts as abandoned."""

    def add(self, part: AddNodes) -> None:
        if part.draft in self.unused or part.draft not in self._keys:
            self._parts.put(key := f"{part.draft} {part.part}", Part(part.links, self._core.now))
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

    def checked(self, draft: str, count: int, holder: Vertex | None = None, beside: int = 0) -> list[Link]:
        """`beside` is how many other nodes the workflow has."""
        check_count("nodes in the workflow", count + beside, MOST_NODES, "split it into several")
        links = self._links(draft) if draft in self.unused else []
        if len(links) != count:
            raise BadInput(f"{len(links)} of the workflow's {count} nodes have arrived; submit it again")
        if holder and len(list(holder.around())) >= DEEPEST:
            raise BadInput(f"workflows nest too deeply here, past the limit of {DEEPEST}; does one of them run itself?")
        check_count("edges", sum(len(link.parents) for link in links), MOST_EDGES, "split the workflow")
        check_graph(links)
        return links

    def load(self, run: Run, holder: Vertex, links: list[Link] | None = None) -> None:
        if plan := self._plans.get(run.key(holder)):
            for vertex in run.attach(holder, plan, self._links(plan.draft) if links is None else links):
                vertex.progress = self.progress.get(run.key(vertex), UNSTARTED)
                if vertex.link.kind == "file" and vertex.progress is not UNSTARTED:
                    self.load(run, vertex)

    def replace(self, run: Run, holder: Vertex, draft: str, links: list[Link], rules: Rules) -> None:
        """What is known of a node stays with it. Nothing inside the holder is under way. A refusal changes nothing."""
        old, before = self._plans.get(run.key(holder)), list(holder.inside())
        known = kept_numbers([run.vertices[number] for number in (old.numbers if old else ())], links)
        numbers = []
        for link in links:
            numbers.append(known.get(link.name, run.workflow.numbers))
            run.workflow.numbers += link.name not in known
        if old:
            self.discard(old.draft)
        self.unused.pop(draft, None)
        self._plans.put(run.key(holder), Plan(draft, numbers, rules))
        self._detach(run, holder, before)
        self.load(run, holder, links)
        for vertex in before:
            now = run.vertices.get(vertex.number)
            if now is None or now.link.kind != "file":
                self._drop_plan(run, vertex)
            if now is None:
                self.progress.drop(run.key(vertex))

    def empty(self, run: Run, holder: Vertex) -> None:
        before = list(holder.inside())
        self._detach(run, holder, before)
        self._drop_plan(run, holder)
        for vertex in before:
            self._drop_plan(run, vertex)
            self.progress.drop(run.key(vertex))

    def give_up(self, run: Run) -> Iterator[tuple[str, str]]:
        """The kind and key of each record that it may have, for the caller to drop."""
        for key in map(run.key, run.vertices.values()):
            yield "progress", key
            if plan := self._plans.get(key):
                yield "plans", key
                yield from (("parts", part) for part in sorted(self._keys.pop(plan.draft, ())))

    def _detach(self, run: Run, holder: Vertex, inside: list[Vertex]) -> None:
        holder.members = []
        for vertex in inside:
            del run.vertices[vertex.number]

    def _drop_plan(self, run: Run, holder: Vertex) -> None:
        if plan := self._plans.drop(run.key(holder)):
            self.discard(plan.draft)
