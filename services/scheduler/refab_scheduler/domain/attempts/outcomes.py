"""What the start and the end of an attempt mean for its job, and for the job's gang."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass

from refab.plugins import Ended, Started
from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.files import Results
from refab_common.contracts.jobs import JobSpec, Shape
from refab_common.contracts.usage import SuspensionCause
from refab_common.core import Core
from refab_common.submission.job_size import shortened
from refab_common.units import format_duration, format_size, plural
from refab_scheduler.domain.accounting.attempts import AttemptAccounts
from refab_scheduler.domain.allocations.table import AllocationTable, address
from refab_scheduler.domain.attempts.exit_rules import apply_rule, rule_for
from refab_scheduler.domain.attempts.gpu_outcomes import (
    GPU_MEMORY_LIMIT,
    describe_gpu_overrun,
    gpu_failure,
    gpu_figures_of_all,
    next_gpu_memory_request,
    raised_request,
)
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.jobs.attempt_history import add_attempt
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import AttemptRecord, JobRecord
from refab_scheduler.domain.model.queues import LiveAllocation
from refab_scheduler.domain.queues.runtimes import Runtimes
from refab_scheduler.domain.settings import SchedulerSettings

MAX_LOSSES = 5
"""A job that takes its launcher or node down each time must not do so for ever."""

NOT_ITS_FAULT = ("lost", "interrupted", "evicted")
"""After these outcomes a job runs again without using up a retry."""
NEEDS_A_PERSON = ("no-unix-user", "missing-folder", "missing-input", "undelivered")
"""After these outcomes a job is held."""
GANG_BROKEN = "gang-broken"
"""The reason of an attempt that was evicted because another member of its gang failed."""
REQUEUED = "requeued"
HELD_BY_USER = "held-by-user"
"""This and `REQUEUED` are the reasons of attempts that a user had stopped, so that their jobs can run again."""
OVERRIDDEN_BY_REQUEUE = ("exited", "time-limit", "missing-output")
"""A job that requeues itself may end in these ways before it is stopped. It runs again all the same."""


@dataclass(eq=False, repr=False)
class AttemptOutcomes:
    """The part that follows attempts on workers, and decides after each whether its job ends, is held or runs again.

    The members of a gang share one fate. When one fails, the others are evicted, and all wait until the last has left
    its worker. The attempt that is most to blame then decides for all of them.
    """

    _core: Core
    _store: JobStore
    _allocations: AllocationTable
    _runtimes: Runtimes
    _accounts: AttemptAccounts
    _settings: SchedulerSettings

    def reindex(self) -> None:
        self._started: list[Started] = []
        self._ended: list[Ended] = []

    def notify(self, plugins: Plugins) -> None:
        """Tell the plugins about the attempts that have started or ended since the last call."""
        if self._started:
            plugins.notify(plugins.at["after-start"], "after_start", tuple(self._started))
        if self._ended:
            plugins.notify(plugins.at["after-end"], "after_end", tuple(self._ended))
        self._started, self._ended = [], []

    def started(self, job: JobRecord, event: events.JobStarted) -> None:
        allocation = self._allocations.start(job, event.at)
        self._started.append(Started(job.id, allocation.queue.shape, event.node))
        if job.attempt_count and self._store.submission_of(job).spec.retry_output == "replace":
            numbered = enumerate(job.attempts, job.earlier_attempts + 1)
            last = max((number for number, one in numbered if one.started_at is not None), default=1)
            self._store.discard_output(job, Reason(code="replaced", message="replaced by a later attempt"), last)

    def exited(self, job: JobRecord, event: events.JobExited) -> None:
        allocation = self._allocations.of(job)
        attempt = AttemptRecord.from_exit(event, job.started_at)
        self._allocations.set_slow(allocation, False)
        if job.state == "running":
            self._runtimes.learn(allocation.queue, attempt)
        self._end(job, attempt, event.detail, event.results)

    def lost(self, job: JobRecord, reason: Reason | None = None, detail: str | None = None) -> None:
        node = self._allocations.of(job).resources.node
        self._end(job, AttemptRecord(node, job.started_at, self._core.now, "lost", reason=reason), detail)

    def returned(self, job: JobRecord, is_allocation_unusable: bool) -> None:
        """The job has not started on its worker, and never will."""
        allocation = self._allocations.of(job)
        if self._store.submission_of(job).spec.gang:
            # It gets an empty attempt, so that the members' attempts keep the same numbers.
            node = allocation.resources.node
            job.eviction = job.eviction or Reason(code="not-started", message=f"{node} could not start it")
            self._end(job, AttemptRecord(node, None, self._core.now, "stopped", stdout_bytes=0, stderr_bytes=0), None)
        else:
            job.eviction = None
            self._allocations.unassign(job)
            self._store.put_back(job)
        self._allocations.set_slow(allocation, bool(allocation.jobs))
        if is_allocation_unusable:
            self._allocations.retire(allocation)

    def suspended(self, job: JobRecord, resource: SuspensionCause, peak: int) -> None:
        resources = self._allocations.of(job).resources
        if resource == "memory":
            what = _describe_overrun(peak, resources.memory_bytes, resources.node)
        elif resource == "gpu-memory":
            shares = {part.gpu: part.share for part in resources.gpus}
            gpus = self._allocations.nodes[resources.node].node.gpus
            share = sum(gpu.bytes_of(shares.get(gpu.name, 0)) for gpu in gpus)
            what = describe_gpu_overrun(peak, share, resources.node)
        else:
            what = f"it used more than its {plural(resources.cpus, 'CPU')} on {resources.node}"
        job.suspension = Reason(code="suspended", message=f"suspended: {what}")
        self._store.save_job(job)

    def resume(self, jobs: Iterable[JobRecord]) -> int:
        """Let the suspended ones among these jobs go on, and return how many they are."""
        suspended = [job for job in jobs if job.suspension]
        for job in suspended:
            job.suspension = None
            self._store.save_job(job)
            to = address(self._allocations.of(job))
            self._core.emit(events.JobResumeRequested(**to, job=job.id, ticket=job.ticket))
        return len(suspended)

    def evict(
        self,
        allocations: list[LiveAllocation],
        reason: Reason,
        grace: float | None = None,
        longest_warning: float | None = None,
    ) -> None:
        """End the jobs on these allocations, and give them no others. The jobs run again without using up a retry.

        The time of a job's warning signal comes before the grace. `longest_warning` replaces the setting that limits
        that time.
        """
        jobs = [job for allocation in allocations for job in allocation.jobs.values()]
        self._evict_jobs(jobs, reason, grace, longest_warning)
        for allocation in allocations:
            self._allocations.mark_evicted(allocation)

    def _evict_jobs(
        self, jobs: list[JobRecord], reason: Reason, grace: float | None = None, longest_warning: float | None = None
    ) -> None:
        """A member of a gang takes the other members with it."""
        chosen = {job.id: job for job in jobs}
        for number in sorted({job.submission for job in jobs if self._store.submission_of(job).spec.gang}):
            chosen |= {member.id: member for member in self._store.records_of[number].values()}
        on_workers = (job for job in chosen.values() if job.allocation_id)
        leaving = [job for job in on_workers if not job.eviction and job.requested_action != "cancel"]
        for job in leaving:
            self._mark_evicted(job, reason)
        unwarned = []
        for job in leaving:
            warning = self._store.submission_of(job).spec.warning_signal
            # A gang that has lost a member cannot save its state any more.
            if warning and reason.code != GANG_BROKEN:
                longest = self._settings.longest_eviction_warning if longest_warning is None else longest_warning
                self._allocations.recall([job], stop=True, grace=grace, warning=min(warning.seconds, longest))
            else:
                unwarned.append(job)
        self._allocations.recall(unwarned, stop=True, grace=grace)

    def stop_for_user(self, jobs: list[JobRecord], reason: Reason) -> None:
        """End these attempts as an eviction does, but with no warning. An eviction that is under way stops waiting."""
        on_workers = [job for job in jobs if job.allocation_id]
        for job in on_workers:
            earlier = job.eviction
            self._mark_evicted(job, reason)
            if earlier and earlier.code not in (REQUEUED, HELD_BY_USER):
                job.eviction = Reason(code=reason.code, message=f"{reason.message} while evicted: {earlier.message}")
        self._allocations.recall(on_workers, stop=True)

    def _mark_evicted(self, job: JobRecord, reason: Reason) -> None:
        job.eviction = reason
        self._allocations.mark_evicted(self._allocations.of(job))
        if job.state == "running":
            self._core.emit(events.JobEvictionRequested(job=job.id, reason=reason))

    def _end(self, job: JobRecord, attempt: AttemptRecord, detail: str | None, results: Results | None = None) -> None:
        allocation = self._allocations.unassign(job)
        spec = self._store.submission_of(job).spec_of(job.index)
        attempt.requested_memory_bytes = allocation.resources.memory_bytes
        is_requeued = job.eviction and job.eviction.code == REQUEUED and attempt.outcome in OVERRIDDEN_BY_REQUEUE
        if job.eviction and (attempt.outcome == "stopped" or is_requeued) and job.requested_action != "cancel":
            attempt.outcome = "evicted"
            attempt.reason = job.eviction
        elif job.next_changes and _missed_extension(attempt, spec.time_limit):
            message = f"reached its earlier time limit on {attempt.node}, before the new one had arrived there"
            attempt.reason = Reason(code="time-limit", message=message)
        elif not attempt.reason:
            attempt.reason = failure_reason(attempt, detail, spec.time_limit_from(attempt.started_at or 0))
        if results:
            attempt.outputs, attempt.checkpoint = results.outputs, results.checkpoint
            if results.problem and (earlier := attempt.reason):
                attempt.reason = Reason(code=earlier.code, message=f"{earlier.message}; also, {results.problem}")
        job.eviction = job.suspension = None
        attempt.reason = shortened(attempt.reason)
        self._accounts.charge(job, attempt, allocation)
        add_attempt(self._core, job, attempt)
        shape = allocation.queue.shape
        outcome = attempt.outcome or "lost"
        self._ended.append(Ended(job.id, shape, attempt.node, outcome, attempt.exit_code, attempt.seconds))
        if spec.gang:
            self._end_member(job, attempt, spec)
        else:
            self._decide([job], attempt, attempt.reason, spec)
            if job.id in self._store.records:
                self._allocations.retire(allocation)  # Its next attempt is placed anew, and so can avoid this node.

    def _end_member(self, job: JobRecord, attempt: AttemptRecord, spec: JobSpec) -> None:
        job.move_to("awaiting-gang")
        self._store.save_job(job)
        members = sorted(self._store.records_of[job.submission].values(), key=lambda member: member.index)
        if any(member.allocation_id for member in members):
            if attempt.reason:
                self._evict_jobs([job], Reason(code=GANG_BROKEN, message=_of_member(job, attempt.reason, spec)))
            return
        culprit = min(members, key=lambda member: _blame_order(member.attempts[-1]))
        failure = culprit.attempts[-1].reason
        reason = failure and Reason(code=failure.code, message=_of_member(culprit, failure, spec))
        if spec.spans_nodes:
            _summarise_nodes([member.attempts[-1] for member in members], culprit.attempts[-1])
        self._decide(members, culprit.attempts[-1], reason, spec)

    def _decide(self, jobs: list[JobRecord], attempt: AttemptRecord, reason: Reason | None, spec: JobSpec) -> None:
        """Finish, hold or requeue a job or a gang. Giving a job a `reason` makes `put_back` hold it."""
        more_memory = None
        is_gpu_memory = reason is not None and reason.code == GPU_MEMORY_LIMIT
        if reason and attempt.outcome == "memory-limit" and spec.on_memory_overuse != "kill":
            if is_gpu_memory:
                more_memory = self._next_gpu_memory_request(jobs[0], attempt)
            else:
                more_memory = self._next_memory_request(attempt)
            then = f"its next attempt asks for {format_size(more_memory)}" if more_memory else "no node has more"
            reason = Reason(code=reason.code, message=f"{reason.message}; {then}")
        for job in jobs:
            if rule := rule_for(job, attempt, spec):
                exited = Reason(code="exit-code", message=f"exited with 0 on {attempt.node}")
                apply_rule(self._core, self._store, job, rule, reason or exited)
                continue
            if reason is None:
                self._store.finish(job, "succeeded")
                continue
            if more_memory:
                field = "gpu_memory_bytes" if is_gpu_memory else "memory_bytes"
                self._store.specs.raise_memory(self._store.submission_of(job), job.index, field, more_memory)
                job.reason = reason if spec.on_memory_overuse == "hold" else None
            elif job.requested_action != "cancel" and _fails_as_in_slurm(attempt, reason, spec):
                self._store.finish(job, "failed", reason)
                continue
            elif attempt.outcome in NEEDS_A_PERSON or reason.code in ("set-aside", "restored"):
                job.reason = reason
            elif attempt.outcome in NOT_ITS_FAULT:
                if attempt.outcome == "lost":
                    job.losses += 1
                may_rerun = spec.rerun or reason.code in (REQUEUED, HELD_BY_USER)
                if not may_rerun or job.losses >= MAX_LOSSES:
                    why = f"that has happened {job.losses} times" if spec.rerun else "it may not be rerun unasked"
                    job.reason = Reason(code=reason.code, message=f"{reason.message}, and {why}")
            elif job.requested_action != "cancel" and attempt.outcome != "checkpointed":
                job.failures += 1
                if job.failures > spec.retries:
                    self._store.finish(job, "failed", reason)
                    continue
            if not (job.reason or job.requested_action):
                self._core.emit(events.JobRequeued(job=job.id, reason=reason))
            self._store.put_back(job)

    def _next_gpu_memory_request(self, job: JobRecord, attempt: AttemptRecord) -> int | None:
        submission = self._store.submission_of(job)
        shape = Shape.of(submission.spec_of(job.index), submission.owner, submission.namespace)
        assert attempt.usage
        return next_gpu_memory_request(attempt.usage, shape, self._allocations.nodes.node_infos)

    def _next_memory_request(self, attempt: AttemptRecord) -> int | None:
        largest = max(node_info.node.memory_bytes for node_info in self._allocations.nodes.node_infos)
        return raised_request(attempt.peak_memory_bytes or 0, attempt.requested_memory_bytes or 0, largest)


def _describe_overrun(peak: int | None, limit: int | None, node: str) -> str:
    return f"its memory peaked at {format_size(peak or 0)}, over its limit of {format_size(limit or 0)} on {node}"


def _missed_extension(attempt: AttemptRecord, limit: float | None) -> bool:
    """Whether an attempt whose limit was changed has ended well before that limit."""
    return attempt.outcome == "time-limit" and (limit is None or attempt.seconds < limit - 1)


def _of_member(member: JobRecord, failure: Reason, spec: JobSpec) -> str:
    """A job on several nodes shows no members, and the failure already names the node."""
    return failure.message if spec.spans_nodes else f"member {member.id}: {failure.message}"


def _summarise_nodes(attempts: list[AttemptRecord], culprit: AttemptRecord) -> None:
    """Makes the first attempt of a job on several nodes, which is the one that users see, stand for all of them."""
    first = attempts[0]
    first.nodes = tuple(attempt.node for attempt in attempts)
    peaks = [attempt.peak_memory_bytes for attempt in attempts if attempt.peak_memory_bytes is not None]
    first.peak_memory_bytes = max(peaks, default=None)
    if first.usage:
        cpu_seconds = sum(attempt.usage.cpu_seconds for attempt in attempts if attempt.usage)
        gpu_figures = gpu_figures_of_all([attempt.usage for attempt in attempts if attempt.usage])
        first.usage = first.usage.model_copy(update={"cpu_seconds": cpu_seconds} | gpu_figures)
    if culprit.reason:
        first.outcome = culprit.outcome
        first.exit_code = culprit.exit_code
        first.reason = culprit.reason


def _blame_order(attempt: AttemptRecord) -> tuple[int, float]:
    """The member with the lowest key is blamed. A lost member comes first, since it probably made the others fail."""
    if attempt.reason is None:
        return 3, 0
    if attempt.reason.code == GANG_BROKEN:
        return 2, 0
    return 0 if attempt.outcome in (*NOT_ITS_FAULT, *NEEDS_A_PERSON) else 1, attempt.ended_at or 0


def failure_reason(attempt: AttemptRecord, detail: str | None, time_limit: float | None) -> Reason | None:
    """Why the attempt did not succeed, or None if it did."""
    node, outcome = attempt.node, attempt.outcome
    if outcome == "exited":
        if attempt.exit_code == 0:
            return None
        code = attempt.exit_code or 0
        if not detail:
            return Reason(code="exit-code", message=f"exited with {code} on {node}")
        name = next((known.name for known in signal.Signals if known == code - 128), f"signal {code - 128}")
        return Reason(code="signal", message=f"ended by {name} on {node}")
    if failure := gpu_failure(attempt, detail):
        return failure
    messages: dict[str | None, str] = {
        "time-limit": f"reached its time limit of {format_duration(time_limit or 0)} on {node}",
        "checkpointed": f"stored a checkpoint on {node}, and goes on from it",
        "missing-input": f"{detail} (the attempt was on {node})",
        "undelivered": f"{detail} (the attempt was on {node})",
        "storage-limit": f"{detail} (the attempt was on {node})",
        "no-unix-user": f"{node} did not start it: {detail}",
        "memory-limit": f"killed: {_describe_overrun(attempt.peak_memory_bytes, attempt.requested_memory_bytes, node)}",
        "idle": f"its terminal on {node} was idle for too long",
        "interrupted": f"the worker on {node} stopped",
    }
    return Reason(code=outcome or "lost", message=messages.get(outcome, f"{detail or outcome} on {node}"))


def _fails_as_in_slurm(attempt: AttemptRecord, reason: Reason, spec: JobSpec) -> bool:
    """Whether a batch script fails where another job would be held. Tools for Slurm wait for ever for a held job."""
    if not spec.tasks or reason.code in ("set-aside", "restored", REQUEUED, HELD_BY_USER):
        return False
    return attempt.outcome == "missing-folder" or (attempt.outcome in NOT_ITS_FAULT and not spec.rerun)
