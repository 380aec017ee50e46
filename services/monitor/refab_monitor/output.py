"""Stores each stream of a job's output in rotated files.

There is no index. The names and sizes of the files say how long a stream is and what has become of each byte:

SUBMISSION/JOB-ATTEMPT.stdout                    the live file, which has the newest bytes
SUBMISSION/JOB-ATTEMPT.stdout.rotated/START-END  older bytes; `.gz` once compressed, `.lost` if they never arrived
SUBMISSION/JOB-ATTEMPT.stdout.dropped            a symbolic link, which needs no disk block, to the text `END CAUSE`:
                                                 the bytes before offset END have been deleted for that cause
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

ROTATED = ".rotated"
DROPPED = ".dropped"
LOST = ".lost"
NO_ROOM = "lost, because the spool or the disk of its node was full, or in a restore"
"""The cause that users are shown for bytes that never arrived."""

RESERVE_BYTES = 16 << 20
"""No output is stored while the disk has less than this free.

Databases share the disk, and deleting old output needs a little room too. A worker's spool on the same disk stops at a
higher mark, so it can still be emptied.
"""

_SEGMENT = re.compile(r"([0-9]+)-([0-9]+)(\.gz|\.lost)?")


class Segment(NamedTuple):
    """One file of a stream, which holds the bytes from offset `start` up to `end`."""

    start: int
    end: int
    name: str
    """The file's name in the folder of rotated files. It is empty for the live file."""


class StreamFiles:
    """The files of one stream, such as one attempt's stdout, as they were when this object was made.

    `dropped` is the offset before which all has been deleted, `start` is that of the live file, and `length` is that of
    the stream's end. Whoever calls a method that changes the files must hold `OutputFiles.lock`.
    """

    def __init__(self, live: Path) -> None:
        self.live = live
        self._folder = f"{live}{ROTATED}"
        self._link = f"{live}{DROPPED}"
        self.dropped = 0
        self._cause = ""
        size = 0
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
        """Turns the live file into a rotated segment, and returns the paths that have to be synced."""
        if self.length == self.start:
            return []
        moved = self.live.rename(self._add_segment(self.length, ""))
        self.live.touch()
        return [moved, moved.parent, self.live.parent]

    def skip_to(self, offset: int) -> list[Path]:
        """Marks the bytes from the stream's end up to `offset` as lost, and returns the paths to sync."""
        changed = self.rotate()
        if self.rotated and self.rotated[-1].name.endswith(LOST):
            earlier_gap = self.rotated.pop()
            self.start = earlier_gap.start
            self.path(earlier_gap).rename(self._add_segment(offset, LOST))
        else:
            self._add_segment(offset, LOST).touch()
        return [*changed, Path(self._folder), self.live.parent]

    def _add_segment(self, end: int, suffix: str) -> Path:
        os.makedirs(self._folder, exist_ok=True)
        self.rotated.append(Segment(self.start, end, f"{self.start}-{end}{suffix}"))
        self.start = self.length = end
        return self.path(self.rotated[-1])

    def drop_to(self, end: int, cause: str) -> int:
        """Deletes all before `end`, and returns the number of bytes. `end` is a segment's end, or past them all."""
        if end > self.start:
            self.rotate()  # The live file's offset is derived from the link, so it must not remain when that changes.
        count = max(0, end - self.dropped)
        if count:
            draft = Path(f"{self._link}.draft")
            draft.unlink(missing_ok=True)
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
        """The segment that holds the byte at `offset`, or the gap that says why that byte is missing."""
        if offset < self.dropped:
            return Gap(start=0, end=self.dropped, cause=self._cause)
        segment = next(segment for segment in self.segments if segment.end > offset)
        if segment.start > offset:
            return Gap(start=offset, end=segment.start, cause="gone from the monitor's disk")
        return Gap(start=segment.start, end=segment.end, cause=NO_ROOM) if segment.name.endswith(LOST) else segment


class OutputFiles:
    """The folder with all jobs' output. It appends to streams, reads them and discards them.

    Its methods block, and are called from several threads. `lock` guards the files, `grown` and `rotated`.

    A `Piece` is a range of one stream's bytes as a worker sent it, and a `Gap` is a range that is lost or deleted.
    """

    def __init__(self, folder: Path, segment_bytes: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._segment_bytes = segment_bytes
        self.lock = threading.Lock()
        self.grown = 0
        """An upper bound on the disk space that new output has taken since the last full cleanup."""
        self.rotated: set[Path] = set()
        """The live files of the streams that have segments to compress."""

    def path(self, job: str, attempt: int, stream: Stream) -> Path:
        return self.folder / str(parse_job_id(job)[0]) / f"{job}-{attempt}.{stream}"

    def store(self, pieces: Iterable[tuple[Piece, bytes]]) -> list[int]:
        """Appends what is new in each piece, syncs the files, and returns the length of each piece's stream."""
        if shutil.disk_usage(self.folder).free < RESERVE_BYTES:
            raise OSError(errno.ENOSPC, f"the disk of {self.folder} has under {RESERVE_BYTES >> 20} MiB free")
        written: list[Path] = []
        with self.lock:
            lengths = [self._append(piece, data, written) for piece, data in pieces]
            for path in dict.fromkeys(written):
                fsync_path(path)
        return lengths

    def _append(self, piece: Piece, data: bytes, written: list[Path]) -> int:
        live = self.path(piece.job, piece.attempt, piece.stream)
        stream = StreamFiles(live)
        if piece.offset > stream.length and not piece.after_gap:
            return stream.length  # Bytes are missing before this piece. The worker sends again from this length.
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
            # It writes at a position and does not append. If a former leader wakes up here, it only writes the same
            # bytes again.
            with open(os.open(live, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(stream.length - stream.start)
                count = file.write(rest[: self._segment_bytes - (stream.length - stream.start)])
            stream.length += count
            rest = rest[count:]
        if stream.length > stream.start:
            written.append(live)  # Even if nothing was new: a crash may have come between the write and its sync.
        return stream.length

    def discard(self, live: Path, length: int | None, cause: str) -> None:
        """Deletes a stream. Bytes before the offset `length` that arrive later are not stored either."""
        with self.lock:
            stream = StreamFiles(live)
            if end := max(stream.length, length or 0):
                live.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                stream.drop_to(end, cause)

    def read(self, live: Path, offset: int, size: int) -> tuple[bytes | Gap, int]:
        """Returns up to `size` bytes, stopping at the next gap, or else the gap at `offset`.

        Also returns the stream's length.
        """
        found, length = self._read_one(live, offset, size)
        while isinstance(found, bytes) and 0 < len(found) < min(size, length - offset):
            more, length = self._read_one(live, offset + len(found), size - len(found))
            if isinstance(more, Gap) or not more:
                break
            found += more
        return found, length

    def _read_one(self, live: Path, offset: int, size: int) -> tuple[bytes | Gap, int]:
        while True:
            with self.lock, suppress(FileNotFoundError):  # The segment has just been compressed, so look again.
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
            return decompressed(stream.path(segment))[offset - segment.start :][:size].tobytes(), stream.length
        except FileNotFoundError:  # It has just expired.
            return self._read_one(live, offset, size)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            return Gap(start=segment.start, end=segment.end, cause="damaged on the monitor's disk"), stream.length


@lru_cache(maxsize=4)
def decompressed(path: Path) -> memoryview:
    return memoryview(gzip.decompress(path.read_bytes()))
