"""Allocations and the jobs on them. Every change goes through here, so that the queues' tallies stay true."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from refab.plugins import Host, Preference
from refab_common.contracts import events
from refab_common.contracts.jobs import MAX_COMMAND_BYTES, Shape
from refab_common.contracts.resources import Allocation, Node
from refab_common.core import Core, Records
from refab_common.tree import NodeInfo
from refab_scheduler.domain.cluster.image_catalogue import Catalogue
from refab_scheduler.domain.cluster.node_cache import Nodes
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Keep, Slot, Submission, Tried
from refab_scheduler.domain.model.queues import Lane, Queue


class Lanes:
    def __init__(self, core: Core, store: JobStore, catalogue: Catalogue, plugins: Plugins) -> None:
        self._core, self._book, self.catalogue, self._plugins = core, store, catalogue, plugins
        self._slots = Records(core, "slots", Slot)
        self._nodes = Records(core, "nodes", Node)
        self.keeps = Records(core, "keeps", Keep)

    def reindex(self, nodes: Nodes) -> None:
        self.nodes = nodes
        self.by_id: dict[str, Lane] = {}
        self.active: dict[str, Queue] = {}
        """Queues that have lanes."""
        self.touched: dict[str, Lane] = {}
        """Lanes that the next pass must look at."""
        self.freed: dict[str, NodeInfo] = {}
        """Nodes that may have gained room since the last pass."""
        for node in self._nodes.values():
            self.nodes.describe(node)
        for slot in self._slots.values():
            self._enter(slot)
        for job in sorted(self._book.tried.values(), key=lambda job: job.ticket):
            if job.slot:
                lane = self.by_id[job.slot]
                lane.queue.recalling += job.recalled
                self._move(lane, joining=[job])

    def describe(self, node: Node) -> None:
        self.nodes.describe(self._nodes.put(node.name, node))
        self.free(node.name)
        self.touched |= {lane.id: lane for lane in self.on(node.name)}

    def forget(self, node: str) -> bool:
        """Its row in the arrays goes at the next snapshot. One that a record still names, which is rare, stays."""
        cleared = any(node in queue.line.clearing for queue in self._book.queues.values())
        if node not in self._nodes or cleared or self.on(node):
            return False
        for key in [key for key, keep in self.keeps.items() if keep.region.node == node]:
            self.keeps.drop(key)
        return bool(self._nodes.drop(node))

    def free(self, node: str) -> None:
        self.freed[node] = self.nodes[node]

    def on(self, node: str) -> list[Lane]:
        return [self.by_id[allocation] for allocation in self.nodes[node].allocations]

    def propose(self, queue: Queue, shape: Shape, host: Host, preference: Preference) -> Lane:
        self._book.count().allocation += 1
        number, now = self._book.counters.allocation, self._core.now
        allocation = self.nodes.node_infos[host.row].carve(f"a{number}", shape, host.kept(shape), *preference)
        if allocation.whole and queue.shape.functions:
            whole = allocation.whole.model_copy(update={"functions": queue.shape.functions})
            allocation = allocation.model_copy(update={"whole": whole})
        self._enter(self._slots.put(allocation.id, Slot(allocation, since=now, proposed_at=now)))
        return self.by_id[allocation.id]

    def adopt(self, allocation: Allocation, jobs: list[Tried]) -> None:
        """A worker has had it all along. It runs these jobs, which have their tickets, and no more."""
        now = self._core.now
        slot = Slot(allocation, "open", served=len(jobs), since=now, proposed_at=now, retired=True)
        self._enter(self._slots.put(allocation.id, slot))
        for job in jobs:
            self._book.tried.put(job.id, job).slot = allocation.id
        self._move(self.by_id[allocation.id], joining=jobs)

    def _enter(self, slot: Slot) -> None:
        queue = self._book.queues[slot.allocation.shape]
        self.nodes.add(slot.allocation)
        lane = Lane(slot.allocation.id, slot, queue)
        self.by_id[lane.id] = queue.lanes[lane.id] = lane
        self.active[queue.id] = queue
        if slot.state != "closing":
            queue.spare[lane.id] = lane
        if slot.state == "open":
            self.touched[lane.id] = lane

    def open(self, lane: Lane) -> None:
        lane.slot.state = "open"
        self.save(lane)

    def retire(self, lane: Lane) -> None:
        if not lane.slot.retired:
            lane.slot.retired = True
            self.save(lane)

    def save(self, lane: Lane) -> None:
        self._slots.put(lane.id, lane.slot)
        self.touched[lane.id] = lane

    def close(self, lane: Lane) -> None:
        if lane.slot.state == "open":
            lane.slot.state = "closing"
            self._slots.put(lane.id, lane.slot)
            self._move(lane)
            allocation = lane.slot.allocation
            self._core.emit(events.AllocationCloseRequested(**_to(allocation), allocation=allocation.id))

    def remove(self, lane: Lane) -> None:
        """The lane has no jobs, and its allocation is released or refused."""
        self.withdraw(lane)
        self.free(lane.slot.allocation.node)
        self._book.touch(lane.queue)
        self.nodes.refresh()
        self._plugins.tell(self._plugins.at["reserve"], "unreserve", lane.placed)

    def withdraw(self, lane: Lane) -> None:
        """Undo a proposal of this pass. Nobody is woken, since no more is free than before."""
        queue = lane.queue
        for table in (self.by_id, self.touched, queue.lanes, queue.spare, queue.shallow):
            table.pop(lane.id, None)
        if not queue.lanes:
            del self.active[queue.id]
        self._slots.drop(lane.id)
        self.nodes.remove(lane.slot.allocation)

    def assign(
        self, lane: Lane, taken: list[tuple[Submission, list[Tried]]], variables: dict[str, str] | None = None
    ) -> None:
        counters, allocation = self._book.count(), lane.slot.allocation
        batches: list[events.Batch] = []
        size = 0
        # A batch has one program, and that of a templated spec differs from job to job.
        taken = [(one, part) for one, jobs in taken for part in ([[j] for j in jobs] if one.spec.templated else [jobs])]
        for submission, jobs in taken:
            for job in jobs:
                counters.ticket += 1
                job.slot, job.ticket = lane.id, counters.ticket
                self._book.tried.put(job.id, job)
            self._move(lane, joining=jobs)
            lane.slot.served += len(jobs)
            lane.submission = submission.id
            program = submission.program(variables or {}, jobs[0], allocation.node)
            batches.append(events.Batch(program=program, runs=tuple(job.run for job in jobs)))
            size += sum(len(name) + len(value) for name, value in submission.spec.variables.items())
            size += sum(map(len, submission.spec.command)) + len(submission.spec.folder)
            if size > MAX_COMMAND_BYTES // 8 or jobs is taken[-1][1]:
                self._core.emit(events.JobsAssigned(**_to(allocation), allocation=allocation, batches=tuple(batches)))
                batches, size = [], 0
        self._slots.put(lane.id, lane.slot)

    def recall(self, jobs: Iterable[Tried], stop: bool = False, grace: float | None = None) -> None:
        for slot, group in groupby(sorted(jobs, key=lambda job: job.slot or ""), lambda job: job.slot or ""):
            lane, together = self.by_id[slot], list(group)
            for job in together:
                lane.queue.recalling += not job.recalled
                job.recalled = True
                self._book.tried.put(job.id, job)
            runs, to = tuple(job.run for job in together), _to(lane.slot.allocation)
            self._core.emit(events.JobsRecallRequested(**to, allocation=slot, runs=runs, stop=stop, grace=grace))

    def current(self, job_id: str, ticket: int, node: str) -> Tried | None:
        """The job that a worker's report is about, unless that hand-over was superseded or to another node."""
        job = self._book.tried.get(job_id)
        if job and job.slot and job.ticket == ticket and self.by_id[job.slot].slot.allocation.node == node:
            return job
        return None

    def begin(self, job: Tried) -> Lane:
        lane = self.by_id[job.slot or ""]
        self._slots.put(lane.id, lane.slot).since = self._core.now
        return lane

    def settle_recall(self, job: Tried) -> None:
        if job.recalled:
            queue = self.by_id[job.slot or ""].queue
            job.recalled = False
            queue.recalling -= 1
            self._book.touch(queue)

    def take_off(self, job: Tried) -> Lane:
        self.settle_recall(job)
        lane = self.by_id[job.slot or ""]
        self._move(lane, leaving=job)
        job.slot, job.ticket, job.started_at = None, 0, None
        self.touched[lane.id] = lane
        if lane.queue.shape.gang:
            self.close(lane)
        return lane

    def _move(self, lane: Lane, joining: Iterable[Tried] = (), leaving: Tried | None = None) -> None:
        queue, before = lane.queue, len(lane.jobs)
        for job in joining:
            lane.jobs[job.ticket] = job
        if leaving:
            del lane.jobs[leaving.ticket]
        after = len(lane.jobs)
        queue.ahead += max(0, after - 1) - max(0, before - 1)
        for table, member in ((queue.spare, not after and lane.slot.state != "closing"), (queue.deep, after > 1)):
            if member:
                table[lane.id] = lane
            else:
                table.pop(lane.id, None)
        self._book.touch(queue)


def _to(allocation: Allocation) -> dict[str, Any]:
    return {"node": allocation.node, "worker": allocation.worker}
