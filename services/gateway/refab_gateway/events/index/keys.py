"""Says under which keys an event is indexed, and keeps track of the keys that a reader wants.

A key is a kind and a name, such as `job 42` or `region n1/fpga0/0`. The index only narrows the search, and the filters
decide, so an event may have more keys than it needs. If you change the keys, change the `FILE_NAME` of the index too,
so that gateways build their index again.

These kinds of key do not explain themselves:

- `members 42` finds the events about the jobs of array 42, or about the nodes of workflow 42.
- `cause ID` finds some of the events that the event with that id has caused, such as the load of a region.
- `requested SHAPE` finds the requests for allocations of that shape.
- `reason SHAPE` finds the events that say why the jobs of that shape wait.
- `restart SERVICE` finds the starts of a service after a time without a leader.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from nats.aio.msg import Msg
from pydantic_core import from_json

from refab_common.bus.wire import name_of, type_in
from refab_common.contracts.events import StateRecorded, StepRecorded
from refab_gateway.events.messages import MALFORMED

MALFORMED_KEY = "malformed"
"""The key of a message that cannot be read, and that could therefore be about any job."""


def keys_to_find(id: str) -> list[str]:
    """The keys of the events that name a job, an array, a workflow or a workflow's node."""
    submission, _, index = id.partition(".")
    return [f"job {submission}", _member_key(submission, index) if index else f"members {submission}"]


def _member_key(submission: str, index: str) -> str:
    """A hundred neighbouring members of an array share a key, so a message about many of them has only a few keys."""
    return f"members {submission}.{index[:-2]}"


def region_key(node: str, device: str, index: int) -> str:
    return f"region {node}/{device}/{index}"


def keys_of_message(message: Msg) -> set[str]:
    keys: set[str] = set()
    try:
        if type_in(message.subject) not in (StepRecorded.type, StateRecorded.type):
            for event in from_json(message.data):
                keys.update(keys_of_event(event))
    except MALFORMED:
        keys.add(MALFORMED_KEY)
    return keys


def keys_of_event(event: dict[str, Any]) -> Iterator[str]:
    kind, data = event["type"], event["data"]
    if data.get("job"):
        yield from _keys_of_job(data["job"])
    # An event about assigned jobs lists their attempts as `runs`, either directly or in each of its `batches`.
    for batch in data.get("batches", (data,)):
        for run in batch.get("runs", ()):
            yield from _keys_of_job(run["job"])
    if "workflow" in data:
        yield from _keys_in_workflow(data)
    if kind == "job-submitted":
        if name_of(event.get("cause", "")) == "workflow":
            yield f"cause {event['cause']}"
    elif "shape" in data:
        yield f"shape {data['shape']}"
        if kind in ("allocation-failed", "build-deferred") or data.get("rebuild"):
            yield f"reason {data['shape']}"
    if data.get("allocation") or "allocations" in data:
        yield from _keys_of_allocations(kind, data)
    if region := data.get("region"):
        yield region_key(region["node"], region["device"], region["index"])
        yield f"cause {event.get('cause')}"
    if isinstance(image := data.get("image"), dict):
        yield f"image {image['name']}"
        yield from (f"function {name}" for name in image["functions"])
    if kind == "core-restored" and data["away"]:
        yield f"restart {name_of(event['source'])}"
    if kind == "node-changed" and data["node"]["state"] == "unreachable":
        yield f"unreachable {data['node']['name']}"


def _keys_of_job(id: str) -> tuple[str, ...]:
    submission, _, index = id.partition(".")
    return (f"members {submission}", _member_key(submission, index)) if index else (f"job {id}",)


def _keys_in_workflow(data: dict[str, Any]) -> Iterator[str]:
    """An event names a workflow's node by a ticket, which is NODE_NUMBER:STEP, or else by its name."""
    workflow = data["workflow"]
    if tickets := [data["ticket"]] if "ticket" in data else data.get("tickets"):
        for ticket in tickets:
            yield from _keys_of_job(f"{workflow}.{ticket.partition(':')[0]}")
    elif data.get("node"):
        yield from (f"members {workflow}", f"node {workflow} {data['node']}")
    else:
        yield f"job {workflow}"


def _keys_of_allocations(kind: str, data: dict[str, Any]) -> Iterator[str]:
    """`request` covers the making of an allocation, `assigned` the jobs that it is given, and `allocation` its end."""
    if kind == "jobs-assigned":
        yield f"assigned {data['allocation']['id']}"
    elif "allocations" in data:
        for one in data["allocations"]:
            yield f"request {one if isinstance(one, str) else one['id']}"
            if kind == "allocation-requested":
                yield from (f"shape {one['shape']}", f"requested {one['shape']}")
    elif kind == "allocation-abandoned" or "region" in data:
        yield f"request {data['allocation']}"
    elif "runs" not in data and "job" not in data:
        yield f"allocation {data['allocation']}"


class WantedKeys:
    """The keys whose messages a filter needs next. The filter changes them as it follows a job.

    Several filters may share them, so a key stays wanted until it has been removed as often as it was added.
    """

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._counts: Counter[str] = Counter()
        self._new: set[str] = set()
        self.first_sequences: dict[str, int] = {}
        """For some keys, the sequence before which their messages are not needed."""
        self.add(*keys)

    def __contains__(self, key: str) -> bool:
        return self._counts[key] > 0

    def __iter__(self) -> Iterator[str]:
        return iter(+self._counts)

    def add(self, *keys: str) -> None:
        self._new.update(key for key in keys if key not in self)
        self._counts.update(keys)

    def remove(self, *keys: str) -> None:
        self._counts.subtract(keys)

    def take_new(self) -> set[str]:
        """Returns the keys that have become wanted since the last call."""
        new, self._new = self._new, set()
        return new
