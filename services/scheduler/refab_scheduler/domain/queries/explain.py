"""Explains why a job is in its state. The explanation is worked out when asked for, so its numbers are current."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

from refab.plugins import Change, Cycle, Rejection
from refab_common.contracts.base import Reason
from refab_common.contracts.files import SUBMIT_SIDE
from refab_common.contracts.jobs import Attempt, Job, Shape, parse_job_id
from refab_common.contracts.requests.scheduler import Explanation
from refab_common.indexes import Indexes
from refab_common.units import plural
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.cluster.image_catalogue import ImageCatalogue
from refab_scheduler.domain.conditions.dependencies import Dependencies, why_deferred
from refab_scheduler.domain.framework import FAULTS, PluginEntry, Plugins
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import JobRecord, Submission
from refab_scheduler.domain.model.queues import Queue
from refab_scheduler.domain.placement.cycle import CycleRunner, Vetoed
from refab_scheduler.domain.placement.plugin_access import PluginCluster
from refab_scheduler.domain.placement.scheduling_pass import SchedulingPass
from refab_scheduler.domain.queries.advice import advice_for, after_commands, change_in_words
from refab_scheduler.domain.queries.out_of_service import commands_to_restore
from refab_scheduler.domain.queues.order import QueueOrder
from refab_scheduler.domain.queues.table import QueueTable

AWAITING_GANG = Reason(code="gang-ending", message="its attempt has ended, and it waits for the rest of its gang")
NO_IMAGE_READER = Reason(
    code="no-submit-side", message="its image file is to be read on the submit side, and no ready node is that"
)
START_A_SUBMIT_SIDE = "start a worker that sees your folder with REFAB_SUBMIT_SIDE=true"
STARTING = Rejection("its resources are being allocated", "it starts in a moment", "starting")
NOT_DUE = "it has not waited long enough for a reservation, so others may go first; a short --time brings that forward"
PREEMPTS = "jobs of a lower priority will be ended for it, unless room comes free first"
BOOKED = "advance-reservation"
"""The code of the filters for advance reservations. Under this key they note in `cycle.data` what they ruled out."""
MOST_SUGGESTIONS = 6
LAST_STAGE_FOR_KINDS_OF_NODE = 50
"""The filters up to this stage judge what a node is. Later ones judge what is loaded, booked or running on it."""
LATEST_TIME = 2.0**37
"""Later times cannot be written as dates."""


class Verdict(NamedTuple):
    """Why a shape's jobs wait, and how many nodes each filter ruled out. The rejection always has a code."""

    rejection: Rejection
    ruled_out: dict[str, int]
    cycle: Cycle | None = None


class Changes(NamedTuple):
    """The smallest changes to a job after which it would start now, and after which it would fit on an empty node."""

    to_start: str | None = None
    to_fit: str | None = None


@dataclass(eq=False, repr=False)
class Explainer:
    """The part that says why jobs wait, by running the filters again without proposing anything.

    It caches its verdict on each queue, so a new one is made for each query.

    A *cycle* is one run of the plugins for one shape. A job is *due* once it has waited long enough to have nodes
    reserved for it. A `Change` is a suggestion of other options with which the job could start.
    """

    _store: JobStore
    _queues: QueueTable
    _allocations: AllocationTable
    _order: QueueOrder
    _pass: SchedulingPass
    _cycles: CycleRunner
    _catalogue: ImageCatalogue
    _dependencies: Dependencies
    _cluster: PluginCluster
    _plugins: Plugins
    _verdicts: dict[str, Verdict] = field(default_factory=dict)

    def in_queue(self, submission: Submission, index: int) -> Reason:
        rejection = self._verdict(self._queues.by_id[submission.shape_of(index)]).rejection
        return Reason(code=rejection.code or "waiting", message=rejection.message)

    def outside_queue(self, submission: Submission, index: int | None = None) -> Reason:
        if unmet := self._dependencies.unmet_condition(submission, index):
            return unmet
        if submission.spec.awaits_image and not (self._cluster.matching(SUBMIT_SIDE) & (self._cluster.ready > 0)).any():
            return NO_IMAGE_READER
        return why_deferred(submission)

    def _verdict(self, queue: Queue) -> Verdict:
        if queue.id not in self._verdicts:
            self._verdicts[queue.id] = (queue.unplaced and self._blocked(queue)) or Verdict(self._placed(queue), {})
        return self._verdicts[queue.id]

    def _blocked(self, queue: Queue) -> Verdict | None:
        """Why the queue's jobs get no allocation, or None if they would get one now."""
        verdict = self._run_filters(queue, self._catalogue.alternatives(queue.shape)[-1])
        if verdict is None:
            veto = queue.obstacle.veto
            return Verdict(replace(veto, code=queue.obstacle.code), {}) if veto else None
        rejection, deferred = verdict.rejection, queue.record.deferred
        if deferred and (rejection.code or "").startswith(("function-", "regions-", "image-not-built")):
            rejection = replace(rejection, code=deferred.code, message=deferred.message)
        if verdict.cycle and rejection.code != BOOKED and (booked := verdict.cycle.data.get(BOOKED)):
            rejection = replace(rejection, message=f"{rejection.message}; {booked}")
        if verdict.cycle and verdict.cycle.suitable is not None and not verdict.cycle.due:
            rejection = replace(rejection, advice=NOT_DUE)
        if nodes := queue.record.clearing:
            message = f"other jobs are being ended on {', '.join(nodes[:8])} to make room for it"
            rejection = Rejection(message, "it starts once they have, at the latest after their grace", "evicting")
        return verdict._replace(rejection=rejection)

    def _new_cycle(self, queue: Queue, shape: Shape) -> Cycle:
        cycle = self._pass.new_cycle(queue, shape, shape.gang or 1)
        cycle.explaining = True
        cycle.due = self._order.is_due(queue)
        return cycle

    def _run_filters(self, queue: Queue, shape: Shape, filters: Sequence[PluginEntry] | None = None) -> Verdict | None:
        """Run the filters for one job or gang. Returns None if they let it through."""
        ruled_out: dict[str, int] = {}
        cycle = self._new_cycle(queue, shape)
        try:
            if (blocker := self._cycles.filter(cycle, self._cluster.removed_rows(), ruled_out, filters)) is None:
                return None
        except Vetoed as veto:
            return Verdict(replace(veto.rejection, code=veto.code), ruled_out)
        rejection = self._cycles.explain(cycle, blocker)
        if rejection.code == "image-not-built" and blocker.entry.code in ruled_out:
            # One filter stops all unusable images, and its own code speaks of a quarantine.
            ruled_out[rejection.code] = ruled_out.pop(blocker.entry.code)
        if fitting := cycle.fitting:
            message = f"there is room for {fitting} of its {shape.gang} members ({blocker.entry.code})"
            said = None if blocker.entry.code.endswith("-busy") else rejection.message
            change: Change | None = Change(f"--gang {fitting}", {"gang": fitting})
            if shape.one_per_node:
                message = f"there is room on {fitting} of the {shape.gang} nodes that it needs ({blocker.entry.code})"
                change = None
                if blocker.entry.code == "too-large":
                    message, said = rejection.message, None
            elif shape.exclusive and blocker.entry.code == "too-large":
                message, said, change = rejection.message, None, rejection.change
            rejection = replace(rejection, message=f"{message}: {said}" if said else message, change=change)
        return Verdict(replace(rejection, code=rejection.code or blocker.entry.code), ruled_out, cycle)

    def _placed(self, queue: Queue) -> Rejection:
        """Why jobs that have their allocations have not started yet."""
        for allocation in queue.idle.values():
            if message := allocation.record.permit_message:
                return Rejection(f"it has its place, and waits for the plugin {message}", code="permit")
            if (whole := allocation.resources.whole) and allocation.record.state == "open":
                where = f"{allocation.resources.node}/{whole.device}/{whole.region}"
                work = f"{whole.image.name} is being loaded on {where}" if whole.image else f"{where} is being reset"
                return Rejection(work, "it starts when that is done", "reprogramming")
        return STARTING

    def on_worker(self, job: JobRecord) -> Reason | None:
        allocation = self._allocations.of(job)
        node = self._cluster[allocation.resources.node].node
        if node.state == "unreachable":
            return Reason(code="node-unreachable", message=f"its node {node.name} does not answer")
        if job.requested_action == "cancel":
            return Reason(code="cancelling", message=f"it is being ended on {node.name}")
        if job.eviction:
            return Reason(code=job.eviction.code, message=f"it is being ended on {node.name}: {job.eviction.message}")
        if job.state == "running":
            return job.suspension
        if ahead := list(allocation.jobs).index(job.ticket):
            return Reason(code="queued", message=f"queued on {node.name} behind {plural(ahead, 'short job')}")
        return Reason(code="starting", message=f"starting on {node.name}")

    def explain(self, job: Job) -> Explanation:
        """The job's reason with advice. For a job in a queue, it adds what is ahead and what would help."""
        where = f" on {_name_nodes(job.attempts[-1])}" if job.attempts else ""
        phrase = "is running" if job.state == "running" else job.state
        reason = job.reason or Reason(code=job.state, message=f"it {phrase}{where}")
        advice = START_A_SUBMIT_SIDE if reason == NO_IMAGE_READER else advice_for(job, reason.code)
        explanation = Explanation(id=job.id, state=job.state, **reason.model_dump(), advice=advice)
        number, index = parse_job_id(job.id)
        submission = self._store.submissions.get(str(number))
        if submission and job.counts and job.state == "running" and (submission.waiting or submission.deferred):
            waiting = submission.waiting
            cause = self.in_queue(submission, next(iter(waiting))) if waiting else self.outside_queue(submission)
            message = f"{job.counts['running']} running and {job.counts['pending']} pending; the next: {cause.message}"
            explanation = explanation.model_copy(update={"message": message})
        elif job.state != "pending":
            return explanation
        if not submission or not submission.waiting or (index is not None and index not in submission.waiting):
            return explanation
        queue = self._queues.by_id[submission.shape_of(next(iter(submission.waiting)) if index is None else index)]
        rejection, ruled_out, cycle = self._verdict(queue)
        before = self._jobs_before(queue, submission, index)
        is_next = before <= len(queue.idle)
        start, plugin = self._expected_start(cycle) if cycle and is_next else (None, None)
        preempts = plugin == "preemption" and not queue.record.clearing
        advice = advice or (PREEMPTS if preempts else rejection.advice)
        changes = self._smallest_changes(job, queue, rejection, cycle) if cycle else Changes()
        if cycle and cycle.suitable is None:
            advice = self._advice_to_operator(queue, cycle.shape, rejection) or advice
            if changes.to_fit and not changes.to_start:
                fitting = f"it would only have to wait for its turn if you {_as_action(changes.to_fit)}"
                advice = f"{advice}; {fitting}" if advice else fitting
        details = {
            "advice": advice,
            "nodes": ruled_out,
            "nearest_miss": rejection.nearest_miss,
            "jobs_ahead": before,
            "ahead": (rejection.ahead or self._competitor(queue, cycle)) if is_next else queue.head()[0],
            "expected_start": start,
            "change": changes.to_start,
        }
        return explanation.model_copy(update=details)

    def _jobs_before(self, queue: Queue, submission: Submission, index: int | None) -> int:
        earlier = takewhile(lambda other: other is not submission, queue.submissions)
        count = sum(len(other.waiting_in(queue.id)) for other in earlier)
        waiting = submission.waiting_in(queue.id)
        own = waiting & Indexes(((0, index - 1),)) if index and not submission.spec.gang else ()
        return count + len(own)

    def _competitor(self, queue: Queue, cycle: Cycle | None) -> str | None:
        """The first job of a better rank that waits for the same nodes."""
        if cycle and (ours := cycle.suitable) is not None:
            for rival in self._cluster.crowded_ahead_of(queue.shape):
                if rival.suitable is not None and (rival.suitable & ours).any():
                    return rival.job
        return None

    def _expected_start(self, cycle: Cycle) -> tuple[float | None, str | None]:
        """The earliest start that any plugin expects, and that plugin's name."""
        starts = []
        for entry in (*self._plugins.at["filter"], *self._plugins.at["after-failure"]):
            with suppress(*FAULTS):  # The rest of the explanation is worth having without it.
                if start := entry.plugin.expected_start(cycle):
                    starts.append((min(max(0.0, float(start)), LATEST_TIME), entry.name))
        return min(starts, default=(None, None))

    def _smallest_changes(self, job: Job, queue: Queue, rejection: Rejection, cycle: Cycle) -> Changes:
        """Applies each blocking filter's suggestion in turn, until the job would start or none is left."""
        shape = cycle.shape
        values: dict[str, object] = {}
        texts: dict[frozenset[str], str] = {}
        to_fit = None
        changed_jobs = job.counts["pending"] if job.counts else shape.gang or 1
        for _ in range(MOST_SUGGESTIONS):
            if not (change := rejection.change):
                break
            values |= change.values
            texts[frozenset(change.values)] = change.text
            words = change_in_words(job, values, list(texts.values()))
            shape = shape.model_copy(update={**change.values, "id": shape.id})
            with self._order.as_if_resubmitted(queue, others_stay=queue.waiting > changed_jobs):
                verdict = self._run_filters(queue, shape)
            if verdict is None:
                return Changes(words, to_fit or words)
            if verdict.cycle and verdict.cycle.suitable is not None:
                to_fit = to_fit or words
            rejection = verdict.rejection
        return Changes(None, to_fit)

    def _advice_to_operator(self, queue: Queue, shape: Shape, rejection: Rejection) -> str | None:
        """Says which nodes and regions must be put back in service for a shape that fits nowhere, if any would help."""
        if rejection.code in ("quota", "reprogramming", "draining", "load-failed"):
            return None
        filters = self._plugins.at["filter"]
        lasting = [
            entry
            for entry in filters
            if entry.plugin.stage <= LAST_STAGE_FOR_KINDS_OF_NODE
            if not entry.plugin.crowding and entry.name not in ("taints", "region-of-type", "quota")
        ]
        cycle = self._new_cycle(queue, shape)
        with suppress(Vetoed):
            is_blocked = self._cycles.filter(cycle, self._cluster.removed_rows(), filters=lasting)
            hosts = () if is_blocked else self._cluster.hosts
            nodes = ((host.node, int(cycle.room[host.row])) for host in hosts)
            rooms = [(node, room) for node, room in nodes if room > 0 and node.disk_bytes >= (shape.disk_bytes or 0)]
            namespace = self._cluster.namespace(shape.namespace)
            if commands := commands_to_restore(shape, rooms, list(self._cluster.images()), namespace):
                return after_commands(commands)
        if rejection.code == "tainted":
            verdict = self._run_filters(queue, shape, [entry for entry in filters if entry.name != "taints"])
            return verdict and f"removing the taints would not be enough: {verdict.rejection.message}"
        return None


def _as_action(change: str) -> str:
    return f"run `{change}`" if change.startswith("refab ") else f"cancel it and {change}"


def _name_nodes(attempt: Attempt) -> str:
    more = f" and {len(attempt.nodes) - 8} more" if attempt.nodes[8:] else ""
    return (", ".join(attempt.nodes[:8]) or attempt.node) + more
