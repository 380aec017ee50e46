"""Explains why a job is in its state. The explanation is worked out when asked for, so its numbers are current."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

from refab.plugins import Change, Cycle, Rejection
from refab_common.contracts.base import Reason
from refab_common.contracts.files import SUBMIT_SIDE
from refab_common.contracts.jobs import Job, Shape, parse_job_id
from refab_common.contracts.requests.scheduler import Explanation
from refab_common.indexes import Indexes
from refab_common.units import plural
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.cluster.image_catalogue import ImageCatalogue
from refab_scheduler.domain.framework import FAULTS, Plugins
from refab_scheduler.domain.jobs.dependencies import Dependencies, why_deferred
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import JobRecord, Submission
from refab_scheduler.domain.model.queues import Queue
from refab_scheduler.domain.placement.cycle import CycleRunner, Vetoed
from refab_scheduler.domain.placement.plugin_access import PluginCluster
from refab_scheduler.domain.placement.scheduling_pass import SchedulingPass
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
RELEASE = "check what it has done so far; `refab release {id}` runs it again"
BOOKED = "advance-reservation"
"""The code of the filters for advance reservations. Under this key they note in `cycle.data` what they ruled out."""
MOST_SUGGESTIONS = 4
LATEST_TIME = 2.0**37
"""Later times cannot be written as dates."""


class Verdict(NamedTuple):
    """Why a shape's jobs wait, and how many nodes each filter ruled out. The rejection always has a code."""

    rejection: Rejection
    ruled_out: dict[str, int]
    cycle: Cycle | None = None


ADVICE = {
    "dependency-failed": "once that job has ended as it should, `refab rescue {id}` runs this one",
    "singleton": "it joins the queue when that job has ended or is cancelled; a held job counts as unfinished",
    "start-by-passed": "`refab rescue {id}` queues it again without that time",
    "held-by-user": "`refab release {id}` lets it run",
    "no-unix-user": "after a change on the node, `refab release {id}`; after a new mapping, submit it again",
    "missing-folder": "make the folder on the node, then `refab release {id}`; or submit it with --sandbox",
    "missing-input": "put the file in place, then `refab release {id}`",
    "reading-image-file": "it joins the queue once the file is stored; if that takes long, see the scheduler's log",
    "unusable-image-file": "put that right, and `refab release {id}` reads the file again",
    "missing-output": "mend the job, or its --output, for the file named; `refab logs {id} --stderr` shows its errors",
    "undelivered": "`refab fetch {id}` gets its outputs from the store, and `refab release {id}` runs it again",
    "over-disk": "submit it again with a larger --disk",
    "lost": RELEASE,
    "interrupted": RELEASE,
    "restored": "it carries on if a worker reports it running; otherwise check what it has done, "
    "and `refab release {id}` runs it or `refab cancel {id}` drops it",
    "set-aside": "`refab events set-aside` shows the event; `refab release {id}` runs the job again",
    "exit-code": "`refab logs {id} --stderr` shows its errors",
    "signal": "`refab logs {id} --stderr` shows its errors",
    "time-limit": "submit it again with a longer --time",
    "memory-limit": "`refab usage {id}` suggests a request; if the job is held, `refab release {id}` runs it with more",
    "suspended": "`refab release {id}` lets it go on beyond its request, and `refab cancel {id}` ends it",
    "cannot-start": "check the name of that program or file; programs are looked for in the submitter's PATH",
    "no-image": "`refab images add` one that does, and the job starts",
    "image-building": "it starts once the image is built and loaded; `refab logs` shows the build job's output",
    "image-build-failed": "correct the sources and `refab images add` them again; `refab images build` only retries",
    "no-build-tools": "the image is built as soon as a node reports the tools",
    "no-device": "add a node with such a device, or an image for the devices that there are",
    "image-quarantined": "`refab images list` says why, and `refab images resume` lifts a quarantine",
    "load-failed": "the load is tried again; the worker's log has more",
}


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

    def _run_filters(self, queue: Queue, shape: Shape) -> Verdict | None:
        """Run the filters for one job or gang. Returns None if they let it through."""
        ruled_out: dict[str, int] = {}
        cycle = self._pass.new_cycle(queue, shape, shape.gang or 1)
        cycle.explaining = True
        cycle.due = self._order.is_due(queue)
        try:
            if (blocker := self._cycles.filter(cycle, ruled_out=ruled_out)) is None:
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
            change = Change(f"--gang {fitting}", {"gang": fitting})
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
        where = f" on {job.attempts[-1].node}" if job.attempts else ""
        phrase = "is running" if job.state == "running" else job.state
        reason = job.reason or Reason(code=job.state, message=f"it {phrase}{where}")
        advice = ADVICE.get(reason.code, RELEASE if job.state == "held" else "").format(id=job.id) or None
        advice = START_A_SUBMIT_SIDE if reason == NO_IMAGE_READER else advice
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
        details = {
            "advice": advice or (PREEMPTS if preempts else rejection.advice),
            "nodes": ruled_out,
            "nearest_miss": rejection.nearest_miss,
            "jobs_ahead": before,
            "ahead": (rejection.ahead or self._competitor(queue, cycle)) if is_next else queue.head()[0],
            "expected_start": start,
            "change": self._smallest_change(queue, rejection, cycle.shape) if cycle else None,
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

    def _smallest_change(self, queue: Queue, rejection: Rejection, shape: Shape) -> str | None:
        """Apply each blocking filter's suggestion in turn, and return them all if the job would then fit."""
        words: dict[frozenset[str], str] = {}
        for _ in range(MOST_SUGGESTIONS):
            if not (change := rejection.change):
                break
            words[frozenset(change.values)] = change.text
            shape = shape.model_copy(update={**change.values, "id": shape.id})
            with self._order.as_if_resubmitted(queue):
                verdict = self._run_filters(queue, shape)
            if verdict is None:
                return f"submit it with {' and '.join(words.values())}"
            rejection = verdict.rejection
        return None
