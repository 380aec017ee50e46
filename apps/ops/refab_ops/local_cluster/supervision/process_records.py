"""Reads and writes the files that say what the supervisor is to run, and how each of its processes is doing.

A supervisor may have been started by an earlier release than the `refab status` or `refab down` that reads these files.
So the field names of `ProcessSpec`, `ProcessRecord` and `Pid` must not change.
"""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from refab_common.system.atomic_files import write_atomically
from refab_common.system.service_log import readable
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.supervision.pids import Pid, end_processes

# The stages in which processes are stopped. A worker that is stopping needs the services, and they need the bus.
WORKERS, SERVICES, BUS = range(3)
GRACE_SECONDS = {WORKERS: 25, SERVICES: 10, BUS: 10}

REFAB_COMMAND = [sys.executable, "-P", "-m", "refab_cli"]

COHOSTED_SERVICES = {"accelerator": ("provisioner", "workflow")}
"""Services that run inside another's process, because they are mostly idle and a process costs memory."""


class ProcessSpec(NamedTuple):
    """A process that the supervisor is to run: NATS, a service or a worker."""

    name: str
    stage: int
    command: list[str]
    variables: dict[str, str]
    """The process gets these in addition to the supervisor's environment."""


class ProcessRecord(NamedTuple):
    """The supervisor's record of one process. It has no pid while it waits for a restart."""

    name: str
    stage: int
    pid: Pid | None = None
    restarts: int = 0
    last_error: str | None = None


def write_plan(home: HomePaths, plan: Iterable[ProcessSpec]) -> None:
    write_atomically(home.plan, json.dumps([spec._asdict() for spec in plan]), sync=False)


def read_plan(home: HomePaths) -> list[ProcessSpec]:
    return [ProcessSpec(**fields) for fields in json.loads(home.plan.read_text())]


def listens_to_all(plan: list[ProcessSpec]) -> bool:
    return any(spec.variables.get("REFAB_GATEWAY_HOST") == "0.0.0.0" for spec in plan)


def write_records(home: HomePaths, records: Iterable[ProcessRecord]) -> None:
    write_atomically(home.process_records, json.dumps([record._asdict() for record in records]), sync=False)


def read_records(home: HomePaths) -> list[ProcessRecord]:
    try:
        rows = json.loads(home.process_records.read_text())
    except (FileNotFoundError, NotADirectoryError, ValueError):  # A power cut can leave the file empty.
        return []
    return [ProcessRecord(**row | {"pid": row["pid"] and Pid(*row["pid"])}) for row in rows]


def write_supervisor(home: HomePaths, pid: Pid) -> None:
    write_atomically(home.supervisor, json.dumps(pid), sync=False)


def read_supervisor(home: HomePaths) -> Pid | None:
    try:
        return Pid(*json.loads(home.supervisor.read_text()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def stop_processes(records: list[ProcessRecord], keep_jobs: bool = False) -> None:
    """With `keep_jobs`, workers are killed. A worker that is only asked to stop would end its jobs first."""
    for stage, grace in GRACE_SECONDS.items():
        pids = [record.pid for record in records if record.pid and record.stage == stage]
        end_processes(pids, 0 if keep_jobs and stage == WORKERS else grace)


def log_tail(log: Path, start: int = 0) -> str:
    """The last lines of a log after the offset `start`, for an error message."""
    try:
        with log.open("rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - 20_000))
            text = "\n".join(map(readable, file.read().decode(errors="replace").splitlines()[-8:]))
            return "\n".join(text[-2000:].strip().splitlines()[-8:])
    except OSError:
        return ""
