"""Connects this process to a command inside a job for `refab exec`, and keeps a port open for `refab forward`."""

import os
import select
import sys
import threading
from contextlib import suppress

from refab import Channel, Client, RefabError
from refab_cli.interrupts import interruptible
from refab_cli.output import notice, print_result
from refab_cli.terminal import STDIN, Keyboard, raw_mode, window_size
from refab_common.contracts.requests.channels import CHUNK_BYTES

INTERRUPTED = 130
DEFAULT_SIZE = (24, 80)


def run_in_job(client: Client, id: str, command: list[str], on_terminal: bool) -> int:
    """Returns the command's exit status."""
    size = (window_size() or DEFAULT_SIZE) if on_terminal else None
    try:
        with interruptible(), client.open_exec(id, command, size) as channel:
            if on_terminal:
                _relay_terminal(channel)
            else:
                _relay_streams(channel)
    except KeyboardInterrupt:
        return INTERRUPTED
    if channel.notice:
        notice(f"refab: {channel.notice}")
    assert channel.exit_code is not None
    return channel.exit_code


def _relay_terminal(channel: Channel) -> None:
    def type_keys(keys: bytes, offset: int, size: tuple[int, int] | None) -> None:
        if size:
            channel.resize(*size)
        channel.write(keys)

    keyboard = Keyboard(type_keys)
    with raw_mode(), keyboard.attached():
        for data, _ in channel.output():
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
            keyboard.has_new_output = True


def _relay_streams(channel: Channel) -> None:
    threading.Thread(target=_send_stdin, args=(channel,), daemon=True).start()
    for pieces in channel.output():
        for stream, data in zip((sys.stdout, sys.stderr), pieces, strict=True):
            if data:
                stream.buffer.write(data)
                stream.buffer.flush()


def _send_stdin(channel: Channel) -> None:
    with suppress(RefabError):  # The main thread gets the same error from the channel.
        while data := _read_stdin():
            if not channel.write(data):
                return
        channel.end_input()


def _read_stdin() -> bytes:
    if not sys.stdin:  # It was closed when this process started, so its number may now be that of a socket.
        return b""
    try:
        select.select([STDIN], [], [])  # Another program may have left it non-blocking.
        return os.read(STDIN, CHUNK_BYTES)
    except OSError as error:
        notice(f"refab: the command's input ends here, because stdin cannot be read ({error.strerror})")
        return b""


def forward_until_job_ends(client: Client, id: str, port: int, local_port: int, as_json: bool) -> None:
    def report(error: RefabError) -> None:
        notice(f"refab: a connection failed: {error}")

    with suppress(KeyboardInterrupt), interruptible(), client.forward(id, port, local_port, report) as forward:
        fields = {"job": id, "port": port, "local_port": forward.port}
        print_result(as_json, fields, f"127.0.0.1:{forward.port} leads to port {port} of job {id}; Ctrl-C ends that")
        sys.stdout.flush()
        # A job that is queued again keeps its local port, and its next attempt is reached on whichever node it runs.
        client.wait(id)
        forward.finish()
        notice(f"refab: job {id} no longer runs (it is {client.job(id, all_attempts=False).state})")
