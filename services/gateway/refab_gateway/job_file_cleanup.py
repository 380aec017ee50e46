"""Removes the stored files of jobs that are old and no longer needed.

Each periodic pass is called a *sweep*. A *listing* is a stored JSON file that gives the digests of a set of files, such
as a job's inputs. A *draft* is a file whose upload has not finished.
"""

import asyncio
import logging
from collections.abc import AsyncIterator

from refab_common.contracts.requests.accelerator import ListImages
from refab_common.contracts.transfers import ListListingsInUse
from refab_common.errors import BadInput, NotFound, RefabError
from refab_gateway.backend import Backend
from refab_gateway.filestore.store import JOB_FILES

log = logging.getLogger(__name__)


async def sweep_job_files(backend: Backend, interval: float, retention: float) -> None:
    while True:
        await asyncio.sleep(interval)
        try:
            await _sweep(backend, retention)
        except RefabError as error:
            log.warning("old job files stay until the next sweep: %s", error)


async def _sweep(backend: Backend, retention: float) -> None:
    files = backend.files
    await files.drop_stale_drafts()
    await backend.file_ownership.forget_older_than(retention)
    old = await files.older_than(retention, JOB_FILES) - files.wanted_within(retention)
    if not old:
        return
    async for digest in _listings_in_use(backend):
        try:
            listing = await files.listing(digest)
        except (NotFound, BadInput):  # A submitter may name any digest.
            continue
        old -= {digest, *(entry.digest for entry in listing.entries)}
    for digest in old:
        await files.remove_unless_wanted(digest)


async def _listings_in_use(backend: Backend) -> AsyncIterator[str]:
    """The digests of the listings of images' sources, and of the listings that unfinished jobs name."""
    for build in (await backend.ask(ListImages())).builds.values():
        yield build.sources
    after = ""
    while listings := (await backend.ask(ListListingsInUse(after=after))).digests:
        after = listings[-1]
        for digest in listings:
            yield digest
