"""Reads what an image build's job has left behind: its output file, or the tool's error in its log."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from refab_accelerator.domain.image_builds import CollectImageBuild, ImageBuildCollected
from refab_common.contracts.base import Request
from refab_common.contracts.image_builds import KeepBuiltImage
from refab_common.contracts.jobs import Stream
from refab_common.contracts.requests.monitor import MOST_OUTPUT_BYTES, ReadOutput
from refab_common.errors import BadInput, NotFound, RefabError
from refab_common.system.full_file_store import waiting_for_room

LOG_TIMEOUT_SECONDS = 60
"""After this long without the job's log, the failure is reported without the tool's own words."""

ERROR_LINES = 5
LONGEST_LINE = 300

_ERROR = re.compile(r"\b(error|fatal)\b", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_MAKE_PREFIX = re.compile(r"g?make(\[\d+\])?: ")
_FILE_AND_LINE = re.compile(r"\.\w+(:\d+|\(\d+\))")

Ask = Callable[[Request[Any]], Awaitable[Any]]
"""Sends a request, and repeats it while the service that answers it is away."""


async def collect(ask: Ask, effect: CollectImageBuild) -> ImageBuildCollected:
    """Has the gateway store a successful job's output as an image, or reads the error from a failed job's log."""
    if not effect.succeeded:
        logs = [await _end_of_log(ask, effect, stream) for stream in ("stderr", "stdout")]
        return ImageBuildCollected(build=effect.build, error=error_lines(*logs))
    if not effect.attempt.outputs:
        return ImageBuildCollected(build=effect.build, error="the job stored no output")
    query = KeepBuiltImage(image=effect.image, outputs=effect.attempt.outputs)
    image = None
    try:
        async for attempt in waiting_for_room():
            with attempt:
                while not image:  # The gateway replies without an image while it is still storing the file.
                    image = (await ask(query)).image
    except (BadInput, NotFound) as error:
        return ImageBuildCollected(build=effect.build, error=str(error))
    except RefabError as error:
        return ImageBuildCollected(build=effect.build, error=f"its output could not be stored: {error}")
    return ImageBuildCollected(build=effect.build, image=image)


async def _end_of_log(ask: Ask, effect: CollectImageBuild, stream: Stream) -> str:
    attempt = effect.attempt
    length = (attempt.stderr_bytes if stream == "stderr" else attempt.stdout_bytes) or 0
    offset = max(0, length - MOST_OUTPUT_BYTES)
    data = b""
    with suppress(TimeoutError, RefabError):
        async with asyncio.timeout(LOG_TIMEOUT_SECONDS):
            while offset < length:  # The worker may still be sending the log to the monitor.
                query = ReadOutput(job=effect.job, attempt=attempt.number, stream=stream, offset=offset, patience=1)
                chunk = await ask(query)
                data += chunk.data
                offset = chunk.gap.end if chunk.gap else offset + len(chunk.data)
    return data.decode(errors="replace")


def error_lines(stderr: str, stdout: str) -> str | None:
    """Picks the lines of a failed build's log that explain the failure.

    Errors that name a file and a line come first.
    """
    stderr, stdout = _COLOUR.sub("", stderr), _COLOUR.sub("", stdout)
    lines = [line.strip() for line in (*stderr.splitlines(), *stdout.splitlines()) if line.strip()]
    errors = [line for line in lines if _ERROR.search(line)]
    # make names a line of the Makefile whenever a tool fails, which would hide the tool's own error.
    of_the_tool = [line for line in errors if not _MAKE_PREFIX.match(line)]
    located = [line for line in of_the_tool if _FILE_AND_LINE.search(line)]
    last = [line for line in (stderr.strip() or stdout.strip()).splitlines() if line.strip()][-ERROR_LINES:]
    chosen = list(dict.fromkeys(located or of_the_tool or last))[:ERROR_LINES]
    return "\n".join(line[:LONGEST_LINE] for line in chosen) or None
