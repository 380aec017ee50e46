"""Finds where an export of part of the stream must start so that it can be replayed."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

IN_FLIGHT_SECONDS = 60
"""The steps just after a snapshot take events from before it, so the export starts this much earlier."""

RECENT_SECONDS = 6 * 3600
"""A worker whose last snapshot is this much older than every service's is taken to be gone."""


def replayable_start(restored_events: Iterable[dict[str, Any]]) -> float | None:
    """Returns a time before the last snapshot of every service, or None if there is no snapshot.

    `restored_events` are the `core-restored` events up to the time that the user asked for.
    """
    latest: dict[str, float] = {}
    for event in restored_events:
        if event["data"]["parts"]:  # The number of events that follow with a snapshot of the core's records.
            latest[event["source"].partition("/")[0]] = datetime.fromisoformat(event["time"]).timestamp()
    of_services = [time for name, time in latest.items() if not name.startswith("worker:")]
    if not of_services:
        return None
    return min(time for time in latest.values() if time >= min(of_services) - RECENT_SECONDS) - IN_FLIGHT_SECONDS
