"""Decides which stored files a user may name. Knowing a digest is not enough: they must have uploaded its content."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from refab_common.contracts.jobs import Job, JobSpec
from refab_common.errors import Forbidden, NotFound
from refab_common.limits import check_size
from refab_common.units import MIB
from refab_gateway.auth.callers import Caller
from refab_gateway.filestore.store import FileStore, in_thread

REMEMBERED_LISTINGS = 8
LARGEST_LISTING = 256 * MIB
"""A *listing* is a stored JSON file of other files' paths and digests. It is read into memory, so it has a limit."""


class FileOwnership:
    """The record of which user has uploaded which file. Operators may name any file, so nothing is kept for them.

    Each upload is marked by an empty file called DIGEST.USER. If a mark is lost, its user only has to upload again.
    """

    def __init__(self, folder: Path, files: FileStore) -> None:
        self._files = files
        self._folder = folder / "holdings"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._listing_cache: dict[str, frozenset[str]] = {}
        """A cache of the digests in each of the listings that were read last."""

    async def record_upload(self, caller: Caller, digest: str) -> None:
        if not caller.is_operator:
            await in_thread(self._marker_path(caller, digest).touch)

    async def not_uploaded_by(self, caller: Caller, digests: Iterable[str]) -> set[str]:
        """Returns the digests that the caller has not uploaded.

        It renews the marks of the others, so that the caller can go on to name those in a job.
        """

        def lacks(digest: str) -> bool:
            with suppress(FileNotFoundError):
                os.utime(self._marker_path(caller, digest))
                return False
            return True

        return set() if caller.is_operator else await in_thread(lambda: set(filter(lacks, digests)))

    async def check_inputs(self, caller: Caller, spec: JobSpec) -> None:
        for listing in (spec.stored_inputs, spec.call and spec.call.files):
            if listing and not caller.is_operator:
                await self._check_listing(caller, listing)

    async def _check_listing(self, caller: Caller, listing: str) -> None:
        # The listing itself is checked first, so that nobody can learn what another user's listing holds.
        lacking = await self.not_uploaded_by(caller, [listing])
        lacking = lacking or await self.not_uploaded_by(caller, await self._digests_in(listing))
        if lacking:
            raise Forbidden(f"the input {min(lacking)} is not one that you stored; upload it to /api/v1/job-files")

    async def check_made_by(self, job: Job, digest: str) -> None:
        """Raises unless the file is among the job's stored outputs or checkpoints, or is the listing of some."""
        listings = [one for attempt in reversed(job.attempts) for one in (attempt.outputs, attempt.checkpoint) if one]
        for listing in listings:
            with suppress(NotFound):
                if digest in listings or digest in await self._digests_in(listing):
                    return
        raise NotFound(f"job {job.id} has no stored file {digest}")

    async def forget_older_than(self, seconds: float) -> None:
        def forget() -> None:
            for mark in self._folder.iterdir():
                with suppress(FileNotFoundError):
                    if mark.stat().st_mtime < time.time() - seconds:
                        mark.unlink()

        await in_thread(forget)

    async def _digests_in(self, digest: str) -> frozenset[str]:
        """The result is cached, because `refab fetch` needs the same listing once for each of its files."""
        if (found := self._listing_cache.get(digest)) is None:
            size = await self._files.size(digest)
            check_size("the listing of the job's files", size, LARGEST_LISTING, "put small files in an archive")
            listing = await self._files.listing(digest)
            if len(self._listing_cache) >= REMEMBERED_LISTINGS:
                del self._listing_cache[next(iter(self._listing_cache))]
            found = self._listing_cache[digest] = frozenset(entry.digest for entry in listing.entries if entry.digest)
        return found

    def _marker_path(self, caller: Caller, digest: str) -> Path:
        return self._folder / f"{digest}.{caller.name}"
