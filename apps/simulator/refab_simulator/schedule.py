"""What happened in a simulation, and its file form."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal, TextIO

Cut = Literal["evicted", "time-limit"]


@dataclass(frozen=True, slots=True)
class Load:
    node: str
    device: str
    region: int
    image: str
    start: float
    end: float
    failed: bool = False


@dataclass(frozen=True, slots=True)
class Run:
    job: str
    """Its id in the workload."""
    node: str
    device: str | None
    region: int | None
    gpus: tuple[int, ...]
    start: float
    end: float | None
    """None when a cluster is filled, since no job ends then."""
    rank: int | None = None
    """Which member of a gang it is."""
    cut: Cut | None = None
    """Why it did not have its whole run time."""


def write_schedule(entries: Iterable[Load | Run], file: TextIO) -> None:
    for entry in sorted(entries, key=lambda entry: entry.start):
        fields = {"kind": "load" if isinstance(entry, Load) else "run"} | asdict(entry)
        for rare, usual in (("failed", False), ("rank", None), ("cut", None)):
            if fields.get(rare) is usual:
                fields.pop(rare, None)
        print(json.dumps(fields), file=file)
