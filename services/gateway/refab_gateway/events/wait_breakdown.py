"""Works out from a job's events where the time went between its submission and its last start.

The events are turned into intervals, each with a cause, such as "held from 10:00 to 10:05". Intervals can overlap, and
each moment of the wait is then counted for the one with the lowest rank.
"""

import asyncio
import sqlite3
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

from nats.aio.msg import Msg

from refab_common.bus.wire import name_of
from refab_common.contracts.api.replies import CONDITION_CAUSES, Wait, WaitCause, WaitPart
from refab_common.contracts.jobs import Job
from refab_common.errors import RefabError, Refused
from refab_gateway.auth.callers import Caller
from refab_gateway.backend import Backend
from refab_gateway.events.deferrals import Deferrals
from refab_gateway.events.index.keys import WantedKeys, region_key
from refab_gateway.events.job_filter import JobFilter
from refab_gateway.events.jobs_ahead import JobsAhead
from refab_gateway.events.messages import CLOCK_SKEW_SECONDS, MALFORMED, events_in
from refab_gateway.events.reader import read_events, shortly_before
from refab_gateway.events.stream_reader import Sink
from refab_gateway.queries.attempts import with_attempts
from refab_gateway.queries.jobs import get_job

READ_TIMEOUT = 10.0
JOBS_AHEAD_TO_FOLLOW = 4
"""How many of the jobs before this one on its allocation are looked at first."""

_NEEDED_BY_EVERY_JOB = ("scheduler", "inventory")
# The cause to report for each code with which the scheduler or the accelerator service says why a job waits.
_CAUSE_OF_CODE: dict[str, WaitCause] = {
    **dict.fromkeys(("reserved", "in-order", "making-way", "draining", "quota", "node-cap"), "jobs-ahead"),
    "no-empty-node": "jobs-ahead",
    "reservation-not-started": "begin-time",
    "reservation-out-of-service": "outage",
    **dict.fromkeys(
        ("function-not-loaded", "reprogramming", "load-failed", "image-not-built", "image-building"), "load"
    ),
    **dict.fromkeys(("node-not-ready", "node-failing", "out-of-service", "image-quarantined"), "outage"),
}
_JOBS_AHEAD_DETAIL = "other jobs had the resources, or came first"

# The ranks of intervals. Where several overlap, the first in this list is the cause. LOAD is the programming of a
# region with an image, DISPATCH is the job's way to its worker, and NO_PLACE means that no node could take the job.
# DEFERRED means that it was in no queue.
NODE_DOWN, RUNNING, HELD, DEFERRED, SERVICE_DOWN, LOAD, DISPATCH, NO_PLACE, JOBS_AHEAD = range(9)


class _Interval(NamedTuple):
    rank: int
    start: float
    end: float
    cause: WaitCause | None
    """None while an earlier attempt ran, which does not count as waiting."""
    detail: str = ""


async def break_down_wait(backend: Backend, caller: Caller, id: str) -> Wait:
    job = await get_job(backend, id)
    caller.check_may_read(job)
    job = await with_attempts(backend, job)
    if job.counts is not None:
        raise Refused(f"job {id} is an array; ask about one of its jobs")
    end = _last_start(job)
    if end is None and job.state in ("pending", "held"):
        raise Refused(f"job {id} has not started yet; `refab why {id}` says what it waits for")
    try:
        async with asyncio.timeout(READ_TIMEOUT):
            return await read_wait(backend, job, shortly_before(job), end and end + CLOCK_SKEW_SECONDS)
    except TimeoutError:
        raise RefabError(f"too much happened while job {id} waited; see `refab events story {id}`") from None


async def read_wait(backend: Backend, job: Job, since: float | None, until: float | None) -> Wait:
    """Reads the events that the bus stored between the two times."""
    placements = _Placements(job)
    await read_events(backend, since, until, placements, usage=False, keys=placements.own_keys)
    limit = JOBS_AHEAD_TO_FOLLOW
    while True:
        breakdown = _WaitBreakdown(job, placements, limit)
        with suppress(sqlite3.Error, OSError):  # Without the index, every message is read.
            for allocation, sequence in placements.allocations.items():
                key = f"assigned {allocation}"
                breakdown.keys.first_sequences[key] = await backend.event_index.count_back(key, sequence, limit)
        await read_events(backend, since, until, breakdown, usage=False, keys=breakdown.keys)
        if not breakdown.jobs_ahead.needs_higher_limit:
            return breakdown.result()
        limit *= 8


def with_conditions_as_held(wait: Wait) -> Wait:
    """Merges the parts of `CONDITION_CAUSES` into the part `held`, for a client that would refuse those causes."""
    merged = [part for part in wait.parts if part.cause in (*CONDITION_CAUSES, "held")]
    parts = [part for part in wait.parts if part not in merged]
    if merged:
        seconds = round(sum(part.seconds for part in merged), 6)
        parts.append(WaitPart(cause="held", seconds=seconds, detail=merged[0].detail))
    return Wait(seconds=wait.seconds, parts=tuple(sorted(parts, key=lambda part: -part.seconds)))


def _last_start(job: Job) -> float | None:
    return next((attempt.started_at for attempt in reversed(job.attempts) if attempt.started_at), None)


class _Placements(Sink):
    """A first look at a job's own events, which says what else to read: some causes of a wait come before them.

    For example, a region may have been loaded for another job before this one was assigned to it.
    """

    def __init__(self, job: Job) -> None:
        self.own_keys = WantedKeys()
        self._filter = JobFilter(job.id, keys=self.own_keys, wants_whole_shape=False)
        self.allocations: dict[str, int] = {}
        """For each of its allocations, the sequence of the message that first assigned it there."""
        self.started_tickets: set[int] = set()
        self.keys: list[str] = []
        """The keys in the index of the events about its shapes, its allocations and their regions."""

    def add(self, message: Msg) -> None:
        with suppress(*MALFORMED):
            for event in filter(self._filter.includes, events_in(message)):
                if event["type"] in ("job-submitted", "job-image-read"):
                    self.keys.append(f"reason {event['data']['shape']}")
                elif event["type"] == "job-updated":
                    self.keys.append(f"reason {event['data']['new_shape']}")
                elif event["type"] == "job-started":
                    self.started_tickets.add(event["data"]["ticket"])
                elif event["type"] == "jobs-assigned":
                    allocation = event["data"]["allocation"]
                    self.allocations.setdefault(allocation["id"], message.metadata.sequence.stream)
                    self.keys += (f"request {allocation['id']}", f"assigned {allocation['id']}")
                    for held in filter(None, (*allocation["instances"], allocation["whole"])):
                        self.keys.append(region_key(allocation["node"], held["device"], held["region"]))


class _WaitBreakdown(Sink):
    """The intervals of one job's wait. It must be given the events with its `keys`, from before the submission on."""

    def __init__(self, job: Job, placements: _Placements, jobs_to_follow: int) -> None:
        self._job = job
        self._allocations = placements.allocations
        nodes = {attempt.node for attempt in job.attempts}
        self._needed_services = {*_NEEDED_BY_EVERY_JOB, *(f"worker:{node}" for node in nodes)}
        if job.spec.functions or job.spec.image:
            self._needed_services.add("accelerator")
        self.keys = WantedKeys(placements.keys)
        self.keys.add(*(f"restart {service}" for service in self._needed_services))
        self.keys.add(*(f"unreachable {node}" for node in nodes))
        self._filter = JobFilter(job.id, keys=self.keys, wants_whole_shape=False)
        self.jobs_ahead = JobsAhead(self.keys, placements.started_tickets, jobs_to_follow)
        self._deferrals = Deferrals(job, self.keys)
        self._end = _last_start(job)
        """When the wait ended. For a job that never started, that is when it finished."""
        self._shape: str | None = None
        self._shapes: list[tuple[float, str]] = []
        """Each shape that the job has had, with the time from which it had it."""
        self._intervals: list[_Interval] = []
        self._reasons: defaultdict[str, list[tuple[float, dict[str, str] | None]]] = defaultdict(list)
        """By shape: each time that the reason for having no place changed, and the new reason."""
        self._loads: defaultdict[tuple[str, str, int], list[_Interval]] = defaultdict(list)
        """By region: the times during which an image was being loaded."""
        self._since: dict[object, float] = {}
        """For a region, when its load began. For an allocation, when it was wanted. For a service, its last event."""
        self._unblocked_at: float | None = None
        """Since when nothing has been in the way of the next request for an allocation."""
        self._exited_at = self._requeued_at = 0.0
        self._assigned_allocation: dict[str, Any] | None = None

    def add(self, message: Msg) -> None:
        with suppress(*MALFORMED):
            for event in events_in(message):
                self._add_event(event)

    def _add_event(self, event: dict[str, Any]) -> None:
        kind, data = event["type"], event["data"]
        at = _seconds(event["time"])
        service = name_of(event["source"])
        is_mine = self._filter.includes(event)
        self._deferrals.add(kind, data, at, is_mine)
        # A service that starts says in `away` for how many seconds it was down.
        if kind == "core-restored" and data["away"]:
            self._service_returned(service, max(at - data["away"], self._since.get(service, 0)), at)
        self._since[service] = at
        # A "build" is a try at placing the jobs of a shape, and a "rebuild" is the try that follows a load.
        if kind in ("allocation-failed", "build-deferred") or data.get("rebuild"):
            self._reasons[data["shape"]].append((at, data.get("reason")))
            if data["shape"] == self._shape and kind != "build-deferred":
                self._unblocked_at = at if kind == "build-requested" else None
        elif kind == "node-changed":
            self._node_changed(data["node"], at)
        elif kind in ("reprogram-requested", "device-reprogrammed", "reprogram-failed"):
            self._load_changed(kind, data, at)
        elif kind == "allocation-requested":
            self._requested([one["id"] for one in data["allocations"] if one["shape"] == self._shape], at)
        elif kind == "jobs-assigned" and data["allocation"]["id"] in self._allocations:
            self._assigned(data, is_mine)
        elif kind == "job-exited":
            self.jobs_ahead.note_exit(data["ticket"], _seconds(data["at"]))
            if is_mine:
                self._exited_at = _seconds(data["at"])
        elif is_mine:
            self._job_changed(kind, data, at)

    def _assigned(self, data: dict[str, Any], is_mine: bool) -> None:
        """Follows the jobs that are ahead of this one on an allocation, since it comes free when they have exited."""
        allocation = data["allocation"]
        if (key := f"assigned {allocation['id']}") in self.keys:
            self.jobs_ahead.note_assignment(data)
        if is_mine:
            self._assigned_allocation = allocation
            self.keys.remove(key)

    def _requested(self, allocations: list[str], at: float) -> None:
        """A job's dispatch counts from when nothing was in its way any more. For a retry, that is its last exit."""
        if allocations:
            began = self._exited_at if at == self._requeued_at else self._unblocked_at or at
            self._since |= dict.fromkeys(allocations, began)
            self._unblocked_at = None

    def _job_changed(self, kind: str, data: dict[str, Any], at: float) -> None:
        if kind in ("job-submitted", "job-image-read"):
            self._shape = data["shape"]
            self._shapes.append((at, data["shape"]))
        elif kind == "job-updated":
            self._shape = data["new_shape"]
            self._shapes.append((at, data["new_shape"]))
        elif kind == "job-requeued":
            self._requeued_at = at
            self._exited_at = self._exited_at or at
        elif kind == "job-held":
            self._intervals.append(_Interval(HELD, at, float("inf"), "held", data["reason"]["message"]))
        elif kind in ("job-released", "job-finished"):
            self._intervals = [
                one._replace(end=min(one.end, at)) if one.rank == HELD else one for one in self._intervals
            ]
            if kind == "job-finished" and self._end is None:
                self._end = at
                self.is_complete = True
        elif kind == "job-started" and (allocation := self._assigned_allocation):
            start = _seconds(data["at"])
            node = allocation["node"]
            free = self.jobs_ahead.last_exit_before(data["ticket"]) or self._since.get(allocation["id"], start)
            self._intervals.append(_Interval(DISPATCH, free, start, "dispatch", f"on its way to {node}"))
            # The allocation holds instances of an image's functions, or in `whole` a region to itself.
            for held in filter(None, (*allocation["instances"], allocation["whole"])):
                self._intervals += self._loads[node, held["device"], held["region"]][-1:]

    def _service_returned(self, service: str, start: float, end: float) -> None:
        if service in self._needed_services:
            self._intervals.append(_Interval(SERVICE_DOWN, start, end, "outage", f"the {service} was down"))

    def _node_changed(self, node: dict[str, Any], at: float) -> None:
        for attempt in self._job.attempts:
            start, end = attempt.started_at or self._job.submitted_at, attempt.ended_at or 0
            if node["state"] == "unreachable" and attempt.node == node["name"] and start <= at < end:
                self._intervals.append(_Interval(NODE_DOWN, at, end, "outage", f"{attempt.node} did not answer"))

    def _load_changed(self, kind: str, data: dict[str, Any], at: float) -> None:
        key = (data["region"]["node"], data["region"]["device"], data["region"]["index"])
        if kind == "reprogram-requested":
            self._since[key] = at
        elif kind == "device-reprogrammed":
            detail = f"{data['image']['name']} was loaded on {'/'.join(map(str, key))}"
            self._loads[key].append(_Interval(LOAD, self._since.get(key, at - data["seconds"]), at, "load", detail))

    def result(self) -> Wait:
        if self._shape is None or self._end is None:
            raise Refused(f"the bus no longer has the events of job {self._job.id}")
        first, last = self._job.submitted_at, self._end
        intervals = [*self._intervals, _Interval(JOBS_AHEAD, first, last, "jobs-ahead", _JOBS_AHEAD_DETAIL)]
        intervals += (_Interval(DEFERRED, *deferral) for deferral in self._deferrals.result(last))
        for attempt in self._job.attempts:
            if attempt.started_at:
                intervals.append(_Interval(RUNNING, attempt.started_at, attempt.ended_at or last, None))
        for (since, shape), (until, _) in pairwise([*self._shapes, (last, "")]):
            for (start, reason), (end, _) in pairwise([*self._reasons[shape], (last, None)]):
                if reason and not reason["code"].endswith("-busy") and max(start, since) < min(end, until):
                    cause = _CAUSE_OF_CODE.get(reason["code"], "no-place")
                    intervals.append(_Interval(NO_PLACE, max(start, since), min(end, until), cause, reason["message"]))
        return _sum_by_cause(intervals, first, last)


def _sum_by_cause(intervals: list[_Interval], first: float, last: float) -> Wait:
    """Cuts the time from `first` to `last` wherever an interval begins or ends, and gives each piece one cause."""
    cuts = sorted({min(max(at, first), last) for interval in intervals for at in (interval.start, interval.end)})
    upcoming = sorted(intervals, key=lambda interval: interval.start, reverse=True)
    seconds: defaultdict[WaitCause, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    current: list[_Interval] = []
    for start, end in pairwise(cuts):
        while upcoming and upcoming[-1].start <= start:
            current.append(upcoming.pop())
        current = [interval for interval in current if interval.end >= end]
        decisive = min(current, key=lambda interval: interval.rank)
        if decisive.cause:
            seconds[decisive.cause][decisive.detail] += end - start
    parts = []
    for cause, by_detail in seconds.items():
        longest = max(by_detail, key=by_detail.__getitem__)
        parts.append(WaitPart(cause=cause, seconds=round(sum(by_detail.values()), 6), detail=longest))
    parts.sort(key=lambda part: -part.seconds)
    return Wait(seconds=round(sum(part.seconds for part in parts), 6), parts=tuple(parts))


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()
