"""Starting, watching and stopping a home's supervisor. Whoever starts or stops it holds the home's lock."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.leftover_processes import MARK, end_marked
from refab_ops.local_cluster.pids import Pid, end
from refab_ops.local_cluster.process_records import (
    GRACE_SECONDS,
    GUESTS,
    Part,
    log_tail,
    read_records,
    read_supervisor,
    stop_parts,
    write_plan,
    write_supervisor,
)

State = Literal["running", "backing-off", "orphaned", "dead"]
"""An orphaned part runs on, but its supervisor is dead and would not restart it."""


class Process(BaseModel):
    name: str
    pid: int | None
    state: State
    restarts: int = 0
    last_error: str | None = None
    log: Path


def start(home: HomePaths, mark: str, parts: list[Part]) -> "subprocess.Popen[bytes]":
    write_plan(home, parts)
    home.parts.unlink(missing_ok=True)
    # These two are a user's way into some other cluster.
    inherited = {name: value for name, value in os.environ.items() if name not in ("REFAB_URL", "REFAB_TOKEN")}
    with home.log("supervisor").open("ab") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", "refab_ops.local_cluster.supervisor", str(home.root)],
            env=inherited | {MARK: mark, "REFAB_HOME": str(home.root)},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    write_supervisor(home, Pid.of(supervisor.pid))
    threading.Thread(target=supervisor.wait, daemon=True).start()  # A caller that lives on keeps no zombie.
    return supervisor


def is_supervised(home: HomePaths) -> bool:
    supervisor = read_supervisor(home)
    return supervisor is not None and supervisor.is_alive()


def stop(home: HomePaths, mark: str) -> bool:
    """Leave nothing running. False if nothing was."""
    was_running = any(process.pid for process in describe(home))
    if supervisor := read_supervisor(home):
        end([supervisor], sum(GRACE_SECONDS.values()) + 5)
    stop_parts(read_records(home))
    had_strays = end_marked(mark)
    home.parts.unlink(missing_ok=True)
    home.supervisor.unlink(missing_ok=True)
    return was_running or had_strays


def describe(home: HomePaths) -> list[Process]:
    supervisor = read_supervisor(home)
    if supervisor is None:
        return []
    log = home.log("supervisor")
    if supervised := supervisor.is_alive():
        processes = [Process(name="supervisor", pid=supervisor.number, state="running", log=log)]
    else:
        error = f"is gone; run `refab up` or `refab down`\n{log_tail(log)}".strip()
        processes = [Process(name="supervisor", pid=None, state="dead", last_error=error, log=log)]
    for record in read_records(home):
        pid = record.pid.number if record.pid and record.pid.is_alive() else None
        state: State = "dead"
        if pid:
            state = "running" if supervised else "orphaned"
        elif supervised and record.last_error and not record.pid:
            state = "backing-off"
        processes += (
            Process(
                name=name,
                pid=pid,
                state=state,
                restarts=record.restarts,
                last_error=record.last_error,
                log=home.log(record.name),
            )
            for name in (record.name, *GUESTS.get(record.name, ()))
        )
    return processes
