"""Selects the events that concern a job, any job of an array, a workflow or one of a workflow's nodes."""

from typing import Any

from refab_common.contracts.jobs import JobSpec, parse_job_id
from refab_common.indexes import MAX_INDEX, Indexes
from refab_gateway.events.index.keys import WantedKeys, keys_to_find, region_key

_EVERY_INDEX = Indexes(((0, MAX_INDEX),))
_STARTS_A_WAIT = ("job-requeued", "job-released")
_ENDS_A_WAIT = ("job-started", "job-held", "job-finished")
_ENDS_A_LOAD = ("device-reprogrammed", "reprogram-failed", "region-lock-refused", "region-unlock-requested")


class JobFilter:
    """A filter for the events of one id, which must be shown them in order from the submission on.

    Many events do not name a job. For example, the load of an image concerns a job only if the job is waiting for one
    of the image's functions at that moment. The filter therefore follows the job's state, and remembers the allocations
    and regions that were meant for it. A job that is not part of an array counts as index 0.

    It keeps `keys` up to date, so that it can be spared every event that has none of those keys in the index.
    """

    def __init__(
        self, id: str, name: str | None = None, keys: WantedKeys | None = None, wants_whole_shape: bool = True
    ) -> None:
        """`name` is needed for a workflow's node, because the event of a node's end gives only its name.

        Each submission of the same shape causes an event about that shape. Without `wants_whole_shape`, the keys of a
        waiting job cover only the requests for allocations.
        """
        self._wants_whole_shape = wants_whole_shape
        self._name = name
        self._keys = keys or WantedKeys()
        self._keys_while_waiting: list[str] = []
        submission, index = parse_job_id(id)
        self._submission = str(submission)
        self._keys.add(*keys_to_find(self._submission if index is None else f"{submission}.{index}"))
        self._keys.add(f"node {submission} {name}")
        self._indexes = _EVERY_INDEX if index is None else Indexes.one(index)
        self._waiting = Indexes()
        """Those of the indexes that are waiting for a place."""
        self._shape: str | None = None
        self._functions: set[str] = set()
        self._image: str | None = None
        self._shape_events: set[str] = set()
        """The ids of the events about the job's shape. A region's event may have one as the `cause` that led to it."""
        self._requested_allocations: set[str] = set()
        """The allocations that were requested for its shape while it waited."""
        self._allocations: set[str] = set()
        """The allocations that it was assigned to."""
        self._regions: list[dict[str, Any]] = []
        """The regions that are being loaded for it."""
        self._ticket_prefix = "" if index is None else f"{index}:"
        """For a workflow's node: the start of each *ticket*, the NODE_NUMBER:STEP that names a request for a job."""
        self._job_requests: set[str] = set()
        """The ids of the events in which the workflow or node asked for a job."""
        self._workflow_jobs: set[str] = set()
        self._node_job_filters: list[JobFilter] = []
        """A filter for each job of a node. A whole workflow has too many jobs for that, and goes by their ids."""

    def includes(self, event: dict[str, Any]) -> bool:
        kind, data = event["type"], event["data"]
        if data.get("workflow") == self._submission:
            is_mine = self._concerns_the_node(data)
            if is_mine and kind == "node-job-requested":
                self._job_requests.add(event["id"])
                self._keys.add(f"cause {event['id']}")
            return is_mine
        if kind == "job-submitted" and event.get("cause") in self._job_requests:
            self._workflow_jobs.add(data["job"])
            self._keys.add(*keys_to_find(data["job"]))
            if self._ticket_prefix:
                self._node_job_filters.append(JobFilter(data["job"], None, self._keys, self._wants_whole_shape))
        if self._node_job_filters:
            verdicts = [one.includes(event) for one in self._node_job_filters]  # Each must see the event.
            return any(verdicts)
        if self._workflow_jobs:
            return (data.get("job") or "").partition(".")[0] in self._workflow_jobs
        return self._concerns_the_job(event)

    def _concerns_the_job(self, event: dict[str, Any]) -> bool:
        kind, data = event["type"], event["data"]
        if kind == "job-submitted":
            return self._submitted(data)
        if kind == "job-image-read":
            is_mine: bool = data["job"] == self._submission
            if is_mine:
                self._shape = data["shape"]
                self._set_waiting(self._waiting)
            return is_mine
        if "build" in data and "image" in data and self._waits_for_image(data):
            return True
        if "shape" in data:
            if is_mine := bool(self._waiting) and data["shape"] == self._shape:
                self._shape_events.add(event["id"])
                self._keys.add(f"cause {event['id']}")
            return is_mine
        if data.get("job"):
            return self._job_changed(kind, data)
        if "region" in data:
            return self._region_changed(kind, data, event.get("cause"))
        # A batch holds jobs of one submission, and each of its `runs` names one attempt of a job.
        if kind == "jobs-assigned":
            if is_mine := any(self._named_in(run) for batch in data["batches"] for run in batch["runs"]):
                self._allocations.add(data["allocation"]["id"])
                self._keys.add(f"allocation {data['allocation']['id']}")
            return is_mine
        if "runs" in data:
            return any(map(self._named_in, data["runs"]))
        if kind == "allocation-requested" and self._waiting:
            requested = {one["id"] for one in data["allocations"] if one["shape"] == self._shape}
            self._requested_allocations |= requested
            self._keys.add(*(f"request {id}" for id in requested))
        if "allocations" in data:
            return any(_id_of(one) in self._requested_allocations for one in data["allocations"])
        own = self._requested_allocations if kind == "allocation-abandoned" else self._allocations
        return data.get("allocation") in own

    def _set_waiting(self, waiting: Indexes) -> None:
        self._waiting = waiting
        keys = [f"shape {self._shape}", f"image {self._image}", *(f"function {name}" for name in self._functions)]
        if not self._wants_whole_shape:
            keys = [f"requested {self._shape}"]
        keys = keys if waiting else []
        self._keys.add(*keys)
        self._keys.remove(*self._keys_while_waiting)
        self._keys_while_waiting = keys

    def _waits_for_image(self, data: dict[str, Any]) -> bool:
        """An image build concerns the jobs that wait for one of the image's functions, or for the image itself."""
        image = data["image"]
        return bool(self._waiting and (image["name"] == self._image or self._functions & image["functions"].keys()))

    def _concerns_the_node(self, data: dict[str, Any]) -> bool:
        """An event about the whole workflow concerns each of its nodes, unless it names others."""
        if not self._ticket_prefix:
            return True
        if tickets := [data["ticket"]] if "ticket" in data else data.get("tickets"):
            return any(ticket.startswith(self._ticket_prefix) for ticket in tickets)
        return data.get("node") in (None, self._name)

    def _named_in(self, data: dict[str, Any]) -> Indexes:
        """Those of the filter's indexes that the data names."""
        submission, _, index = data["job"].partition(".")
        if submission != self._submission:
            return Indexes()
        named = index or data.get("indexes")
        return self._indexes & Indexes.parse(named) if named else self._indexes

    def _submitted(self, data: dict[str, Any]) -> bool:
        if data["job"] != self._submission:
            return False
        spec = data["spec"]
        self._shape = data["shape"]
        self._functions = set(spec["functions"])
        self._image = spec["image"]["name"] if spec.get("image") else None
        self._indexes &= Indexes.parse(JobSpec.model_validate(spec, extra="ignore").indexes or "0")
        self._set_waiting(Indexes() if spec["hold"] else self._indexes)
        return True

    def _job_changed(self, kind: str, data: dict[str, Any]) -> bool:
        if not (indexes := self._named_in(data)):
            return False
        if kind == "job-updated" and not self._waiting - indexes:  # The filter can follow only one shape.
            self._shape = data["new_shape"]
            self._functions = set(data["changes"].get("functions", self._functions))
            self._set_waiting(self._waiting)
        elif kind in _STARTS_A_WAIT:
            self._set_waiting(self._waiting | indexes)
        elif kind in _ENDS_A_WAIT:
            self._set_waiting(self._waiting - indexes)
        return True

    def _region_changed(self, kind: str, data: dict[str, Any], cause: str | None) -> bool:
        region, image = data["region"], data.get("image")
        key = region_key(region["node"], region["device"], region["index"])
        if region not in self._regions:
            offered = image["functions"] if isinstance(image, dict) else ()
            is_for_it = cause in self._shape_events or data.get("allocation") in self._requested_allocations
            if not (self._waiting and (is_for_it or self._functions.intersection(offered))):
                return False
            self._regions.append(region)
            self._keys.add(key)
        if kind in _ENDS_A_LOAD:
            self._regions.remove(region)
            self._keys.remove(key)
        return True


def _id_of(allocation: dict[str, Any] | str) -> str:
    return allocation if isinstance(allocation, str) else allocation["id"]
