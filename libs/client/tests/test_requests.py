"""What the client makes of its arguments, and which requests it sends. No cluster is needed."""

import math
import os
import socket
import time
from datetime import timedelta
from unittest.mock import Mock

import pytest

from refab import BadInput, Client
from refab.operations.jobs import deadline_after, wait
from refab.submission import make_spec


def test_bytes_and_paths_in_a_command_become_the_text_that_they_stand_for(tmp_path):
    (tmp_path / "data").touch()
    with os.scandir(tmp_path) as entries:
        command = [b"cat", *entries, tmp_path, 7]
    assert make_spec(command=command).command == ("cat", f"{tmp_path}/data", str(tmp_path), "7")
    assert make_spec(command=b"echo hi").command == ("/bin/sh", "-c", "echo hi")


@pytest.mark.parametrize("timeout", [3600, "1h", timedelta(hours=1)])
def test_a_timeout_is_a_number_or_a_duration(timeout):
    assert time.monotonic() + 3600 <= deadline_after(timeout) <= time.monotonic() + 3600


def test_a_wait_that_is_bad_input_is_sent_only_once():
    operation = wait(["42"], math.inf, until_change=False)
    next(operation)
    with pytest.raises(BadInput, match="too many"):
        operation.throw(BadInput("jobs: too many"))


def test_a_wait_polls_a_gateway_that_refuses_long_waits():
    operation = wait(["42"], math.inf, until_change=False)
    assert next(operation).patience > 2
    assert operation.throw(BadInput("patience: must be at most 2")).patience == 2


def test_bad_arguments_are_bad_input_before_anything_is_sent():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        client = Client(f"http://127.0.0.1:{unused.getsockname()[1]}", "token")
        with pytest.raises(BadInput, match="variables"):
            client.submit_workflow("flow.yaml", variables={"sizes": [1, 2]})
        with pytest.raises(BadInput, match="data"):
            client.write_terminal("42", b"x" * 70_000, 0)


@pytest.fixture
def offline_client(monkeypatch):
    """A client that fails the test if it sends a request."""
    send = Mock(side_effect=AssertionError("a request was sent"))
    monkeypatch.setattr(Client, "_new_transport", lambda *_: Mock(call=send, lines=send))
    return Client("http://gateway.invalid", "token")


@pytest.mark.parametrize("filters", [{}, {"user": "ann"}])
@pytest.mark.parametrize("method", ["cancel", "hold", "release", "requeue", "signal", "update"])
def test_an_empty_id_does_not_change_all_jobs(offline_client, method, filters):
    options = {"signal": {"signal": "USR1"}, "update": {"time": "1h"}}.get(method, {})
    with pytest.raises(BadInput, match="is not a job id"):
        getattr(offline_client, method)("", **options, **filters)


@pytest.mark.parametrize("limit", [-1, 1.5, "10"])
@pytest.mark.parametrize("method", [Client.queue, Client.audit])
def test_a_limit_that_is_negative_or_not_whole_is_bad_input(offline_client, method, limit):
    with pytest.raises(BadInput, match="is not a limit"):
        method(offline_client, limit=limit)


@pytest.mark.parametrize(("limit", "length"), [(0, 0), (2, 2), (10**30, 3), (None, 3)])
@pytest.mark.parametrize("method", [Client.queue, Client.audit])
def test_a_limit_may_be_zero_or_of_any_size(offline_client, monkeypatch, method, limit, length):
    monkeypatch.setattr(Client, "_pages", lambda *_, **__: [Mock(entries="abc")])
    assert len(method(offline_client, limit=limit)) == length
