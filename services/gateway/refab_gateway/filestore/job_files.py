"""The store's side of the files that jobs take and make: receiving them from workers, and removing old ones."""

import asyncio
import logging
from collections.abc import AsyncIterator

from refab_common.bus.long_operations import LongOperations
from refab_common.contracts.requests.accelerator import Files, ListImages
from refab_common.contracts.transfers import FindMissingFiles, ListListingsInUse, OperationStatus, WriteFile
from refab_common.errors import NotFound, RefabError
from refab_gateway.backend import Backend
from refab_gateway.filestore.store import JOB_FILES, FileStore

log = logging.getLogger(__name__)


class Reception:
    def __init__(self, files: FileStore) -> None:
        self._files, self._long_operations = files, LongOperations()

    async def find_missing(self, query: FindMissingFiles) -> Files:
        return Files(digests=await self._files.lacking(query.digests))

    async def write(self, piece: WriteFile) -> OperationStatus:
        async def write() -> None:
            await self._files.write_piece(piece)

        if piece.offset + len(piece.data) < piece.size:
            await write()
            return OperationStatus()
        return await self._long_operations.run(piece.upload, write)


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
    await backend.holdings.forget_older_than(retention)
    if not (old := await files.older_than(retention, JOB_FILES) - files.wanted_within(retention)):
        return
    async for digest in _listings_in_use(backend):
        try:
            listing = await files.listing(digest)
        except (NotFound, ValueError):  # A submitter may name any digest.
            continue
        old -= {digest, *(entry.digest for entry in listing.entries)}
    for digest in old:
        await files.remove_unless_wanted(digest)


async def _listings_in_use(backend: Backend) -> AsyncIterator[str]:
    """Those of the images' sources, and those of unfinished jobs."""
    for build in (await backend.ask(ListImages())).builds.values():
        yield build.sources
    after = ""
    while listings := (await backend.ask(ListListingsInUse(after=after))).digests:
        after = listings[-1]
        for digest in listings:
            yield digest
