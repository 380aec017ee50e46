"""What runs in a part's process: the `refab` command, under a clock that can be stepped.

Parts are forked from a server that has done their imports, which makes a start some ten times cheaper.
"""

import gc
import logging
import mmap
import os
import sys
import time
from importlib import import_module
from pathlib import Path

import sqlalchemy

from chaos.guards import BREAKERS
from chaos.power import prepare_worker
from refab_cli.commands.operations.serving import SERVICES
from refab_cli.main import main

for _module in ("refab_ops.node.worker", "refab_jobfiles.cluster", "asyncpg", "sqlalchemy.ext.asyncio"):
    import_module(_module)
for _service in SERVICES:
    import_module(f"refab_{_service}.app")
gc.freeze()  # Or else each child's first collection would copy all of this memory.


def run_refab(arguments, variables, log, clock, broken):
    os.setpgid(0, 0)  # Ctrl-C is for the run, which then ends its parts.
    os.environ.update(variables)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    _sign_log_lines()
    _follow(clock)
    if arguments[0] == "worker":
        prepare_worker(Path(variables["REFAB_DATA_DIR"]).parent)
    if broken:
        BREAKERS[broken].apply()
    sys.argv = ["refab", *arguments]
    main()


def _sign_log_lines():
    """A leader and its standby share a log."""
    make = logging.getLogRecordFactory()

    def signed(*arguments, **options):
        record = make(*arguments, **options)
        record.pid = record.process
        return record

    logging.setLogRecordFactory(signed)


def _follow(clock):
    """The file holds the seconds by which this process's wall clock, and its SQLite's, are off."""
    with open(clock, "r+b") as file:
        offset, real = memoryview(mmap.mmap(file.fileno(), 8)).cast("d"), time.time
    time.time = lambda: real() + offset[0]

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
    def replace_sqlite_clock(connection, record):
        if type(connection).__module__ == "sqlite3":
            connection.create_function("julianday", 1, lambda now: time.time() / 86400 + 2440587.5)
