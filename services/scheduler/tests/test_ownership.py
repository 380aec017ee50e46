"""Each kind of state has one class that changes it. These tests read the source, so they cover rare paths too."""

import ast
import re
from pathlib import Path

import pytest

import refab_scheduler

PACKAGE = Path(refab_scheduler.__file__).parent
SOURCES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
CHANGING_METHODS = {"pop", "popitem", "clear", "update", "setdefault", "append", "insert", "remove", "put", "drop"}


def changed_in(tree):
    """The text of every attribute that is assigned or deleted, or whose container is changed in place."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield ast.unparse(node if isinstance(node, ast.Attribute) else node.value)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in CHANGING_METHODS:
            yield ast.unparse(node.func.value)


@pytest.mark.parametrize(
    ("fields", "owners"),
    [
        (
            r".*record\.(allocation|state|served|since|proposed_at|retired|evicted|permit_message)",
            ["allocations/table"],
        ),
        (r".*\.(resources|jobs|slow|last_submission|served_queues)|.*allocations\.by_id", ["allocations/table"]),
        (r".*queue\.(allocations|idle|prefetching|prefetched|recalling)", ["allocations/table"]),
        (r".*\.(allocation_id|recalled|started_at)|job\.ticket", ["allocations/table"]),
        (r".*submission\.(held|deferred|dropped)|.*\.records_of\b.*", ["jobs/store"]),
        (r".*submission\.(waiting|resized|shape)", ["jobs/store", "jobs/specs"]),
        (r"(job|member)\.state|.*\.awaits_gang", ["jobs/store", "model/jobs"]),
        (r".*queue\.(submissions|waiting|unfinished)", ["queues/table"]),
    ],
)
def test_only_its_owner_changes_a_field(fields, owners):
    writers = {
        name
        for name, tree in SOURCES.items()
        if not name.startswith("plugins/") and any(re.fullmatch(fields, text) for text in changed_in(tree))
    }
    assert writers == {f"domain/{owner}.py" for owner in owners}


def test_no_part_knows_the_core():
    users = {
        name
        for name, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module == "refab_scheduler.domain.core"
    }
    assert users == {"app.py"}
