"""Counts what each namespace keeps in the file store, and refuses what would exceed its limit."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import NoReturn

from refab_common.contracts.api.replies import StoredFile
from refab_common.contracts.api.storage import FileKind, NamespaceStorage
from refab_common.errors import DatabaseAway, NotFound
from refab_common.units import KIB
from refab_gateway.filestore.store import JOB_FILES, UPLOADS, FileStore
from refab_gateway.storage import stored_files
from refab_gateway.storage.database import GatewayDatabase
from refab_gateway.storage.stored_files import Uploader

REFRESH_SECONDS = 1.0
UNRESERVED_BYTES = 64 * KIB
"""An upload of up to this size is checked only once it has arrived, which saves two transactions."""
REMEMBERED_ENVIRONMENTS = 4096


class StorageQuotas:
    """The gateway's record of which files count against which namespace. All gateways share it in their database.

    Content is stored once, but counts once for each namespace that stores it. In a namespace with a limit, a file is
    counted before it enters the store. The files of other namespaces are counted in the background once a second, so
    that their uploads do not wait for the database.
    """

    def __init__(self, database: GatewayDatabase, files: FileStore) -> None:
        self._database = database
        self._files = files
        self._limits: dict[str, int] = {}
        """By namespace, the limits that there were at the last refresh."""
        self._unwritten: dict[tuple[Uploader, FileKind], dict[str, int]] = {}
        self._writing = asyncio.Lock()
        self._counted_environments: set[tuple[str, str]] = set()

    async def keep_fresh(self) -> NoReturn:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            await self.refresh()

    async def refresh(self) -> None:
        """Writes the counts that are waiting, and learns of the limits that were set through other gateways."""
        with suppress(DatabaseAway):
            await self.totals()

    async def totals(self) -> dict[str, int]:
        async with self._writing:
            for key in list(self._unwritten):
                sizes = self._unwritten.pop(key)
                try:
                    await self._add(*key, sizes, enforce=False)
                except DatabaseAway:
                    self._unwritten.setdefault(key, {}).update(sizes)
                    raise
            totals = await self._database.run(stored_files.totals)
            self._limits = {namespace: most for namespace, (_, most) in totals.items() if most is not None}
        return {namespace: stored for namespace, (stored, _) in totals.items()}

    async def limits(self) -> dict[str, int]:
        await self.totals()
        return self._limits

    async def set_limit(self, namespace: str, max_bytes: int | None) -> None:
        await self._database.run(partial(stored_files.set_limit, namespace=namespace, max_bytes=max_bytes))
        await self.totals()

    async def describe(self, namespace: str) -> NamespaceStorage:
        await self.totals()
        return await self._database.run(partial(stored_files.describe, namespace=namespace))

    # Counting

    async def count(self, uploader: Uploader, kind: FileKind, sizes: Mapping[str, int]) -> None:
        """Takes files' sizes by digest. Raises StorageLimitReached if the namespace has no room for the new ones."""
        if sizes and uploader.namespace in self._limits:
            await self._add(uploader, kind, sizes, enforce=True)
        elif sizes:
            self._unwritten.setdefault((uploader, kind), {}).update(sizes)

    async def _add(self, uploader: Uploader, kind: FileKind, sizes: Mapping[str, int], enforce: bool) -> None:
        await self._database.run(partial(stored_files.add, uploader=uploader, kind=kind, sizes=sizes, enforce=enforce))

    async def count_environment(self, uploader: Uploader, digest: str, size: int) -> None:
        """Most submissions repeat a recent environment, which then costs no transaction."""
        if (uploader.namespace, digest) not in self._counted_environments:
            await self.count(uploader, "environment", {digest: size})
            if len(self._counted_environments) >= REMEMBERED_ENVIRONMENTS:
                self._counted_environments.clear()
            self._counted_environments.add((uploader.namespace, digest))

    async def count_existing(self, uploader: Uploader, digests: Collection[str]) -> None:
        """Counts job files that need no upload, because the store has the same content already."""
        sizes = {}
        for digest in digests:
            with suppress(NotFound):
                sizes[digest] = await self._files.size(digest)
        await self.count(uploader, "job-file", sizes)

    async def upload(self, uploader: Uploader, kind: FileKind, chunks: AsyncIterable[bytes], size: int) -> StoredFile:
        """Stores a file. Room is reserved before the bytes are written, so parallel uploads cannot fill the disk.

        `size` is what the sender has announced, or 0.
        """
        reservations: list[str] = []

        async def reserving() -> AsyncIterator[bytes]:
            received = reserved = 0
            async for chunk in chunks:
                received += len(chunk)
                if max(size, received) > max(reserved, UNRESERVED_BYTES) and uploader.namespace in self._limits:
                    more = (size or received + received // 8) - reserved
                    reservations.append(secrets.token_hex(16))
                    await self.count(uploader, "upload", {reservations[-1]: more})
                    reserved += more
                yield chunk

        async def cancel_reservations() -> None:
            if reservations:
                await self.release(uploader.namespace, "upload", reservations, time.time())
                reservations.clear()

        async def admit(file: StoredFile) -> None:
            await cancel_reservations()
            await self.count(uploader, kind, {file.digest: file.size})

        try:
            return await self._files.add(reserving(), UPLOADS if kind == "image" else JOB_FILES, admit)
        finally:
            await cancel_reservations()

    # Freeing

    async def last_used_before(self, kind: FileKind, before: float, **columns: str) -> set[str]:
        await self.totals()
        return await self._database.run(lambda link: stored_files.last_used_before(link, kind, before, **columns))

    async def namespaces_with(self, kind: FileKind, digests: Collection[str]) -> dict[str, set[str]]:
        await self.totals()
        return await self._database.run(partial(stored_files.namespaces_with, kind=kind, digests=digests))

    async def release(self, namespace: str, kind: FileKind, digests: Collection[str], before: float) -> int:
        """Stops counting those of the files that the namespace has not used since then. Returns their size."""
        return await self._database.run(lambda link: stored_files.remove(link, namespace, kind, digests, before))

    async def release_everywhere(self, kind: FileKind, digests: Collection[str], before: float) -> None:
        if digests:
            for namespace, of_namespace in (await self.namespaces_with(kind, digests)).items():
                await self.release(namespace, kind, of_namespace, before)
