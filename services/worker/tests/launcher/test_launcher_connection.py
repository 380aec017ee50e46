"""The orders that a worker sends to a launcher that an earlier worker started."""

import asyncio
import socket

import pytest

from refab_worker.execution.launcher_connection import LauncherConnection
from refab_worker.launcher import signs


async def orders_received_by_launcher(first_sign):
    ours, theirs = socket.socketpair()
    connection = LauncherConnection(on_lost=lambda _: None)
    answered = asyncio.Event()
    connection.on_signs = lambda _: answered.set()
    connection.order_if_known("signal", 1, "SIGUSR1", "main")
    await asyncio.get_running_loop().create_unix_connection(lambda: connection, sock=ours)
    reader, writer = await asyncio.open_unix_connection(sock=theirs)
    writer.write(first_sign)
    await answered.wait()
    connection.order_if_known("time_limit", 1, 60)
    connection.order("end")
    connection.close()
    received = await reader.read()
    writer.close()
    return [line.split(b'"')[1].decode() for line in received.splitlines()]


@pytest.mark.parametrize(
    ("first_sign", "orders"), [(signs.CAN_EXEC, ["signal", "time_limit", "end"]), (signs.READ_NOW, ["end"])]
)
def test_newer_orders_go_only_to_a_launcher_that_has_said_that_it_knows_them(first_sign, orders):
    assert asyncio.run(orders_received_by_launcher(first_sign)) == orders
