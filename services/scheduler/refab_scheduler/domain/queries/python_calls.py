"""Tells an executor which of its calls have started, ended or been held."""

from collections.abc import Iterator

from refab_common.contracts.base import Reason
from refab_common.contracts.requests.python_calls import AwaitCalls, CallChanges, SettledCall
from refab_common.errors import Forbidden, Refused
from refab_common.indexes import Indexes
from refab_scheduler.domain.jobs.archive import Archive
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Submission, indexes_of

MOST_CALLS = 500
MOST_RANGES = 100
"""These two bound one reply, and so the time for which it holds the commit lock. Each range takes an SQL query."""
LONGEST_MESSAGE = 1000

NO_RECORD = Reason(
    code="no-record", message="the cluster has no record of it; it has expired, or was lost in a restore"
)


class CallQuery:
    """One look at the calls that an `AwaitCalls` names. It must be made and used between two steps of the core."""

    def __init__(self, store: JobStore, query: AwaitCalls) -> None:
        self._store = store
        self._query = query
        self._settled: dict[int, Indexes] = {}
        self._started: dict[int, str] = {}
        for number, text in query.calls.items():
            wanted = Indexes.parse(text)
            if submission := store.submissions.get(str(number)):
                self._check(submission)
                self._note_started(number, wanted)
                active = indexes_of(job for job in store.records_of[number].values() if job.is_active)
                wanted = wanted - submission.waiting - submission.deferred - active
            if wanted:
                self._settled[number] = wanted

    @property
    def has_changes(self) -> bool:
        return bool(self._settled or self._started)

    def _check(self, submission: Submission) -> None:
        if submission.owner != self._query.owner:
            raise Forbidden(
                f"job {submission.id} belongs to {submission.owner}, and only its owner may read the result of a call"
            )
        if self._query.namespace not in (None, submission.namespace):
            raise Forbidden(f"job {submission.id} is not in {self._query.namespace}, the namespace of this job token")
        if not submission.spec.call:
            raise Refused(f"job {submission.id} runs a command, and is not a call of a Python function")

    def _note_started(self, number: int, wanted: Indexes) -> None:
        records = self._store.records_of[number].values()
        started = wanted & indexes_of(job for job in records if job.state == "running")
        if started and number in self._query.running:
            started -= Indexes.parse(self._query.running[number])
        if started:
            self._started[number] = str(started)

    def changes(self, archive: Archive) -> CallChanges:
        ranges = [(number, part) for number, indexes in self._settled.items() for part in indexes.ranges][:MOST_RANGES]
        finished = sorted({number for number, _ in ranges if str(number) not in self._store.submissions})
        archived = {submission.id: submission for submission in archive.by_ids(finished)} if finished else {}
        settled: list[SettledCall] = []
        for number, (first, last) in ranges:
            indexes = range(first, last + 1)[: MOST_CALLS - len(settled)]
            if not indexes:
                break
            if submission := self._store.submissions.get(str(number)) or archived.get(number):
                self._check(submission)
                settled += self._describe(submission, indexes, archive)
            else:
                settled += (SettledCall(id=number, index=at, state="failed", reason=NO_RECORD) for at in indexes)
        return CallChanges(settled=tuple(settled), started=self._started)

    def _describe(self, submission: Submission, indexes: range, archive: Archive) -> Iterator[SettledCall]:
        number = submission.id
        rows = {row.position: row for row in archive.jobs([number], (number, indexes[0] - 1), None, len(indexes))}
        for index in indexes:
            if index in submission.held:
                reason = self._store.hold_reason(submission, index)
                yield SettledCall(id=number, index=index, state="held", reason=_shortened(reason))
            elif index in submission.dropped:
                yield SettledCall(id=number, index=index, state="cancelled", reason=submission.drop_reason(index))
            elif row := rows.get(index):
                location = row.record.attempts[-1].call_result if row.record.attempts else None
                why = row.record.reason and _shortened(row.record.reason)
                yield SettledCall(id=number, index=index, state=row.state, reason=why, location=location)
            else:
                yield SettledCall(id=number, index=index, state="failed", reason=NO_RECORD)


def _shortened(reason: Reason) -> Reason:
    return Reason(code=reason.code, message=reason.message[:LONGEST_MESSAGE])
