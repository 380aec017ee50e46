"""Sorts the jobs that an update names by what it can do to them, and words the reply that says so."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.requests.updates import UpdatedGroup, UpdateJobs, UpdateResult
from refab_common.indexes import Indexes
from refab_scheduler.domain.allocations.table import AllocationTable
from refab_scheduler.domain.jobs.admission import flags_of
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import JobRecord, Submission, indexes_of

CHANGEABLE_WHILE_RUNNING = ("time_limit", "name")
LONGEST_ID_LIST = 500


@dataclass(slots=True)
class Targets:
    """The jobs of one submission that an update names."""

    submission: Submission
    waiting: Indexes
    """Those that are on no worker, which includes held ones."""
    to_recall: list[JobRecord] = field(default_factory=list)
    """Those that are queued on a worker behind another job, or are already being taken off their worker."""
    running: list[JobRecord] = field(default_factory=list)
    """Those that run, or that their worker is starting. All members of a gang count if one does."""
    ended: Indexes = field(default_factory=Indexes)
    """Those that have ended or are being cancelled."""


def find_targets(store: JobStore, allocations: AllocationTable, submission: Submission, named: Indexes) -> Targets:
    indexes = submission.indexes if submission.spec.gang else named
    targets = Targets(submission, (submission.waiting | submission.deferred | submission.held) & indexes)
    active = store.active_among(submission, indexes)
    is_being_stopped = all(job.eviction for job in active if job.allocation_id)
    for job in active:
        if job.requested_action == "cancel":
            continue
        if submission.spec.gang:
            (targets.to_recall if is_being_stopped else targets.running).append(job)
            continue
        is_first = next(iter(allocations.of(job).jobs)) == job.ticket
        if job.eviction or (job.state == "assigned" and (job.recalled or not is_first)):
            targets.to_recall.append(job)
        else:
            targets.running.append(job)
    targets.ended = indexes - targets.waiting - indexes_of(targets.to_recall) - indexes_of(targets.running)
    return targets


def changes_for_running(request: UpdateJobs) -> SpecChanges:
    """An array has only one name, so even with `waiting_only` its running jobs get a new one."""
    return request.changes.only("name") if request.waiting_only else request.changes.only(*CHANGEABLE_WHILE_RUNNING)


def describe_results(request: UpdateJobs, targets: Sequence[Targets]) -> tuple[UpdatedGroup, ...]:
    """Says for each kind of job what the update does to it."""
    flags = flags_of(request.changes)
    applied = changes_for_running(request)
    skipped = flags_of(request.changes.without(*applied.values))
    why_skipped = "only waiting jobs were to change" if request.waiting_only else "a running job cannot change that"
    running = [f"changed {flags_of(applied)}"] if applied else []
    running += [f"did not change {skipped}, because {why_skipped}"] if skipped else []
    recalled = f"changed {flags} for the next start; a job that its worker starts before it is recalled runs as it was"
    ended = "changed only --name" if "name" in applied.values and not request.workflow_jobs else "not changed"

    def group(result: UpdateResult, message: str, parts: list[Indexes], others: int = 0) -> UpdatedGroup:
        parts = [_as_shown(one.submission, part) for one, part in zip(targets, parts, strict=False)]
        ids = ", ".join(_ids(one.submission, part) for one, part in zip(targets, parts, strict=False) if part)
        ids = ids if len(ids) <= LONGEST_ID_LIST else ids[:LONGEST_ID_LIST].rpartition(",")[0] + ",..."
        return UpdatedGroup(result=result, jobs=sum(map(len, parts)) + others, ids=ids, message=message)

    nodes = request.workflow_jobs
    groups = (
        group("changed", f"changed {flags}", [one.waiting for one in targets]),
        group("unsubmitted", f"changed {flags}", [], nodes.unsubmitted if nodes else 0),
        group("recalled", recalled, [indexes_of(one.to_recall) for one in targets]),
        group(
            "running-changed" if applied else "running-unchanged",
            "; ".join(running),
            [indexes_of(one.running) for one in targets],
        ),
        group("ended", ended, [one.ended for one in targets], nodes.ended if nodes else 0),
    )
    return tuple(one for one in groups if one.jobs)


def _as_shown(submission: Submission, indexes: Indexes) -> Indexes:
    """Users see the members of a job on several nodes as one job."""
    return Indexes.one(0) if indexes and submission.spec.spans_nodes else indexes


def _ids(submission: Submission, indexes: Indexes) -> str:
    return submission.job_id(indexes.ranges[0][0]) if len(indexes) == 1 else f"{submission.id}.[{indexes}]"
