"""Keeps a job's record small, by moving all but its latest attempts to the archive table `earlier_attempts`."""

from refab_common.core import Core
from refab_scheduler.domain.model.jobs import AttemptRecord, JobRecord

ATTEMPTS_IN_RECORD = 10


def add_attempt(core: Core, job: JobRecord, attempt: AttemptRecord) -> None:
    job.attempts.append(attempt)
    if len(job.attempts) > ATTEMPTS_IN_RECORD:
        archive_attempts(core, job, keep=ATTEMPTS_IN_RECORD)


def archive_attempts(core: Core, job: JobRecord, keep: int) -> None:
    """Moves all but the last `keep` attempts out of the record. The caller stores the record."""
    moved = job.attempts[: max(0, len(job.attempts) - keep)]
    for number, attempt in enumerate(moved, job.earlier_attempts + 1):
        core.archive("earlier_attempts", submission=job.submission, position=job.index, number=number, body=attempt)
        job.earlier_checkpoint = attempt.checkpoint or job.earlier_checkpoint
    job.earlier_attempts += len(moved)
    del job.attempts[: len(moved)]
