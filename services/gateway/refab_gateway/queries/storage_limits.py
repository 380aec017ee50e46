"""Copies the namespaces' limits on stored bytes from the scheduler, which owns them, to the gateway's database.

The gateway needs the copy so that one transaction can check a limit and count a file.
"""

import asyncio
from typing import NoReturn

from refab_common.contracts.requests.scheduler import ListNamespaces
from refab_common.errors import RefabError
from refab_gateway.backend import Backend

COPY_INTERVAL_SECONDS = 30.0
RETRY_SECONDS = 1.0


async def copy_storage_limits(backend: Backend) -> None:
    """It compares again after writing, because another gateway may have copied a later limit in the meantime."""
    while True:
        namespaces = (await backend.ask(ListNamespaces())).namespaces
        wanted = {one.name: one.max_stored_bytes for one in namespaces if one.max_stored_bytes is not None}
        copied = await backend.quotas.limits()
        if copied == wanted:
            return
        for name in {name for name, _ in wanted.items() ^ copied.items()}:
            await backend.quotas.set_limit(name, wanted.get(name))


async def keep_storage_limits_copied(backend: Backend) -> NoReturn:
    """Corrects the copy after a restore, or after a gateway has crashed in the middle of a change."""
    while True:
        try:
            await copy_storage_limits(backend)
        except RefabError:  # The scheduler or the database is down, which the doctor reports.
            await asyncio.sleep(RETRY_SECONDS)
        else:
            await asyncio.sleep(COPY_INTERVAL_SECONDS)
