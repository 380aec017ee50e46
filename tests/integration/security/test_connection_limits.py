"""A real gateway with few open files, and more sockets than it can hold."""

import json
import resource
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.client import HTTPResponse
from selectors import EVENT_READ, DefaultSelector

import psutil
import pytest
import trustme

from refab import Client, transport
from refab_gateway.http.connections import raise_open_file_limit
from refab_ops.local_cluster.ports import free_port
from support.gateway import TOKEN
from support.waiting import wait_until

FLOOD = 1100
STREAM = f"GET /api/v1/events?follow=true&type=job-held HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
UNFINISHED_UPLOAD = (
    f"POST /api/v1/jobs HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 9\r\n\r\n"
)


class Gateway:
    """A gateway process whose first operator is ada, and the sockets that a test has opened to it."""

    def __init__(self, process, port, log, ada, sockets):
        self.process = process
        self.port = port
        self.log = log
        self.ada = ada
        self._sockets = sockets

    def connect(self, sent="", source="127.0.0.1"):
        connection = socket.create_connection(("127.0.0.1", self.port), 60, (source, 0))
        self._sockets.enter_context(connection).sendall(sent.encode())
        return connection

    def warnings_with(self, text):
        return [line for line in self.log.read_text().splitlines() if text in line]


@pytest.fixture
def start_gateway(nats_server, tmp_path, monkeypatch):
    @contextmanager
    def running(soft_limit, hard_limit, authority=None, **settings):
        port = free_port(besides=nats_server.port)
        settings |= {"DATA_DIR": tmp_path, "TOKEN": TOKEN, "USER": "ada", "GATEWAY_PORT": port}
        variables = {f"REFAB_{name}": str(value) for name, value in settings.items()} | nats_server.variables("gateway")
        script = f'ulimit -Sn {soft_limit} && ulimit -Hn {hard_limit} && exec "$0" -m refab_cli serve gateway'
        log = tmp_path / "gateway.log"
        with ExitStack() as stack:
            output = stack.enter_context(log.open("w"))
            process = subprocess.Popen(["sh", "-c", script, sys.executable], env=variables, stderr=output)
            stack.enter_context(process)
            stack.callback(process.terminate)
            wait_until(lambda: "listening on" in log.read_text(), "the gateway")
            if authority:
                monkeypatch.setenv("REFAB_TLS_CA", str(authority))
            ada = stack.enter_context(Client(f"{'https' if authority else 'http'}://127.0.0.1:{port}", TOKEN))
            yield Gateway(process, port, log, ada, stack)

    raise_open_file_limit()  # The test holds the other end of each socket.
    with ExitStack() as gateways:
        yield lambda *limits, **options: gateways.enter_context(running(*limits, **options))


def readable(connections):
    with DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection, EVENT_READ)
        return [key.fileobj for key, _ in selector.select(0)]


def is_open(connection):
    """Reads what has arrived, and says whether the end of the stream was not among it."""
    connection.setblocking(False)
    try:
        while connection.recv(4096):
            pass
    except BlockingIOError:
        return True
    except ConnectionResetError:
        return False
    return False


def reply_on(connection):
    (response := HTTPResponse(connection)).begin()
    return response


def client_of_new_user(gateway, name):
    gateway.ada.add_user(name, unix_user=name)
    return Client(f"http://127.0.0.1:{gateway.port}", gateway.ada.create_token(name).token)


def test_the_gateway_raises_its_limit_on_open_files(start_gateway):
    gateway = start_gateway(256, 1024)

    assert psutil.Process(gateway.process.pid).rlimit(resource.RLIMIT_NOFILE) == (1024, 1024)


def test_one_users_connections_leave_room_for_another_user(start_gateway):
    gateway = start_gateway(1024, 1024)
    bob = client_of_new_user(gateway, "bob")

    flood = [gateway.connect(UNFINISHED_UPLOAD) for _ in range(FLOOD)]
    wait_until(lambda: len(readable(flood)) == FLOOD - 168, "all but 168 requests to be refused")

    assert bob.whoami().user.name == "bob"
    refusal = reply_on(gateway.connect(STREAM))
    assert (refusal.status, refusal.getheader("Retry-After")) == (429, "5")
    cause = "ada has 168 connections in use, and the gateway may open only 1024 files"
    assert json.loads(refusal.read())["error"]["message"].startswith(cause)
    assert len(gateway.warnings_with(cause)) == 1
    assert gateway.warnings_with("allows one user only 168 connections")
    assert not gateway.warnings_with("cannot accept")


def test_a_client_at_its_users_limit_says_why_and_goes_on_when_a_stream_ends(start_gateway, monkeypatch, caplog):
    gateway = start_gateway(1024, 1024, USER_CONNECTIONS=2)
    monkeypatch.setattr(transport, "LONGEST_PAUSE", 1.01)
    streams = [gateway.connect(STREAM) for _ in range(2)]
    for stream in streams:
        assert stream.recv(12) == b"HTTP/1.1 200"
    answers = []
    (asking := threading.Thread(target=lambda: answers.append(gateway.ada.whoami().user.name))).start()

    wait_until(lambda: "ada is at the limit of 2 connections in use (REFAB_USER_CONNECTIONS)" in caplog.text, "why")
    assert not answers
    streams[0].close()
    asking.join(60)

    assert answers == ["ada"]


def test_connections_without_a_token_push_out_only_those_of_their_own_address(start_gateway):
    gateway = start_gateway(1024, 1024)
    slow = gateway.connect(source="127.0.0.2")
    stream = gateway.connect(STREAM)
    assert stream.recv(12) == b"HTTP/1.1 200"

    for sent in ("", "GET / HT", "GET /api/v1/whoami HTTP/1.1\r\nHost: here\r\n\r\n"):
        for _ in range(FLOOD):
            gateway.connect(sent)

    assert gateway.ada.whoami().user.name == "ada"
    slow.sendall(STREAM.encode())
    assert reply_on(slow).status == 200
    assert is_open(stream)
    assert len(gateway.warnings_with("over 224 connections are idle; closing the oldest from 127.0.0.1")) == 1
    assert not gateway.warnings_with("cannot accept")


def test_connections_that_never_finish_their_tls_handshake_are_closed_too(start_gateway, tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "gateway.pem")
    gateway = start_gateway(1024, 1024, authority=tmp_path / "authority.pem", TLS_CERT=both, TLS_KEY=both)

    flood = [gateway.connect() for _ in range(FLOOD)]

    assert gateway.ada.whoami().user.name == "ada"
    wait_until(lambda: sum(map(is_open, flood)) <= 224, "the oldest connections to be closed")
    assert not gateway.warnings_with("cannot accept") + gateway.warnings_with("Traceback")
