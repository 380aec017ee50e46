"""An attempt's private directory on its node, and the files that are found in it afterwards. Calls here block.

The job can change anything in the directory, and could plant links there. So a worker that runs as root acts as the
job's user whenever it works in the directory. `explaining(VERB)` turns an OSError into the message "cannot VERB FILE".
"""

import os
import posixpath
import shutil
import stat
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from refab_common.contracts.files import Output, StagingSpec
from refab_common.errors import BadInput
from refab_common.system.atomic_files import write_atomically
from refab_common.system.listings import PathPlaceholders, explaining, walk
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
        with suppress(OSError):
            status = self.folder.lstat()
            is_another_users = status.st_uid and not os.getuid()
            owner = UnixUser(str(status.st_uid), status.st_uid, status.st_gid, (), "/") if is_another_users else None
            if not stat.S_ISDIR(status.st_mode):
                self.folder.unlink()
                return
            try:
                with acting_as(owner):
                    self._empty()
            except RecursionError:  # Python cannot walk a tree that is a thousand folders deep.
                who = {"user": owner.uid, "group": owner.gid, "extra_groups": ()} if owner else {}
                subprocess.run(["rm", "-rf", self.folder], capture_output=True, env={"PATH": os.defpath}, **who)  # type: ignore[call-overload]
            self.folder.rmdir()

    def _empty(self) -> None:
        self.folder.chmod(0o700)
        for folder, names, _ in os.walk(self.folder):  # A job may leave folders that cannot be written.
            for path in (Path(folder, name) for name in names):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(0o700)
        shutil.rmtree(self.folder, ignore_errors=True)

    def write_credentials(self, contents: Mapping[str, bytes]) -> None:
        """Replaces each changed file atomically, since the job may be reading it."""
        with explaining("write"):
            for name, content in contents.items():
                if not _has_content(self.credentials / name, content):
                    write_atomically(self.credentials / name, content, sync=False)

    def _files(self) -> Iterator[tuple[str, Path]]:
        for folder, _, names in os.walk(self.sandbox):
            for path in (Path(folder, name) for name in names):
                yield str(path.relative_to(self.sandbox)), path

    def record_inputs(self, program: str | None) -> Fingerprints:
        """Makes the program executable, and takes the fingerprints of the files that the sandbox has now."""
        fingerprints = {}
        earlier = time.time() - 2  # Backdating shows even a change within one tick of the file system's clock.
        with explaining("use"):
            if program:
                (self.sandbox / program).chmod(0o755)
            for name, path in self._files():
                os.utime(path, (earlier, earlier))
                fingerprints[name] = _fingerprint(path)
        return fingerprints

    def new_files(self, inputs: Fingerprints, recursive: bool) -> Found:
        """The regular files that the job has made or changed."""
        files = ((name, path) for name, path in self._files() if recursive or "/" not in name)
        with explaining("read"):
            regular = ((name, path) for name, path in files if path.is_file() and not path.is_symlink())
            return {name: path for name, path in regular if inputs.get(name) != _fingerprint(path)}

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
        new = {} if spec.new_files == "none" else self.new_files(inputs, recursive=spec.new_files == "all")
        taken = set(declared.values())
        return {posixpath.normpath(name): path for name, path in new.items() if path not in taken} | declared

    def streams(self) -> Found:
        return {name: path for name in ("stdout", "stderr") if os.path.isfile(path := self.folder / name)}

    def used_bytes(self) -> int:
        total = 0
        for _, path in self._files():
            with suppress(OSError):
                total += path.lstat().st_blocks * 512
        return total


def _has_content(path: Path, content: bytes) -> bool:
    with suppress(OSError), open(path, "rb", opener=opener) as file:
        return file.read(len(content) + 1) == content
    return False


def _fingerprint(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
