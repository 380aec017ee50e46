"""The demo's events, in words."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from refab_cli.output import format_functions
from refab_common.contracts import events
from refab_common.contracts.base import Message
from refab_common.units import plural


def tell(stream: Iterable[dict[str, Any]]) -> Iterator[tuple[str, str, str]]:
    """The time since the first submission, the type and the meaning of each event that moves the story on."""
    start = None
    functions: dict[str, str] = {}
    told: set[tuple[str, str]] = set()
    for cloud_event in stream:
        event = Message.registry[cloud_event["type"]].model_validate(cloud_event["data"])
        match event:
            case events.JobSubmitted():
                functions[event.shape] = functions[event.job] = next(iter(event.spec.functions))
                text = f"array {event.job}: {plural(event.jobs, 'job')}, each needing {functions[event.job]}"
            case events.AllocationFailed():
                text = f"job {event.job}: {event.reason.message}"
            case events.DeviceReprogrammed():
                text = f"emulated {event.region} offers {format_functions(event.image.functions)}"
            case events.BuildRequested(rebuild=True):
                text = f"rebuild of the {functions[event.shape]} request on {event.region}"
            case events.JobStarted():
                text = f"the first {functions[event.job.partition('.')[0]]} job runs"
            case _:
                continue
        if (event.type, text) not in told:
            told.add((event.type, text))
            at = datetime.fromisoformat(cloud_event["time"])
            start = start or at
            yield f"{(at - start).total_seconds():.2f}s", event.type, text
