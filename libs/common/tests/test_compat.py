"""Each fault that `compat` works around, shown both in the library itself and with the workaround.

If a case without the workaround fails after an upgrade, the library has mended the fault.
"""

import asyncio
import logging
import sys
from asyncio import sslproto
from contextlib import asynccontextmanager, nullcontext, suppress
from importlib.metadata import metadata
from inspect import getsource

import nats.errors
import pytest
from faststream.nats import NatsBroker
from nats.aio.client import Client

from refab_common import compat

with_and_without = pytest.mark.parametrize("worked_around", [True, False])


@pytest.fixture(autouse=True)
def _cancel_again_soon(monkeypatch):
    monkeypatch.setattr(compat, "RECANCEL_SECONDS", 0.01)


async def swallow_one_cancel():
    with suppress(asyncio.CancelledError):
        await asyncio.Future()
    await asyncio.Future()


def test_python_3_11_is_still_supported():
    """Python 3.12 rewrote `wait_for`. Once 3.11 is dropped, see whether the three workarounds for it can go."""
    assert metadata("refab")["Requires-Python"] == ">=3.11"


@with_and_without
def test_wait_for_swallows_a_cancel_that_comes_with_the_result(worked_around):
    async def wait(result):
        with compat.keeping_cancels() if worked_around else nullcontext():
            await asyncio.wait_for(result, 60)

    async def is_cancelled():
        task = asyncio.create_task(wait(result := asyncio.Future()))
        await asyncio.sleep(0)
        result.set_result(None)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(is_cancelled()) == (worked_around or sys.version_info >= (3, 12))


def test_nats_py_still_waits_for_replies_with_wait_for():
    assert "asyncio.wait_for(" in getsource(Client._request_new_style)


def test_cancellably_ends_work_that_swallows_a_cancel():
    async def steps():
        task = asyncio.create_task(compat.cancellably(swallow_one_cancel()))
        while len(asyncio.all_tasks()) < 3:
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=60)
        assert (task.cancelled(), len(asyncio.all_tasks())) == (True, 1)

    asyncio.run(steps())


def test_a_strict_task_group_ends_though_its_task_and_its_body_swallow_a_cancel():
    async def fail():
        raise KeyError

    async def group():
        async with compat.StrictTaskGroup() as tasks:
            tasks.create_task(swallow_one_cancel())
            tasks.create_task(fail())
            await swallow_one_cancel()

    async def steps():
        (ended,), _ = await asyncio.wait([asyncio.create_task(group())], timeout=60)
        assert [type(error) for error in ended.exception().exceptions] == [KeyError]

    asyncio.run(steps())


@asynccontextmanager
async def scripted_server(answer):
    """Greets as a NATS server does, and sends `answer` after each PING. Yields its URL and a queue of its clients."""
    clients, writers = asyncio.Queue(), []

    async def serve(reader, writer):
        writers.append(writer)
        writer.write(b'INFO {"server_id": "test", "max_payload": 1000, "headers": true}\r\n')
        clients.put_nowait(writer)
        async for line in reader:
            if line == b"PING\r\n":
                writer.write(answer)

    async with await asyncio.start_server(serve, "127.0.0.1") as server, asyncio.timeout(60):
        try:
            yield f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}", clients
        finally:
            for writer in writers:
                writer.close()


async def ignore(error):
    pass


def test_nats_py_leaves_its_socket_open_after_a_refusal():
    async def steps():
        async with scripted_server(b"-ERR 'Authorization Violation'\r\n") as (url, _):
            client = Client()
            with pytest.raises(nats.errors.Error):
                await client.connect(url, allow_reconnect=False, error_cb=ignore)
            assert not client._transport._io_writer.is_closing()
            compat.close_socket(client)
            assert client._transport._io_writer.is_closing()

    asyncio.run(steps())


@with_and_without
def test_nats_py_gives_up_when_the_server_hangs_up_with_an_error(worked_around):
    async def steps():
        async with scripted_server(b"PONG\r\n") as (url, clients):
            client = await nats.connect(url, reconnect_time_wait=0, max_reconnect_attempts=-1, error_cb=ignore)
            if worked_around:
                compat.reconnect_after_any_error(client, ignore)
            (await clients.get()).write(b"-ERR 'Authorization Violation'\r\n")
            while not (client.is_closed or (client.stats["reconnects"] and client.is_connected)):
                await asyncio.sleep(0.01)
            assert client.is_connected == worked_around
            await client.close()

    asyncio.run(steps())


@with_and_without
def test_faststream_raises_from_its_error_callback(worked_around):
    async def steps():
        async with scripted_server(b"PONG\r\n") as (url, _):
            client = await NatsBroker(url, logger=None).connect()
            if worked_around:
                compat.reconnect_after_any_error(client, ignore)
            with nullcontext() if worked_around else pytest.raises(nats.errors.Error):
                await client._error_cb(nats.errors.Error("nats: 'Authorization Violation'"))
            await client.close()

    asyncio.run(steps())


def test_the_warning_about_tls_is_still_worded_as_the_filter_expects(caplog):
    assert "has no effect when using ssl" in getsource(sslproto)
    compat.silence_tls_eof_warning()
    logging.getLogger("asyncio").warning("returning true from eof_received() has no effect when using ssl")
    assert caplog.records == []
