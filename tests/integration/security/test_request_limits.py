"""What a real gateway does with requests that are too large, too deep or too many."""

import json
import socket
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse

import pytest

from refab_common.limits import DEEPEST_VALUE, LARGEST_BODY, LARGEST_HEAD, LARGEST_IMAGE, LARGEST_JOB_FILE
from refab_gateway.http.rate_limits import BURST_SECONDS, Buckets
from support.gateway import TOKEN, running_gateway

RATE = 10
AUTHORISED = f"Host: here\r\nAuthorization: Bearer {TOKEN}\r\n"


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with running_gateway(tmp_path_factory, REQUEST_RATE=str(RATE), FAILED_LOGIN_RATE="0.1") as harness:
        yield harness


def answer_to_unfinished(harness, start):
    with socket.create_connection(("127.0.0.1", harness.port), timeout=60) as connection:
        connection.sendall(start.encode())
        (response := HTTPResponse(connection)).begin()
        return response.status, json.loads(response.read())["error"]["message"]


def ask(harness, method, path, token):
    with closing(HTTPConnection("127.0.0.1", harness.port)) as connection:
        connection.request(method, f"/api/v1{path}", headers={"Authorization": f"Bearer {token}"})
        response = connection.getresponse()
        return response.status, response.getheader("Retry-After"), response.read().decode()


@pytest.mark.parametrize(
    ("path", "largest", "shown"),
    [("jobs", LARGEST_BODY, "8 MiB"), ("files", LARGEST_IMAGE, "2 GiB"), ("job-files", LARGEST_JOB_FILE, "1 TiB")],
)
def test_a_body_that_is_announced_too_large_is_refused_before_it_is_sent(harness, path, largest, shown):
    start = f"POST /api/v1/{path} HTTP/1.1\r\n{AUTHORISED}Content-Length: {largest + 1}\r\n\r\n"

    assert answer_to_unfinished(harness, start) == (400, f"the request is over the limit of {shown}; send less at once")


def test_a_body_with_no_length_is_refused_once_it_has_passed_the_limit(harness):
    start = f"POST /api/v1/jobs HTTP/1.1\r\n{AUTHORISED}Transfer-Encoding: chunked\r\n\r\nfffffff\r\n"

    status, message = answer_to_unfinished(harness, start + " " * (LARGEST_BODY + 1))

    assert (status, "over the limit of 8 MiB" in message) == (400, True)


@pytest.mark.parametrize("start", ["GET /", "GET / HTTP/1.1\r\nLong: "])
def test_a_head_that_does_not_end_is_refused(harness, start):
    status, message = answer_to_unfinished(harness, start.ljust(LARGEST_HEAD, "a"))

    assert (status, message) == (431, "the request's line and headers are over the limit of 64 KiB")


@pytest.mark.parametrize(("depth", "is_too_deep"), [(DEEPEST_VALUE, False), (DEEPEST_VALUE + 1, True), (10**5, True)])
def test_json_may_nest_only_so_deeply(harness, depth, is_too_deep):
    body = '{"spec": {"after": ' + "[" * (depth - 2) + "]" * (depth - 2) + "}}"

    status, reply = harness.http("POST", "/api/v1/jobs", body.encode())

    assert (status, b"past the limit of 64 levels" in reply) == (400, is_too_deep)


def test_a_tight_loop_is_slowed_and_loses_nothing(harness):
    replies = (ask(harness, "GET", "/whoami", TOKEN) for _ in range(20_000))
    status, retry_after, body = next(reply for reply in replies if reply[0] != 200)
    assert (status, retry_after) == (429, "1")
    assert f"ada is over the limit of {RATE} requests a second" in body

    for number in range(2 * RATE):
        harness.client.submit(["true"], name=str(number))

    assert [command.spec.name for command in harness.submitted] == [str(number) for number in range(2 * RATE)]


def test_wrong_tokens_are_slowed_and_one_that_has_passed_is_not(harness):
    harness.client.submit(["true"])

    for method, path in (("GET", "/whoami"), ("POST", "/join")):
        replies = [ask(harness, method, path, f"wrong{number}") for number in range(5)]
        status, retry_after, body = next(reply for reply in replies if reply[0] != 401)
        assert (status, 0 < int(retry_after) <= 10, "wrong tokens a second" in body) == (429, True, True)

    assert harness.client.submit(["true"]).id == "1"


def test_a_bucket_gives_its_burst_and_then_its_rate_to_each_key():
    buckets = Buckets(per_second=4)

    def taken(key, now):
        count = 0
        while not buckets.wait(key, now):
            buckets.take(key, now)
            count += 1
        return count

    assert [taken("a", 0), taken("b", 0), taken("a", 2), taken("a", 1000)] == [40, 40, 8, 4 * BURST_SECONDS]
    assert buckets.wait("a", 1000) == 0.25
