"""Holds a job or runs it again as its exit rules say. They come from keys such as HTCondor's `on_exit_hold`."""

from math import ceil

from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.jobs.exit_rules import ExitRule, matching_rule
from refab_common.core import Core
from refab_common.indexes import Indexes
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import AttemptRecord, JobRecord

TRIES_BEFORE_HOLD = 1000
"""A rule may have no last try, and a job that always fails must not run for ever without anyone noticing."""


def rule_for(job: JobRecord, attempt: AttemptRecord, spec: JobSpec) -> ExitRule | None:
    if not spec.exit_rules or job.requested_action == "cancel":
        return None
    ending = attempt.reason.code if attempt.reason else "exit-code"
    return matching_rule(spec.exit_rules, ending, attempt.exit_code or 0, job.failures + 1)


def apply_rule(core: Core, store: JobStore, job: JobRecord, rule: ExitRule, reason: Reason) -> None:
    """A job that waits for a delayed retry is deferred and not held, so that `refab wait` keeps waiting for it."""
    job.failures += 1
    if rule.action == "hold":
        job.reason = Reason(code="exit-rule", message=f"{reason.message}, and its on_exit_hold is true")
    elif job.failures % TRIES_BEFORE_HOLD == 0:
        job.reason = Reason(code="exit-rule", message=f"{reason.message}, and it has been tried {job.failures} times")
    elif not job.requested_action:
        core.emit(events.JobRequeued(job=job.id, reason=reason))
    store.put_back(job)
    submission = store.submission_of(job)
    index = Indexes.one(job.index)
    if rule.delay and job.index not in submission.held:
        # Whole seconds keep the list short when many jobs of an array fail.
        at = float(ceil(core.now + rule.delay))
        delayed = dict(submission.delayed_retries or ())
        delayed[at] = delayed.get(at, Indexes()) | index
        submission.delayed_retries = sorted(delayed.items())
        store.move(submission, submission.waiting & index, "waiting", "deferred")
        store.save(submission)
        store.deferred_to_check[submission.id] = submission
