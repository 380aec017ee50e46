"""How a process waits as a standby for its service's lease, and keeps the lease once it leads.

The lease is a row in the service's database (see `Store`). Only its holder, the leader, is on the bus. A standby polls
the row, and takes the lease when it has run out.

A *term* is the time for which one process leads a service without an interruption.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from refab_common.runtime.database_health import note_standby
from refab_common.runtime.health import HEALTH_FILE_SECONDS, touch_health_file
from refab_common.settings import RuntimeSettings
from refab_common.storage.store import LEASE_SECONDS, Store, Term

log = logging.getLogger(__name__)


async def wait_for_lease(store: Store, settings: RuntimeSettings, migrations: Sequence[Path]) -> Term:
    if not (term := await store.take_lease()):
        log.info("another %s holds the lease; standing by", store.name)
    next_health_report = 0.0
    while not term:
        if time.monotonic() >= next_health_report:
            next_health_report = time.monotonic() + HEALTH_FILE_SECONDS
            await note_standby(store.database)
            touch_health_file(settings)
        await asyncio.sleep(LEASE_SECONDS / 12)
        await store.database.check_revisions(migrations)  # The leader may have been upgraded meanwhile.
        term = await store.take_lease()
    return term


async def keep_lease(store: Store) -> NoReturn:
    """Raises LeadershipLost if another process has taken the lease."""
    while True:
        await asyncio.sleep(LEASE_SECONDS / 3)
        await store.renew_lease()


async def confirm_lease(store: Store) -> None:
    """Returns once the lease is known to be valid.

    A leader that wakes from a pause may have been replaced, and must not answer from its old state. It waits here until
    `keep_lease` has either renewed the lease or ended the term.
    """
    while not store.surely_leads:
        await asyncio.sleep(0.02)
