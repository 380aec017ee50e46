"""The file store. A file's name is the SHA-256 of its content, so it never changes once it is there.

Environments lie in the root, for good. Uploads lie in a folder of their own, and pass through another on their way out.
The inputs, outputs and checkpoints of jobs have a fourth.
"""

import asyncio
import hashlib
import os
import re
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, TypeVar

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from refab_common.contracts.api.replies import StoredFile
from refab_common.contracts.files import Listing
from refab_common.contracts.requests.gateway import FileChunk, ReadFile
from refab_common.contracts.transfers import WriteFile
from refab_common.errors import BadInput, NotFound, RefabError
from refab_common.system.atomic_files import replace_durably

CHUNK_BYTES = 512 * 1024
REMEMBERED_DIGESTS = 4096
DRAFT_SECONDS = 86400
ENVIRONMENTS, UPLOADS, UNUSED, JOB_FILES = "", "uploads/", "unused/", "jobs/"

Result = TypeVar("Result")


class FileStore:
    def __init__(self, url: str | None, data_folder: Path) -> None:
        try:
            self._system, root = url_to_fs(url) if url else (LocalFileSystem(), data_folder / "files")
            self._root = str(root)
            self._is_local = isinstance(self._system, LocalFileSystem)
            if self._is_local:
                Path(self._root).mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in (UPLOADS, UNUSED, JOB_FILES):
                self._system.makedirs(self._path(folder), exist_ok=True)
            # A rename is atomic only within one file system.
            self._drafts = Path(self._root if self._is_local else data_folder, "drafts")
            self._drafts.mkdir(mode=0o700, exist_ok=True)
        except (ImportError, ValueError, OSError) as error:
            raise BadInput(f"the file store cannot be opened ({error}); check REFAB_FILE_STORE") from None
        self._stored: set[str] = set()
        self._wanted: dict[str, float] = {}
        """When each job file was last asked about. A job that names it may be on its way."""
        self._removing = asyncio.Lock()

    async def add(self, chunks: AsyncIterable[bytes], folder: str = UPLOADS) -> StoredFile:
        content = hashlib.sha256()
        with failing_clearly(), self._draft() as draft:
            async for chunk in chunks:
                content.update(chunk)
                await asyncio.to_thread(draft.write, chunk)
            stored = StoredFile(digest=content.hexdigest(), size=draft.tell())
            await asyncio.to_thread(self._keep, draft, self._path(folder, stored.digest))
        return stored

    async def add_small(self, data: bytes, digest: str) -> None:
        """Costs nothing for a file that was stored lately, as the environment of most submissions was."""

        async def whole() -> AsyncIterator[bytes]:
            yield data

        if digest not in self._stored:
            await self.add(whole(), ENVIRONMENTS)
            if len(self._stored) >= REMEMBERED_DIGESTS:
                self._stored.clear()
            self._stored.add(digest)

    async def claim(self, digest: str) -> bool:
        """Whether this upload is there. If it is, it outlasts the next sweep."""
        await self.move(digest, UNUSED, UPLOADS)
        return bool(await _in_thread(lambda: self._system.exists(self._path(UPLOADS, digest))))

    async def lacking(self, digests: Iterable[str]) -> tuple[str, ...]:
        """Those of the job files that are not there. The others outlast the next sweep."""
        async with self._removing:
            self._wanted |= (asked := dict.fromkeys(digests, time.time()))
        with failing_clearly():
            missing = await asyncio.to_thread(
                lambda: tuple(one for one in asked if not self._system.exists(self._path(JOB_FILES, one)))
            )
        for digest in missing:  # Once it is sent, its own time keeps it.
            self._wanted.pop(digest, None)
        return missing

    async def write_piece(self, piece: WriteFile) -> None:
        """After the last one, the file is checked and kept."""

        def write() -> None:
            path = self._drafts / piece.upload
            with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as draft:
                draft.seek(piece.offset)
                if piece.offset + draft.write(piece.data) < piece.size:
                    return
            try:
                with path.open("rb") as whole:
                    if hashlib.file_digest(whole, "sha256").hexdigest() != piece.digest:
                        raise RefabError("a file changed while it was being stored")
                    self._keep(whole, self._path(JOB_FILES, piece.digest))
            finally:
                path.unlink(missing_ok=True)

        with failing_clearly():
            await asyncio.to_thread(write)

    async def drop_stale_drafts(self) -> None:
        def drop() -> None:
            for draft in self._drafts.iterdir():
                if draft.stat().st_mtime < time.time() - DRAFT_SECONDS:
                    draft.unlink()

        await _in_thread(drop)

    async def older_than(self, seconds: float, folder: str) -> set[str]:
        def is_old(digest: str) -> bool:
            return bool(self._system.modified(self._path(folder, digest)).timestamp() < time.time() - seconds)

        digests = await self.digests(folder)
        return await _in_thread(lambda: set(filter(is_old, digests))) or set()

    def wanted_within(self, seconds: float) -> set[str]:
        self._wanted = {digest: at for digest, at in self._wanted.items() if at > time.time() - seconds}
        return set(self._wanted)

    async def remove_unless_wanted(self, digest: str) -> None:
        async with self._removing:
            if digest not in self._wanted:
                await self.remove(digest, JOB_FILES)

    async def read(self, query: ReadFile) -> FileChunk:
        def read(path: str) -> FileChunk:
            size = self._system.size(path)
            end = min(size, query.offset + CHUNK_BYTES)
            data = self._system.cat_file(path, start=query.offset, end=end) if query.offset < end else b""
            return FileChunk(data=data, size=size)

        return await self._with_file(query.digest, read)

    async def chunks(self, digest: str) -> AsyncIterator[bytes]:
        offset = 0
        while data := (await self.read(ReadFile(digest=digest, offset=offset))).data:
            offset += len(data)
            yield data

    async def examine(self, digest: str, look: Callable[[Path], Result]) -> Result:
        """Call `look`, in a thread, with the file on this machine's disk."""

        def on_copy(path: str) -> Result:
            with self._draft() as copy:
                self._system.get_file(path, copy.name)
                return look(Path(copy.name))

        return await self._with_file(digest, on_copy)

    async def size(self, digest: str) -> int:
        return int(await self._with_file(digest, self._system.size))

    async def listing(self, digest: str) -> Listing:
        """ValueError if it is none."""
        return await self.examine(digest, lambda path: Listing.model_validate_json(path.read_bytes()))

    async def digests(self, folder: str) -> list[str]:
        with failing_clearly():
            self._system.invalidate_cache()
            paths = await asyncio.to_thread(self._system.find, self._path(folder))
        return [name for name in map(os.path.basename, paths) if re.fullmatch("[0-9a-f]{64}", name)]

    async def move(self, digest: str, source: str, target: str) -> None:
        await _in_thread(lambda: self._system.mv(self._path(source, digest), self._path(target, digest)))

    async def remove(self, digest: str, folder: str) -> None:
        await _in_thread(lambda: self._system.rm_file(self._path(folder, digest)))

    async def _with_file(self, digest: str, use: Callable[[str], Result]) -> Result:
        with failing_clearly():
            for folder in (JOB_FILES, ENVIRONMENTS, UPLOADS, UNUSED, UPLOADS):  # It may move back while we look.
                with suppress(FileNotFoundError):
                    return await asyncio.to_thread(use, self._path(folder, digest))
        raise NotFound(f"the file store has no file {digest}")

    def _path(self, folder: str, digest: str = "") -> str:
        return f"{self._root}/{folder}{digest}"

    @contextmanager
    def _draft(self) -> Iterator[IO[bytes]]:
        with NamedTemporaryFile(dir=self._drafts, delete=False) as draft:  # Its mode is 0600.
            try:
                yield draft
            finally:
                Path(draft.name).unlink(missing_ok=True)

    def _keep(self, draft: IO[bytes], path: str) -> None:
        draft.flush()
        if self._is_local:
            replace_durably(draft.name, path)
        elif not self._system.exists(path):
            self._system.put_file(draft.name, partial := f"{path}.{secrets.token_hex(8)}")
            self._system.mv(partial, path)


async def _in_thread(work: Callable[[], Result]) -> Result | None:
    """None if the file is not there: a claim and a sweep may both have wanted it."""
    with failing_clearly(), suppress(FileNotFoundError):
        return await asyncio.to_thread(work)
    return None


@contextmanager
def failing_clearly() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefabError(f"the file store failed ({error}); check its free space and permissions") from error
