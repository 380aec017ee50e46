"""A service that is told to stop while the bus is away must still stop cleanly."""

import asyncio

import uvloop

from refab_common.bus.responder import answering


def test_a_responder_closes_although_it_has_unsent_messages(nats_server):
    async def steps():
        async with answering(nats_server.settings(), "gateway", {}) as client:
            nats_server.kill()
            while not client.is_reconnecting:
                await asyncio.sleep(0.01)
            await client.publish("unsent", b"message")
            assert client.pending_data_size
        return client.is_closed

    try:
        assert uvloop.run(asyncio.wait_for(steps(), 30))
    finally:
        nats_server.start()
