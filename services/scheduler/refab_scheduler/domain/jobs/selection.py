"""Finds the unfinished jobs that a user's filter selects."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.requests.job_filters import JobFilter
from refab_common.indexes import Indexes
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Submission


class Selection(NamedTuple):
    jobs: list[tuple[Submission, Indexes]]
    next: int | None
    """The id after which the search has to go on, if it stopped at its limit."""


def select_jobs(
    store: JobStore, filter: JobFilter, limit: int, after: int = 0, except_workflows: Collection[str] = ()
) -> Selection:
    """Selects jobs of at most `limit` submissions, whose ids are above `after`."""
    candidates: Iterable[Submission] = store.submissions.values()
    index = None
    if filter.job:
        submission, index = store.find(filter.job)
        workflow = str(parse_job_id(filter.job)[0])
        candidates = [submission] if submission else (one for one in candidates if one.workflow == workflow)
    skipped = set(except_workflows)
    matching = (
        one
        for one in candidates
        if one.id > after and one.workflow not in skipped and filter.matches(one.owner, one.namespace, one.name)
    )
    jobs: list[tuple[Submission, Indexes]] = []
    for submission in sorted(matching, key=lambda one: one.id):
        indexes = submission.indexes if index is None else Indexes.one(index)
        if filter.state:
            records = store.records_of[submission.id].values()
            indexes &= submission.in_states(filter.state, records) - submission.dropped
        if indexes:
            if len(jobs) == limit:
                return Selection(jobs, jobs[-1][0].id)
            jobs.append((submission, indexes))
    return Selection(jobs, None)
