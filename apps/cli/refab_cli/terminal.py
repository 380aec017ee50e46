"""Connects the user's terminal to a job's, for `refab run --pty` and `refab exec --pty`."""

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from refab import Client, OutputLost, RefabError, Terminal, Unreachable
from refab_cli.following import PendingNotices
from refab_cli.output import notice
from refab_common.units import parse_duration
from refab_common.validation import checked

STDIN = 0
END_OF_INPUT = b"\x04"
KEYS_AT_ONCE = 16 * 1024
PAUSE_SECONDS = 0.2


def describe_terminal(idle_timeout: str | None) -> Terminal:
    fields: dict[str, float] = dict(zip(("rows", "columns"), window_size() or (), strict=False))
    if idle_timeout is not None:
        fields["idle_timeout"] = parse_duration(idle_timeout)
    return checked(Terminal, **fields)


def relay_terminal(client: Client, id: str) -> bool:
    """Passes on keys and output until the job ends. Returns False if some output was lost.

    Until the job runs, the terminal is left as it is, so that Ctrl-C interrupts this command.
    """
    notices = PendingNotices(client, id)
    pause = 0.01
    while (job := client.job(id)).state == "pending":
        if not notices.seconds_left:
            notices.check()
        pause = min(pause * 1.5, PAUSE_SECONDS)
        time.sleep(pause)
    if not job.attempts:
        return True
    keyboard = Keyboard(partial(client.write_terminal, id))
    try:
        with raw_mode(), keyboard.attached():
            for data in _screen(client, id, job.attempts[-1].number):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
                keyboard.has_new_output = True
    except OutputLost as loss:
        notice(f"refab: {loss}")
        return False
    return True


def _screen(client: Client, id: str, attempt: int) -> Iterator[bytes]:
    """Yields the job's output.

    The worker is the quickest source but keeps only the latest bytes, so gaps come from the log.
    """
    offset = 0
    while True:
        chunk = client.read_terminal(id, offset)
        if chunk.offset == offset and chunk.data:
            offset += len(chunk.data)
            yield chunk.data
        if chunk.ended or chunk.offset > offset:
            for piece in client.log_pieces(id, follow=True, cursor=f"{id}:{attempt}:{offset}"):
                if piece.missing:
                    cause = piece.cause or "not here yet"
                    raise OutputLost(f"{piece.missing} bytes of the output are missing: {cause}")
                offset += len(piece.data)
                yield piece.data
                if offset >= chunk.offset and not chunk.ended:
                    break
            else:
                return


@contextmanager
def raw_mode() -> Iterator[None]:
    if not os.isatty(STDIN):
        yield
        return
    saved = termios.tcgetattr(STDIN)
    try:
        tty.setraw(STDIN, termios.TCSADRAIN)  # The default would drop what was typed ahead.
        yield
    finally:
        with suppress(termios.error):  # It has been hung up.
            termios.tcsetattr(STDIN, termios.TCSADRAIN, saved)


def window_size() -> tuple[int, int] | None:
    for descriptor in range(3):
        with suppress(OSError):
            if all(size := os.get_terminal_size(descriptor)):
                return size.lines, size.columns
    return None


class Keyboard:
    """A thread that sends the user's keys, and changes of the window's size, to the job.

    The main thread prints the job's output. It changes only `has_new_output` here.
    """

    def __init__(self, write: Callable[[bytes, int, tuple[int, int] | None], object]) -> None:
        """`write` takes keys, the number of keys before them, and the window's size if that has changed."""
        self._write = write
        self._is_terminal = os.isatty(STDIN)
        self._typed = 0
        """How many bytes have been sent, so that the worker can recognise keys that are sent twice."""
        self._resizes, self._on_resize = os.pipe()
        self._is_over = threading.Event()
        self.has_new_output = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        os.set_blocking(self._on_resize, False)
        signal.signal(signal.SIGWINCH, self._note_resize)
        self._note_resize()  # The window may have changed while the job waited.
        threading.Thread(target=self._run, daemon=True).start()
        try:
            yield
        finally:
            self._is_over.set()

    def _note_resize(self, *details: object) -> None:
        with suppress(BlockingIOError):
            os.write(self._on_resize, b".")

    def _run(self) -> None:
        with suppress(RefabError):  # The job has ended, which the main thread finds out by itself.
            last = b"\n"
            while keys := self._next_keys():
                self._send(keys)
                last = keys
            if not self._is_terminal:
                self._end_input(last.endswith(b"\n"))
            elif not self._is_over.is_set():  # A terminal's input ends only when it is hung up.
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _next_keys(self) -> bytes:
        with suppress(OSError):
            while not self._is_ready([STDIN], None):
                pass
            if not self._is_over.is_set():  # What is typed from then on is for the user's shell.
                return os.read(STDIN, KEYS_AT_ONCE)
        return b""

    def _is_ready(self, descriptors: list[int], seconds: float | None) -> bool:
        """Waits until a descriptor can be read. If the window's size changes meanwhile, it sends the new size."""
        ready = select.select([*descriptors, self._resizes], [], [], seconds)[0]
        if self._resizes in ready:
            os.read(self._resizes, 4096)
            ready.remove(self._resizes)
            if size := window_size():
                self._send(b"", size)
        return bool(ready)

    def _end_input(self, is_line_complete: bool) -> None:
        """Sends Ctrl-D after piped input. A shell loses one sent before its prompt, so it is repeated after output."""
        self._send(END_OF_INPUT * (1 if is_line_complete else 2))
        while not self._is_over.is_set():
            had_output, self.has_new_output = self.has_new_output, False
            self._is_ready([], PAUSE_SECONDS)
            if had_output and not self.has_new_output:
                self._send(END_OF_INPUT)

    def _send(self, keys: bytes, size: tuple[int, int] | None = None) -> None:
        while not self._is_over.is_set():
            try:
                self._write(keys, self._typed, size)
            except Unreachable:  # The main thread decides when the cluster has been unreachable for too long.
                self._is_over.wait(PAUSE_SECONDS)
            else:
                self._typed += len(keys)
                return
