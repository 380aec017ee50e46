"""Which events concern a job, any job of an array, or a workflow."""

from typing import Any

from refab_common.contracts.jobs import JobSpec, parse_job_id
from refab_common.indexes import MAX_INDEX, Indexes

_EVERY_INDEX = Indexes(((0, MAX_INDEX),))
_STARTS_A_WAIT = ("job-requeued", "job-released")
_ENDS_A_WAIT = ("job-started", "job-held", "job-finished")
_ENDS_A_LOAD = ("device-reprogrammed", "reprogram-failed", "region-lock-refused", "region-unlock-requested")


class Story:
    """Is shown every event from the start, in order, because what concerns a job depends on whether it waits.

    A job that is not of an array counts as index 0.
    """

    def __init__(self, id: str, name: str | None = None) -> None:
        """A workflow says how a node ended by its `name`."""
        self._name = name
        submission, index = parse_job_id(id)
        self._submission = str(submission)
        self._indexes = _EVERY_INDEX if index is None else Indexes.one(index)
        self._waiting = Indexes()
        self._shape: str | None = None
        self._functions: set[str] = set()
        self._image: str | None = None
        self._shape_events: set[str] = set()
        self._claims: set[str] = set()
        self._allocations: set[str] = set()
        self._regions: list[dict[str, Any]] = []
        self._ticket = "" if index is None else f"{index}:"
        self._requests: set[str] = set()
        self._members: set[str] = set()
        self._tries: list[Story] = []
        """Of a node's jobs. A whole workflow has too many to show each every event."""

    def includes(self, event: dict[str, Any]) -> bool:
        kind, data = event["type"], event["data"]
        if data.get("workflow") == self._submission:
            is_mine = self._concerns_the_node(data)
            if is_mine and kind == "node-job-requested":
                self._requests.add(event["id"])
            return is_mine
        if kind == "job-submitted" and event.get("cause") in self._requests:
            self._members.add(data["job"])
            if self._ticket:
                self._tries.append(Story(data["job"]))
        if self._tries:
            return sum(one.includes(event) for one in self._tries) > 0  # Each must see it.
        if self._members:
            return (data.get("job") or "").partition(".")[0] in self._members
        if kind == "job-submitted":
            return self._submitted(data)
        if kind == "job-image-read":
            if is_mine := data["job"] == self._submission:
                self._shape = data["shape"]
            return is_mine
        if "build" in data and "image" in data and self._image_build_changed(data):
            return True
        if "shape" in data:
            if is_mine := bool(self._waiting) and data["shape"] == self._shape:
                self._shape_events.add(event["id"])
            return is_mine
        if data.get("job"):
            return self._job_changed(kind, data)
        if "region" in data:
            return self._region_changed(kind, data, event.get("cause"))
        if kind == "jobs-assigned":
            if is_mine := any(self._among(run) for batch in data["batches"] for run in batch["runs"]):
                self._allocations.add(data["allocation"]["id"])
            return is_mine
        if "runs" in data:
            return any(map(self._among, data["runs"]))
        if kind == "allocation-requested" and self._waiting:
            self._claims |= {claim["id"] for claim in data["allocations"] if claim["shape"] == self._shape}
        if "allocations" in data:
            return any(_id_of(claim) in self._claims for claim in data["allocations"])
        return data.get("allocation") in (self._claims if kind == "allocation-abandoned" else self._allocations)

    def _image_build_changed(self, data: dict[str, Any]) -> bool:
        """An image build concerns the jobs that wait for one of the image's functions, or for the image itself."""
        image = data["image"]
        return bool(self._waiting and (image["name"] == self._image or self._functions & image["functions"].keys()))

    def _concerns_the_node(self, data: dict[str, Any]) -> bool:
        """What happens to the whole workflow is all the story of a node that has no job yet."""
        if not self._ticket:
            return True
        if tickets := [data["ticket"]] if "ticket" in data else data.get("tickets"):
            return any(ticket.startswith(self._ticket) for ticket in tickets)
        return data.get("node") in (None, self._name)

    def _among(self, data: dict[str, Any]) -> Indexes:
        """Those of the story's jobs that the data names."""
        submission, _, index = data["job"].partition(".")
        if submission != self._submission:
            return Indexes()
        named = index or data.get("indexes")
        return self._indexes & Indexes.parse(named) if named else self._indexes

    def _submitted(self, data: dict[str, Any]) -> bool:
        if data["job"] != self._submission:
            return False
        spec = data["spec"]
        self._shape, self._functions = data["shape"], set(spec["functions"])
        self._image = spec["image"]["name"] if spec.get("image") else None
        self._indexes &= Indexes.parse(JobSpec.model_validate(spec, extra="ignore").indexes or "0")
        self._waiting = Indexes() if spec["hold"] else self._indexes
        return True

    def _job_changed(self, kind: str, data: dict[str, Any]) -> bool:
        if not (indexes := self._among(data)):
            return False
        if kind in _STARTS_A_WAIT:
            self._waiting |= indexes
        elif kind in _ENDS_A_WAIT:
            self._waiting -= indexes
        return True

    def _region_changed(self, kind: str, data: dict[str, Any], cause: str | None) -> bool:
        region, image = data["region"], data.get("image")
        if region not in self._regions:
            offered = image["functions"] if isinstance(image, dict) else ()
            is_for_it = cause in self._shape_events or data.get("allocation") in self._claims
            if not (self._waiting and (is_for_it or self._functions.intersection(offered))):
                return False
            self._regions.append(region)
        if kind in _ENDS_A_LOAD:
            self._regions.remove(region)
        return True


def _id_of(allocation: dict[str, Any] | str) -> str:
    return allocation if isinstance(allocation, str) else allocation["id"]
