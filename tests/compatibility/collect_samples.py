"""Runs decision tests of the first release, and keeps samples of the records and messages that their cores see.

`make_busy_fixture.py` runs this, because a real cluster has some kinds of record only for an instant or after a fault.
Its imports are those of the release, so they must not follow today's renamings.
"""

import json
import sys
from collections import defaultdict
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pytest

import refab_common
from refab_common.contracts.requests.runtime import BadEvent
from refab_common.core import Core, StepRaised
from refab_simulator.cluster import MemoryCluster

TOPICS = (
    "restores workflows pools pool_faults quarantine overuse failures gangs evictions waiting_for_jobs whole_regions "
    "functions node_changes namespaces staging"
)
MOST_OF_A_KIND, LONGEST_SAMPLE = 8, 4000


def filled_fields(value, path=""):
    """The paths within a JSON value that hold something other than null, zero or nothing."""
    if isinstance(value, dict):
        return {found for key, inner in value.items() for found in filled_fields(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for inner in value for found in filled_fields(inner, path)}
    return {path} if value else set()


class Samples:
    """A few values of each kind. A value is kept if it fills a field that no earlier one of its kind has filled."""

    def __init__(self):
        self.kept, self._filled = defaultdict(list), defaultdict(set)

    def offer(self, kind: tuple[str, str], key: str, text: str) -> None:
        if len(self.kept[kind]) < MOST_OF_A_KIND and len(text) <= LONGEST_SAMPLE:
            filled = filled_fields(value := json.loads(text))
            if not self.kept[kind] or filled - self._filled[kind]:
                self._filled[kind] |= filled
                self.kept[kind].append({"of": kind[0], "kind": kind[1], "key": key, "value": value})


def collect(scratch: str) -> Samples:
    samples, real_step, real_restore = Samples(), Core.step, Core.restore

    def step(core, now, inputs):
        made = real_step(core, now, inputs)
        for message in (*(taken.body for taken in inputs), *(event for event, _ in made.events)):
            samples.offer(("message", message.type), "", message.model_dump_json())
        for (kind, key), body in core.changes(made).items():
            if body is not None:
                samples.offer((core.name, kind), key, body)
        return made

    def restore(core, snapshot):
        for key, body in snapshot.get("restoration", {}).items():  # No step stores this kind; a restore does.
            samples.offer((core.name, "restoration"), key, body)
        real_restore(core, snapshot)

    files = [f"tests/decisions/test_{topic}.py" for topic in TOPICS.split()]
    with patch.object(Core, "step", step), patch.object(Core, "restore", restore):
        with chdir(Path(refab_common.__file__).parents[3]):
            assert pytest.main(["-q", "--basetemp", scratch, *files]) == 0
        cluster = MemoryCluster()
        bad = BadEvent(id="inventory/1/7", type="job-held", data="{}", error="KeyError('job')", at=1.0)
        cluster.tell("scheduler", StepRaised(event=bad))
        cluster.settle()
    return samples


if __name__ == "__main__":
    kept = collect(sys.argv[2]).kept
    lines = (json.dumps(sample, separators=(",", ":")) for kind in sorted(kept) for sample in kept[kind])
    Path(sys.argv[1]).write_text("".join(f"{line}\n" for line in lines))
