"""What an attempt's end means for its job, and for the job's gang."""

import signal
from collections.abc import Iterable

from refab.plugins import Ended
from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.files import Results
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.usage import Resource, round_up
from refab_common.core import Core
from refab_common.units import format_duration, format_size, plural
from refab_scheduler.domain.allocations.table import Lanes
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Tried, Try

MAX_LOSSES = 5
"""A job that takes its launcher or node down each time must not do so for ever."""

NOT_ITS_FAULT = ("lost", "interrupted", "evicted")
NEEDS_A_PERSON = ("no-unix-user", "missing-folder", "missing-input", "undelivered")
GANG_BROKEN = "gang-broken"


class Endings:
    def __init__(self, core: Core, store: JobStore, lanes: Lanes) -> None:
        self._core, self._book, self._lanes = core, store, lanes
        self.ended: list[Ended] = []
        """In this step."""

    def evict(self, jobs: Iterable[Tried], reason: Reason, grace: float | None = None) -> None:
        """A gang's member takes the others with it."""
        chosen = {job.id: job for job in jobs}
        for number in sorted({job.submission for job in chosen.values() if self._book.submission_of(job).spec.gang}):
            chosen |= {member.id: member for member in self._book.tried_of[number].values()}
        leaving = [job for job in chosen.values() if job.slot and not job.eviction and job.wish != "cancel"]
        for job in leaving:
            job.eviction, lane = reason, self._lanes.by_id[job.slot or ""]
            lane.slot.retired = lane.slot.evicted = True
            self._lanes.save(lane)
            if job.started_at is not None:
                self._core.emit(events.JobEvictionRequested(job=job.id, reason=reason))
        self._lanes.recall(leaving, stop=True, grace=grace)

    def lose(self, job: Tried, reason: Reason | None = None, detail: str | None = None) -> None:
        node = self._lanes.by_id[job.slot or ""].slot.allocation.node
        self.end(job, Try(node, job.started_at, self._core.now, "lost", reason=reason), detail)

    def suspended(self, job: Tried, resource: Resource, peak: int) -> None:
        allocation = self._lanes.by_id[job.slot or ""].slot.allocation
        what = f"it used more than its {plural(allocation.cpus, 'CPU')} on {allocation.node}"
        what = _overran(peak, allocation.memory_bytes, allocation.node) if resource == "memory" else what
        job.suspension = Reason(code="suspended", message=f"suspended: {what}")
        self._book.tried.put(job.id, job)

    def resume(self, jobs: Iterable[Tried]) -> int:
        suspended = [job for job in jobs if job.suspension]
        for job in suspended:
            job.suspension, allocation = None, self._lanes.by_id[job.slot or ""].slot.allocation
            self._book.tried.put(job.id, job)
            to = {"node": allocation.node, "worker": allocation.worker, "allocation": allocation.id}
            self._core.emit(events.JobResumeRequested(**to, job=job.id, ticket=job.ticket))
        return len(suspended)

    def give_back(self, job: Tried) -> None:
        """It has not started on its worker, and never will."""
        if self._book.submission_of(job).spec.gang:
            # The members' attempts keep the same numbers.
            node = self._lanes.by_id[job.slot or ""].slot.allocation.node
            job.eviction = job.eviction or Reason(code="not-started", message=f"{node} could not start it")
            self.end(job, Try(node, None, self._core.now, "stopped", stdout_bytes=0, stderr_bytes=0), None)
        else:
            job.eviction = None
            self._lanes.take_off(job)
            self._book.put_back(job)

    def end(self, job: Tried, attempt: Try, detail: str | None, results: Results | None = None) -> None:
        lane = self._lanes.take_off(job)
        spec, eviction, job.eviction = self._book.submission_of(job).spec, job.eviction, None
        job.suspension, attempt.requested_memory_bytes = None, lane.slot.allocation.memory_bytes
        if eviction and attempt.outcome == "stopped" and job.wish != "cancel":
            attempt.outcome, attempt.reason = "evicted", eviction
        elif not (attempt.reason or (attempt.outcome == "exited" and attempt.exit_code == 0)):
            attempt.reason = reason_of(attempt, detail, spec.time_limit)
        if results:
            attempt.outputs, attempt.checkpoint = results.outputs, results.checkpoint
            if results.problem and (own := attempt.reason):
                attempt.reason = Reason(code=own.code, message=f"{own.message}; also, {results.problem}")
        job.attempts.append(attempt)
        outcome = attempt.outcome or "lost"
        self.ended.append(Ended(job.id, lane.queue.shape, attempt.node, outcome, attempt.exit_code, attempt.seconds))
        if spec.gang:
            self._park(job, attempt, spec)
        else:
            self._settle([job], attempt, attempt.reason, spec)
            if job.id in self._book.tried:
                self._lanes.retire(lane)  # Its next attempt is placed anew, and so can avoid this node.

    def _park(self, job: Tried, attempt: Try, spec: JobSpec) -> None:
        job.parked = True
        self._book.tried.put(job.id, job)
        members = sorted(self._book.tried_of[job.submission].values(), key=lambda member: member.index)
        if any(member.slot for member in members):
            if attempt.reason:
                self.evict([job], Reason(code=GANG_BROKEN, message=f"member {job.id}: {attempt.reason.message}"))
            return
        for member in members:
            member.parked = False
        culprit = min(members, key=lambda member: _innocence(member.attempts[-1]))
        attempt = culprit.attempts[-1]
        reason = attempt.reason and Reason(
            code=attempt.reason.code, message=f"member {culprit.id}: {attempt.reason.message}"
        )
        self._settle(members, attempt, reason, spec)

    def _settle(self, jobs: list[Tried], attempt: Try, reason: Reason | None, spec: JobSpec) -> None:
        more = None
        if reason and attempt.outcome == "memory-limit" and spec.on_memory_overuse != "kill":
            more = self._more_memory(attempt)
            sequel = f"its next attempt asks for {format_size(more)}" if more else "no node has more"
            reason = Reason(code=reason.code, message=f"{reason.message}; {sequel}")
        for job in jobs:
            if reason is None:
                self._book.finish(job, "succeeded")
                continue
            if more:
                self._book.resize(job, more)
                job.reason = reason if spec.on_memory_overuse == "hold" else None
            elif attempt.outcome in NEEDS_A_PERSON or reason.code in ("set-aside", "restored"):
                job.reason = reason
            elif attempt.outcome in NOT_ITS_FAULT:
                job.losses += attempt.outcome == "lost"
                if not spec.rerun or job.losses >= MAX_LOSSES:
                    why = f"that has happened {job.losses} times" if spec.rerun else "it may not be rerun unasked"
                    job.reason = Reason(code=reason.code, message=f"{reason.message}, and {why}")
            elif job.wish != "cancel" and attempt.outcome != "checkpointed":
                job.failures += 1
                if job.failures > spec.retries:
                    self._book.finish(job, "failed", reason)
                    continue
            if not (job.reason or job.wish):
                self._core.emit(events.JobRequeued(job=job.id, reason=reason))
            self._book.put_back(job)

    def _more_memory(self, attempt: Try) -> int | None:
        """The job was ended on its way up, so its peak is only the least that it needs."""
        peak, had = attempt.peak_memory_bytes or 0, attempt.requested_memory_bytes or 0
        largest = max(node_info.node.memory_bytes for node_info in self._lanes.nodes.node_infos)
        return min(largest, max(round_up(peak), 2 * had)) if largest > max(peak, had) else None


def _overran(peak: int | None, limit: int | None, node: str) -> str:
    return f"its memory peaked at {format_size(peak or 0)}, over its limit of {format_size(limit or 0)} on {node}"


def _innocence(attempt: Try) -> tuple[int, float]:
    """A lost member is blamed before one that failed, which has most likely only missed its peer."""
    if attempt.reason is None or attempt.reason.code == GANG_BROKEN:
        return 2 + (attempt.reason is None), 0
    return attempt.outcome not in (*NOT_ITS_FAULT, *NEEDS_A_PERSON), attempt.ended_at or 0


def reason_of(attempt: Try, detail: str | None, time_limit: float | None) -> Reason:
    node, code = attempt.node, attempt.exit_code or 0
    match attempt.outcome:
        case "exited" if detail:
            return Reason(code="signal", message=f"ended by {_signal_name(code - 128)} on {node}")
        case "exited":
            return Reason(code="exit-code", message=f"exited with {code} on {node}")
        case "time-limit":
            limit = format_duration(time_limit or 0)
            return Reason(code="time-limit", message=f"reached its time limit of {limit} on {node}")
        case "checkpointed":
            return Reason(code="checkpointed", message=f"stored a checkpoint on {node}, and goes on from it")
        case "missing-input" | "undelivered" as outcome:
            return Reason(code=outcome, message=f"{detail} (the attempt was on {node})")
        case "no-unix-user":
            return Reason(code="no-unix-user", message=f"{node} did not start it: {detail}")
        case "memory-limit":
            what = _overran(attempt.peak_memory_bytes, attempt.requested_memory_bytes, node)
            return Reason(code="memory-limit", message=f"killed: {what}")
        case "idle":
            return Reason(code="idle", message=f"its terminal on {node} was idle for too long")
        case "interrupted":
            return Reason(code="interrupted", message=f"the worker on {node} stopped")
        case outcome:
            return Reason(code=outcome or "lost", message=f"{detail or outcome} on {node}")


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
