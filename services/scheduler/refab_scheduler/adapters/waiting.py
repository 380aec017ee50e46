"""The conditions for which queries about jobs wait, and the view of a job that the waking commit has just archived."""

from collections.abc import Callable, Sequence

from refab_common.contracts.jobs import Job, parse_job_id
from refab_common.contracts.requests.scheduler import AwaitJob
from refab_common.storage.store import Commit
from refab_scheduler.domain.jobs.archive import job_json, submission_json
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.queries.views import finished_job


def submission_keys(ids: Sequence[str]) -> set[str]:
    """The keys that a commit changes whenever it changes one of these jobs. See `Waiters`."""
    return {str(parse_job_id(id)[0]) for id in ids}


def all_settled(store: JobStore, ids: Sequence[str]) -> Callable[[], bool]:
    """Returns the condition that all the jobs have ended or are held. It raises NotFound for an unknown id."""
    found = [store.find(text) for text in reversed(ids)]
    watched = [(submission.id, index) for submission, index in found if submission]

    def condition() -> bool:
        # Settled jobs leave the list, so each commit costs about one check, however many jobs are awaited.
        while watched and store.is_settled(*watched[-1]):
            watched.pop()
        return not watched

    return condition


def settled_or_attempt_ended(store: JobStore, query: AwaitJob) -> Callable[[], bool]:
    is_settled = all_settled(store, [query.job])
    number, index = parse_job_id(query.job)

    def has_attempt_ended() -> bool:
        job = store.records_of[number].get(index or 0)
        return bool(job and query.attempt and job.assignment.attempt > query.attempt)

    return lambda: is_settled() or has_attempt_ended()


def job_archived_by(commit: Commit, id: str) -> Job | None:
    """Returns the job from the rows of the commit, if it is not part of an array and that commit has ended it."""
    number, index = parse_job_id(id)
    submissions = [row for row in commit.rows.get("submissions", ()) if row["id"] == number]
    jobs = [row for row in commit.rows.get("jobs", ()) if row["submission"] == number]
    if index is not None or len(submissions) != 1 or len(jobs) != 1:
        return None
    submission = submission_json.validate_json(submissions[0]["body"])
    if submission.spec.indexes:
        return None
    return finished_job(submission, jobs[0]["state"], job_json.validate_json(jobs[0]["body"]))
