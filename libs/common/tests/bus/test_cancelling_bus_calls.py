import asyncio
from types import SimpleNamespace

import pytest

from refab_common.bus import streams
from refab_common.bus.rpc import ask
from refab_common.contracts.requests.gateway import ReadFile
from refab_common.settings import RuntimeSettings


def test_sessions_end_when_a_connection_fails_as_they_are_cancelled(monkeypatch):
    async def steps():
        tries, dialling = [], asyncio.Event()

        async def connect(*args, **options):
            tries.append(None)
            assert len(tries) == 1, "it tried again"
            dialling.set()
            try:
                await asyncio.Future()
            finally:
                raise ConnectionError("refused")

        monkeypatch.setattr(streams, "connect", connect)
        sessions = asyncio.create_task(streams.keep_sessions(RuntimeSettings(), "test"))
        await dialling.wait()
        sessions.cancel()
        with pytest.raises(asyncio.CancelledError):
            await sessions

    asyncio.run(steps())


def test_a_request_keeps_a_cancel_that_comes_with_its_reply():
    async def steps():
        sent, reply = asyncio.Event(), asyncio.Future()

        async def request(subject, data, timeout):
            sent.set()
            return await asyncio.wait_for(reply, 60)  # As nats-py waits.

        asking = asyncio.create_task(ask(SimpleNamespace(request=request), ReadFile(digest="0" * 64)))
        await sent.wait()
        reply.set_result(SimpleNamespace(data=b'{"data": "", "size": 0}'))
        asking.cancel()
        with pytest.raises(asyncio.CancelledError):
            await asking

    asyncio.run(steps())
