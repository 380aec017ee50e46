"""Where attempts get their folders, and the notes from which a later worker finishes their work."""

import hashlib
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from refab_common.errors import BadInput
from refab_common.system.listings import explaining
from refab_worker.staging.attempt_directory import AttemptDirectory, StagingState

OPEN_TO_ALL = Path("/var/tmp")
"""For other users' jobs, who cannot enter the worker's data folder, unless a scratch folder is given."""


class Scratch:
    def __init__(self, given: Path | None, data: Path, node: str) -> None:
        folder = given / f"refab-{node}" if given else data / "scratch"
        with explaining("make the scratch folder"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.lstat().st_uid != os.geteuid():
                raise BadInput(f"the scratch folder {folder} belongs to another user; remove it")
            if given and not os.getuid():
                folder.chmod(0o711)
        self.folder, self._is_given = folder.resolve(), bool(given)
        self._prefix = f"refab-job-{hashlib.sha256(bytes(self.folder)).hexdigest()[:12]}-"

    def own(self, shift: str, ticket: int) -> Path:
        """For a job of the worker's own user."""
        return self.folder / f"{shift}-{ticket}"

    def reachable(self, own: Path) -> Path:
        """For a job of another. Its name cannot be guessed, and so not be taken beforehand."""
        return own if self._is_given else OPEN_TO_ALL / f"{self._prefix}{secrets.token_hex(8)}"

    def _note(self, shift: str, ticket: int) -> Path:
        return self.folder / f"{shift}-{ticket}.json"

    def write_note(self, note: StagingState) -> None:
        path = self._note(note.shift, note.ticket)
        with explaining("write"), open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(note.model_dump_json())

    def read_note(self, shift: str, ticket: int) -> StagingState:
        return StagingState.model_validate_json(self._note(shift, ticket).read_bytes())

    def remove(self, note: StagingState) -> None:
        for path in (self._note(note.shift, note.ticket), note.folder):
            AttemptDirectory(path).remove()

    def leftovers(self, notes: Iterable[StagingState]) -> set[Path]:
        wanted = {path for note in notes for path in (self._note(note.shift, note.ticket), note.folder)}
        lent = () if os.getuid() else OPEN_TO_ALL.glob(f"{self._prefix}*")
        return {*self.folder.iterdir(), *lent} - wanted
