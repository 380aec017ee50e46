"""What becomes of `refab exec` and `refab forward` when a part goes away, or when another gateway takes over."""

import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection

import pytest

from refab import Channel, Client
from refab_common.units import MIB
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import bus_settings
from refab_ops.local_cluster.ports import free_port
from support.cluster import LocalCluster
from support.jobs.entering import REFAB, dial, exchange, first_line, refab_process, serving, wait_for_end_of
from support.waiting import wait_until

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), "nodes: [{name: n.1, cpus: 2}]") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def server(local):
    with serving(local.client) as id_and_port:
        yield id_and_port


def test_the_command_of_a_killed_client_ends_but_that_of_a_slow_reader_goes_on(local, server):
    job, _ = server
    with local.client.open_exec(job, "cat") as unread:
        unread.write(b"kept")
        with refab_process(local, "exec", job, "--", "sh", "-c", "echo $$; exec sleep 600") as process:
            pid = process.stdout.readline()
        wait_for_end_of(pid)
        assert first_line(unread) == "kept"


@pytest.mark.parametrize("part", ["gateway", "nats"])
def test_a_transfer_loses_no_byte_when_the_gateway_or_the_bus_restarts(local, server, part):
    data = random.Random(2).randbytes(40 * MIB)
    with local.client.forward(*server) as forward, dial(forward.port) as connection, ThreadPoolExecutor() as pool:
        pool.submit(connection.sendall, b"e" + data)
        with connection.makefile("rb") as reply:
            received = reply.read(MIB)
            local.kill(part)
            assert received + reply.read(len(data) - MIB) == data


def test_a_workers_restart_ends_channels_with_an_error_and_the_job_can_be_entered_again(local, server):
    id, port = server
    errors = []
    with (
        refab_process(local, "exec", id, "--", "sh", "-c", "echo $$; exec sleep 600") as process,
        local.client.forward(id, port, on_error=errors.append) as forward,
        dial(forward.port) as connection,
    ):
        pid = process.stdout.readline()
        connection.sendall(b"ex")
        assert connection.recv(1) == b"x"
        local.kill("worker:n.1")
        with pytest.raises(ConnectionResetError):
            connection.recv(1)
        assert process.wait(60) == 1
        assert b"the worker on n.1 has restarted" in process.stderr.read()
        assert "has restarted" in str(errors[0])
        wait_for_end_of(pid)
        assert exchange(forward.port, b"eagain") == b"again"
    assert local.client.exec(id, "echo $REFAB_ATTEMPT").stdout == b"1\n"


def test_another_gateway_serves_a_channel_and_counts_its_reads_as_connections(local, server):
    bus, port = bus_settings(HomePaths(local.home)), free_port()
    settings = {"NATS_URL": bus.nats_url, "NATS_CREDENTIALS": bus.nats_credentials, "DATA_DIR": local.home / "data"}
    settings |= {
        "TOKEN": "second",
        "USER": local.client.job(server[0]).owner,
        "GATEWAY_PORT": port,
        "USER_CONNECTIONS": 1,
    }
    variables = os.environ | {f"REFAB_{name}": str(value) for name, value in settings.items()}

    def status():
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/api/v1/whoami", headers={"Authorization": "Bearer second"})
            return connection.getresponse().status

    with subprocess.Popen([*REFAB, "serve", "gateway"], env=variables) as gateway:
        try:
            wait_until(lambda: status() == 200, "the second gateway")
            second = Client(f"http://127.0.0.1:{port}", "second")
            with (
                ThreadPoolExecutor() as pool,
                local.client.open_exec(server[0], "cat") as channel,
                Channel(second._call, channel.id) as through_second,
            ):
                reading = pool.submit(first_line, through_second)
                wait_until(lambda: status() == 429, "the read to use up the limit")
                channel.write(b"in here, out there")
                assert reading.result(60) == "in here, out there"
        finally:
            gateway.terminate()
