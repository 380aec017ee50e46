"""One attempt's private folder on its node, and what is found in it afterwards. Calls here block."""

import os
import posixpath
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from refab_common.contracts.base import Model
from refab_common.contracts.files import Luggage, Output
from refab_common.errors import BadInput
from refab_common.listings import Which, explaining, walk

Found = dict[str, Path]


class Note(Model):
    """What a later worker needs to finish the attempt's work."""

    shift: str
    ticket: int
    which: Which
    program: str
    """As JSON."""
    inputs: dict[str, tuple[int, ...]] = Field(default_factory=dict)


class Home:
    """It holds the sandbox, and beside it what must never be taken for an output."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.sandbox, self.credentials = folder, folder / "sandbox", folder / "credentials"
        self.note = folder / "note.json"

    def make(self) -> None:
        self.remove()
        with explaining("make"):
            for folder in (self.folder, self.sandbox, self.credentials):
                folder.mkdir(mode=0o700)

    def remove(self) -> None:
        for folder, names, _ in os.walk(self.folder):  # A job may leave folders that cannot be written.
            for path in (Path(folder, name) for name in names):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(0o700)
        shutil.rmtree(self.folder, ignore_errors=True)

    def write_note(self, note: Note) -> None:
        with explaining("write"):
            self.note.write_text(note.model_dump_json())

    def write_credentials(self, contents: Mapping[str, bytes]) -> None:
        """A reader sees the old content or the new, and never a part."""
        with explaining("write"):
            for name, content in contents.items():
                if not (path := self.credentials / name).is_file() or path.read_bytes() != content:
                    draft = self.credentials / ".draft"
                    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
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
                    found |= dict(walk(self.sandbox / source, target, [self.sandbox]))
            except BadInput as error:
                problems.append(str(error))
        return found

    def outputs(self, spec: Luggage, note: Note, problems: list[str]) -> Found:
        def is_due(output: Output) -> bool:
            return not output.optional or os.path.lexists(self.sandbox / note.which.fill(output.source))

        pairs = [(note.which.fill(one.source), note.which.fill(one.target)) for one in spec.outputs if is_due(one)]
        declared = self.named(pairs, problems)
        new = {} if spec.new_files == "none" else self.new_files(note.inputs, deep=spec.new_files == "all")
        taken = set(declared.values())
        return {posixpath.normpath(name): path for name, path in new.items() if path not in taken} | declared

    def streams(self) -> Found:
        return {name: path for name in ("stdout", "stderr") if (path := self.folder / name).is_file()}

    def used_bytes(self) -> int:
        total = 0
        for _, path in self._files():
            with suppress(OSError):
                total += path.lstat().st_blocks * 512
        return total


def _mark(path: Path) -> tuple[int, ...]:
    seen = path.stat()
    return seen.st_ino, seen.st_size, seen.st_mtime_ns
