"""Chooses where staged attempts get their directories, and keeps the state files that survive a restart."""

import hashlib
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from pydantic import ConfigDict, Field

from refab_common.contracts.base import Model
from refab_common.errors import BadInput
from refab_common.system.atomic_files import write_atomically
from refab_common.system.listings import PathPlaceholders, explaining
from refab_common.system.unix_users import UnixUser
from refab_worker.staging.attempt_directory import AttemptDirectory, Fingerprints

PUBLIC_SCRATCH = Path("/var/tmp")
"""Other users cannot enter the worker's data folder, so their jobs run here unless REFAB_SCRATCH_DIR is set."""


class StagingState(Model):
    """What a restarted worker needs in order to finish an attempt. Later releases read it, so its fields stay."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    runner: str = Field(validation_alias="shift", serialization_alias="shift")
    """The name of the launcher that serves the attempt's allocation. The state file calls it `shift`."""
    ticket: int
    which: PathPlaceholders
    """The job, the attempt's number and the node."""
    program: str
    """The job's `Program`, as JSON."""
    folder: Path
    user: UnixUser | None = None
    """The job's user, if that is not the worker's own."""
    umask: int | None = None
    """The umask of the job's submitter, if it is known."""
    inputs: Fingerprints = Field(default_factory=dict)
    """The inode, size and time of each input file, which later show whether the job has changed it."""


class Scratch:
    """The node's scratch folder, which holds a directory and a state file for each staged attempt."""

    def __init__(self, scratch_dir: Path | None, data_folder: Path, node: str) -> None:
        folder = scratch_dir / f"refab-{node}" if scratch_dir else data_folder / "scratch"
        with explaining("make the scratch folder"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.lstat().st_uid != os.geteuid():
                raise BadInput(f"the scratch folder {folder} belongs to another user; remove it")
            if scratch_dir and not os.getuid():
                folder.chmod(0o711)
        self.folder = folder.resolve()
        self._has_scratch_dir = bool(scratch_dir)
        self._prefix = f"refab-job-{hashlib.sha256(bytes(self.folder)).hexdigest()[:12]}-"

    def folder_for_own_user(self, runner: str, ticket: int) -> Path:
        return self.folder / f"{runner}-{ticket}"

    def folder_for_other_user(self, own: Path) -> Path:
        """In /var/tmp the name is random, so that nobody can create it first."""
        return own if self._has_scratch_dir else PUBLIC_SCRATCH / f"{self._prefix}{secrets.token_hex(8)}"

    def _state_file(self, runner: str, ticket: int) -> Path:
        return self.folder / f"{runner}-{ticket}.json"

    def write_state(self, state: StagingState) -> None:
        with explaining("write"):
            write_atomically(self._state_file(state.runner, state.ticket), state.model_dump_json(), sync=False)

    def read_state(self, runner: str, ticket: int) -> StagingState:
        return StagingState.model_validate_json(self._state_file(runner, ticket).read_bytes())

    def remove(self, state: StagingState) -> None:
        for path in (self._state_file(state.runner, state.ticket), state.folder):
            AttemptDirectory(path).remove()

    def leftovers(self, states: Iterable[StagingState]) -> set[Path]:
        """Everything that this worker has made and that belongs to none of these attempts."""
        wanted = {path for state in states for path in (self._state_file(state.runner, state.ticket), state.folder)}
        of_other_users = () if os.getuid() else PUBLIC_SCRATCH.glob(f"{self._prefix}*")
        return {*self.folder.iterdir(), *of_other_users} - wanted
