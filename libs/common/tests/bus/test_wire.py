import json

import pytest

from refab_common.bus.wire import Numbering, unpack
from refab_common.contracts.events import AllocationClosed, AllocationCloseRequested, JobSubmitted
from refab_common.contracts.jobs import JobSpec


def closed(name):
    return AllocationClosed(allocation=name), "cause/1/1"


def to(node):
    return AllocationCloseRequested(node=node, worker="w", allocation="a"), ""


def test_neighbours_of_one_subject_share_a_message():
    packets = Numbering("worker:n.1/ab", last=6).pack(0, [closed("a"), closed("b"), to("x.y"), to("z"), to("x.y")])
    assert [(packet.subject, packet.first, packet.last, packet.previous) for packet in packets] == [
        ("refab.events.allocation-closed.worker:n~1.-", 7, 8, 0),
        ("refab.events.allocation-close-requested.worker:n~1.x~y", 9, 9, 0),
        ("refab.events.allocation-close-requested.worker:n~1.z", 10, 10, 0),
        ("refab.events.allocation-close-requested.worker:n~1.x~y", 11, 11, 9),
    ]
    assert json.loads(packets[0].data)[1] == {
        "specversion": "1.0",
        "id": "worker:n.1/ab/8",
        "source": "worker:n.1/ab",
        "type": "allocation-closed",
        "time": "1970-01-01T00:00:00.000000Z",
        "cause": "cause/1/1",
        "data": {"allocation": "b"},
    }


def test_no_message_outgrows_the_bus_and_a_refusal_uses_no_number():
    numbering = Numbering("s/1")
    assert len(numbering.pack(0, [closed("x" * 100_000)] * 20)) == 10
    with pytest.raises(ValueError, match="does not fit"):
        numbering.pack(0, [closed("a"), closed("x" * 1_000_000)])
    assert numbering.last == 20


def test_fields_from_a_newer_release_are_ignored():
    event = JobSubmitted(job="1", jobs=1, owner="a", shape="s", spec=JobSpec(command=("x",), folder="/"))
    (newer,) = json.loads(Numbering("s/1").pack(0, [(event, "")])[0].data)
    newer["data"]["added"] = newer["data"]["spec"]["added"] = 1
    assert unpack("job-submitted", json.dumps([newer]).encode())[0].data == event
