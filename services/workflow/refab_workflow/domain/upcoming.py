"""Finds the nodes that will start next and need FPGAs, so that the accelerator can load their images early.

A *vertex* is a node in memory, and its `link` is its stored description. A *group* is a vertex that contains others,
and is `open` while those may run. A *throttle* is a limit such as `max_jobs`.
"""

from collections import Counter, deque
from itertools import islice

from refab_common.contracts.jobs import Shape
from refab_common.contracts.workflows import UpcomingJobs
from refab_workflow.domain.graph import Throttle, Vertex, WorkflowGraph, may_need_fpga

MOST_NODES = 256
MOST_SHAPES = 16
"""These two bound the work of a step and the size of an event, however wide the workflow is."""


class UpcomingJobFinder:
    """The tracker of one workflow's *next* vertices, which are those whose unfinished parents are all running.

    A node that only joins others counts as running when its own parents do, and the first nodes of an included
    workflow are next when the node that includes it is. Each update looks only at the nodes that have changed and at
    their neighbours, so a step does not take longer in a larger graph.
    """

    def __init__(self, graph: WorkflowGraph) -> None:
        self._graph = graph
        graph.changed = dict.fromkeys(graph.vertices.values())
        self._running: set[Vertex] = set()
        self._running_parents: Counter[Vertex] = Counter()
        self._open_groups: set[Vertex] = set()
        self._next: set[Vertex] = set()
        self._shapes_of_next: dict[Vertex, Shape | None] = {}
        """The shapes of the next vertices that may need an FPGA. Each is worked out when it is first needed."""
        self._jobs: tuple[UpcomingJobs, ...] | None = None

    def jobs(self) -> tuple[UpcomingJobs, ...]:
        pending = deque(self._graph.changed or ())
        self._graph.changed = {}
        pending.extend([vertex.group for vertex in pending if vertex.group])
        while pending:
            self._update(pending.popleft(), pending)
        if self._jobs is None:
            self._jobs = self._by_shape()
        return self._jobs

    def _update(self, vertex: Vertex, pending: deque[Vertex]) -> None:
        """Adds to `pending` the nodes that the change may affect."""
        if _set_member(self._open_groups, vertex, vertex.progress.stage == "open" and not vertex.progress.aborted):
            pending.extend(vertex.members)
        is_next = self._is_next(vertex)
        if _set_member(self._next, vertex, is_next):
            pending.extend(vertex.members)
            if may_need_fpga(vertex.link):
                self._jobs = None
                if is_next:
                    self._shapes_of_next[vertex] = None
                else:
                    del self._shapes_of_next[vertex]
        is_running = self._is_running(vertex)
        has_flipped = _set_member(self._running, vertex, is_running)
        if has_flipped:
            for child in vertex.children:
                self._running_parents[child] += 1 if is_running else -1
        if has_flipped or vertex.progress.stage == "succeeded":
            pending.extend(child for child in vertex.children if not child.has_ended)

    def _is_next(self, vertex: Vertex) -> bool:
        group, progress = vertex.group, vertex.progress
        if not group or vertex.link.done or vertex.link.final:
            return False
        if group not in self._open_groups:
            return group in self._next and group.link.kind != "file" and not (vertex.parents or vertex.has_succeeded)
        if progress.stage == "job":
            # Until the scheduler has answered, the accelerator knows of no job, and would give the region away.
            return progress.job_state is None and vertex in self._next
        if progress.stage not in ("waiting", "pre") or progress.job_state == "held":
            return False
        has_parents = any(one.parents for one in (vertex, *vertex.enclosing_groups()))
        return has_parents and vertex.unmet_parents == self._running_parents[vertex]

    def _is_running(self, vertex: Vertex) -> bool:
        progress = vertex.progress
        if progress.stage == "waiting":
            return vertex in self._next and vertex.link.kind == "noop" and not vertex.members
        if progress.stage == "open":
            return vertex in self._open_groups and not vertex.failed_members
        if progress.stage == "post":
            return progress.job_state != "held"
        return progress.stage == "job" and progress.job_state == "running"

    def _by_shape(self) -> tuple[UpcomingJobs, ...]:
        shapes: dict[str, Shape] = {}
        jobs: Counter[str] = Counter()
        counted_by_throttle: Counter[Throttle] = Counter()
        next_vertices = islice(self._shapes_of_next, MOST_NODES)
        for vertex in sorted(next_vertices, key=lambda one: (-one.link.priority, one.number)):
            needs = self._shapes_of_next[vertex] = self._shapes_of_next[vertex] or self._shape_of(vertex)
            if needs and all(counted_by_throttle[one] < (one.limit.max_jobs or MOST_NODES) for one in vertex.throttles):
                counted_by_throttle.update(vertex.throttles)
                shapes[needs.id] = needs
                jobs[needs.id] += 1
        return tuple(UpcomingJobs(needs=shapes[id], jobs=jobs[id]) for id in islice(shapes, MOST_SHAPES))

    def _shape_of(self, vertex: Vertex) -> Shape | None:
        task = vertex.work().job
        if not task or task.spec.hold or task.spec.begin or task.spec.singleton:  # It may not start for a long time.
            return None
        spec = task.spec.model_copy(update={"priority": vertex.job_priority(task.spec.priority)})
        spec = self._graph.changes_of(vertex).applied_to(spec)
        if not (spec.functions or (spec.image and not spec.image.owner)):
            return None
        return Shape.of(spec, self._graph.workflow.owner, task.namespace or self._graph.workflow.namespace)


def _set_member(members: set[Vertex], vertex: Vertex, is_member: bool) -> bool:
    """Adds the vertex to the set or removes it, and returns whether that changed the set."""
    was_member = vertex in members
    if is_member:
        members.add(vertex)
    else:
        members.discard(vertex)
    return was_member != is_member
