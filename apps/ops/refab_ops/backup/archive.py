"""Reads and writes the backup file: a gzipped tar that begins with a manifest and ends with its members' checksums."""

import gzip
import hashlib
import io
import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple, cast

from refab_common.contracts.base import Model, Time
from refab_common.errors import BadInput
from refab_common.storage import formats
from refab_common.units import MIB

MANIFEST = "manifest.json"
CHECKSUMS = "SHA256SUMS"


class Manifest(Model):
    """The first member of a backup. It says which release can restore the rest."""

    format: int
    release: str
    taken_at: Time
    folder_format: int
    """The version of the layout of the services' data folders. `format` is that of the backup file itself."""
    last_job: int
    revisions: dict[str, list[str]]
    """For each service, the migrations that its database had."""
    without: tuple[str, ...] = ()
    """The services whose databases were left out on purpose. After a restore they start afresh."""


class Member(NamedTuple):
    name: str
    modified: float
    content: IO[bytes]


class _HashingReader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.digest = hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        self.digest.update(data := self._file.read(size))
        return data


class ArchiveWriter:
    """Adds members to a backup, and collects their checksums."""

    def __init__(self, tar: tarfile.TarFile, taken_at: float) -> None:
        self._tar = tar
        self._taken_at = taken_at
        self.checksums = io.BytesIO()

    def add(self, name: str, content: IO[bytes], size: int, modified: float) -> None:
        member = tarfile.TarInfo(name)
        member.mtime = int(modified)
        member.mode = 0o600
        member.size = size
        hashed = _HashingReader(content)
        self._tar.addfile(member, hashed)
        # Otherwise tarfile would keep every member's header in memory.
        self._tar.members.clear()  # type: ignore[attr-defined]
        self.checksums.write(_checksum_line(hashed.digest.hexdigest(), name))

    def add_bytes(self, name: str, data: bytes) -> None:
        self.add(name, io.BytesIO(data), len(data), self._taken_at)


def _checksum_line(digest: str, name: str) -> bytes:
    return f"{digest}  {name}\n".encode(errors="surrogateescape")


@contextmanager
def writing(file: IO[bytes], manifest: Manifest) -> Iterator[ArchiveWriter]:
    """After an error the checksums are missing, so what was written cannot pass for a backup."""
    with (
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w|") as tar,
    ):
        writer = ArchiveWriter(tar, manifest.taken_at)
        writer.add_bytes(MANIFEST, manifest.model_dump_json(indent=1).encode())
        yield writer
        writer.add_bytes(CHECKSUMS, writer.checksums.getvalue())


def members(file: IO[bytes]) -> Iterator[Member]:
    """Yields the members in order. Anything but a plain file whose path stays inside a folder is an error."""
    file.seek(0)
    with gzip.GzipFile(fileobj=file, mode="rb") as packed:
        with tarfile.open(fileobj=packed, mode="r|") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                if not member.isreg() or member.issparse() or {"", ".", ".."} & set(member.name.split("/")):
                    raise ValueError(f"{member.name!r} is a link, or a path that leads elsewhere")
                yield Member(member.name, member.mtime, tar.extractfile(member) or io.BytesIO())
        while packed.read(MIB):  # gzip checks its CRC only at the end of the file.
            pass


def verify(file: IO[bytes], label: str, allowed: re.Pattern[str]) -> Manifest:
    """Reads the whole file and checks its checksums, and that each member's name matches `allowed`.

    `label` is what error messages call the file.
    """
    manifest = None
    names = set()
    expected = hashlib.sha256()  # Of the list of checksums that the members so far should have.
    try:
        for name, _, content in members(file):
            if manifest is None:
                if name != MANIFEST:
                    break
                text = content.read(MIB)
                manifest = _read_manifest(text, label)
                content = io.BytesIO(text)
            elif CHECKSUMS in names or name in names or not (name == CHECKSUMS or allowed.fullmatch(name)):
                raise ValueError(f"{name!r} does not belong in it")
            digest = hashlib.file_digest(cast(io.BufferedReader, content), "sha256")
            if name == CHECKSUMS and digest.digest() != expected.digest():
                raise ValueError("its checksums do not match")
            names.add(name)
            expected.update(_checksum_line(digest.hexdigest(), name))
        if manifest and CHECKSUMS not in names:
            raise EOFError
    except EOFError:
        raise BadInput(f"{label} is cut off; nothing was changed. Copy it again, or use another backup") from None
    except (ValueError, tarfile.TarError, gzip.BadGzipFile, zlib.error) as error:
        if manifest:
            raise BadInput(f"{label} is damaged or was altered ({error}); nothing was changed") from None
    if not manifest:
        raise BadInput(f"{label} is not a backup, or its beginning is damaged; `refab backup FILE` writes one")
    return manifest


def _read_manifest(text: bytes, label: str) -> Manifest:
    """The format is checked first, because a newer one may have other fields."""
    if isinstance(fields := json.loads(text), dict) and isinstance(fields.get("format"), int):
        formats.check_format(label, fields["format"], formats.BACKUP_FORMAT)
    manifest = Manifest.model_validate(fields)
    formats.check_format(label, manifest.folder_format, formats.FOLDER_FORMAT)
    return manifest
