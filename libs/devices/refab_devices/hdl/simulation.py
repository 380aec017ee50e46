"""Runs a simulator once, to turn one input packet into one output packet.

support/harness.v is the other end of the two pipes used here, and describes the report that it writes.

A *packet* is all the bytes of one call. The design receives it on the AXI4-Stream ports `s_axis_*`, and answers on
`m_axis_*`. A `Confinement` is the Unix user and the memory limit of the simulator.
"""

import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import BinaryIO, NamedTuple

from refab_common.system.folders import remove_tree
from refab_common.units import format_duration, format_size
from refab_devices.emulated_client import DesignError
from refab_devices.hdl.confinement import Confinement

_CHUNK_BYTES = 1 << 16
_PRINTED_BYTES_KEPT = 2000
_POLL_MILLISECONDS = 200
_WARNINGS_FILE = ".refab-simulator/warnings"
_MISSING_MEMORY_FILE = re.compile(rb"\$readmem file not found|\$readmem[bh]: Unable to open")
"""Both simulators only print this, and go on with an empty memory."""


class Design(NamedTuple):
    """An unpacked image, and the limits within which it is simulated."""

    command: list[str]
    folder: str
    """It holds the image's files. Each run gets a working folder of its own beside it."""
    max_idle_cycles: int
    max_output_without_input: int
    hang_timeout: float


class Simulation:
    """A simulator process that serves one packet. As a context manager, it starts the process and later kills it.

    One thread calls `feed` while another reads `output`. Nothing is buffered beyond the pipes, so a design that holds
    s_axis_tready low makes `feed` wait.
    """

    def __init__(self, design: Design, confined: Confinement) -> None:
        self._design = design
        self._confined = confined
        self._bytes_fed = 0
        self._waits_for_caller = False
        self._input_ended = False
        self._printed = b""

    def __enter__(self) -> "Simulation":
        design = self._design
        with ExitStack() as cleanup, ExitStack() as child_pipe_ends:
            input_reader, self._input = self._pipe()
            self._report, report_writer = self._pipe()
            child_pipe_ends.enter_context(input_reader)
            child_pipe_ends.enter_context(report_writer)
            cleanup.enter_context(self._report)
            self._process = self._confined.start(
                [
                    *design.command,
                    f"+input=/dev/fd/{input_reader.fileno()}",
                    f"+report=/dev/fd/{report_writer.fileno()}",
                    f"+max_idle_cycles={design.max_idle_cycles}",
                    f"+max_output_bytes={design.max_output_without_input}",
                ],
                pass_fds=[input_reader.fileno(), report_writer.fileno()],
                cwd=self._working_folder(cleanup),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            cleanup.enter_context(self._process)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup, suppress(ProcessLookupError):
            if self._process.returncode is None:  # Once it has been reaped, its id may be another process's.
                os.killpg(self._process.pid, signal.SIGKILL)

    def feed(self, chunks: Iterable[bytes]) -> None:
        """Passes the whole input to the simulator, or as much as it takes before it ends."""
        with suppress(OSError), self._input:
            self._waits_for_caller = True
            for chunk in chunks:
                self._waits_for_caller = False
                self._bytes_fed += len(chunk)
                self._input.write(chunk)
                self._input.flush()
                self._waits_for_caller = True
            self._input_ended = True
        self._waits_for_caller = False

    def output(self, is_abandoned: Callable[[], bool]) -> Iterator[bytes]:
        """Yields the output packet in parts. If it then raises DesignError, the parts must be discarded."""
        unread = b""
        for chunk in self._report_chunks(is_abandoned):
            digits, mark, outcome = (unread + chunk).partition(b"!")
            digits = digits.replace(b" ", b"")
            even_length = len(digits) - len(digits) % 2
            try:
                yield bytes.fromhex(digits[:even_length].decode())
            except ValueError:
                raise self._error("wrote to the report file of Refab's test harness") from None
            unread = digits[even_length:] + mark + outcome[:100]
            if outcome.endswith(b"\n"):
                self._check_outcome(outcome.decode(errors="replace").strip())
                return
        raise self._error(self._describe_early_exit())

    def _pipe(self) -> tuple[BinaryIO, BinaryIO]:
        reader, writer = os.pipe()
        os.fchown(reader, self._confined.uid, -1)  # The simulator opens it again, through /dev/fd.
        return open(reader, "rb"), open(writer, "wb")

    def _working_folder(self, cleanup: ExitStack) -> str:
        """A new folder with links to the image's files, so that what one run writes is gone before the next."""
        files = Path(self._design.folder)
        folder = mkdtemp(dir=files.parent)
        cleanup.callback(remove_tree, folder)
        for file in files.iterdir():
            Path(folder, file.name).symlink_to(file)
        os.chown(folder, self._confined.uid, -1)
        return folder

    def _report_chunks(self, is_abandoned: Callable[[], bool]) -> Iterator[bytes]:
        """Ends when the simulator has closed both its report and its stdout."""
        assert self._process.stdout
        poller = select.poll()
        open_pipes = {self._report.fileno(), self._process.stdout.fileno()}
        for descriptor in open_pipes:
            poller.register(descriptor, select.POLLIN)
        last_progress = time.monotonic()
        while open_pipes:
            # What the design printed is read first, so that it is there to explain the outcome.
            ready = [descriptor for descriptor, _ in poller.poll(_POLL_MILLISECONDS)]
            for descriptor in sorted(ready, key=lambda one: one == self._report.fileno()):
                chunk = os.read(descriptor, _CHUNK_BYTES)
                if not chunk:
                    poller.unregister(descriptor)
                    open_pipes.remove(descriptor)
                elif descriptor == self._report.fileno():
                    yield chunk
                    last_progress = time.monotonic()
                else:
                    self._note_printed(chunk)
            if is_abandoned():
                raise ConnectionAbortedError("the caller has gone")
            if self._waits_for_caller:
                last_progress = time.monotonic()
            elif time.monotonic() - last_progress > self._design.hang_timeout:
                raise self._error(
                    f"hangs: its clock did not advance for {format_duration(self._design.hang_timeout)}; "
                    "look for a combinational loop, or a loop without a delay"
                )

    def _note_printed(self, chunk: bytes) -> None:
        printed = self._printed + chunk
        self._printed = printed[-_PRINTED_BYTES_KEPT:]
        if _MISSING_MEMORY_FILE.search(printed):
            raise self._error("reads a memory file that is not in its image; add the file to the sources")

    def _check_outcome(self, line: str) -> None:
        outcome, _, accepted = line.partition(" ")
        if outcome == "done" and self._input_ended and accepted == str(self._bytes_fed):
            return
        cycles = f"{self._design.max_idle_cycles:,} cycles"
        most_output = format_size(self._design.max_output_without_input)
        problems = {
            "input-stalled": f"hangs: it held s_axis_tready low and gave no output for {cycles}",
            "output-stalled": f"hangs: it gave no output for {cycles}, and has not ended its packet with m_axis_tlast",
            "endless-output": f"gave over {most_output} of output without taking input or setting m_axis_tlast",
            "second-packet": "gave more output after m_axis_tlast, but one connection carries one packet",
            "unknown-data": "gave an unknown value (x or z) on m_axis_tdata or m_axis_tlast",
            "unknown-handshake": "gave an unknown value (x or z) on m_axis_tvalid or s_axis_tready; check its reset",
        }
        problem = problems.get(outcome, "ended before its input did")
        raise self._error(f"{problem} (input bytes accepted: {accepted})")

    def _describe_early_exit(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(self._design.hang_timeout)
        status = self._process.returncode
        if status == 0:
            return "ended the simulation, with $finish or $stop, before the packet was complete"
        if status is not None and status < 0:
            return f"crashed its simulator ({signal.strsignal(-status)})"
        return f"could not be simulated to the end (exit status {status})"

    def _error(self, problem: str) -> DesignError:
        printed = self._printed.decode(errors="replace").strip().splitlines()[-10:]
        message = f"the simulated design {problem}"
        for title, lines in (("It last printed", printed), ("Its compiler warned", self._first_warnings())):
            if lines:
                message += f"\n{title}:" + "".join(f"\n  {line}" for line in lines)
        return DesignError(message)

    def _first_warnings(self) -> list[str]:
        """Only the icarus recipe keeps its compiler's warnings in the image."""
        with suppress(OSError), Path(self._design.folder, _WARNINGS_FILE).open(errors="replace") as file:
            return file.read(_PRINTED_BYTES_KEPT).splitlines()[:5]
        return []
