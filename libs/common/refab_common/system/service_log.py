"""A service's own log: one JSON object a line, on stderr."""

import io
import json
import logging
import os
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

_NOT_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class JsonLines(logging.Formatter):
    """What a call gives as `extra` becomes further keys."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= {key: value for key, value in vars(record).items() if key not in _NOT_FIELDS}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _FollowingItsName(io.FileIO):
    """Stderr in a file that can be rotated by renaming it, with no signal and no lost line."""

    def __init__(self, path: str) -> None:
        super().__init__(2, "w", closefd=False)
        self._path = path

    def write(self, data: Any) -> int:
        with suppress(OSError):
            if not os.path.samestat(ours := os.fstat(2), os.stat(self._path)):
                with open(self._path, "ab") as fresh:
                    for descriptor in (1, 2) if os.path.samestat(ours, os.fstat(1)) else (2,):
                        os.dup2(fresh.fileno(), descriptor)
        return super().write(data)


def start_logging() -> None:
    with suppress(OSError):
        if os.path.isfile(path := os.readlink("/proc/self/fd/2")):
            buffer = io.BufferedWriter(_FollowingItsName(path))
            sys.stderr = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: logging.getLogger("refab").critical("crashed: %r", error, exc_info=error)


def readable(line: str) -> str:
    """For showing the end of a log, which can also hold other programs' lines."""
    try:
        fields = json.loads(line)
        return f"{fields['level']}: {fields['message']}\n{fields.get('traceback', '')}".strip()
    except (ValueError, KeyError, TypeError):
        return line
