"""One attempt's private folder on its node, and what is found in it afterwards. Calls here block.

Once made, all of it is the job's to change. So whatever is done in it is done as the job's user.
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

from pydantic import Field

from refab_common.contracts.base import Model
from refab_common.contracts.files import Output, StagingSpec
from refab_common.errors import BadInput
from refab_common.system.listings import Which, explaining, walk
from refab_common.system.unix_users import UnixUser, acting_as, opener

Found = dict[str, Path]


class StagingState(Model):
    """What a later worker needs to finish the attempt's work."""

    shift: str
    ticket: int
    which: Which
    program: str
    """As JSON."""
    folder: Path
    user: UnixUser | None = None
    """Set if it is not the worker's own."""
    inputs: dict[str, tuple[int, ...]] = Field(default_factory=dict)


class AttemptDirectory:
    """It holds the sandbox, and beside it what must never be taken for an output."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.sandbox, self.credentials = folder, folder / "sandbox", folder / "credentials"

    def make(self, user: UnixUser | None) -> None:
        self.remove()
        folders = (self.folder, self.sandbox, self.credentials)
        with explaining("make"):
            for folder in folders:
                folder.mkdir(mode=0o700)
            if user:
                for folder in reversed(folders):  # Nobody else can enter until the last is given away.
                    os.chown(folder, user.uid, user.gid, follow_symlinks=False)
        with acting_as(user):
            if user and not os.path.isdir(self.sandbox):
                raise BadInput(f"{user.name} cannot reach {self.folder.parent}; change REFAB_SCRATCH_DIR there")

    def remove(self) -> None:
        """As whoever owns it, which also serves for one whose note is lost."""
        with suppress(OSError):
            seen = self.folder.lstat()
            is_lent = seen.st_uid and not os.getuid()
            owner = UnixUser(str(seen.st_uid), seen.st_uid, seen.st_gid, (), "/") if is_lent else None
            if not stat.S_ISDIR(seen.st_mode):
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
        """A reader sees the old content or the new, and never a part."""
        with explaining("write"):
            for name, content in contents.items():
                if not _holds(path := self.credentials / name, content):
                    (draft := self.credentials / ".draft").unlink(missing_ok=True)
                    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                        file.write(content)
                    draft.replace(path)

    def _files(self) -> Iterator[tuple[str, Path]]:
        for folder, _, names in os.walk(self.sandbox):
            for path in (Path(folder, name) for name in names):
                yield str(path.relative_to(self.sandbox)), path

    def mark_inputs(self, program: str | None) -> dict[str, tuple[int, ...]]:
        """They are made a little older, so that a change within one tick of the file system's clock shows."""
        marks, earlier = {}, time.time() - 2
        with explaining("use"):
            if program:
                (self.sandbox / program).chmod(0o755)
            for name, path in self._files():
                os.utime(path, (earlier, earlier))
                marks[name] = _mark(path)
        return marks

    def new_files(self, inputs: Mapping[str, tuple[int, ...]], deep: bool) -> Found:
        files = ((name, path) for name, path in self._files() if deep or "/" not in name)
        with explaining("read"):
            return {
                n: path
                for n, path in files
                if path.is_file() and not path.is_symlink() and inputs.get(n) != _mark(path)
            }

    def named(self, outputs: Iterable[tuple[str, str]], problems: list[str]) -> Found:
        """Each is a source and a target. One that cannot be taken adds to the problems, and costs no other."""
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

    def outputs(self, spec: StagingSpec, note: StagingState, problems: list[str]) -> Found:
        def is_due(output: Output) -> bool:
            return not output.optional or os.path.lexists(self.sandbox / note.which.fill(output.source))

        pairs = [(note.which.fill(one.source), note.which.fill(one.target)) for one in spec.outputs if is_due(one)]
        declared = self.named(pairs, problems)
        new = {} if spec.new_files == "none" else self.new_files(note.inputs, deep=spec.new_files == "all")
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


def _holds(path: Path, content: bytes) -> bool:
    with suppress(OSError), open(path, "rb", opener=opener) as file:
        return file.read(len(content) + 1) == content
    return False


def _mark(path: Path) -> tuple[int, ...]:
    seen = path.stat()
    return seen.st_ino, seen.st_size, seen.st_mtime_ns
