"""Allocations and the jobs on them. Every change goes through here, so that the queues' tallies stay true."""

from collections.abc import Iterable
from itertools import groupby

from refab_common.contracts import events
from refab_common.contracts.jobs import MAX_COMMAND_BYTES, Shape
from refab_common.contracts.resources import Allocation, Node, WholeRegion
from refab_common.core import Core, Records
from refab_common.tree import Ledger, RegionKey
from refab_scheduler.domain.book import Book
from refab_scheduler.domain.catalogue import Catalogue
from refab_scheduler.domain.filters import free_region_costs
from refab_scheduler.domain.nodes import Nodes
from refab_scheduler.domain.queues import Lane, Queue
from refab_scheduler.domain.records import Keep, Slot, Submission, Tried


class Lanes:
    def __init__(self, core: Core, book: Book, catalogue: Catalogue) -> None:
        self._core, self._book, self.catalogue = core, book, catalogue
        self._slots = Records(core, "slots", Slot)
        self._nodes = Records(core, "nodes", Node)
        self.keeps = Records(core, "keeps", Keep)

    def reindex(self) -> None:
        self.nodes = Nodes(self.keeps, self.catalogue.unusable)
        self.nodes.busy = self._busy
        self.by_id: dict[str, Lane] = {}
        self.touched: dict[str, Lane] = {}
        """Lanes that the next pass must look at."""
        self.freed: dict[str, Ledger] = {}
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

    def free(self, node: str) -> None:
        self.freed[node] = self.nodes[node]

    def on(self, node: str) -> list[Lane]:
        return [self.by_id[allocation] for allocation in self.nodes[node].allocations]

    def _busy(self, ledger: Ledger) -> dict[RegionKey, list[float]]:
        busy: dict[RegionKey, list[float]] = {}
        for allocation in ledger.allocations.values():
            lane = self.by_id[allocation.id]
            left = lane.slot.since + (lane.queue.shape.duration or 0) - self._core.now
            for key in allocation.regions if lane.slot.state != "closing" else ():
                busy.setdefault(key, []).append(max(0, left))
        return busy

    def _pick_region(self, queue: Queue, shape: Shape, ledger: Ledger) -> WholeRegion:
        def cost(whole: WholeRegion) -> tuple[bool, bool, bool]:
            region = ledger.regions[whole.device, whole.region]
            return not whole.is_prepared(region), bool(region.offers), region.image is not None

        wanted = {"owner": shape.owner, "image": shape.image, "functions": queue.shape.functions}
        free = ledger.free_regions(shape, self.nodes.barred(ledger.node.name, shape))
        return min((WholeRegion.model_validate(wanted | {"device": d, "region": r}) for d, r in free), key=cost)

    def propose(self, queue: Queue, shape: Shape, ledger: Ledger) -> Allocation:
        node = ledger.node
        costs = free_region_costs(shape, self.nodes, ledger) if shape.functions else {}
        liked = sorted(costs, key=costs.__getitem__)
        self._book.count().allocation += 1
        allocation = Allocation(
            id=f"a{self._book.counters.allocation}",
            shape=queue.id,
            node=node.name,
            worker=node.worker,
            cpus=shape.cpus,
            memory_bytes=shape.memory_bytes,
            gpus=ledger.pick_gpus(shape) if shape.gpus else (),
            instances=ledger.pick_instances(shape, self.nodes.barred(node.name, shape), liked) if costs else (),
            whole=self._pick_region(queue, shape, ledger) if shape.wants_whole_region else None,
        )
        self._enter(self._slots.put(allocation.id, Slot(allocation, since=self._core.now)))
        return allocation

    def _enter(self, slot: Slot) -> None:
        queue = self._book.queues[slot.allocation.shape]
        lane = self.by_id[slot.allocation.id] = queue.lanes[slot.allocation.id] = Lane(slot, queue)
        self.nodes.add(slot.allocation)
        if slot.state != "closing":
            queue.spare[lane.id] = lane
        if slot.state == "open":
            self.touched[lane.id] = lane

    def open(self, lane: Lane) -> None:
        lane.slot.state = "open"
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
        queue, allocation = lane.queue, lane.slot.allocation
        for table in (self.by_id, self.touched, queue.lanes, queue.spare, queue.shallow):
            table.pop(lane.id, None)
        self._slots.drop(lane.id)
        self.nodes.remove(allocation)
        self.free(allocation.node)
        self._book.touch(queue)

    def assign(self, lane: Lane, taken: list[tuple[Submission, list[Tried]]]) -> None:
        counters, allocation = self._book.count(), lane.slot.allocation
        batches: list[events.Batch] = []
        size = 0
        for submission, jobs in taken:
            for job in jobs:
                counters.ticket += 1
                job.slot, job.ticket = lane.id, counters.ticket
                self._book.tried.put(job.id, job)
            self._move(lane, joining=jobs)
            lane.slot.served += len(jobs)
            batches.append(events.Batch(program=submission.program, runs=tuple(job.run for job in jobs)))
            size += sum(map(len, submission.spec.command)) + len(submission.spec.folder)
            if size > MAX_COMMAND_BYTES // 8 or submission is taken[-1][0]:
                self._core.emit(events.JobsAssigned(**_to(allocation), allocation=allocation, batches=tuple(batches)))
                batches, size = [], 0
        self._slots.put(lane.id, lane.slot)

    def recall(self, jobs: Iterable[Tried], stop: bool = False) -> None:
        for slot, group in groupby(sorted(jobs, key=lambda job: job.slot or ""), lambda job: job.slot or ""):
            lane, together = self.by_id[slot], list(group)
            for job in together:
                lane.queue.recalling += not job.recalled
                job.recalled = True
                self._book.tried.put(job.id, job)
            runs = tuple(job.run for job in together)
            self._core.emit(
                events.JobsRecallRequested(**_to(lane.slot.allocation), allocation=slot, runs=runs, stop=stop)
            )

    def current(self, job_id: str, ticket: int) -> Tried | None:
        """The job that a worker's report is about, unless that hand-over has been superseded."""
        job = self._book.tried.get(job_id)
        return job if job and job.slot and job.ticket == ticket else None

    def begin(self, job: Tried) -> None:
        slot = self._slots.put(job.slot or "", self.by_id[job.slot or ""].slot)
        slot.since = self._core.now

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


def _to(allocation: Allocation) -> dict[str, str]:
    return {"node": allocation.node, "worker": allocation.worker}
