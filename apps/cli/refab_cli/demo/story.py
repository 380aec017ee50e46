"""Puts the main events of a demo into words."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from refab_cli.output import format_functions
from refab_common.contracts import events, image_builds
from refab_common.contracts.base import Message
from refab_common.units import plural


def story_rows(stream: Iterable[dict[str, Any]], driver: str = "emulated") -> Iterator[tuple[str, str, str]]:
    """Yields the time since the first submission, the type and the meaning of each event that is worth telling.

    A *rebuild* is the try at placing a job that follows a load. It has nothing to do with building an image.
    """
    start = None
    functions: dict[str, str] = {}
    already_yielded: set[tuple[str, str]] = set()
    for cloud_event in stream:
        event = Message.registry[cloud_event["type"]].model_validate(cloud_event["data"])
        match event:
            case events.JobSubmitted() if event.spec.functions:
                function = functions[event.shape] = functions[event.job] = next(iter(event.spec.functions))
                text = f"job {event.job} needs {function}"
                if event.spec.array:
                    text = f"array {event.job}: {plural(event.jobs, 'job')}, each needing {function}"
            case image_builds.ImageBuildRequested():
                tools = ", ".join(f"{tool} {version}" for tool, version in event.tools.items())
                text = f"image {event.image.name} is to be built with {tools}"
            case image_builds.ImageBuilt():
                text = f"job {event.job} has built image {event.image.name} (SHA-256 {event.image.file:.12})"
            case events.AllocationFailed():
                text = f"job {event.job}: {event.reason.message}"
            case events.DeviceReprogrammed():
                text = f"{driver} {event.region} offers {format_functions(event.image.functions)}"
            case events.BuildRequested(rebuild=True):
                text = f"rebuild of the {functions[event.shape]} request on {event.region}"
            case events.JobStarted() if event.job.partition(".")[0] in functions:
                text = f"the first {functions[event.job.partition('.')[0]]} job runs"
            case _:
                continue
        if (event.type, text) not in already_yielded:
            already_yielded.add((event.type, text))
            at = datetime.fromisoformat(cloud_event["time"])
            start = start or at
            yield f"{(at - start).total_seconds():.2f}s", event.type, text
