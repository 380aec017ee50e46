"""What happened in a simulation, and its file form."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import TextIO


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
    end: float


def write_schedule(entries: Iterable[Load | Run], file: TextIO) -> None:
    for entry in sorted(entries, key=lambda entry: entry.start):
        fields = {"kind": "load" if isinstance(entry, Load) else "run"} | asdict(entry)
        if not fields.get("failed"):
            fields.pop("failed", None)
        print(json.dumps(fields), file=file)
