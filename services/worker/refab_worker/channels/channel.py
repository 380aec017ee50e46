"""Reads and writes the pipes, the terminal or the socket of one channel.

The worker reads only when the client asks, and writes only what the kernel takes. So a slow reader at either end slows
the writer down, and a channel holds no more than one reply in the worker's memory.
"""

import asyncio
import errno
import fcntl
import json
import os
import socket
import termios
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from refab_common.contracts.requests.channels import CHUNK_BYTES, WAIT_SECONDS, ChannelInput, ChannelOutput, Written
from refab_common.errors import BadInput, NotFound, Refused
from refab_common.system.sockets import reset_on_close
from refab_worker.launcher.exec_commands import END_OF_INPUT

KILLED_WITH_JOB = "the command was killed together with the job's other processes"


class Channel(ABC):
    """The worker's end of one channel. It owns its file descriptors, and makes repeated requests harmless."""

    def __init__(self, input: int, outputs: Sequence[int]) -> None:
        self._input = input
        self._outputs = list(outputs)
        """The descriptors that can still give something."""
        self._descriptors = {input, *outputs}
        for descriptor in self._descriptors:
            os.set_blocking(descriptor, False)
        self._sequence = -1
        self._last_output = ChannelOutput()
        self._written = 0
        self._input_is_closed = self._is_closed = False
        self._read_lock, self._write_lock = asyncio.Lock(), asyncio.Lock()
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._loop = asyncio.get_running_loop()

    @abstractmethod
    def _take_output(self) -> ChannelOutput:
        """Returns what can be read without waiting."""

    @abstractmethod
    def _end_input(self) -> None: ...

    def _resize(self, size: tuple[int, int]) -> None:
        raise BadInput("this channel has no terminal; leave out the size")

    async def read(self, sequence: int) -> ChannelOutput:
        deadline = time.monotonic() + WAIT_SECONDS
        async with self._read_lock:
            if sequence not in (self._sequence, self._sequence + 1):
                raise BadInput(f"the next read of this channel has the sequence {self._sequence + 1}, not {sequence}")
            if sequence > self._sequence:
                if not self._last_output.ended:
                    self._last_output = await self._next_output(deadline)
                else:
                    self._last_output = self._last_output.model_copy(update={"stdout": b"", "stderr": b""})
                self._sequence = sequence
            return self._last_output

    async def _next_output(self, deadline: float) -> ChannelOutput:
        while True:
            self._check_open()
            output = self._take_output()
            if output.stdout or output.stderr or output.ended or time.monotonic() >= deadline:
                return output
            for descriptor in self._outputs:
                self._loop.add_reader(descriptor, self._readable.set)
            try:
                await _wait(self._readable, deadline)
            finally:
                for descriptor in self._outputs:
                    self._loop.remove_reader(descriptor)

    def _read_available(self, descriptor: int, max_bytes: int) -> bytes:
        """Reads without waiting. At its end, the descriptor is taken out of `_outputs`."""
        data = bytearray()
        while descriptor in self._outputs and len(data) < max_bytes:
            try:
                piece = os.read(descriptor, max_bytes - len(data))
            except BlockingIOError:
                break
            except OSError as error:
                self._note_error(error)
                piece = b""
            if not piece:
                self._outputs.remove(descriptor)
            data += piece
        return bytes(data)

    @abstractmethod
    def _note_error(self, error: OSError) -> None:
        """Takes the error that has ended a read or a write."""

    async def write(self, input: ChannelInput) -> Written:
        deadline = time.monotonic() + WAIT_SECONDS
        self._check_open()
        if input.size:
            self._resize(input.size)
        if input.data or input.end:
            async with self._write_lock:
                await self._write(input, deadline)
        return Written(offset=self._written, closed=self._input_is_closed)

    async def _write(self, input: ChannelInput, deadline: float) -> None:
        if input.offset > self._written:
            raise BadInput(f"this channel has taken {self._written} bytes, so it cannot go on at {input.offset}")
        data = memoryview(input.data)
        while not self._input_is_closed:
            self._check_open()
            if not (rest := data[self._written - input.offset :]):
                if input.end:
                    self._end_input()
                    self._input_is_closed = True
                return
            try:
                self._written += os.write(self._input, rest)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return
                await self._wait_for_room(deadline)
            except OSError as error:
                self._note_error(error)
                self._input_is_closed = True

    async def _wait_for_room(self, deadline: float) -> None:
        self._loop.add_writer(self._input, self._writable.set)
        try:
            await _wait(self._writable, deadline)
        finally:
            if not self._is_closed:
                self._loop.remove_writer(self._input)

    def _check_open(self) -> None:
        if self._is_closed:
            raise NotFound("the channel has been closed")

    def close(self) -> None:
        """The descriptors' numbers can be reused at once, so requests that wait must not touch them again."""
        self._is_closed = True
        self._outputs.clear()
        while self._descriptors:
            descriptor = self._descriptors.pop()
            self._loop.remove_reader(descriptor)
            self._loop.remove_writer(descriptor)
            os.close(descriptor)
        self._readable.set()
        self._writable.set()


async def _wait(event: asyncio.Event, deadline: float) -> None:
    event.clear()
    with suppress(TimeoutError):
        async with asyncio.timeout(deadline - time.monotonic()):
            await event.wait()


class ExecChannel(Channel):
    """A channel to a command. `supervisor` is the socket of the process that `launcher/exec_commands.py` describes."""

    def __init__(self, supervisor: int, streams: Sequence[int]) -> None:
        """`streams` is a terminal, or the pipes of stdin, stdout and stderr."""
        self._is_terminal = len(streams) == 1
        self._stdout = streams[0] if self._is_terminal else streams[1]
        self._stderr = None if self._is_terminal else streams[2]
        self._supervisor = supervisor
        self._report = b""
        super().__init__(streams[0], [supervisor, *(streams if self._is_terminal else streams[1:])])
        if not self._is_terminal:
            with suppress(OSError):  # A larger pipe only saves requests, and a user may have only so much in pipes.
                fcntl.fcntl(streams[1], fcntl.F_SETPIPE_SZ, CHUNK_BYTES)

    def _take_output(self) -> ChannelOutput:
        # The supervisor is read first. If it has gone by then, the streams hold all that the command has written.
        self._report += self._read_available(self._supervisor, CHUNK_BYTES)
        stderr = b"" if self._stderr is None else self._read_available(self._stderr, CHUNK_BYTES // 2)
        stdout = self._read_available(self._stdout, CHUNK_BYTES - len(stderr))
        if stdout or stderr or self._supervisor in self._outputs:
            return ChannelOutput(stdout=stdout, stderr=stderr)
        report = json.loads(self._report) if self._report else {"exit_code": 137, "notice": KILLED_WITH_JOB}
        return ChannelOutput(ended=True, **report)

    def _note_error(self, error: OSError) -> None:
        """A terminal reports its end as EIO, and a pipe without a reader as EPIPE. Neither is a failure."""

    def _end_input(self) -> None:
        if self._is_terminal:
            raise BadInput("a terminal's input cannot be ended; write Ctrl-D (the byte 4) to it")
        self._descriptors.remove(self._input)
        os.close(self._input)
        with suppress(OSError):  # The command may have ended.
            os.write(self._supervisor, END_OF_INPUT)

    def _resize(self, size: tuple[int, int]) -> None:
        if not self._is_terminal:
            super()._resize(size)
        termios.tcsetwinsize(self._input, size)


class PortChannel(Channel):
    """A channel to a TCP connection, each direction of which ends by itself."""

    def __init__(self, connection: socket.socket) -> None:
        self._error: OSError | None = None
        # Until the client has ended its input, the job must not take what it has received for the whole.
        reset_on_close(connection)
        descriptor = connection.detach()
        super().__init__(descriptor, [descriptor])

    def _take_output(self) -> ChannelOutput:
        data = self._read_available(self._input, CHUNK_BYTES)
        if self._error and not data and not self._outputs:
            raise Refused(f"the job has broken off the connection ({self._error.strerror})")
        return ChannelOutput(stdout=data, ended=not (self._outputs or self._error))

    def _note_error(self, error: OSError) -> None:
        # The kernel reports a reset only once. If a write gets it, the next read would look like an orderly end.
        if error.errno != errno.EPIPE:
            self._error = error

    def _end_input(self) -> None:
        with socket.socket(fileno=os.dup(self._input)) as connection, suppress(OSError):
            reset_on_close(connection, False)
            connection.shutdown(socket.SHUT_WR)
