"""Moves trees of files between this node's disk and the gateway's file store, through a cache of limited size."""

import os
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from refab_common.contracts.base import Reply, Request
from refab_common.contracts.files import Entry, Listing
from refab_common.contracts.transfers import FindMissingFiles, OperationStatus, WriteFile
from refab_common.errors import Unreachable
from refab_common.system.full_file_store import waiting_for_room
from refab_common.system.listings import Found, Unpacking, explaining, pack
from refab_common.system.retry import keep_trying
from refab_common.system.threads import in_thread, in_thread_as
from refab_common.system.unix_users import UnixUser, acting_as, opener
from refab_worker.file_cache import FileCache

PIECE_BYTES = 512 * 1024
DIGESTS_PER_QUERY = 5000


class FileTransfer:
    """The worker's client for the file store and the submit side. It owns the cache of jobs' input files.

    A tree of files is stored as a *listing*: a file that gives each path its digest. One digest thus names a tree.
    When the cache exceeds `limit` bytes, the least recently used files that nobody is reading are deleted.
    """

    def __init__(self, folder: Path, limit: int, ask: Callable[[Request[Any]], Awaitable[Any]]) -> None:
        self._cache = FileCache(folder, ask)
        self._limit = limit
        self._ask = ask
        files = sorted(os.scandir(folder), key=lambda file: file.stat().st_mtime)
        self._sizes = {file.name: file.stat().st_size for file in files}
        """The cached files' sizes by digest, with the least recently used first."""
        self._total = sum(self._sizes.values())
        self._in_use: Counter[str] = Counter()

    async def ask(self, query: Request[Reply], keep_waiting: Callable[[], bool] = lambda: True) -> Reply:
        """Sends a request, and repeats it until the operation that it starts is done.

        If the service is unreachable, it retries for as long as `keep_waiting` returns True.
        """
        async for attempt in keep_trying(f"the {query.service}", (ConnectionError,)):
            with attempt:
                try:
                    while isinstance(reply := await self._ask(query), OperationStatus) and not reply.done:
                        pass
                except Unreachable as error:
                    raise ConnectionError(error) if keep_waiting() else error from None
        result: Reply = reply
        return result

    @asynccontextmanager
    async def borrow(self, digest: str, size: int = 0) -> AsyncIterator[Path]:
        """Fetches a file, and keeps it in the cache until the block ends."""
        self._in_use[digest] += 1
        try:
            self._trim(0 if digest in self._sizes else size)
            with explaining("keep a copy of"):
                path = await self._cache.fetch(digest)
                size = path.stat().st_size
            self._total += size - self._sizes.pop(digest, 0)
            self._sizes[digest] = size
            yield path
        finally:
            self._in_use -= Counter([digest])
            self._trim(0)

    def _trim(self, incoming_bytes: int) -> None:
        """Makes room for `incoming_bytes` more bytes, as far as it can."""
        if self._total + incoming_bytes <= self._limit:
            return
        for digest in [digest for digest in self._sizes if digest not in self._in_use]:
            if self._total + incoming_bytes <= self._limit:
                break
            self._cache.path(digest).unlink(missing_ok=True)
            self._total -= self._sizes.pop(digest)

    async def entries(self, digest: str | None) -> tuple[Entry, ...]:
        if digest is None:
            return ()
        async with self.borrow(digest) as path:
            return Listing.model_validate_json(path.read_bytes()).entries

    async def unpack(self, listing: str | None, unpacking: Unpacking) -> None:
        """Copies a tree out of the cache. With links, one job could change the files that the next one gets."""
        for entry in await self.entries(listing):
            if entry.digest is None:
                await in_thread(unpacking.add, entry)
                continue
            async with self.borrow(entry.digest, entry.size) as path:
                await in_thread(unpacking.add, entry, path)

    async def store(
        self,
        job: str,
        found: Found,
        user: UnixUser | None,
        problems: list[str] | None = None,
        wait_for_room: Callable[[], bool] = lambda: True,
    ) -> str:
        """Uploads a tree and returns its listing's digest. The listing goes last, so every file in it exists.

        `found` has pairs of a name in the tree and a path on this node. The files count against the
        namespace of `job`. While the store is full, a file is sent again until a timeout, or until
        `wait_for_room` returns False.
        """
        packed = await in_thread_as(user, pack, found, problems)
        digests = [*packed.files, packed.digest]
        for start in range(0, len(digests), DIGESTS_PER_QUERY):
            query = FindMissingFiles(digests=tuple(digests[start : start + DIGESTS_PER_QUERY]), job=job)
            for digest in (await self.ask(query)).digests:
                path = packed.files.get(digest)
                with explaining("read"), _open(path, user) if path else BytesIO(packed.listing) as file:
                    await waiting_for_room(wait_for_room)(self._send, job, digest, file)
        return packed.digest

    async def store_file(self, job: str, digest: str, file: BinaryIO) -> None:
        """Uploads one file. While the store is full, it is sent again until a timeout."""
        await waiting_for_room()(self._send, job, digest, file)

    async def _send(self, job: str, digest: str, file: BinaryIO) -> None:
        upload = secrets.token_hex(16)
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        for offset in range(0, max(size, 1), PIECE_BYTES):
            # Padded if the file has shrunk, so that the last piece still comes, and fails the checksum.
            wanted = min(PIECE_BYTES, size - offset)
            piece = file.read(wanted) if isinstance(file, BytesIO) else await in_thread(file.read, wanted)
            data = piece.ljust(wanted)
            await self.ask(WriteFile(upload=upload, digest=digest, size=size, offset=offset, data=data, job=job))


def _open(path: Path, user: UnixUser | None) -> BinaryIO:
    with acting_as(user):
        return open(path, "rb", opener=opener)
