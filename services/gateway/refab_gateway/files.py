"""The file store. A file's name is the SHA-256 of its content, so it never changes once it is there."""

import asyncio
import hashlib
import os
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from refab.replies import StoredFile
from refab_common.contracts.requests import FileChunk, ReadFile
from refab_common.errors import BadInput, NotFound, RefabError

CHUNK_BYTES = 512 * 1024
REMEMBERED_DIGESTS = 4096


class FileStore:
    def __init__(self, url: str | None, data_folder: Path) -> None:
        try:
            self._system, root = url_to_fs(url) if url else (LocalFileSystem(), data_folder / "files")
            self._root = str(root)
            self._is_local = isinstance(self._system, LocalFileSystem)
            if self._is_local:
                Path(self._root).mkdir(mode=0o700, parents=True, exist_ok=True)
            else:
                self._system.makedirs(self._root, exist_ok=True)
            # A rename is atomic only within one file system.
            self._drafts = Path(self._root if self._is_local else data_folder, "drafts")
            self._drafts.mkdir(mode=0o700, exist_ok=True)
        except (ImportError, ValueError, OSError) as error:
            raise BadInput(f"the file store cannot be opened ({error}); check REFAB_FILE_STORE") from None
        self._stored: set[str] = set()

    async def add(self, chunks: AsyncIterable[bytes]) -> StoredFile:
        content = hashlib.sha256()
        with _failing_clearly(), self._draft() as draft:
            async for chunk in chunks:
                content.update(chunk)
                await asyncio.to_thread(draft.write, chunk)
            stored = StoredFile(digest=content.hexdigest(), size=draft.tell())
            await asyncio.to_thread(self._keep, draft, stored.digest)
        return stored

    async def add_small(self, data: bytes, digest: str) -> None:
        """Costs nothing for a file that was stored lately, as the environment of most submissions was."""

        async def whole() -> AsyncIterator[bytes]:
            yield data

        if digest not in self._stored:
            await self.add(whole())
            if len(self._stored) >= REMEMBERED_DIGESTS:
                self._stored.clear()
            self._stored.add(digest)

    async def has(self, digest: str) -> bool:
        with _failing_clearly():
            return bool(await asyncio.to_thread(self._system.exists, self._path(digest)))

    async def read(self, query: ReadFile) -> FileChunk:
        def read() -> FileChunk:
            size = self._system.size(path := self._path(query.digest))
            end = min(size, query.offset + CHUNK_BYTES)
            data = self._system.cat_file(path, start=query.offset, end=end) if query.offset < end else b""
            return FileChunk(data=data, size=size)

        with _failing_clearly():
            try:
                return await asyncio.to_thread(read)
            except FileNotFoundError:
                raise NotFound(f"the file store has no file {query.digest}") from None

    def _path(self, digest: str) -> str:
        return f"{self._root}/{digest}"

    @contextmanager
    def _draft(self) -> Iterator[IO[bytes]]:
        with NamedTemporaryFile(dir=self._drafts, delete=False) as draft:  # Its mode is 0600.
            try:
                yield draft
            finally:
                Path(draft.name).unlink(missing_ok=True)

    def _keep(self, draft: IO[bytes], digest: str) -> None:
        draft.flush()
        path = self._path(digest)
        if self._is_local:
            os.fsync(draft.fileno())
            os.replace(draft.name, path)
            folder = os.open(self._root, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        elif not self._system.exists(path):
            self._system.put_file(draft.name, partial := f"{path}.{secrets.token_hex(8)}")
            self._system.mv(partial, path)


@contextmanager
def _failing_clearly() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefabError(f"the file store failed ({error}); check its free space and permissions") from error
