"""Workarounds for faults in asyncio, nats-py and FastStream. No other module may touch their private attributes.

libs/common/tests/test_compat.py shows each fault in the library itself. When one of those tests fails after an
upgrade, the library has changed, and the workaround must be removed or adapted.

The first three workarounds share one cause. In Python 3.11, `asyncio.wait_for` swallows a cancellation that arrives in
the same instant as the result, and nats-py uses `wait_for` for every request. The task then runs on as if it had never
been cancelled. Choose by what you are writing:

- `keeping_cancels` goes around one call of nats-py in code of our own.
- `cancellably` runs a coroutine that makes such calls where we cannot wrap them.
- `StrictTaskGroup` replaces a TaskGroup whose tasks make such calls.
"""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import nats.errors
from nats.aio.client import Client

RECANCEL_SECONDS = 2.0
"""How long a cancelled task may take to end before it is cancelled again."""
PERMISSION_DENIED = "permissions violation"
"""The NATS server's words for a subject that a credential may not use."""


@contextmanager
def keeping_cancels() -> Iterator[None]:
    """Raises CancelledError at the end of the block if the block swallowed a cancellation."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > before and not isinstance(sys.exception(), asyncio.CancelledError):
            raise asyncio.CancelledError


async def cancellably(work: Coroutine[Any, Any, None]) -> None:
    """Runs `work` in a task of its own. If the caller is cancelled, that task is cancelled until it has ended."""
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task])
    finally:
        while task.cancel():
            await asyncio.wait([task], timeout=RECANCEL_SECONDS)
        if not task.cancelled():
            task.exception()  # Otherwise asyncio would log that the exception was never retrieved.
    task.result()


class StrictTaskGroup(asyncio.TaskGroup):
    """A TaskGroup that still ends when one of its tasks, or its own body, swallows a cancellation.

    A plain group cancels only once. A leader that has lost its lease would then never become a standby, and a failed
    connection to the bus would never be replaced.
    """

    _tasks: set[asyncio.Task[object]]
    _parent_task: asyncio.Task[object]
    _exiting: bool

    def _abort(self) -> None:
        super()._abort()  # type: ignore[misc]
        asyncio.get_running_loop().call_later(RECANCEL_SECONDS, self._cancel_again)

    def _cancel_again(self) -> None:
        for task in self._tasks:
            task.cancel()
        if not self._exiting:
            self._parent_task.uncancel()  # The group treats only one cancellation of its body as its own.
            self._parent_task.cancel()
        if self._tasks or not self._exiting:
            asyncio.get_running_loop().call_later(RECANCEL_SECONDS, self._cancel_again)


def close_socket(client: Client) -> None:
    """Closes the socket that nats-py leaves open when `connect` fails."""
    if client._transport:
        with suppress(AttributeError):  # The transport has no socket if the TCP connection itself failed.
            client._transport.close()  # type: ignore[no-untyped-call]


def reconnect_after_any_error(client: Client, on_error: Callable[[Exception], Awaitable[None]]) -> None:
    """Makes a connection reconnect even after the server has hung up with an error, where nats-py would give up.

    The server hangs up in that way when the permissions of the account change, for example during an upgrade.
    """
    original = client._process_err

    async def process_error(err_msg: str) -> None:
        if PERMISSION_DENIED in err_msg:
            await original(err_msg)
        else:
            await client._process_op_err(nats.errors.Error(err_msg))

    # FastStream wraps the error callback in one that raises on a refused credential, which would end the reconnecting.
    client._error_cb = on_error
    client._process_err = process_error  # type: ignore[method-assign]


def silence_tls_eof_warning() -> None:
    """nats-py starts TLS beneath a plain stream, and asyncio then logs a warning for every connection that ends."""
    logging.getLogger("asyncio").addFilter(lambda record: "eof_received() has no effect" not in str(record.msg))
