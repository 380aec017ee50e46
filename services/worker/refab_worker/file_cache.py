"""Keeps the worker's copies of files from the gateway's file store, such as FPGA images and jobs' environments."""

import asyncio
import hashlib
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from refab_common.contracts.requests.gateway import FileChunk, ReadFile
from refab_common.errors import RefabError, Unreachable
from refab_common.system.retry import keep_trying
from refab_common.system.threads import in_thread
from refab_devices.images import checksum

UNUSED_SECONDS = 7 * 86400


class FileCache:
    """A folder of downloaded files, each named by its SHA-256 digest. It downloads a file only once at a time."""

    def __init__(self, folder: Path, read: Callable[[ReadFile], Awaitable[FileChunk]]) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._read = read
        self._fetching: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def path(self, digest: str) -> Path:
        return self._folder / digest

    def has(self, digest: str) -> bool:
        """Says whether the file is here. It also marks it as used, which keeps `drop_unused` from deleting it."""
        try:
            os.utime(self.path(digest))
        except FileNotFoundError:
            return False
        return True

    async def fetch(self, digest: str) -> Path:
        """Downloads a missing file, retrying while the gateway is unreachable. It is kept only if its digest fits."""
        async with self._fetching.setdefault(digest, asyncio.Lock()):
            async for attempt in keep_trying("the gateway", (Unreachable,)):
                with attempt:
                    if not self.has(digest):
                        await self._download(digest)
        return self.path(digest)

    async def try_fetch(self, digest: str) -> Path:
        """Like `fetch`, but a failure only leaves the file missing, for whoever opens it to report."""
        with suppress(RefabError, OSError):
            await self.fetch(digest)
        return self.path(digest)

    async def fetch_verified(self, digest: str) -> Path:
        """Like `fetch`, but also checks a copy that is already here. A damaged FPGA image could harm a card."""
        if self.has(digest) and await in_thread(checksum, self.path(digest)) != digest:
            self.path(digest).unlink(missing_ok=True)
        return await self.fetch(digest)

    async def _download(self, digest: str) -> None:
        part = self._folder / f"{digest}.part"
        hashed = hashlib.sha256()
        try:
            with part.open("wb") as file:
                while (chunk := await self._read(ReadFile(digest=digest, offset=file.tell()))).data:
                    file.write(chunk.data)
                    hashed.update(chunk.data)
                    if file.tell() >= chunk.size:
                        break
                file.flush()
                await in_thread(os.fsync, file.fileno())
            if hashed.hexdigest() != digest:
                raise RefabError(f"the stored file {digest[:12]} is damaged; add it again")
            part.rename(self.path(digest))
        finally:
            part.unlink(missing_ok=True)

    def drop_unused(self) -> None:
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - UNUSED_SECONDS:
                    path.unlink()
