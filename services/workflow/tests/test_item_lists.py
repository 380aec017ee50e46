"""Submit files that queue a list of items: rescues, retries and exit status."""

import pytest

from refab import Refused
from refab_jobfiles.context import ReadContext
from refab_jobfiles.reading import read_with_node_files
from support.in_memory.workflows import WorkflowHarness


@pytest.fixture
def harness(cluster):
    return WorkflowHarness(cluster)


class Items:
    """A submit file, by itself or as a DAG's node. A job fails if its item starts with x."""

    def __init__(self, harness, folder, is_node, rules=""):
        self.harness, self.folder, self.is_node = harness, folder, is_node
        (folder / "a.dag").write_text(f"JOB A a.sub\n{rules}")

    def describe(self, queue):
        (self.folder / "a.sub").write_text(f"executable = /bin/true\narguments = $(item)\n{queue}")
        return read_with_node_files(
            self.folder / ("a.dag" if self.is_node else "a.sub"), ReadContext(self.folder, self.folder, {})
        )

    def start(self, queue):
        self.harness.id = self.harness.flows.submit(self.describe(queue))
        return self.finish()

    def rescue(self, queue):
        self.harness.flows.rescue(self.harness.id, self.describe(queue))
        return self.finish()

    def finish(self):
        cluster, ran = self.harness.cluster, []
        while running := sorted(cluster.running(), key=int):
            ran.append(item := " ".join(cluster.job(running[0]).spec.command[1:]))
            cluster.finish(running[0], int(item[1:] or 1) if item.startswith("x") else 0)
        return ran


def statements(items):
    return "".join(f"item = {item}\nqueue\n" for item in items.split())


BY_PLACE = "output = out.$(ProcId)\n"


@pytest.mark.parametrize("is_node", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "runs"),
    [
        ("queue in a x c x2", "queue in a c x2", ["x2"]),
        ("queue in a x b c", "queue in a b c d", ["d"]),
        ("queue in a x", "queue in b c", ["b", "c"]),
        ("queue in x a a", "queue in a a a", ["a"]),
        ("queue in x a", "queue in a", []),
        ("queue in a x", "queue in b", ["b"]),
        ("queue 2 in x a", "request_memory = 1G\nqueue 2 in a b", ["b", "b"]),
        (BY_PLACE + "queue in a x c", BY_PLACE + "queue in a b c d", ["b", "d"]),
        (BY_PLACE + "queue in x a", BY_PLACE + "queue in a a", ["a"]),
        (statements("a x c"), statements("a b c"), ["b"]),
        (statements("a x"), "arguments = mended $(item)\n" + statements("a b"), ["mended b"]),
    ],
)
def test_a_success_stays_with_its_item_when_a_submit_file_is_corrected(harness, tmp_path, is_node, before, after, runs):
    items = Items(harness, tmp_path, is_node)
    items.start(before)
    harness.cluster.restart("workflow")
    assert sorted(items.rescue(after)) == runs
    assert harness.why().state == ("failed" if "x2" in runs else "succeeded")


@pytest.mark.parametrize("is_node", [False, True])
@pytest.mark.parametrize(
    ("form", "wrong"),
    [
        (f"{BY_PLACE}queue in {{}}".format, "a c d"),
        (f"{BY_PLACE}queue in {{}}".format, "a b d"),
        ("queue in {}\nqueue in e".format, "a c"),
        (statements, "a c d"),
        (statements, "a d"),
    ],
)
def test_a_job_that_has_succeeded_may_not_lose_a_place_that_matters(harness, tmp_path, is_node, form, wrong):
    items = Items(harness, tmp_path, is_node)
    items.start(form("a x c"))
    if is_node:
        assert (items.rescue(form(wrong)), harness.why().state) == ([], "failed")
        assert "A+2 has succeeded, and is no longer job 2" in harness.why().message
    else:
        with pytest.raises(Refused, match="2 has succeeded, and is no longer job 2"):
            items.rescue(form(wrong))
    assert (items.rescue(form("a b c")), harness.why().state) == (["b"], "succeeded")


@pytest.mark.parametrize(
    ("queue", "status", "deciding"), [("queue in a x3 x4", "3", "A+1"), ("queue in a b", "0", "A+0")]
)
def test_a_post_script_is_told_of_the_first_item_that_failed(harness, tmp_path, queue, status, deciding):
    ran = Items(harness, tmp_path, True, "SCRIPT POST A /bin/true $RETURN $JOBID").start(queue)
    assert ran[-1].split() == [status, *harness.flows.nodes(harness.id)[deciding].jobs]


def test_the_status_of_an_item_stops_retries_or_the_workflow(harness, tmp_path):
    assert Items(harness, tmp_path, True, "RETRY A 2 UNLESS-EXIT 3").start("queue in a x3") == ["a", "x3"]
    assert Items(harness, tmp_path, True, "RETRY A 1 UNLESS-EXIT 1").start("queue in a x3") == ["a", "x3", "x3"]
    assert Items(harness, tmp_path, True, "RETRY A 2\nABORT-DAG-ON A 3").start("queue in a x3") == ["a", "x3"]
