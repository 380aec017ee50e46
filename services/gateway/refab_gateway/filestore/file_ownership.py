"""Which stored files a user may name. Knowing a digest is not enough: they must have uploaded its content."""

import asyncio
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from refab_common.contracts.jobs import Job, JobSpec
from refab_common.errors import BadInput, Forbidden, NotFound
from refab_common.limits import check_size
from refab_common.units import MIB
from refab_gateway.auth.callers import Caller
from refab_gateway.filestore.store import FileStore, failing_clearly

REMEMBERED_LISTINGS = 8
LARGEST_LISTING = 256 * MIB
"""It is read into memory, and a user can name any upload as one."""


class Holdings:
    """An empty file stands for each upload. If one is lost, its user only has to upload again."""

    def __init__(self, folder: Path, files: FileStore) -> None:
        self._folder, self._files = folder / "holdings", files
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._listed: dict[str, frozenset[str]] = {}

    async def note(self, caller: Caller, digest: str) -> None:
        if not caller.is_operator:
            with failing_clearly():
                await asyncio.to_thread(self._mark(caller, digest).touch)

    async def lacking(self, caller: Caller, digests: Iterable[str]) -> set[str]:
        """Those that the caller holds count as new again."""

        def lacks(digest: str) -> bool:
            with suppress(FileNotFoundError):
                os.utime(self._mark(caller, digest))
                return False
            return True

        with failing_clearly():
            return set() if caller.is_operator else await asyncio.to_thread(lambda: set(filter(lacks, digests)))

    async def check_inputs(self, caller: Caller, spec: JobSpec) -> None:
        if not (listing := spec.stored_inputs) or caller.is_operator:
            return
        if lacking := await self.lacking(caller, [listing]) or await self.lacking(caller, await self._within(listing)):
            raise Forbidden(f"the input {min(lacking)} is not one that you stored; upload it to /api/v1/job-files")

    async def check_made_by(self, job: Job, digest: str) -> None:
        listings = [one for attempt in reversed(job.attempts) for one in (attempt.outputs, attempt.checkpoint) if one]
        for listing in listings:
            with suppress(NotFound):
                if digest in listings or digest in await self._within(listing):
                    return
        raise NotFound(f"job {job.id} has no stored file {digest}")

    async def forget_older_than(self, seconds: float) -> None:
        def forget() -> None:
            for mark in self._folder.iterdir():
                with suppress(FileNotFoundError):
                    if mark.stat().st_mtime < time.time() - seconds:
                        mark.unlink()

        with failing_clearly():
            await asyncio.to_thread(forget)

    async def _within(self, digest: str) -> frozenset[str]:
        """A fetch asks about the same listing once for each of its files."""
        if (found := self._listed.get(digest)) is None:
            size = await self._files.size(digest)
            check_size("the listing of the job's files", size, LARGEST_LISTING, "put small files in an archive")
            try:
                listing = await self._files.listing(digest)
            except ValueError:
                raise BadInput(f"the stored file {digest} is not a listing of files") from None
            if len(self._listed) >= REMEMBERED_LISTINGS:
                del self._listed[next(iter(self._listed))]
            found = self._listed[digest] = frozenset(entry.digest for entry in listing.entries if entry.digest)
        return found

    def _mark(self, caller: Caller, digest: str) -> Path:
        return self._folder / f"{digest}.{caller.name}"
