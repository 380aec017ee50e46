"""An attempt's private directory on its node, and the files that are found in it afterwards. Calls here block.

The job can change anything in the directory, and could plant links there. So a worker that runs as root acts as the
job's user whenever it works in the directory. `explaining(VERB)` turns an OSError into the message "cannot VERB FILE".
"""

import os
import posixpath
import stat
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from refab_common.contracts.files import Output, StagingSpec
from refab_common.errors import BadInput
from refab_common.escaped_bytes import escape_bytes
from refab_common.system.atomic_files import write_atomically
from refab_common.system.folders import remove_as_owner, walk_tree
from refab_common.system.listings import PathPlaceholders, explaining, shorten, walk
from refab_common.system.unix_users import UnixUser, acting_as, opener

Found = dict[str, Path]
"""Files in the directory, by the name under which each is to be stored."""

Fingerprints = dict[str, tuple[int, ...]]
"""The inode, size and modification time of each input. If one of them changes, the job has changed the file."""


class AttemptDirectory:
    """The directory of one staged attempt. The job runs in its subfolder `sandbox`.

    Credentials, stdout and stderr lie beside the sandbox, so that they are never mistaken for outputs.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sandbox = folder / "sandbox"
        self.credentials = folder / "credentials"

    def make(self, user: UnixUser | None) -> None:
        self.remove()
        folders = (self.folder, self.sandbox, self.credentials)
        with explaining("make"):
            for folder in folders:
                folder.mkdir(mode=0o700)
            if user:
                for folder in reversed(folders):  # The user cannot enter until the outer folder is theirs too.
                    os.chown(folder, user.uid, user.gid, follow_symlinks=False)
        with acting_as(user):
            if user and not os.path.isdir(self.sandbox):
                raise BadInput(f"{user.name} cannot reach {self.folder.parent}; change REFAB_SCRATCH_DIR there")

    def remove(self) -> None:
        """Acts as the directory's owner, and so needs no state file to know the job's user."""
        remove_as_owner(self.folder)

    def write_credentials(self, contents: Mapping[str, bytes]) -> None:
        """Replaces each changed file atomically, since the job may be reading it."""
        with explaining("write"):
            for name, content in contents.items():
                if not _has_content(self.credentials / name, content):
                    write_atomically(self.credentials / name, content, sync=False)

    def record_inputs(self, program: str | None) -> Fingerprints:
        """Makes the program executable, and takes the fingerprints of the files that the sandbox has now."""
        fingerprints = {}
        earlier = time.time() - 2  # Backdating shows even a change within one tick of the file system's clock.
        with explaining("use"):
            if program:
                (self.sandbox / program).chmod(0o755)
            for entry in walk_tree(self.sandbox):
                if not entry.is_folder:
                    os.utime(entry.name, (earlier, earlier), dir_fd=entry.parent)
                    status = os.stat(entry.name, dir_fd=entry.parent)
                    fingerprints[escape_bytes(entry.path)] = _fingerprint(status)
        return fingerprints

    def new_files(self, inputs: Fingerprints, recursive: bool, problems: list[str]) -> Found:
        """The regular files that the job has made or changed. A folder that cannot be searched adds a problem."""
        found: Found = {}
        if not os.path.lexists(self.sandbox):  # The job has removed it.
            return found
        with explaining("read"):
            for entry in walk_tree(self.sandbox):
                if entry.error and recursive:
                    problems.append(f"cannot read {shorten(ascii(entry.path))} ({entry.error.strerror})")
                is_wanted = stat.S_ISREG(entry.status.st_mode) and (recursive or not entry.parent_names)
                if is_wanted and inputs.get(escape_bytes(name := entry.path)) != _fingerprint(entry.status):
                    found[name] = self.sandbox / name
        return found

    def named_files(self, outputs: Iterable[tuple[str, str]], problems: list[str]) -> Found:
        """Takes pairs of a source and a target. A source that cannot be read adds a problem, and is skipped."""
        found: Found = {}
        for source, target in outputs:
            try:
                if not os.path.lexists(self.sandbox / source):
                    raise BadInput(f"it did not make {source}")
                with explaining("read"):
                    found |= dict(walk(self.sandbox / source, target, [self.sandbox], problems))
            except BadInput as error:
                problems.append(str(error))
        return found

    def outputs(self, spec: StagingSpec, paths: PathPlaceholders, inputs: Fingerprints, problems: list[str]) -> Found:
        """The outputs that the job has declared, and its new files if it has asked for those."""

        def is_wanted(output: Output) -> bool:
            return not output.optional or os.path.lexists(self.sandbox / paths.fill(output.source))

        pairs = [(paths.fill(one.source), paths.fill(one.target)) for one in spec.outputs if is_wanted(one)]
        declared = self.named_files(pairs, problems)
        new = {} if spec.new_files == "none" else self.new_files(inputs, spec.new_files == "all", problems)
        taken = set(declared.values())
        return {posixpath.normpath(name): path for name, path in new.items() if path not in taken} | declared

    def streams(self) -> Found:
        return {name: path for name in ("stdout", "stderr") if os.path.isfile(path := self.folder / name)}

    def used_bytes(self) -> int:
        """A running job may move a folder while it is measured. The result is then too low, until the next time."""
        total = 0
        with suppress(OSError):
            for entry in walk_tree(self.sandbox):
                if not entry.is_folder:
                    total += entry.status.st_blocks * 512
        return total


def _has_content(path: Path, content: bytes) -> bool:
    with suppress(OSError), open(path, "rb", opener=opener) as file:
        return file.read(len(content) + 1) == content
    return False


def _fingerprint(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
