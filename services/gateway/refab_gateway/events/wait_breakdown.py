"""Where the time went between a job's submission and its last start."""

from collections import defaultdict
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

from refab_common.bus.wire import name_of
from refab_common.contracts.api.replies import Wait, WaitCause, WaitPart
from refab_common.contracts.jobs import Job
from refab_gateway.events.job_filter import Story

_ON_ITS_PATH = ("scheduler", "inventory")
_CAUSE_OF_CODE: dict[str, WaitCause] = {
    **dict.fromkeys(("reserved", "in-order", "making-way", "draining", "quota", "node-cap"), "jobs-ahead"),
    **dict.fromkeys(
        ("function-not-loaded", "reprogramming", "load-failed", "image-not-built", "image-building"), "load"
    ),
    **dict.fromkeys(("node-not-ready", "node-failing", "out-of-service", "image-quarantined"), "outage"),
}
_AHEAD = "other jobs had the resources, or came first"

# Where several hold at once, the first of these is the cause.
NODE_AWAY, RUNNING, HELD, SERVICE_AWAY, LOAD, DISPATCH, QUEUED = range(7)


class _Stretch(NamedTuple):
    rank: int
    start: float
    end: float
    cause: WaitCause | None
    detail: str = ""


def wait_ends(job: Job) -> float | None:
    """At its last start. None if it has had none."""
    return next((attempt.started_at for attempt in reversed(job.attempts) if attempt.started_at), None)


class WaitSplitter:
    """Is shown every event from shortly before the submission, in order."""

    def __init__(self, job: Job) -> None:
        self._job, self._story = job, Story(job.id)
        self._end = wait_ends(job)
        self._shape: str | None = None
        self._stretches: list[_Stretch] = []
        self._verdicts: defaultdict[str, list[tuple[float, dict[str, str] | None]]] = defaultdict(list)
        self._loads: defaultdict[tuple[str, str, int], list[_Stretch]] = defaultdict(list)
        self._since: dict[object, float] = {}
        """When a hold, a load or a node's silence began; when an allocation came free; when a service was heard."""
        self._lane_of: dict[str, str] = {}
        self._ready: float | None = None
        """Since when the next claim has had nothing in its way."""
        self._exited = self._requeued = 0.0
        self._mine: dict[str, Any] | None = None

    @property
    def is_complete(self) -> bool:
        """For a job that never started, once its end has been seen."""
        return self._end is not None and wait_ends(self._job) is None

    def add(self, event: dict[str, Any]) -> None:
        kind, data, at = event["type"], event["data"], datetime.fromisoformat(event["time"]).timestamp()
        service, is_mine = name_of(event["source"]), self._story.includes(event)
        if kind == "core-restored" and data["away"]:
            self._service_returned(service, max(at - data["away"], self._since.get(service, 0)), at)
        self._since[service] = at
        if kind in ("allocation-failed", "build-deferred") or data.get("rebuild"):
            self._verdicts[data["shape"]].append((at, data.get("reason")))
            if data["shape"] == self._shape and kind != "build-deferred":
                self._ready = at if kind == "build-requested" else None
        elif kind == "node-changed":
            self._node_changed(data["node"], at)
        elif kind in ("reprogram-requested", "device-reprogrammed", "reprogram-failed"):
            self._load_changed(kind, data, at)
        elif kind == "allocation-requested":
            self._claimed([claim["id"] for claim in data["allocations"] if claim["shape"] == self._shape], at)
        elif kind == "jobs-assigned" and data["allocation"]["shape"] == self._shape:
            allocation = data["allocation"]
            self._lane_of |= {run["job"]: allocation["id"] for batch in data["batches"] for run in batch["runs"]}
            self._mine = allocation if is_mine else self._mine
        elif kind == "job-exited" and (lane := self._lane_of.pop(data["job"], None)):
            self._since[lane] = datetime.fromisoformat(data["at"]).timestamp()
            self._exited = self._since[lane] if is_mine else self._exited
        elif is_mine:
            self._job_changed(kind, data, at)

    def _claimed(self, allocations: list[str], at: float) -> None:
        if allocations:
            self._since |= dict.fromkeys(allocations, self._exited if at == self._requeued else self._ready or at)
            self._ready = None

    def _job_changed(self, kind: str, data: dict[str, Any], at: float) -> None:
        if kind in ("job-submitted", "job-image-read"):
            self._shape = data["shape"]
        elif kind == "job-requeued":
            self._requeued, self._exited = at, self._exited or at
        elif kind == "job-held":
            self._stretches.append(_Stretch(HELD, at, float("inf"), "held", data["reason"]["message"]))
        elif kind == "job-released":
            self._stretches = [s._replace(end=min(s.end, at)) if s.rank == HELD else s for s in self._stretches]
        elif kind == "job-finished" and self._end is None:
            self._end = at
        elif kind == "job-started" and (allocation := self._mine):
            start, node = datetime.fromisoformat(data["at"]).timestamp(), allocation["node"]
            free = self._since.get(allocation["id"], start)
            self._stretches.append(_Stretch(DISPATCH, free, start, "dispatch", f"on its way to {node}"))
            for held in filter(None, (*allocation["instances"], allocation["whole"])):
                self._stretches += self._loads[node, held["device"], held["region"]][-1:]

    def _service_returned(self, service: str, start: float, end: float) -> None:
        spec, nodes = self._job.spec, (f"worker:{attempt.node}" for attempt in self._job.attempts)
        if service in (*_ON_ITS_PATH, *nodes) or (service == "accelerator" and (spec.functions or spec.image)):
            self._stretches.append(_Stretch(SERVICE_AWAY, start, end, "outage", f"the {service} was down"))

    def _node_changed(self, node: dict[str, Any], at: float) -> None:
        for attempt in self._job.attempts:
            start, end = attempt.started_at or self._job.submitted_at, attempt.ended_at or 0
            if node["state"] == "unreachable" and attempt.node == node["name"] and start <= at < end:
                self._stretches.append(_Stretch(NODE_AWAY, at, end, "outage", f"{attempt.node} did not answer"))

    def _load_changed(self, kind: str, data: dict[str, Any], at: float) -> None:
        key = (data["region"]["node"], data["region"]["device"], data["region"]["index"])
        if kind == "reprogram-requested":
            self._since[key] = at
        elif kind == "device-reprogrammed":
            detail = f"{data['image']['name']} was loaded on {'/'.join(map(str, key))}"
            self._loads[key].append(_Stretch(LOAD, self._since.get(key, at - data["seconds"]), at, "load", detail))

    def split(self) -> Wait | None:
        """None if the bus no longer has the job's events."""
        first, last = self._job.submitted_at, self._end
        if self._shape is None or last is None:
            return None
        stretches = [*self._stretches, _Stretch(QUEUED + 1, first, last, "jobs-ahead", _AHEAD)]
        stretches += [
            _Stretch(RUNNING, a.started_at, a.ended_at or last, None) for a in self._job.attempts if a.started_at
        ]
        for (start, reason), (end, _) in pairwise([*self._verdicts[self._shape], (last, None)]):
            if reason and not reason["code"].endswith("-busy"):
                cause = _CAUSE_OF_CODE.get(reason["code"], "no-place")
                stretches.append(_Stretch(QUEUED, start, end, cause, reason["message"]))
        moments = sorted({min(max(at, first), last) for stretch in stretches for at in (stretch.start, stretch.end)})
        stretches.sort(key=lambda stretch: stretch.start, reverse=True)
        shares: defaultdict[WaitCause, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        begun: list[_Stretch] = []
        for start, end in pairwise(moments):
            while stretches and stretches[-1].start <= start:
                begun.append(stretches.pop())
            begun = [stretch for stretch in begun if stretch.end >= end]
            if (top := min(begun, key=lambda stretch: stretch.rank)).cause:
                shares[top.cause][top.detail] += end - start
        parts = [
            WaitPart(cause=cause, seconds=round(sum(by.values()), 6), detail=max(by, key=by.__getitem__))
            for cause, by in shares.items()
        ]
        parts.sort(key=lambda part: -part.seconds)
        return Wait(seconds=round(sum(part.seconds for part in parts), 6), parts=tuple(parts))
