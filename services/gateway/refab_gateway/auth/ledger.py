"""A small versioned file of the gateway's own state, which several gateways can share."""

import asyncio
import fcntl
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from refab_common.contracts.base import Model
from refab_common.errors import RefabError

Content = TypeVar("Content", bound=Model)


class Ledger(Generic[Content]):
    """Holds `{"format": N, ...the model's fields}`. Until the first change there is no file, and it reads `kind()`."""

    def __init__(self, path: Path, kind: type[Content], format: int = 1) -> None:
        self._path, self._kind, self._format = path, kind, format
        self._stamp: tuple[int, int, int] | None = None
        self._content = kind()
        self.read()  # A file that cannot be used stops the gateway at its start.

    def read(self) -> Content:
        """Costs one `stat`, and gives the same object, for as long as the file stays the same."""
        try:
            found = os.stat(self._path)
            stamp = (found.st_ino, found.st_mtime_ns, found.st_size)
        except FileNotFoundError:
            stamp = None
        if stamp != self._stamp:
            self._content, self._stamp = self._load(), stamp
        return self._content

    async def change(self, edit: Callable[[Content], Content]) -> Content:
        """`edit` is given the newest content, in a thread and under the lock. If it raises, nothing is written."""
        try:
            return await asyncio.to_thread(self._change, edit)
        except OSError as error:
            raise RefabError(f"{self._path} cannot be written ({error}); check its disk's free space") from error

    def _change(self, edit: Callable[[Content], Content]) -> Content:
        with open(os.open(self._path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (content := edit(old := self._load())) != old:
                self._write(json.dumps({"format": self._format} | content.model_dump(mode="json"), indent=1))
            return content

    def _write(self, text: str) -> None:
        draft = self._path.with_suffix(".draft")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(text)
            file.flush()
            # The kernel's times are coarse and inodes are reused, so two quick changes could look like none.
            if self._path.exists() and (last := self._path.stat().st_mtime_ns) >= os.stat(draft).st_mtime_ns:
                os.utime(draft, ns=(last + 1000, last + 1000))
            os.fsync(file.fileno())
        draft.replace(self._path)
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def _load(self) -> Content:
        try:
            fields = json.loads(self._path.read_bytes())
            if (found := fields.pop("format")) > self._format:
                raise RefabError(
                    f"{self._path} is of format {found}, and this Refab knows only format {self._format}; "
                    "run the newer release that wrote it, or restore a backup"
                )
            return self._kind.model_validate(fields)
        except FileNotFoundError:
            return self._kind()
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = str(error).partition("\n")[0]
            raise RefabError(f"{self._path} cannot be read ({cause}); restore it from a backup") from None
