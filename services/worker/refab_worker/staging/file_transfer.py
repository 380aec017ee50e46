"""Carries trees of files between this node's disk and the store, through a cache of bounded size."""

import os
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from refab_common.contracts.base import Reply, Request
from refab_common.contracts.files import Entry, Listing
from refab_common.contracts.transfers import FindMissingFiles, OperationStatus, WriteFile
from refab_common.errors import Unreachable
from refab_common.system.listings import Found, Unpacking, explaining, pack
from refab_common.system.retry import keep_trying
from refab_common.system.unix_users import UnixUser, acting_as, opener
from refab_worker.file_cache import FileCache
from refab_worker.threads import in_thread, in_thread_as

PIECE_BYTES, DIGESTS_PER_QUERY = 512 * 1024, 5000


class FileTransfer:
    def __init__(self, folder: Path, limit: int, ask: Callable[[Request[Any]], Awaitable[Any]]) -> None:
        self._cache, self._limit, self._ask = FileCache(folder, ask), limit, ask
        files = sorted(os.scandir(folder), key=lambda file: file.stat().st_mtime)
        self._sizes = {file.name: file.stat().st_size for file in files}
        """The one that has gone unused for longest is first."""
        self._total = sum(self._sizes.values())
        self._in_use: Counter[str] = Counter()

    async def ask(self, query: Request[Reply], is_patient: Callable[[], bool] = lambda: True) -> Reply:
        """Waits while the service is away, and until an errand is done."""
        async for attempt in keep_trying(f"the {query.service}", (ConnectionError,)):
            with attempt:
                try:
                    while isinstance(reply := await self._ask(query), OperationStatus) and not reply.done:
                        pass
                except Unreachable as error:
                    raise ConnectionError(error) if is_patient() else error from None
        result: Reply = reply
        return result

    @asynccontextmanager
    async def borrow(self, digest: str, size: int = 0) -> AsyncIterator[Path]:
        self._in_use[digest] += 1
        try:
            self._trim(0 if digest in self._sizes else size)
            with explaining("keep a copy of"):
                path = await self._cache.fetch(digest)
                self._total += (size := path.stat().st_size) - self._sizes.pop(digest, 0)
            self._sizes[digest] = size
            yield path
        finally:
            self._in_use -= Counter([digest])
            self._trim(0)

    def _trim(self, coming: int) -> None:
        if self._total + coming <= self._limit:
            return
        unused = (digest for digest in list(self._sizes) if digest not in self._in_use)
        while self._total + coming > self._limit and (digest := next(unused, None)):
            self._cache.path(digest).unlink(missing_ok=True)
            self._total -= self._sizes.pop(digest)

    async def entries(self, digest: str | None) -> tuple[Entry, ...]:
        if digest is None:
            return ()
        async with self.borrow(digest) as path:
            return Listing.model_validate_json(path.read_bytes()).entries

    async def unpack(self, entries: Iterable[Entry], unpacking: Unpacking) -> None:
        """Copies, never links, so that no job can change what the next one gets."""
        for entry in entries:
            if entry.digest is None:
                await in_thread(partial(unpacking.add, entry))
                continue
            async with self.borrow(entry.digest, entry.size) as path:
                await in_thread(partial(unpacking.add, entry, path))

    async def store(self, found: Found, user: UnixUser | None, problems: list[str] | None = None) -> str:
        """The listing is stored last, so all that it names is there."""
        parcel = await in_thread_as(user, partial(pack, found, problems))
        digests = [*parcel.files, parcel.digest]
        for start in range(0, len(digests), DIGESTS_PER_QUERY):
            query = FindMissingFiles(digests=tuple(digests[start : start + DIGESTS_PER_QUERY]))
            for digest in (await self.ask(query)).digests:
                path = parcel.files.get(digest)
                with explaining("read"), _open(path, user) if path else BytesIO(parcel.listing) as file:
                    await self._send(digest, file)
        return parcel.digest

    async def _send(self, digest: str, file: BinaryIO) -> None:
        upload, size = secrets.token_hex(16), file.seek(0, os.SEEK_END)
        file.seek(0)
        for offset in range(0, max(size, 1), PIECE_BYTES):
            # Padded if the file has shrunk, so that the last piece still comes, and fails the checksum.
            wanted = min(PIECE_BYTES, size - offset)
            data = (await in_thread(partial(file.read, wanted))).ljust(wanted)
            await self.ask(WriteFile(upload=upload, digest=digest, size=size, offset=offset, data=data))


def _open(path: Path, user: UnixUser | None) -> BinaryIO:
    with acting_as(user):
        return open(path, "rb", opener=opener)
