"""A power loss on a worker's node, which ends its processes, changes its boot id and undoes its unsynced commits.

A commit stays unsynced for only milliseconds, so the worker helps to hit one. `prepare_worker` patches its process, and
the two sides talk through files in a folder on the node's disk:

- `wanted` holds a type of event. Before the next unsynced commit that took one, the worker copies its database.
- `last-synced.sqlite` is that copy. Once it exists, the worker's next sync hangs, as on a disk that has lost power.
- `boot` holds the node's boot id.
"""

import os
import secrets
import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

UNSYNCED_EVENTS = ("jobs-assigned", "jobs-assigned", "allocation-close-requested")
"""The events whose commit a worker does not sync. The first is listed twice, since more can go wrong with it."""
MAX_WAIT_SECONDS = 5
"""If the node gets no such event in this time, it loses power all the same."""


def prepare_worker(disk):
    from refab_common.storage.database import Sqlite
    from refab_worker import app
    from refab_worker.domain.core import WorkerCore
    from refab_worker.execution import launcher_pool

    folder = disk / "power"
    boot = _read(folder / "boot") or "first"
    app.boot_id = launcher_pool.boot_id = lambda: boot
    step, write, taken = WorkerCore.step, Sqlite.write, set()

    def step_and_note_types(core, now, inputs):
        taken.update(given.body.type for given in inputs)
        return step(core, now, inputs)

    async def write_or_hang(database, fence, writes, sync=True):
        if (folder / "last-synced.sqlite").exists():
            if sync:
                threading.Event().wait()
        elif not sync and _read(folder / "wanted") in taken:
            with closing(sqlite3.connect(folder / "draft")) as copy:
                database._driver.backup(copy)
            (folder / "draft").rename(folder / "last-synced.sqlite")
        taken.clear()
        return await write(database, fence, writes, sync)

    WorkerCore.step, Sqlite.write = step_and_note_types, write_or_hang


def lose_power(cluster, target, chance):
    worker = cluster.leader(target)
    (folder := worker.disk / "power").mkdir(exist_ok=True)
    copy, data = folder / "last-synced.sqlite", worker.disk / "data" / target.replace(":", ".")
    (folder / "wanted").write_text(event := chance.choice(UNSYNCED_EVENTS))
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while not copy.exists() and time.monotonic() < deadline:
        cluster.pause(0.02)
    cluster.pause(chance.uniform(0.1, 0.5))  # The job of an assignment gets the time to start.
    with worker.dead():
        _kill_launchers_and_jobs(cluster, target.removeprefix("worker:"), data)
        (folder / "wanted").unlink()
        (folder / "boot").write_text(secrets.token_hex(8))
        if copy.exists():
            for file in data.glob("state.sqlite*"):
                file.unlink()
            copy.rename(data / "state.sqlite")
            cluster.dropped_commits.append(event)
        if chance.random() < 0.8:
            # A real reboot outlasts the lease. Waiting for it here would give the scheduler the time to declare the
            # attempts lost, so that the worker's own guard against starting them again would never be needed.
            with closing(sqlite3.connect(data / "state.sqlite")) as database, database:
                database.execute("UPDATE source SET lease_until = 0")
        for journal in (data / "journals").iterdir():  # These are never synced either.
            os.truncate(journal, chance.randint(0, journal.stat().st_size))


def _kill_launchers_and_jobs(cluster, node, data):
    """They may stem from an earlier process of the worker, so they are found by their journals and their variables."""

    def is_on_node(process):
        variables = process.environ()
        if not cluster.has_mark(variables):
            return False
        if "REFAB_JOB_ID" in variables:
            return variables["REFAB_NODE"] == node
        return any(Path(file.path).parent == data / "journals" for file in process.open_files())

    found = True
    while found:  # A launcher may have started another job meanwhile.
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if is_on_node(process):
                    process.suspend()  # No launcher may see its job die.
                    found.append(process)
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _read(path):
    with suppress(FileNotFoundError):
        return path.read_text()
    return None
