"""Turns folders on a disk into listings of stored files, and listings back into folders.

Neither direction follows a link or a path out of the folder that it was given.

A *listing* is itself a stored file. It gives the path and the digest of each file in a tree.
"""

import errno
import hashlib
import os
import posixpath
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from refab_common.contracts.files import Entry, Input, Listing
from refab_common.contracts.image_builds import ImageBuildConfig
from refab_common.contracts.jobs import JobSpec, parse_job_id
from refab_common.errors import BadInput
from refab_common.escaped_bytes import restore_bytes
from refab_common.limits import LARGEST_JOB_FILE, LONGEST_PATH, check_size
from refab_common.system.atomic_files import fsync_path
from refab_common.system.folders import apply_umask, make_folders, real_path
from refab_common.system.unix_users import UnixUser, acting_as, expand_home, opener
from refab_common.units import MIB

LONGEST_QUOTED_PATH = 300

Found = Iterable[tuple[str, Path]]
"""Files and folders, each as the path that it gets in a listing and its path on the disk."""


class StoredContent(NamedTuple):
    """A listing that is ready to upload: its digest, its JSON, and the files that it names."""

    digest: str
    listing: bytes
    files: dict[str, Path]
    """The path on the disk of each digest in the listing."""


class PathPlaceholders(NamedTuple):
    """The values of the placeholders in a job's paths, such as `{job}` and `{attempt}`."""

    job: str = "0"
    attempt: int = 0
    node: str = ""

    def fill(self, pattern: str) -> str:
        """Returns the path in the form that the operating system takes."""
        submission, index = parse_job_id(self.job)
        return restore_bytes(pattern).format(**self._asdict(), submission=submission, index=index or 0)


@contextmanager
def _collecting_problems(problems: list[str] | None) -> Iterator[None]:
    """If there is a list of `problems`, an unreadable file is noted there, and does not stop the others."""
    try:
        with explaining("read"):
            yield
    except BadInput as error:
        if problems is None:
            raise
        problems.append(str(error))


def walk(
    source: Path, target: str, roots: Sequence[Path], problems: list[str] | None = None
) -> Iterator[tuple[str, Path]]:
    """Yields `source` and all that is in it, named as if it were at `target`.

    A link is followed if it leads to a place within one of the `roots`.
    """
    real = _follow(source, target, roots)
    if not real.is_dir():
        yield real.name if target == "." else target, _regular_file(real, target)
        return
    yield target, real
    # The folders on the way to the current entry, each with its target and the names that are left in it.
    open_folders = {real: (posixpath.normpath(target), sorted(os.listdir(real), reverse=True))}
    while open_folders:
        folder, (folder_target, names) = next(reversed(open_folders.items()))
        if not names:
            del open_folders[folder]
            continue
        path = folder / (name := names.pop())
        target = name if folder_target == "." else f"{folder_target}/{name}"
        with _collecting_problems(problems):
            real = _follow(path, target, roots) if path.is_symlink() else path
            if real in open_folders:
                raise BadInput(f"{shorten(target)} is a link to a folder that holds it")
            if real.is_dir():
                yield target, real
                open_folders[real] = (target, sorted(os.listdir(real), reverse=True))
            else:
                yield target, _regular_file(real, target)


def _follow(path: Path, target: str, roots: Sequence[Path]) -> Path:
    real = Path(real_path(path))
    if not any(real.is_relative_to(root) for root in roots):
        raise BadInput(f"{shorten(target)} is a link to {shorten(real)}, which is outside the folder")
    if path.is_symlink() and not real.exists():
        raise BadInput(f"cannot read {shorten(target)}, a link that leads to nothing")
    return real


def _regular_file(path: Path, target: str) -> Path:
    if not stat.S_ISREG(path.stat().st_mode):
        raise BadInput(f"{shorten(target)} is neither a file nor a folder")
    return path


def find_inputs(spec: JobSpec, inputs: Iterable[Input], placeholders: PathPlaceholders) -> Iterator[tuple[str, Path]]:
    """Yields the files of a job's inputs, with the paths that they get in its sandbox."""
    folder = restore_bytes(spec.folder)
    for one in inputs:
        source = Path(folder, expand_home(placeholders.fill(one.source)))
        if source.exists():
            roots = [Path(real_path(source)), Path(real_path(folder))]
            yield from walk(source, placeholders.fill(one.target), roots)
        elif not one.optional:
            raise BadInput(f"the input {source} does not exist")


def find_sources(build: ImageBuildConfig) -> list[tuple[str, Path]]:
    """Returns the source files of an image. They get their paths in the build's folder as a job's inputs do."""
    found: list[tuple[str, Path]] = []
    for one in build.inputs:
        source = build.folder / expand_home(PathPlaceholders().fill(one.source))
        if not os.path.exists(source):
            has_wildcard = any(letter in one.source for letter in "*?")
            advice = "; wildcards are not expanded, so name the folder or each file" if has_wildcard else ""
            raise BadInput(f"the source {source} does not exist{advice}")
        with explaining("read"):
            found += walk(source, PathPlaceholders().fill(one.target), [source.resolve(), build.folder.resolve()])
    return found


def missing_files(spec: JobSpec) -> list[str]:
    """Describes the job's inputs and credentials that do not exist, as far as that is known before it runs."""
    paths = [PathPlaceholders().fill(one.source) for one in spec.all_inputs if one.is_fixed and not one.optional]
    paths += map(restore_bytes, spec.credentials.values())
    full = (Path(restore_bytes(spec.folder), os.path.expanduser(path)) for path in paths)
    return [f"{path} does not exist" for path in full if not os.path.exists(path)]


def pack(found: Found, problems: list[str] | None = None) -> StoredContent:
    """Hashes the files, and makes their listing."""
    entries: dict[str, Entry] = {}
    files: dict[str, Path] = {}
    with explaining("read"):
        found = list(found)
    for name, path in found:
        with _collecting_problems(problems):
            if len(name) > LONGEST_PATH:
                raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), name)
            entry = Entry(path=name)
            status = path.stat()
            if not stat.S_ISDIR(status.st_mode):
                check_size(path, status.st_size, LARGEST_JOB_FILE, "let the job read it from a shared folder")
                digest = _digest(path, status)
                files[digest] = path
                entry = Entry(path=name, digest=digest, size=status.st_size, executable=bool(status.st_mode & 0o100))
            if entries.setdefault(name, entry) != entry:
                raise BadInput(f"two different files would both be called {name}")
    listing = Listing(entries=tuple(entries.values())).to_bytes()
    return StoredContent(hashlib.sha256(listing).hexdigest(), listing, files)


def _digest(path: Path, status: os.stat_result) -> str:
    # Only a large file's hash is cached. A small file could be rewritten within one tick of the file system's clock,
    # and costs little to read again.
    compute = _hash if status.st_size > 4 * MIB else _hash.__wrapped__
    return compute(path, os.geteuid(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(4096)
def _hash(path: Path, reader: int, *version: int) -> str:
    """Returns a file's digest. `reader` and `version` only serve as the cache's key.

    The cache is separate for each user, because whoever knows a file's digest can get it from the store.
    """
    with open(path, "rb", opener=opener) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def explaining(verb: str) -> Iterator[None]:
    """Turns an OSError into a BadInput that says `cannot VERB FILE`."""
    try:
        yield
    except OSError as error:
        path = shorten(error.filename2 or error.filename or "a file")
        advice = "; use shorter paths, or put the folder in an archive" if error.errno == errno.ENAMETOOLONG else ""
        raise BadInput(f"cannot {verb} {path} ({error.strerror}){advice}") from error


def shorten(path: object) -> str:
    """Cuts the middle out of a very long path, which would leave no room for the rest of a message."""
    text = str(path)
    kept = LONGEST_QUOTED_PATH // 2
    return f"{text[:kept]}[...]{text[-kept:]}" if len(text) > LONGEST_QUOTED_PATH else text


class Unpacking:
    """A context manager that writes the entries of a listing into a folder, with the rights of `user`.

    `add` writes each file under a temporary name, and `finish` renames them all, so nobody sees half of a file. Leaving
    the block without `finish` removes the temporary files. With `durable`, the files survive a power cut. A `umask`
    is used in place of this process's own.
    """

    def __init__(self, folder: Path, durable: bool, user: UnixUser | None = None, umask: int | None = None) -> None:
        with acting_as(user), explaining("write to"):
            folder.stat()
            self._folder = Path(real_path(folder))
        self._real_paths = {".": self._folder}
        """Where each folder of the listing is on the disk, once links are followed."""
        self._durable = durable
        self._user = user
        self._umask = umask
        self._temporary_files: list[tuple[Path, Path]] = []
        self._made_folders: list[str] = []

    def __enter__(self) -> "Unpacking":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with acting_as(self._user):
            for temporary, _ in self._temporary_files:
                with suppress(OSError):
                    temporary.unlink()
            # A tree that is too deep would be hard for the user to remove. After other errors the folders stay,
            # because another job may be delivering into them.
            if error and isinstance(cause := error.__cause__, OSError) and cause.errno == errno.ENAMETOOLONG:
                for folder in reversed(self._made_folders):
                    with suppress(OSError):
                        os.rmdir(folder)

    def add(self, entry: Entry, content: Path | Iterable[bytes] = ()) -> None:
        """Writes one entry. If `content` is a path, it is opened with the caller's rights, and not with the user's."""
        with ExitStack() as stack:
            with explaining("read"):
                source = stack.enter_context(content.open("rb")) if isinstance(content, Path) else content
            with acting_as(self._user):
                self._add(entry, source)

    def _add(self, entry: Entry, content: Iterable[bytes]) -> None:
        with explaining("write"):
            target = self._real_path(restore_bytes(entry.path))
            if not target.is_relative_to(self._folder):
                raise BadInput(f"{shorten(entry.path)} leads to {shorten(target)}, which is outside {self._folder}")
            self._made_folders += make_folders(target.parent if entry.digest else target, self._umask)
            if not entry.digest:
                return
            if target.is_dir():
                raise BadInput(f"cannot write the file {shorten(target)}, since a folder has that name")
            temporary = target.with_name(f".refab-{secrets.token_hex(8)}")
            self._temporary_files.append((temporary, target))
            mode = 0o777 if entry.executable else 0o666
            with open(
                os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & ~(self._umask or 0)), "wb"
            ) as file:
                apply_umask(file.fileno(), target.parent, mode, self._umask)
                if isinstance(content, BufferedReader):
                    shutil.copyfileobj(content, file, MIB)
                else:
                    file.writelines(content)
                file.flush()
                if self._durable:
                    os.fsync(file.fileno())

    def _real_path(self, path: str) -> Path:
        """Starts from the nearest folder that is known, because looking up every level again is slow in a deep tree."""
        unknown = []
        while path not in self._real_paths:
            unknown.append(path)
            path = posixpath.dirname(path) or "."
        real = self._real_paths[path]
        for inner in reversed(unknown):
            self._real_paths[path] = real
            path = inner
            real /= posixpath.basename(path)
            if real.is_symlink():
                real = Path(real_path(real))
        return real

    def finish(self) -> None:
        with acting_as(self._user), explaining("write"):
            for temporary, target in self._temporary_files:
                temporary.replace(target)
            for folder in {target.parent for _, target in self._temporary_files if self._durable}:
                fsync_path(folder)
        self._temporary_files = []
