"""Runs a vendor's tool without a shell, for a limited time, and never two at once on one device."""

import logging
import os
import re
import shlex
import signal
import subprocess
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from refab_common.system.secret_variables import without_secrets
from refab_common.units import MIB, format_duration
from refab_devices.driver import DeviceError
from refab_devices.tool_lock import locked, note_holder

_KEPT_OUTPUT = 4 * MIB
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

CommandLine = Sequence[str | Path]

log = logging.getLogger(__name__)


class MissingTool(DeviceError):
    """A tool is not installed."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The exit status and the output of one call of a tool."""

    tool: str
    status: int
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        return f"{self.stdout}\n{self.stderr}".strip()

    def error(self, what: str, *, blames_image: bool = False) -> DeviceError:
        """Returns an error that says what the tool failed to do, and quotes the end of its output."""
        lines = [line.strip() for line in self.output.splitlines() if line.strip()]
        last_lines = " / ".join(lines[-3:])[-400:] or "no output"
        return DeviceError(f"{self.tool} {what} (exit status {self.status}): {last_lines}", blames_image=blames_image)


def run_tool(
    words: CommandLine, timeout: float, *, folder: Path | None = None, answer: str = "", lock: Path | None = None
) -> ToolResult:
    """Runs a tool with `answer` as its input.

    It inherits `lock`, so it keeps other tools away even if the worker dies.
    """
    command = [str(word) for word in words]
    tool = Path(words[0]).name
    with ExitStack() as stack:
        try:
            # The streams are files, because a pipe would stay open as long as any process that the tool leaves behind.
            stdin, stdout, stderr = (stack.enter_context(TemporaryFile(buffering=0)) for _ in range(3))
            os.pwrite(stdin.fileno(), answer.encode(), 0)
            lock_descriptors = [stack.enter_context(locked(lock, timeout))] if lock else []
            process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=folder,
                env=without_secrets(),
                pass_fds=lock_descriptors,
                start_new_session=True,
            )
        except OSError as error:
            if isinstance(error, FileNotFoundError) and error.filename == command[0]:
                raise MissingTool(f"{command[0]} is not installed, or not on the worker's PATH") from None
            raise DeviceError(f"{tool} cannot be run: {error}") from None
        for descriptor in lock_descriptors:
            note_holder(descriptor, process.pid, timeout)
        ended = _wait_or_kill(process, timeout)
        outcome = ToolResult(tool, process.returncode, _text(stdout.fileno()), _text(stderr.fileno()))
    log.debug("$ %s\n%s\n(exit status %s)", shlex.join(command), outcome.output, outcome.status)
    if not ended:
        raise outcome.error(f"did not end within {format_duration(timeout)}, and was killed")
    return outcome


def tool_version(words: Sequence[str], timeout: float) -> dict[str, str]:
    """Returns `{tool: version}`. The exit status is ignored, since some tools give 1 after printing their version."""
    output = run_tool(words, timeout).output
    version = re.search(r"\d+\.\d+[\w.]*", output)
    return {words[0]: version[0] if version else "unknown"}


def _wait_or_kill(process: "subprocess.Popen[bytes]", timeout: float) -> bool:
    """Returns whether the process ended by itself within the timeout."""
    # The thread also reaps a tool that is stuck in the kernel, where even SIGKILL has to wait.
    reaper = threading.Thread(target=process.wait, daemon=True)
    reaper.start()
    try:
        reaper.join(min(timeout, threading.TIMEOUT_MAX))
        return process.returncode is not None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            reaper.join(5)


def _text(descriptor: int) -> str:
    start = max(0, os.fstat(descriptor).st_size - _KEPT_OUTPUT)
    return _COLOUR.sub("", os.pread(descriptor, _KEPT_OUTPUT, start).decode(errors="replace"))
