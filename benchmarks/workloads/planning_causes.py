"""Splits the waiting in a simulated schedule by what the regions were doing meanwhile."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

Schedule = list[dict[str, Any]]

LOADING, BUSY, ABSENT = "its function was loading", "its function was busy", "its function was not loaded"


def wait_by_cause(
    jobs: list[dict[str, Any]], schedule: Schedule, images: Mapping[str, Mapping[str, int]]
) -> dict[str, float]:
    """Returns the parts of the mean wait, for regions that start blank.

    If six jobs wait for a function and an image with four instances of it is being loaded, four count as waiting for
    the load. The other two count as busy if some region holds the function, and otherwise as not loaded.
    """
    waiting: Counter[str] = Counter()
    loading: Counter[str] = Counter()
    loaded: Counter[str] = Counter()
    functions = {job["id"]: job["function"] for job in jobs}
    changes: list[tuple[float, Counter[str], Mapping[str, int], int]] = [
        (job["submit"], waiting, {job["function"]: 1}, 1) for job in jobs
    ]
    held: dict[tuple[str, str, int], Mapping[str, int]] = {}
    for entry in schedule:
        start, end = entry["start"], entry["end"]
        if entry["kind"] == "run":
            changes.append((start, waiting, {functions[entry["job"]]: 1}, -1))
            continue
        region, image = (entry["node"], entry["device"], entry["region"]), images[entry["image"]]
        changes += [(start, loaded, held.get(region, {}), -1), (start, loading, image, 1)]
        changes += [(end, loading, image, -1), (end, loaded, image, 1)]
        held[region] = image

    totals, previous = dict.fromkeys((LOADING, BUSY, ABSENT), 0.0), 0.0
    for moment, counter, counts, sign in sorted(changes, key=lambda change: change[0]):
        for function, count in waiting.items():
            covered = min(count, loading[function])
            totals[LOADING] += covered * (moment - previous)
            totals[BUSY if loaded[function] else ABSENT] += (count - covered) * (moment - previous)
        counter.update({function: sign * count for function, count in counts.items()})
        previous = moment
    return {cause: total / len(jobs) for cause, total in totals.items()}
