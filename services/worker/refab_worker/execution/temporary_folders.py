"""Chooses where jobs get their TMPDIR, and removes the folders that dead launchers have left.

A folder's name consists of a hash of its worker, a hash of its runner and a random part. So the worker can find its own
folders without keeping a record. The name is short, because programs put Unix sockets there.
"""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from refab_common.contracts.base import Model
from refab_common.errors import BadInput
from refab_common.system.folders import remove_as_owner
from refab_common.system.sockets import socket_folder


class TemporaryFolderSettings(Model):
    job_tmp_dir: Path | None = None


class TemporaryFolders:
    """The place of this worker's jobs' temporary folders. The launchers make them, and normally remove them."""

    def __init__(self, settings: TemporaryFolderSettings, data_folder: Path, node: str) -> None:
        self.parent = (settings.job_tmp_dir or socket_folder(data_folder).parent).absolute()
        if not (self.parent.is_dir() and os.access(self.parent, os.W_OK)):
            raise BadInput(f"REFAB_JOB_TMP_DIR: {self.parent} is not a folder that this worker can write to")
        self._worker_prefix = f"refab-{_short_hash(f'{node} {data_folder.resolve()}')}"

    def prefix(self, runner: str) -> str:
        """The beginning of the paths of one runner's folders."""
        return f"{self.parent}/{self._worker_prefix}{_short_hash(runner)}"

    def remove_those_of(self, runner: str) -> None:
        remove_all(self.parent.glob(f"{os.path.basename(self.prefix(runner))}*"))

    def leftovers(self, runners: Iterable[str]) -> list[Path]:
        """This worker's folders that belong to none of these runners."""
        in_use = tuple(map(self.prefix, runners))
        return [path for path in self.parent.glob(f"{self._worker_prefix}*") if not str(path).startswith(in_use)]


def remove_all(folders: Iterable[Path]) -> None:
    for folder in folders:
        remove_as_owner(folder)


def _short_hash(text: str) -> str:
    return hashlib.blake2s(os.fsencode(text), digest_size=4).hexdigest()
