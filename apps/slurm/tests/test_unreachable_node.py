"""`srun` tells the job's first node when it cannot start tasks on another."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from refab_common.errors import RefabError
from refab_slurm.steps.allocation import RemoteAllocation
from refab_slurm.steps.channel import Listener
from refab_slurm.steps.daemon import wait_for_readable
from refab_slurm.steps.nodes import JobNode


def act_as_first_node(listener, nodes):
    """Returns the type of the message that follows the request for the job's nodes."""
    channel = None
    while not channel:
        channel = listener.advance(wait_for_readable(listener.sockets, 30)[0])
    channel.receive()
    channel.send("nodes", nodes=nodes)
    with channel.socket:
        channel.socket.settimeout(30)
        return channel.receive()["type"]


def test_a_node_that_refuses_the_connection_is_reported_as_lost():
    listener = Listener(0, "key", is_loopback_only=True)
    with socket.socket() as not_listening, ThreadPoolExecutor() as pool:
        not_listening.bind(("127.0.0.1", 0))
        node = JobNode("n2", "n2", *not_listening.getsockname(), 1, 1, 0, None, None, None)
        told = pool.submit(act_as_first_node, listener, [node])
        allocation = RemoteAllocation({"REFAB_STEP_KEY": "key", "REFAB_STEP_DAEMON": f"127.0.0.1 {listener.port}"})
        with pytest.raises(RefabError, match="cannot reach"):
            allocation.launch(0, {})
        assert told.result() == "lost_node"
    listener.close()
