"""Ends the work for a request when its client hangs up, so that a wait that was interrupted holds nothing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@asynccontextmanager
async def ending_on_disconnect(request: Request) -> AsyncIterator[None]:
    """Cancels the block and raises ClientDisconnect if the client hangs up. The body must have been read."""

    async def watch() -> None:
        await wait_for_disconnect(request.receive)
        deadline.reschedule(0)

    deadline = asyncio.timeout(None)
    watcher = asyncio.create_task(watch())
    try:
        async with deadline:
            yield
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
