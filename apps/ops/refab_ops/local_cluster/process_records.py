"""What the supervisor is to run, and its record of how each part is doing."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from refab_common.system.atomic_files import write_atomically
from refab_common.system.service_log import readable
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.pids import Pid, end

# The order of stopping: a leaving worker needs the services, and they need the bus.
WORKERS, SERVICES, BUS = range(3)
GRACE_SECONDS = {WORKERS: 25, SERVICES: 10, BUS: 10}

GUESTS = {"accelerator": ("provisioner", "workflow")}
"""Services that are most often idle, and not worth the memory of a process of their own."""


class Part(NamedTuple):
    name: str
    stage: int
    command: list[str]
    variables: dict[str, str]
    """Added to the supervisor's environment."""


class Record(NamedTuple):
    name: str
    stage: int
    pid: Pid | None = None
    restarts: int = 0
    last_error: str | None = None


def write_plan(home: HomePaths, parts: Iterable[Part]) -> None:
    write_atomically(home.plan, json.dumps([part._asdict() for part in parts]), sync=False)


def read_plan(home: HomePaths) -> list[Part]:
    return [Part(**fields) for fields in json.loads(home.plan.read_text())]


def write_records(home: HomePaths, records: Iterable[Record]) -> None:
    write_atomically(home.parts, json.dumps([record._asdict() for record in records]), sync=False)


def read_records(home: HomePaths) -> list[Record]:
    try:
        rows = json.loads(home.parts.read_text())
    except (FileNotFoundError, NotADirectoryError, ValueError):  # A power cut can leave the file empty.
        return []
    return [Record(**row | {"pid": row["pid"] and Pid(*row["pid"])}) for row in rows]


def write_supervisor(home: HomePaths, pid: Pid) -> None:
    write_atomically(home.supervisor, json.dumps(pid), sync=False)


def read_supervisor(home: HomePaths) -> Pid | None:
    try:
        return Pid(*json.loads(home.supervisor.read_text()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def stop_parts(records: list[Record], keep_jobs: bool = False) -> None:
    """A worker that is asked to stop ends its jobs; one that is killed leaves them to the next worker."""
    for stage, grace in GRACE_SECONDS.items():
        pids = [record.pid for record in records if record.pid and record.stage == stage]
        end(pids, 0 if keep_jobs and stage == WORKERS else grace)


def log_tail(log: Path, start: int = 0) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - 20_000))
            text = "\n".join(map(readable, file.read().decode(errors="replace").splitlines()[-8:]))
            return "\n".join(text[-2000:].strip().splitlines()[-8:])
    except OSError:
        return ""
