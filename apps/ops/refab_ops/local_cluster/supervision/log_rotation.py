"""Rotates, compresses and expires a local cluster's logs. A full `NAME.log` becomes `rotated/NAME/TIME.log.gz`."""

import logging
from datetime import UTC, datetime
from pathlib import Path

from refab_common.system.retention import Cutoff, Retention, compress, stamp
from refab_common.units import format_size

SETTLING_SECONDS = 5
"""How long a rotated log stays uncompressed. A write that was under way at the rotation still lands in it."""

log = logging.getLogger(__name__)


class LogRotation:
    """The rotation of one folder of logs. The supervisor owns it, and calls `sweep` every few seconds."""

    def __init__(self, folder: Path, rules: Retention) -> None:
        self._folder = folder
        self._rules = rules
        self._first_written: dict[Path, float] = {}

    def sweep(self, now: float) -> list[Path]:
        """Returns the logs that it has rotated.

        It also compresses and deletes earlier ones. A file's `stamp` is its time and size. A *cutoff* is the time up to
        which files are deleted, to keep one log or all logs within their limits.
        """
        for plain in self._folder.glob("rotated/*/*.log"):
            try:
                if plain.stat().st_ctime < now - SETTLING_SECONDS:
                    compress(plain)
            except OSError as error:  # Expiry must go on, since it is what frees a full disk.
                log.warning("%s stays uncompressed: %s", plain, error)
        for folder in self._folder.glob("rotated/*/"):
            files = list(folder.glob("*.log*"))
            _drop(files, self._rules.cutoff_of_one(map(stamp, files), now))
        files = list(self._folder.glob("rotated/*/*.log*"))
        _drop(files, self._rules.cutoff_of_all(map(stamp, files)))
        due = [live for live in self._folder.glob("*.log") if self._is_due(live, now)]
        for live in due:
            folder = self._folder / "rotated" / live.stem
            folder.mkdir(parents=True, exist_ok=True)
            live.rename(folder / f"{datetime.fromtimestamp(now, UTC):%Y%m%dT%H%M%S.%f}.log")
            live.touch()
            del self._first_written[live]
        return due

    def _is_due(self, live: Path, now: float) -> bool:
        status = live.stat()
        if not status.st_size:
            return False
        first_written = self._first_written.setdefault(live, status.st_mtime)
        return status.st_size >= self._rules.rotate_at or now - first_written >= self._rules.segment_age


def _drop(files: list[Path], cutoff: Cutoff) -> None:
    for file in files:
        status = file.stat()
        if status.st_mtime <= cutoff.at:
            file.unlink()
            fields = {"dropped_bytes": status.st_size, "cause": cutoff.cause}
            log.info("dropped %s (%s): %s", file, format_size(status.st_size), cutoff.cause, extra=fields)
