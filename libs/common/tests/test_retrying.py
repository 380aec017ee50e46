import asyncio

import pytest

from refab_common.runtime import streams
from refab_common.runtime.settings import RuntimeSettings


def test_sessions_end_when_a_connection_fails_as_they_are_cancelled(monkeypatch):
    async def story():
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

    asyncio.run(story())
