"""A full disk can leave the bus with the places of the monitor's consumers, and without the messages up to there."""

import asyncio
import shutil

import pytest

from refab_common.bus.streams import open_session
from refab_common.bus.wire import Numbering
from refab_common.compat import StrictTaskGroup, cancellably
from refab_common.contracts.base import Reason
from refab_common.contracts.events import OutputDiscarded
from refab_common.contracts.output import Piece, Shipment
from refab_common.runtime.waiters import Waiters
from refab_common.subjects import OUTPUT
from refab_common.system.retention import Retention
from refab_monitor import output_manager
from refab_monitor.output import OutputFiles, StreamFiles


def shipment(job):
    piece = Piece(job=job, attempt=1, stream="stdout", offset=0, size=2)
    return f"{OUTPUT}.n1", Shipment(pieces=(piece,), confirm_to="").pack([b"hi"])


def discard(job):
    event = OutputDiscarded(job=job, attempt=1, lengths={"stdout": 2}, reason=Reason(code="gone", message="deleted"))
    (packet,) = Numbering("scheduler/0").pack(0, [(event, "")])
    return packet.subject, packet.data


@pytest.mark.parametrize(("duty", "message"), [("store", shipment), ("discard", discard)], ids=["output", "discards"])
def test_a_consumer_that_outlives_its_messages_skips_no_new_one(nats_server, tmp_path, duty, message):
    def length(job):
        return StreamFiles(OutputFiles(tmp_path, 100).path(job, 1, "stdout")).length

    async def serve(*jobs):
        manager = output_manager.OutputManager(tmp_path, Retention(), 0, Waiters(asyncio.Lock()))
        async with (
            asyncio.timeout(60),
            open_session(nats_server.settings(), "monitor") as session,
            StrictTaskGroup() as tasks,
        ):
            for job in jobs:
                await session.jetstream.publish(*message(job))
            serving = tasks.create_task(cancellably(getattr(manager, duty)(session)))
            while not all(map(length, jobs)):
                await asyncio.sleep(0.01)
            serving.cancel()

    asyncio.run(serve("1", "2", "3"))
    if nats_server.process:  # It writes the consumer's place on its way out.
        nats_server.process.terminate()
        nats_server.process.wait()
    nats_server.kill()
    for messages in nats_server.store.glob("jetstream/*/streams/*/msgs"):
        shutil.rmtree(messages)
    nats_server.start()
    asyncio.run(serve("4"))
    assert length("4") == 2
