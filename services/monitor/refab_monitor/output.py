"""Job output in rotated files, which alone say how long a stream is and what has become of each byte.

SUBMISSION/JOB-ATTEMPT.stdout                    the live file, which follows all the others
SUBMISSION/JOB-ATTEMPT.stdout.rotated/START-END  with `.gz` once compressed, or `.lost` for bytes that never came
SUBMISSION/JOB-ATTEMPT.stdout.dropped            a link, which takes no disk: `END CAUSE` of what has been deleted
"""

import errno
import gzip
import os
import re
import shutil
import threading
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from refab_common.contracts.jobs import Stream, parse_job_id
from refab_common.contracts.output import Gap, Piece
from refab_common.system.atomic_files import fsync_path
from refab_common.system.retention import BLOCK_BYTES

ROTATED, DROPPED, LOST = ".rotated", ".dropped", ".lost"
NO_ROOM = "lost, because the spool or the disk of its node was full, or in a restore"

RESERVE_BYTES = 16 << 20
"""Databases share the disk, and expiry needs a little room to make more. A spool on it stops earlier, and so drains."""

_SEGMENT = re.compile(r"([0-9]+)-([0-9]+)(\.gz|\.lost)?")


class Segment(NamedTuple):
    start: int
    end: int
    name: str
    """Empty for the live file."""


class StreamFiles:
    """One stream as it is on disk at one moment. Changing it needs the lock of `OutputFiles`."""

    def __init__(self, live: Path) -> None:
        self.live, self._folder, self._link = live, f"{live}{ROTATED}", f"{live}{DROPPED}"
        self.dropped, self._cause, size = 0, "", 0
        self.rotated: list[Segment] = []
        with suppress(FileNotFoundError):
            end, _, self._cause = os.readlink(self._link).partition(" ")
            self.dropped = int(end)
        with suppress(FileNotFoundError):
            names = filter(None, map(_SEGMENT.fullmatch, os.listdir(self._folder)))
            self.rotated = sorted(Segment(int(name[1]), int(name[2]), name[0]) for name in names)
        with suppress(FileNotFoundError):
            size = live.stat().st_size
        self.start = max(self.dropped, self.rotated[-1].end if self.rotated else 0)
        self.length = self.start + size

    @property
    def segments(self) -> list[Segment]:
        return [*self.rotated, Segment(self.start, self.length, "")] if self.length > self.start else self.rotated

    def path(self, segment: Segment) -> Path:
        return Path(self._folder, segment.name) if segment.name else self.live

    def rotate(self) -> list[Path]:
        """Gives what has to be synced."""
        if self.length == self.start:
            return []
        moved = self.live.rename(self._add(self.length, ""))
        self.live.touch()
        return [moved, moved.parent, self.live.parent]

    def skip_to(self, offset: int) -> list[Path]:
        changed = self.rotate()
        if self.rotated and self.rotated[-1].name.endswith(LOST):
            self.start, before = self.rotated[-1].start, self.path(self.rotated.pop())
            mark = before.rename(self._add(offset, LOST))
        else:
            (mark := self._add(offset, LOST)).touch()
        return [*changed, mark.parent, self.live.parent]

    def _add(self, end: int, suffix: str) -> Path:
        os.makedirs(self._folder, exist_ok=True)
        self.rotated.append(Segment(self.start, end, f"{self.start}-{end}{suffix}"))
        self.start = self.length = end
        return self.path(self.rotated[-1])

    def drop_to(self, end: int, cause: str) -> int:
        """Delete all before the end of a segment, or before an offset past them all. Gives the count of bytes."""
        if end > self.start:
            self.rotate()  # A live file begins where the others end, so it must not outlast the link's change.
        count = max(0, end - self.dropped)
        if count:
            Path(draft := f"{self._link}.draft").unlink(missing_ok=True)
            os.symlink(f"{end} {cause}", draft)
            os.replace(draft, self._link)
        for segment in self.rotated:
            if segment.end <= end:
                self.path(segment).unlink(missing_ok=True)
        if end >= self.length:
            self.live.unlink(missing_ok=True)
            with suppress(OSError):
                os.rmdir(self._folder)
        return count

    def locate(self, offset: int) -> Segment | Gap:
        if offset < self.dropped:
            return Gap(start=0, end=self.dropped, cause=self._cause)
        segment = next(segment for segment in self.segments if segment.end > offset)
        if segment.start > offset:
            return Gap(start=offset, end=segment.start, cause="gone from the monitor's disk")
        return Gap(start=segment.start, end=segment.end, cause=NO_ROOM) if segment.name.endswith(LOST) else segment


class OutputFiles:
    def __init__(self, folder: Path, segment_bytes: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._segment_bytes = folder, segment_bytes
        self.lock = threading.Lock()
        self.grown = 0
        """No less than the disk that new output has taken."""
        self.rotated: set[Path] = set()
        """The live files of the streams that have segments to compress."""

    def path(self, job: str, attempt: int, stream: Stream) -> Path:
        return self.folder / str(parse_job_id(job)[0]) / f"{job}-{attempt}.{stream}"

    def store(self, pieces: Iterable[tuple[Piece, bytes]]) -> list[int]:
        """Append what is new in each piece, and return each stream's length once it is synced."""
        if shutil.disk_usage(self.folder).free < RESERVE_BYTES:
            raise OSError(errno.ENOSPC, f"the disk of {self.folder} has under {RESERVE_BYTES >> 20} MiB free")
        written: list[Path] = []
        with self.lock:
            lengths = [self._append(piece, data, written) for piece, data in pieces]
            for path in dict.fromkeys(written):
                fsync_path(path)
        return lengths

    def _append(self, piece: Piece, data: bytes, written: list[Path]) -> int:
        stream = StreamFiles(live := self.path(piece.job, piece.attempt, piece.stream))
        if piece.offset > stream.length and not piece.after_gap:
            return stream.length  # This makes the worker go back.
        if stream.length == stream.dropped:
            live.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            written += [self.folder, live.parent]
            self.grown += BLOCK_BYTES
        if piece.offset > stream.length:
            written += stream.skip_to(piece.offset)
        rest = memoryview(data)[stream.length - piece.offset :]
        self.grown += len(rest)
        while rest:
            if stream.length - stream.start >= self._segment_bytes:
                written += stream.rotate()
                self.rotated.add(live)
            # By position: a deposed monitor that wakes here writes the same bytes again, and no more.
            with open(os.open(live, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(stream.length - stream.start)
                count = file.write(rest[: self._segment_bytes - (stream.length - stream.start)])
            stream.length, rest = stream.length + count, rest[count:]
        if stream.length > stream.start:
            written.append(live)  # Even if nothing was new: a crash may have come between the write and its sync.
        return stream.length

    def discard(self, live: Path, length: int | None, cause: str) -> None:
        """Also what has yet to arrive of `length` bytes."""
        with self.lock:
            stream = StreamFiles(live)
            if end := max(stream.length, length or 0):
                live.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                stream.drop_to(end, cause)

    def read(self, live: Path, offset: int, size: int) -> tuple[bytes | Gap, int]:
        """Bytes up to the next gap, or that gap; and the stream's length."""
        found, length = self._read_one(live, offset, size)
        while isinstance(found, bytes) and 0 < len(found) < min(size, length - offset):
            more, length = self._read_one(live, offset + len(found), size - len(found))
            if isinstance(more, Gap) or not more:
                break
            found += more
        return found, length

    def _read_one(self, live: Path, offset: int, size: int) -> tuple[bytes | Gap, int]:
        while True:
            with self.lock, suppress(FileNotFoundError):  # It has just been compressed.
                stream = StreamFiles(live)
                if offset >= stream.length or not size:
                    return b"", stream.length
                if isinstance(segment := stream.locate(offset), Gap):
                    return segment, stream.length
                if segment.name.endswith(".gz"):
                    break
                with stream.path(segment).open("rb", buffering=0) as file:
                    return os.pread(file.fileno(), size, offset - segment.start), stream.length
        try:
            return unpacked(stream.path(segment))[offset - segment.start :][:size].tobytes(), stream.length
        except FileNotFoundError:  # It has just expired.
            return self._read_one(live, offset, size)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            return Gap(start=segment.start, end=segment.end, cause="damaged on the monitor's disk"), stream.length


@lru_cache(maxsize=4)
def unpacked(path: Path) -> memoryview:
    return memoryview(gzip.decompress(path.read_bytes()))
