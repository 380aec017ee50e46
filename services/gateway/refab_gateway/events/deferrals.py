"""Finds the times in which a job was in no queue, because a start condition or its workflow kept it back.

No other job's use of the cluster is to blame for those times. A job joins its queue with the event `build-requested`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from refab_common.contracts.api.replies import WaitCause
from refab_common.contracts.jobs import Job, parse_job_id
from refab_common.contracts.jobs.start_conditions import SAME_INDEX
from refab_common.indexes import Indexes
from refab_common.units import format_time, plural
from refab_gateway.events.index.keys import WantedKeys, keys_to_find

NOT_SUBMITTED = (
    "its workflow had not submitted this job yet, because of a parent, a throttle, a hold or an earlier step"
)
NOT_RESCUED = "it had ended, and was yet to be rescued and queued again"


class Deferral(NamedTuple):
    start: float
    end: float
    cause: WaitCause
    detail: str


class Deferrals:
    """Follows one job in and out of its queue. It must be given the events from the job's submission on."""

    def __init__(self, job: Job, keys: WantedKeys) -> None:
        self._job = job
        self._id = job.id
        """For a workflow's node, this becomes the id of the job that the node submitted last."""
        self._submitted_at = job.submitted_at
        self._periods: list[tuple[float, float, str]] = []
        """The start and the end of each time outside the queue, and the type of the event that began it."""
        self._left_queue: tuple[float, str] | None = None
        spec = job.spec
        self._index = parse_job_id(job.id)[1] or 0
        self._parents = [
            one.partition(":")[2] + (f".{self._index}" if one.startswith(SAME_INDEX) else "") for one in spec.after
        ]
        self._parents_ended_at: list[float] = []
        self._has_other_conditions = bool(spec.begin or spec.singleton or spec.throttle or spec.image_path)
        # A parent can be an array with very many events, so those are read only to tell several conditions apart.
        if self._has_other_conditions:
            keys.add(*(key for parent in self._parents for key in keys_to_find(parent)))

    def add(self, kind: str, data: dict[str, Any], at: float, is_mine: bool) -> None:
        if kind == "job-submitted" and is_mine:
            if data["job"] != self._job.id.partition(".")[0]:
                self._id = data["job"]
                self._submitted_at = at
            self._left_queue = (at, kind)
        elif kind in ("job-released", "job-finished") and is_mine:
            self._end_period(at)
            self._left_queue = (at, kind)
        elif kind == "build-requested":
            if not data.get("rebuild") and _names(data, self._id):
                self._end_period(at)
        elif kind == "jobs-assigned" and is_mine:
            self._end_period(at)
        elif self._ends_a_parent(kind, data):
            self._parents_ended_at.append(at)

    def _ends_a_parent(self, kind: str, data: dict[str, Any]) -> bool:
        if kind == "workflow-finished":
            return data["workflow"] in self._parents
        return kind == "job-finished" and any(_names(data, parent) for parent in self._parents)

    def _end_period(self, at: float) -> None:
        if self._left_queue:
            start, kind = self._left_queue
            self._periods.append((start, at, kind))
        self._left_queue = None

    def result(self, last: float) -> Iterator[Deferral]:
        """Yields the deferrals up to the time `last`. They do not overlap."""
        self._end_period(last)
        yield Deferral(self._job.submitted_at, self._submitted_at, "workflow", NOT_SUBMITTED)
        for start, end, kind in self._periods:
            if start < self._submitted_at or end <= start:
                continue
            if kind == "job-finished":
                yield Deferral(start, end, "held", NOT_RESCUED)
            else:
                yield from self._by_condition(start, end)

    def _by_condition(self, start: float, end: float) -> Iterator[Deferral]:
        """Each moment counts for the first condition that was not met, in the order in which the scheduler checks."""
        spec = self._job.spec
        conditions: list[tuple[float, WaitCause, str]] = []
        if self._parents:
            met_at = max((at for at in self._parents_ended_at if at <= end), default=start)
            more = f" and {plural(len(self._parents) - 1, 'other')}" if self._parents[1:] else ""
            conditions.append((met_at, "dependency", f"it waited for job {self._parents[0]}{more}"))
        if spec.begin:
            conditions.append((spec.begin, "begin-time", f"it was not to begin before {format_time(spec.begin)}"))
        if spec.throttle and self._index not in Indexes.parse(spec.indexes or "0").take(spec.throttle)[0]:
            conditions.append((end, "throttle", f"its array runs at most {plural(spec.throttle, 'job')} at once"))
        elif spec.singleton:
            conditions.append((end, "singleton", "an earlier job of the same name had not ended"))
        elif spec.image_path:
            conditions.append((end, "load", "its image file was being read"))
        elif spec.throttle and not conditions:  # It was held, and later jobs of its array have gone first.
            conditions.append((end, "throttle", f"its array runs at most {plural(spec.throttle, 'job')} at once"))
        if not self._has_other_conditions:
            conditions = [(end, cause, detail) for _, cause, detail in conditions]
        for met_at, cause, detail in conditions:
            if start < (until := min(met_at, end)):
                yield Deferral(start, until, cause, detail)
                start = until


def _names(data: dict[str, Any], id: str) -> bool:
    """Whether an event is about the job, or about any job of the array, that has this id."""
    number, index = parse_job_id(id)
    named_number, named_index = parse_job_id(data["job"])
    if number != named_number or index is None:
        return number == named_number
    if named_index is not None:
        return named_index == index
    return not data.get("indexes") or index in Indexes.parse(data["indexes"])
