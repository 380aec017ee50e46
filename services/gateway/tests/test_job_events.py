"""Which events make a story, and their words."""

import pytest

from refab_gateway.events.event_text import tell
from refab_gateway.events.job_filter import Story


@pytest.mark.parametrize(("is_lower_bound", "shown"), [(True, "peak at least 1 KiB"), (False, "peak 1 KiB")])
def test_a_story_says_when_a_peak_is_a_lower_bound(is_lower_bound, shown):
    data = {"job": "1", "peak_memory_bytes": 1024, "usage": {"peak_is_lower_bound": is_lower_bound}}

    assert tell({"type": "job-exited", "data": data}).endswith(shown)


@pytest.mark.parametrize(
    ("kind", "data", "is_told"),
    [
        ("workflow-node-finished", {"node": "add"}, True),
        ("workflow-node-finished", {"node": "split"}, False),
        ("workflow-changed", {"tickets": None}, True),
        ("workflow-changed", {"tickets": ["2:1"]}, True),
        ("workflow-changed", {"tickets": ["21:1"]}, False),
    ],
)
def test_a_node_without_a_job_has_what_befell_it_as_its_story(kind, data, is_told):
    assert Story("3.2", "add").includes({"type": kind, "data": {"workflow": "3"} | data}) is is_told
