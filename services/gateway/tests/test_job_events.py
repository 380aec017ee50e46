"""Which events concern a job, and how they are described."""

import pytest

from refab_gateway.events.event_text import describe_event
from refab_gateway.events.job_filter import JobFilter


@pytest.mark.parametrize(("is_lower_bound", "shown"), [(True, "peak at least 1 KiB"), (False, "peak 1 KiB")])
def test_a_story_says_when_a_peak_is_a_lower_bound(is_lower_bound, shown):
    data = {"job": "1", "peak_memory_bytes": 1024, "usage": {"peak_is_lower_bound": is_lower_bound}}

    assert describe_event({"type": "job-exited", "data": data}).endswith(shown)


@pytest.mark.parametrize(
    ("kind", "data", "is_included"),
    [
        ("workflow-node-finished", {"node": "add"}, True),
        ("workflow-node-finished", {"node": "split"}, False),
        ("workflow-changed", {"tickets": None}, True),
        ("workflow-changed", {"tickets": ["2:1"]}, True),
        ("workflow-changed", {"tickets": ["21:1"]}, False),
    ],
)
def test_a_node_without_a_job_has_the_events_that_name_it_or_its_whole_workflow(kind, data, is_included):
    assert JobFilter("3.2", "add").includes({"type": kind, "data": {"workflow": "3"} | data}) is is_included
