"""A workflow's graph in memory, and the limits that its nodes wait at. All of it is derived from the records."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from refab_common.contracts.workflows import Limit, Link
from refab_workflow.domain.records import Plan, Progress, Workflow

ROOT = -1
ENDED = ("succeeded", "failed", "cancelled")
JOB_STAGES = ("pre", "job", "post")
MOST_QUEUED = 1000
"""Jobs of one workflow that wait in the scheduler. More would only make its steps long."""
MOST_PRIORITY = 10**9

UNSTARTED = Progress()

Entry = tuple[int, int, "Vertex"]


@dataclass(slots=True, eq=False)
class Gate:
    key: str
    limit: Limit
    category: str | None
    """None if it is for all the nodes of a graph."""
    used: int = 0
    parked: list[Entry] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Vertex:
    number: int
    link: Link
    name: str
    group: "Vertex | None" = None
    gates: tuple[Gate, ...] = ()
    progress: Progress = field(default_factory=lambda: UNSTARTED)
    parents: "list[Vertex]" = field(default_factory=list)
    children: "list[Vertex]" = field(default_factory=list)
    members: "list[Vertex]" = field(default_factory=list)
    unmet: int = 0
    is_ready: bool = False
    doomed_by: "Vertex | None" = None
    """The ancestor that did not succeed."""
    busy: int = 0
    """Members that are ready or under way."""
    failures: int = 0
    """Members that have failed."""

    def __lt__(self, other: "Vertex") -> bool:
        return False  # A heap can hold a node beside the one that has replaced it.

    @property
    def has_ended(self) -> bool:
        return self.progress.stage in ENDED

    @property
    def is_under_way(self) -> bool:
        return self.progress.stage != "waiting" and not self.has_ended

    @property
    def has_succeeded(self) -> bool:
        return self.progress.stage == "succeeded" or self.link.done

    @property
    def ticket(self) -> str:
        return f"{self.number}:{self.progress.steps}"

    def job_priority(self, own: int) -> int:
        """The job's own priority, plus those of its node and of the nodes that it is in."""
        priority = own + sum(one.link.priority for one in (self, *self.around()))
        return max(-MOST_PRIORITY, min(priority, MOST_PRIORITY))

    def inside(self) -> "Iterator[Vertex]":
        for member in self.members:
            yield member
            yield from member.inside()

    def around(self) -> "Iterator[Vertex]":
        group = self.group
        while group:
            yield group
            group = group.group


def may_need_fpga(link: Link) -> bool:
    """It looks at the JSON as text, because parsing the work of every node would slow a large workflow down."""
    return link.kind == "job" and ('"functions":{' in link.work or '"image":{' in link.work)


def merged(links: Iterable[Link]) -> list[Link]:
    whole: list[Link] = []
    more: dict[int, list[str]] = {}
    for link in links:
        if link.kind:
            whole.append(link)
        elif whole:
            more.setdefault(len(whole) - 1, []).extend(link.parents)
    for at, parents in more.items():
        whole[at] = replace(whole[at], parents=(*whole[at].parents, *parents))
    return whole


class Run:
    def __init__(self, workflow: Workflow) -> None:
        self.workflow = workflow
        self.root = Vertex(ROOT, Link(workflow.name, kind="group"), workflow.name)
        self.vertices = {ROOT: self.root}
        self.jobs: list[tuple[int, int]] = []
        """Each job and the number of its node, in order."""
        self.moving = self.queued = 0
        """Steps that will end by themselves, and those of them that have yet to start."""
        self.delayed: dict[str, Gate] = {}
        self.has_fpga_nodes = False
        self.changed: dict[Vertex, None] | None = None
        """The nodes whose progress has changed since `NextNodes` last looked. None while there is no such reader."""
        self._ready: list[Entry] = []

    def __del__(self) -> None:
        """Vertices refer to each other, and a service seldom runs the collector on objects as old as these."""
        for vertex in self.vertices.values():
            vertex.parents, vertex.children, vertex.members, vertex.gates, vertex.doomed_by = [], [], [], (), None

    def key(self, vertex: Vertex) -> str:
        return f"{self.workflow.id}.{vertex.number}"

    def attach(self, holder: Vertex, plan: Plan, links: list[Link]) -> list[Vertex]:
        def gates(owner: Vertex, category: str | None, limit: Limit | None) -> tuple[Gate, ...]:
            key = f"{owner.number}:{category or ''}"
            return (Gate(key, limit, category),) if limit and (limit.max_jobs or limit.submit_delay) else ()

        def all_within(group: Vertex, limit: Limit | None) -> tuple[Gate, ...]:
            return (*(gate for gate in group.gates if gate.category is None), *gates(group, None, limit))

        wide = {holder: all_within(holder, plan.rules)}
        by_category = {name: gates(holder, name, limit) for name, limit in plan.rules.categories.items()}
        prefix = "" if holder is self.root else f"{holder.name}+"
        by_name: dict[str | None, Vertex] = {None: holder}
        for number, link in zip(plan.numbers, links, strict=True):
            group = by_name[link.within]
            if group not in wide:
                wide[group] = all_within(group, plan.rules.groups.get(group.link.name))
            vertex = Vertex(
                number, link, prefix + link.name, group, by_category.get(link.category or "", ()) + wide[group]
            )
            group.members.append(vertex)
            by_name[link.name] = self.vertices[number] = vertex
        del by_name[None]
        self.has_fpga_nodes = self.has_fpga_nodes or any(map(may_need_fpga, links))
        for vertex in by_name.values():
            vertex.parents = [by_name[name] for name in dict.fromkeys(vertex.link.parents)]
            for parent in vertex.parents:
                parent.children.append(vertex)
        return list(by_name.values())

    def tally(self, vertex: Vertex, sign: int) -> None:
        """Count what the node takes up, or with -1 stop counting it."""
        if not vertex.is_under_way:
            return
        stage, state = vertex.progress.stage, vertex.progress.job_state
        if stage != "open":
            self.moving += sign * (state != "held")
            self.queued += sign * (state in (None, "pending"))
        for gate in vertex.gates:
            # The nodes inside it need the wide gate's places themselves.
            gate.used += sign * (stage != "open" or gate.category is not None)

    def offer(self, vertex: Vertex) -> None:
        vertex.is_ready = True
        heapq.heappush(self._ready, (-vertex.link.priority, vertex.number, vertex))

    def opens_at(self, gate: Gate) -> float:
        started = self.workflow.starts.get(gate.key)
        return float("-inf") if started is None else started + gate.limit.submit_delay

    def barrier(self, vertex: Vertex, now: float) -> Gate | None:
        if vertex.link.kind == "noop" and vertex.link.work == "{}" and not vertex.link.category:
            return None
        return next((gate for gate in vertex.gates if not self._is_open(gate, now)), None)

    def _is_open(self, gate: Gate, now: float) -> bool:
        return gate.used < (gate.limit.max_jobs or gate.used + 1) and self.opens_at(gate) <= now

    def wake(self, gates: Iterable[Gate], now: float) -> None:
        """One node for each gate, which wakes the next when it has passed or been parked elsewhere."""
        for gate in gates:
            self.delayed.pop(gate.key, None)
            if gate.parked and self._is_open(gate, now):
                heapq.heappush(self._ready, heapq.heappop(gate.parked))
            elif gate.parked and self.opens_at(gate) > now:
                self.delayed[gate.key] = gate

    def passing(self, now: float) -> Iterator[Vertex]:
        """The nodes that may start, best first. The caller starts each before it asks for the next."""
        self.wake(list(self.delayed.values()), now)
        while self._ready and self.queued < MOST_QUEUED and not self.workflow.held_by:
            entry = heapq.heappop(self._ready)
            vertex = entry[2]
            if vertex.is_ready and (gate := self.barrier(vertex, now)):
                heapq.heappush(gate.parked, entry)
            elif vertex.is_ready:
                vertex.is_ready = False
                yield vertex
            self.wake(vertex.gates, now)

    def next_deadline(self) -> float | None:
        return min(map(self.opens_at, self.delayed.values()), default=None)

    @property
    def is_settled(self) -> bool:
        """Whether nothing more happens until a person acts."""
        return self.root.has_ended or not (self.moving or (self.delayed and not self.workflow.held_by))
