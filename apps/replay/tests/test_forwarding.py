"""`refab events forward` delivers one plain CloudEvent in each message, to real servers."""

import asyncio
import json

import pytest

from refab_common.bus.streams import open_session
from refab_common.errors import BadInput, Refused
from refab_replay.forwarding import forward
from support.receivers.cloud_events import web_receiver

EVENTS = [{"id": f"scheduler/a/{n}", "type": "job-held", "time": f"2026-01-01T00:00:0{n}Z"} for n in (1, 2)]


def test_a_web_server_gets_each_event_in_order_although_it_fails_for_a_while():
    warnings = []
    with web_receiver([503, 429]) as (url, received):
        assert forward(EVENTS, url, warnings.append) == 2
    assert [json.loads(body) for _, body in received] == [EVENTS[0], EVENTS[0], *EVENTS]
    assert {headers["Content-Type"] for headers, _ in received} == {"application/cloudevents+json"}
    assert ["429" in text for text in warnings] == [True]


@pytest.mark.parametrize("status", [302, 400])
def test_an_event_that_is_refused_ends_it_with_the_time_to_go_on_from(status):
    with web_receiver([200, status]) as (url, _), pytest.raises(Refused, match=f"{status} .* --since .*00:00:02Z"):
        forward(EVENTS, url, print)


@pytest.mark.parametrize("url", ["", "a:80", "ftp://a", "http://", "http://a:b", "http://u:p@a", "http://a/b c"])
def test_a_wrong_url_is_refused_at_once(url):
    with pytest.raises(BadInput, match="URL"):
        forward([], url, print)


def test_a_stream_on_a_nats_server_gets_each_event_once(nats_server, monkeypatch):
    monkeypatch.setenv("REFAB_NATS_CREDENTIALS", str(nats_server.secrets.service_file))

    async def stored():
        async with open_session(nats_server.settings(), "test") as session:
            await session.jetstream.add_stream(name="PLAIN", subjects=["refab.cloudevents.>"])
            reader = await session.jetstream.subscribe("refab.cloudevents.job-held")
            await asyncio.to_thread(forward, [EVENTS[0], *EVENTS], nats_server.url, print)
            return [await reader.next_msg(60) for _ in EVENTS]

    messages = asyncio.run(stored())
    assert [json.loads(one.data) for one in messages] == EVENTS
    assert {one.headers["Content-Type"] for one in messages} == {"application/cloudevents+json"}

    monkeypatch.setenv("REFAB_NATS_CREDENTIALS", str(nats_server.secrets.write_worker("n1")))
    with pytest.raises(Refused, match="does not let this credential publish"):
        forward(EVENTS, nats_server.url, print)
