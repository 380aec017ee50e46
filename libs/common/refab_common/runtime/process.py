"""Runs services as a process: it sets up logging and signals, and starts a new term after an infrastructure error.

FastStream's application runs within each term (see `bus/responder.py`), and not around the whole process.
`FastStream.run` would need a connected broker from the start, whereas a standby must stay off the bus and a leader gets
a new broker for each term. It also polls for a signal ten times a second, which costs an idle process about 1 ms of CPU
time each second and delays each stop by up to 0.1 s.

A *term* is the time for which one process leads a service without an interruption.
"""

import asyncio
import errno
import gc
import logging
import signal
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import uvloop

from refab_common.bus.connection import BUS_ERRORS
from refab_common.contracts.requests.runtime import PublishStepRecords
from refab_common.errors import DatabaseAway, LeadershipLost, RefabError
from refab_common.system.retry import keep_trying, leaves
from refab_common.system.service_log import start_logging

if TYPE_CHECKING:  # The gateway is not a Service, and need not import that class.
    from refab_common.runtime.service import Service

MOST_THREADS = 10_000
"""How many blocking calls a process runs at once. A thread is started only when no other is idle.

Python's default is four more than the number of CPUs, which a few large files of one user would occupy.
"""

Serve = Callable[[asyncio.Event], Coroutine[Any, Any, None]]
"""A service's entry point. It serves until the event is set."""


@contextmanager
def _treating_full_disk_as_outage() -> Iterator[None]:
    """Turns a full disk into DatabaseAway, whichever file hit it, so that the service waits for room."""
    try:
        yield
    except Exception as error:
        for leaf in leaves(error):
            if isinstance(leaf, OSError) and leaf.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise DatabaseAway(str(leaf)) from error
        raise


async def serve_terms(make: Callable[[], "Service[Any]"], stop: asyncio.Event) -> None:
    """Runs a Service until `stop` is set, and makes a new one whenever the database fails or the lease is lost."""
    # A bus error never ends a term by itself, but it can be raised together with a database error.
    async for attempt in keep_trying("the database", (DatabaseAway, LeadershipLost, *BUS_ERRORS)):
        with attempt, _treating_full_disk_as_outage():
            service = make()
            async with asyncio.TaskGroup() as tasks:
                term = tasks.create_task(service.run())
                await stop.wait()
                await service.leave()
                await service.publish_step_records(PublishStepRecords())  # A pilot's database ends with it.
                term.cancel()


def run_process(*servers: Serve) -> None:
    """Runs the services side by side until SIGTERM or SIGINT arrives, or one of them fails."""
    start_logging()
    logging.getLogger("alembic").setLevel(logging.WARNING)

    async def serve_all() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MOST_THREADS))
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with asyncio.TaskGroup() as tasks:
            for serve in servers:
                tasks.create_task(serve(stop))

    # Imported modules are never garbage, and bursts of events would make the collector walk them over and over.
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    gc.enable()
    try:
        uvloop.run(serve_all())
    except ExceptionGroup as errors:
        if isinstance(first := leaves(errors)[0], RefabError):
            raise first from None
        raise
