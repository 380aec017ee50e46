"""Sets up a service's own log, which is one JSON object for each line on stderr."""

import io
import json
import logging
import os
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class JsonLines(logging.Formatter):
    """Formats a log record as JSON. What a call passes as `extra` becomes further keys."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")[:-6] + "Z",
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= {key: value for key, value in vars(record).items() if key not in _STANDARD_ATTRIBUTES}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _ReopeningStderr(io.FileIO):
    """Stderr that reopens its file once that has been renamed, so a log is rotated with no signal and no lost line."""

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
            buffer = io.BufferedWriter(_ReopeningStderr(path))
            sys.stderr = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: logging.getLogger("refab").critical("crashed: %r", error, exc_info=error)


def readable(line: str) -> str:
    """Formats a line of a log for people. A line that is not ours is returned as it is."""
    try:
        fields = json.loads(line)
        return f"{fields['level']}: {fields['message']}\n{fields.get('traceback', '')}".strip()
    except (ValueError, KeyError, TypeError):
        return line
