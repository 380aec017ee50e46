"""Counts the attempts that a release without accounting has stored, a few jobs at a time.

It goes through the jobs in the order of their ids, whether they are in the archive or still in the core. The caller
holds the commit lock, so that no job moves between the two during one call.
"""

import time
from collections.abc import Iterator
from dataclasses import replace

from sqlalchemy import Connection, delete, select, tuple_, update

from refab_scheduler.adapters.accounting.folding import EntryWriter
from refab_scheduler.adapters.accounting.tables import backfill
from refab_scheduler.adapters.archive import SqlArchive, jobs
from refab_scheduler.domain.accounting.attempts import AttemptAccounts, attempt_entry
from refab_scheduler.domain.jobs.archive import job_json
from refab_scheduler.domain.jobs.attempt_history import ATTEMPTS_IN_RECORD
from refab_scheduler.domain.jobs.store import RESTORED, JobStore
from refab_scheduler.domain.model.accounting import Entry
from refab_scheduler.domain.model.jobs import JobRecord, Submission

JOBS_AT_ONCE = 500


def count_stored_jobs(connection: Connection, store: JobStore, accounts: AttemptAccounts, writer: EntryWriter) -> bool:
    """Returns whether more jobs remain."""
    if (progress := connection.execute(select(backfill)).first()) is None:
        return False
    after = (progress.submission, progress.position)
    place = (jobs.c.submission, jobs.c.position)
    page = select(jobs).where(tuple_(*place) > after, jobs.c.submission <= progress.last_submission)
    rows = connection.execute(page.order_by(*place).limit(JOBS_AT_ONCE)).all()
    has_more = len(rows) == JOBS_AT_ONCE
    last = (rows[-1].submission, rows[-1].position) if has_more else (progress.last_submission + 1, -1)
    found = [job_json.validate_json(row.body) for row in rows if row.state != "pending"]
    found += [job for job in store.records.values() if after < (job.submission, job.index) <= last]
    archive = SqlArchive(connection)
    numbers = sorted({job.submission for job in found})
    submissions = {submission.id: submission for submission in archive.by_ids(numbers)}
    submissions |= {number: live for number in numbers if (live := store.submissions.get(str(number)))}
    known = (job for job in found if job.submission in submissions)  # The others are half expired.
    entries = [entry for job in known for entry in _entries_of(job, submissions[job.submission], archive, accounts)]
    this = (backfill.c.submission == after[0], backfill.c.position == after[1])
    moved = update(backfill).values(submission=last[0], position=last[1]) if has_more else delete(backfill)
    if connection.execute(moved.where(*this)).rowcount:  # Otherwise another leader has counted these jobs.
        writer.add(connection, entries)
    return has_more


def _entries_of(
    job: JobRecord, submission: Submission, archive: SqlArchive, accounts: AttemptAccounts
) -> Iterator[Entry]:
    attempts = job.attempts
    if job.earlier_attempts:
        attempts = archive.earlier_attempts(job.submission, job.index, range(1, job.earlier_attempts + 1)) + attempts
    spec = job.changes.applied_to(submission.spec) if job.changes else submission.spec_of(job.index)
    for position, attempt in enumerate(attempts):
        # An attempt that a restore cut off has the time of that restore for its end.
        if attempt.is_accounted or attempt.reason == RESTORED:
            continue
        if spec.spans_nodes and job.index and attempt.usage:  # The first member has the CPU time of all.
            attempt = replace(attempt, usage=attempt.usage.model_copy(update={"cpu_seconds": 0}))
        amounts = accounts.estimate(spec, attempt.node)
        earlier = attempts[max(0, position - ATTEMPTS_IN_RECORD) : position]
        if entry := attempt_entry(submission, job, position + 1, attempt, earlier, amounts, time.time()):
            yield entry
