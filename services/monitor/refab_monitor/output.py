"""Job output in rotated files.

The live file of a stream is `SUBMISSION/JOB-ATTEMPT.stdout`. A full one moves to `...stdout.rotated/END`, named by the
offset at which it ends, so the files alone say how long a stream is.
"""

import os
import threading
from collections.abc import Iterable
from pathlib import Path

from refab_common.contracts.jobs import Stream, parse_job_id
from refab_common.contracts.output import Piece


class OutputFiles:
    def __init__(self, folder: Path, segment_bytes: int) -> None:
        self._folder, self._segment_bytes = folder, segment_bytes
        self._lock = threading.Lock()

    def path(self, job: str, attempt: int, stream: Stream) -> Path:
        return self._folder / str(parse_job_id(job)[0]) / f"{job}-{attempt}.{stream}"

    def store(self, pieces: Iterable[tuple[Piece, bytes]]) -> list[int]:
        """Append what is new in each piece, and return each stream's length once it is synced."""
        written: dict[Path, None] = {}
        with self._lock:
            lengths = [self._append(piece, data, written) for piece, data in pieces]
            for path in written:
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
        return lengths

    def _append(self, piece: Piece, data: bytes, written: dict[Path, None]) -> int:
        live = self.path(piece.job, piece.attempt, piece.stream)
        start, length = _extent(live)
        # A piece beyond the end would leave a hole. The length in the answer makes the worker go back.
        data = data[length - piece.offset :] if piece.offset <= length else b""
        if not length and data:
            live.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            written |= {self._folder: None, live.parent: None}
        while data:
            if length - start >= self._segment_bytes:
                rotated = _rotated(live)
                rotated.mkdir(exist_ok=True)
                written |= {live.rename(rotated / str(length)): None, rotated: None, live.parent: None}
                start = length
            room = self._segment_bytes - (length - start)
            with live.open("ab") as file:
                length += file.write(data[:room])
            data = data[room:]
        if length > start:
            written[live] = None  # Even if nothing was new: a crash may have come between the write and its sync.
        return length

    def length(self, live: Path) -> int:
        return _extent(live)[1]

    def read(self, live: Path, offset: int, size: int) -> tuple[bytes, int]:
        """Bytes from one segment, and the stream's length."""
        with self._lock:
            ends = _segment_ends(live)
            length = _extent(live)[1]
            if offset >= length:
                return b"", length
            start = max((end for end in ends if end <= offset), default=0)
            path = next((_rotated(live) / str(end) for end in ends if end > offset), live)
            with path.open("rb") as file:
                return os.pread(file.fileno(), size, offset - start), length


def _rotated(live: Path) -> Path:
    return live.with_name(f"{live.name}.rotated")


def _segment_ends(live: Path) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(_rotated(live)) if name.isdigit())
    except FileNotFoundError:
        return []


def _extent(live: Path) -> tuple[int, int]:
    """The offsets at which the live file starts and ends."""
    start = max(_segment_ends(live), default=0)
    try:
        return start, start + live.stat().st_size
    except FileNotFoundError:
        return start, start
