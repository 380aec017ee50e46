"""A workflow's graph in memory, and the limits at which its nodes wait. All of it is derived from the records.

Users know a workflow's parts as *nodes*. In this package the object for one is a `Vertex`, so that it cannot be taken
for a node of the cluster. A vertex that contains others is a *group*, and those are its *members*. The whole workflow
is the root group.

A vertex's *stage* is `waiting`, the step whose job is under way (`pre`, `job` or `post`), `reading` while its file is
read, `open` while its members may run, or one of `ENDED`. A `Link` is a vertex's stored description.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import inf

from refab_common.contracts.jobs.changes import NO_CHANGES, SpecChanges
from refab_common.contracts.workflows import MOST_PRIORITY, Limit, Link, Work
from refab_workflow.domain.records import Plan, Progress, Workflow

ROOT = -1
"""The number of the root group's vertex. Those of nodes count from 0."""
ENDED = ("succeeded", "failed", "cancelled")
JOB_STAGES = ("pre", "job", "post")
MOST_QUEUED = 1000
"""The most jobs of one workflow that wait in the scheduler. More would only make the scheduler's steps long."""

UNSTARTED = Progress()
"""Shared by all the vertices that have never started. It must not be changed."""

Entry = tuple[int, int, "Vertex"]
"""An entry of a heap of ready vertices: the negated priority, the vertex's number, and the vertex."""


@dataclass(slots=True, eq=False)
class Throttle:
    """One `max_jobs` and `submit_delay` limit, with the number of vertices that use it and those that wait for it."""

    key: str
    limit: Limit
    category: str | None
    """None if the limit is for all the vertices of a group."""
    used: int = 0
    waiting: list[Entry] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Vertex:
    """One node of a workflow: its description (`link`), its stored `progress`, and its place in the graph.

    The other fields are derived, and only the workflow's `WorkflowGraph` and `WorkflowRunner` keep them up to date.
    """

    number: int
    link: Link
    name: str
    group: "Vertex | None" = None
    throttles: tuple[Throttle, ...] = ()
    progress: Progress = field(default_factory=lambda: UNSTARTED)
    parents: "list[Vertex]" = field(default_factory=list)
    children: "list[Vertex]" = field(default_factory=list)
    members: "list[Vertex]" = field(default_factory=list)
    unmet_parents: int = 0
    """The number of its parents that have not succeeded."""
    is_ready: bool = False
    """Whether it may start as soon as its throttles let it."""
    failed_ancestor: "Vertex | None" = None
    """The ancestor that failed or was cancelled, so that this vertex can no longer run."""
    busy_members: int = 0
    """The number of its members that are ready or under way."""
    failed_members: int = 0
    """The number of its members that have failed."""

    def __lt__(self, other: "Vertex") -> bool:
        return False  # Heap entries can tie: after a rescue, a heap can hold a vertex and its replacement.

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
    def is_join(self) -> bool:
        """Whether it does nothing but join its parents to its children."""
        return self.link.kind == "noop" and self.link.work == "{}"

    @property
    def waits_for_room(self) -> bool:
        """Whether the scheduler has put off its job, because the namespace has as many queued jobs as it may."""
        return self.progress.reason is not None and self.progress.stage in JOB_STAGES

    @property
    def ticket(self) -> str:
        """Names its current step, so that a late report about an earlier step can be recognised."""
        return f"{self.number}:{self.progress.steps}"

    def work(self) -> Work:
        return Work.model_validate_json(self.link.work or "{}")

    @property
    def added_priority(self) -> int:
        """The sum of the priorities of this vertex and of the groups that it is in."""
        return sum(one.link.priority for one in (self, *self.enclosing_groups()))

    def job_priority(self, own: int) -> int:
        return max(-MOST_PRIORITY, min(own + self.added_priority, MOST_PRIORITY))

    def all_members(self) -> "Iterator[Vertex]":
        """Its members, their members, and so on."""
        for member in self.members:
            yield member
            yield from member.all_members()

    def enclosing_groups(self) -> "Iterator[Vertex]":
        """The groups that it is in, innermost first."""
        group = self.group
        while group:
            yield group
            group = group.group


def may_need_fpga(link: Link) -> bool:
    """It looks at the JSON as text, because parsing the work of every node would slow a large workflow down."""
    return link.kind == "job" and ('"functions":{' in link.work or '"image":{' in link.work)


def merged(links: Iterable[Link]) -> list[Link]:
    """Puts together the links that were split for sending. A link without a kind adds parents to the one before."""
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


class WorkflowGraph:
    """The vertices of one workflow, and the queue of those that are ready to start.

    It knows which ready vertex goes next under the workflow's throttles. `PlanStore` adds and removes vertices, and
    `WorkflowRunner` changes their progress.
    """

    def __init__(self, workflow: Workflow) -> None:
        self.workflow = workflow
        self.root = Vertex(ROOT, Link(workflow.name, kind="group"), workflow.name)
        self.vertices = {ROOT: self.root}
        self.jobs: list[tuple[int, int]] = []
        """The id of each job and the number of its vertex, sorted by id."""
        self.active_steps = 0
        """The number of steps under way that will end without a user's help, which leaves out held jobs."""
        self.queued_steps = 0
        """The number of steps under way that have not started to run."""
        self.steps_without_room = 0
        """The number of steps whose jobs wait for room in their namespace's queue."""
        self.delayed: dict[str, Throttle] = {}
        """The throttles at which a vertex waits for the submit delay, by key."""
        self.has_fpga_nodes = False
        self.changed: dict[Vertex, None] | None = None
        """The vertices whose progress has changed since `UpcomingJobFinder` last looked. None if there is no finder."""
        self._ready: list[Entry] = []

    def __del__(self) -> None:
        """Breaks the cycles between vertices, because the garbage collector seldom looks at objects this old."""
        for vertex in self.vertices.values():
            vertex.parents, vertex.children, vertex.members = [], [], []
            vertex.throttles = ()
            vertex.failed_ancestor = None

    def changes_of(self, vertex: Vertex) -> SpecChanges:
        """What updates have changed in the vertex's job."""
        changes = NO_CHANGES
        for one in (vertex, *vertex.enclosing_groups()) if self.workflow.updates else ():
            if outer := self.workflow.updates.get(one.number):
                changes = outer | changes if changes else outer
        return changes

    def job_batch_keys(self, vertex: Vertex) -> list[str]:
        return [self.job_batch_key(vertex, batch) for batch in range(vertex.progress.job_batches)]

    def job_batch_key(self, vertex: Vertex, batch: int) -> str:
        return f"{self.key(vertex)} {batch}"

    def key(self, vertex: Vertex) -> str:
        return f"{self.workflow.id}.{vertex.number}"

    def attach(self, container: Vertex, plan: Plan, links: list[Link]) -> list[Vertex]:
        """Adds the plan's vertices inside `container`, and returns them."""

        def throttles(owner: Vertex, category: str | None, limit: Limit | None) -> tuple[Throttle, ...]:
            key = f"{owner.number}:{category or ''}"
            return (Throttle(key, limit, category),) if limit and (limit.max_jobs or limit.submit_delay) else ()

        def member_throttles(group: Vertex, limit: Limit | None) -> tuple[Throttle, ...]:
            inherited = tuple(throttle for throttle in group.throttles if throttle.category is None)
            return inherited + throttles(group, None, limit)

        # The throttles that apply to every vertex within a group.
        group_throttles = {container: member_throttles(container, plan.rules)}
        by_category = {name: throttles(container, name, limit) for name, limit in plan.rules.categories.items()}
        prefix = "" if container is self.root else f"{container.name}+"
        by_name: dict[str | None, Vertex] = {None: container}
        for number, link in zip(plan.numbers, links, strict=True):
            group = by_name[link.within]  # `within` names the group that it is in, or is None for the container.
            if group not in group_throttles:
                group_throttles[group] = member_throttles(group, plan.rules.groups.get(group.link.name))
            own_throttles = by_category.get(link.category or "", ()) + group_throttles[group]
            vertex = Vertex(number, link, prefix + link.name, group, own_throttles)
            group.members.append(vertex)
            by_name[link.name] = self.vertices[number] = vertex
        del by_name[None]
        self.has_fpga_nodes = self.has_fpga_nodes or any(map(may_need_fpga, links))
        for vertex in by_name.values():
            vertex.parents = [by_name[name] for name in dict.fromkeys(vertex.link.parents)]
            for parent in vertex.parents:
                parent.children.append(vertex)
        return list(by_name.values())

    def count_usage(self, vertex: Vertex, sign: int) -> None:
        """Adds the vertex to the counts of steps and to its throttles if `sign` is 1, or takes it out if it is -1."""
        if not vertex.is_under_way:
            return
        stage, state = vertex.progress.stage, vertex.progress.job_state
        if stage != "open" and state != "held":
            self.active_steps += sign
        if stage != "open" and state in (None, "pending"):
            self.queued_steps += sign
        if vertex.waits_for_room:
            self.steps_without_room += sign
        for throttle in vertex.throttles:
            # An open group does not count against a limit on all vertices, because its members do.
            if stage != "open" or throttle.category is not None:
                throttle.used += sign

    def mark_ready(self, vertex: Vertex) -> None:
        vertex.is_ready = True
        heapq.heappush(self._ready, (-vertex.link.priority, vertex.number, vertex))

    def opens_at(self, throttle: Throttle) -> float:
        """When the throttle's submit delay next lets a vertex start."""
        started = self.workflow.starts.get(throttle.key)
        return -inf if started is None else started + throttle.limit.submit_delay

    def blocking_throttle(self, vertex: Vertex, now: float) -> Throttle | None:
        if vertex.is_join and not vertex.link.category:
            return None
        return next((throttle for throttle in vertex.throttles if not self._is_open(throttle, now)), None)

    def _is_open(self, throttle: Throttle, now: float) -> bool:
        return throttle.used < (throttle.limit.max_jobs or inf) and self.opens_at(throttle) <= now

    def wake(self, throttles: Iterable[Throttle], now: float) -> None:
        """Moves one waiting vertex of each open throttle back to the ready queue.

        That vertex wakes the next one when it starts, or when it has to wait at another throttle.
        """
        for throttle in throttles:
            self.delayed.pop(throttle.key, None)
            if throttle.waiting and self._is_open(throttle, now):
                heapq.heappush(self._ready, heapq.heappop(throttle.waiting))
            elif throttle.waiting and self.opens_at(throttle) > now:
                self.delayed[throttle.key] = throttle

    def startable(self, now: float) -> Iterator[Vertex]:
        """Yields the vertices that may start, highest priority first. The caller starts each before taking the next."""
        self.wake(list(self.delayed.values()), now)
        while self._ready and self.queued_steps < MOST_QUEUED and not self.workflow.held_by:
            entry = heapq.heappop(self._ready)
            vertex = entry[2]
            if vertex.is_ready and (throttle := self.blocking_throttle(vertex, now)):
                heapq.heappush(throttle.waiting, entry)
            elif vertex.is_ready:
                vertex.is_ready = False
                yield vertex
            self.wake(vertex.throttles, now)

    def next_deadline(self) -> float | None:
        return min(map(self.opens_at, self.delayed.values()), default=None)

    @property
    def is_settled(self) -> bool:
        """Whether nothing more happens until a person acts."""
        if self.workflow.held_by:
            return self.root.has_ended or self.active_steps == self.steps_without_room
        return self.root.has_ended or not (self.active_steps or self.delayed)
