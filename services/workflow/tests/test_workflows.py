"""The workflow service's decisions, on a cluster in memory."""

import random

import pytest

from refab import BadInput, Refused, Workflow
from refab_common.bus.wire import MAX_EVENT_BYTES
from refab_common.contracts.events import JobSubmitted
from refab_common.contracts.requests.scheduler import ReserveId
from refab_common.contracts.workflows import AddNodes, GetGraph, ListMembers, NodeJobChanged, Source, StartWorkflow
from refab_common.submission.graphs import in_parts
from refab_simulator.cluster import MemoryCluster
from refab_simulator.machine import Behaviour
from support.in_memory.workflows import WorkflowHarness


@pytest.fixture
def harness(cluster):
    return WorkflowHarness(cluster)


def diamond(**options):
    flow = Workflow(**options)
    top = flow.add("top", "job")
    flow.add("bottom", "job", parents=[flow.add(side, "job", parents=top) for side in ("left", "right")])
    return flow


def test_a_node_starts_when_all_its_parents_have_succeeded(harness):
    harness.start(diamond())
    harness.end("top", "left")
    assert harness.running() == ["right"]
    assert (harness.why("bottom").code, harness.why("bottom").message) == ("parent", "it waits for its parent right")
    assert not harness.progress().settled

    harness.end("right", "bottom")

    assert (harness.progress().settled, harness.progress().jobs["succeeded"], harness.why().state) == (
        True,
        4,
        "succeeded",
    )


def test_a_failure_stops_only_its_descendants_and_a_rescue_runs_only_those(harness):
    harness.start(diamond())
    harness.end("top")
    harness.end("left", code=3)
    with pytest.raises(Refused, match="has not ended"):
        harness.flows.rescue(harness.id)
    harness.end("right")
    assert harness.states() == {"top": "succeeded", "left": "failed", "right": "succeeded", "bottom": "cancelled"}
    assert "the node left failed" in harness.why().message
    assert "exited with 3" in harness.why().message
    assert harness.why("bottom").message == "it needs the node left, which failed"

    harness.flows.rescue(harness.id)
    harness.end("left", "bottom")

    assert sorted(harness.ran()) == ["bottom", "left", "left", "right", "top"]
    with pytest.raises(Refused, match="has succeeded"):
        harness.flows.rescue(harness.id)


def test_a_rescue_takes_a_corrected_graph_and_knows_nodes_by_name(harness):
    harness.start(diamond())
    harness.end("top", "right")
    harness.end("left", code=1)
    corrected = Workflow()
    corrected.add("extra", "job", parents="right")
    corrected.add("left", ["mended"])
    corrected.add("right", "job")

    harness.flows.rescue(harness.id, corrected.describe())

    assert harness.running() == ["extra", "left"]
    assert harness.spec("left").command == ("mended",)
    assert set(harness.states()) == {"extra", "left", "right"}


def test_a_retry_repeats_every_step_and_the_post_step_decides(harness):
    flow = Workflow()
    flow.add("a", "job", pre="before", post=["after", "$REFAB_RETURN"], retries=2)
    harness.start(flow)
    harness.end("a (pre)", code=1)
    harness.end("a (pre)", "a")
    harness.end("a (post)", code=1)
    harness.end("a (pre)")
    harness.end("a", code=7)
    assert harness.spec("a (post)").command == ("after", "7")
    assert (harness.spec("a (post)").local, harness.spec("a").variables["REFAB_RETRY"]) == (True, "2")
    harness.end("a (post)")
    assert harness.why().state == "succeeded"


def test_a_node_with_many_tries_has_a_small_record_and_remembers_all_its_jobs(harness):
    flow = Workflow()
    flow.add("a", "job", pre="before", retries=249)
    harness.start(flow)
    for _ in range(250):
        harness.end("a (pre)", code=1)
    assert harness.why().state == "failed"

    harness.cluster.restart("workflow")

    core = harness.cluster.parts["workflow"].core
    assert max(len(progress.jobs) for progress in core.kinds["progress"].values()) <= 101
    members = harness.flows.views.members(ListMembers(id=harness.id, earlier=True, limit=1000))
    assert members.jobs == tuple(event.job for event in harness.cluster.published(JobSubmitted))
    assert len(members.jobs) == 250
    harness.cluster.advance(31 * 86400)
    assert not core.kinds["earlier-jobs"]


def test_workflows_with_large_variables_do_not_break_the_list(harness):
    for _ in range(4):
        harness.start(diamond())
    for graph, size in zip(harness.flows.views.graphs.values(), (600_000, 600_000, 999_900, 10), strict=True):
        graph.workflow.source = Source(path="/w.yaml", folder="/", variables={"A": "x" * size})
    pages = [harness.flows.views.workflows(0)]
    while pages[-1].next:
        pages.append(harness.flows.views.workflows(int(pages[-1].next)))
    assert len({view.id for page in pages for view in page.workflows}) == 4
    assert max(len(page.model_dump_json()) for page in pages) < MAX_EVENT_BYTES


def test_a_plain_node_is_retried_as_attempts_of_one_job(harness):
    flow = Workflow()
    flow.add("a", "job", retries=1)
    harness.start(flow)
    harness.end("a", "a", code=1)
    assert harness.why().state == "failed"
    assert len(harness.cluster.job(harness.flows.nodes(harness.id)["a"].jobs[0]).attempts) == 2


@pytest.mark.parametrize(("ending", "status"), [("success", "0"), ("failure", "2"), ("cancel", "4")])
def test_the_final_node_runs_however_the_others_end(harness, ending, status):
    flow = Workflow()
    flow.add("last", "job", final=True)
    flow.add("a", "job")
    harness.start(flow)
    assert harness.why("last").code == "final"
    harness.flows.change("cancel", harness.id) if ending == "cancel" else harness.end(
        "a", code=int(ending == "failure")
    )
    assert harness.running() == ["last"]
    assert harness.spec("last").variables["REFAB_WORKFLOW_STATUS"] == status
    harness.end("last")
    assert harness.why().state == {"success": "succeeded", "failure": "failed", "cancel": "cancelled"}[ending]


def test_a_category_has_a_cap_and_its_nodes_go_by_priority(harness):
    flow = Workflow()
    flow.category("io", max_jobs=2)
    for priority, name in enumerate("abcd"):
        flow.add(name, "job", category="io", priority=priority)
    flow.add("free", "job")
    harness.start(flow)
    assert harness.running() == ["c", "d", "free"]
    assert harness.spec("d").priority == 3
    assert (harness.why("a").code, harness.why("a").message) == (
        "category-cap",
        "the category io runs at most 2 nodes at once",
    )
    harness.end("d")
    assert harness.running() == ["b", "c", "free"]


def test_a_submit_delay_staggers_nodes_also_across_a_restart(harness):
    flow = Workflow()
    flow.category("heavy", submit_delay="10s")
    for name in "abc":
        flow.add(name, "job", category="heavy")
    harness.start(flow)
    harness.end("a")
    harness.cluster.advance(4)
    harness.cluster.restart("workflow")
    assert not harness.progress().settled
    assert harness.why("b").message == "the category heavy has a submit delay of 10s; the next turn is in 6s"
    harness.cluster.advance(100)
    assert [execution.start for execution in harness.cluster.executions] == [0, 10, 20]


def test_a_hold_pauses_and_kills_nothing_and_a_release_goes_on(harness):
    flow = diamond()
    flow.add("queued", "job", cpus=16)
    harness.start(flow)

    harness.flows.change("hold", harness.id)
    assert (harness.running(), harness.progress().settled) == (["top"], False)
    harness.end("top")
    assert (harness.running(), harness.progress().settled, harness.progress().jobs["held"]) == ([], True, 4)
    assert harness.why("left").code == "held-by-user"

    harness.flows.change("release", harness.id)
    while harness.running():
        harness.end(*harness.running())
    assert sorted(harness.ran()) == ["bottom", "left", "queued", "right", "top"]


def test_a_late_report_of_a_hold_does_not_settle_a_released_workflow(harness):
    flow = Workflow()
    flow.add("a", "job", cpus=99)
    harness.start(flow)
    harness.flows.change("hold", harness.id)
    held = harness.cluster.published(NodeJobChanged)[-1]
    harness.flows.change("release", harness.id)
    harness.cluster.tell("workflow", held)
    harness.cluster.settle()
    assert (held.state, harness.progress().settled) == ("held", False)


def test_a_job_that_the_scheduler_refuses_fails_its_node(harness):
    harness.cluster.set_namespace("default", max_cpus=1)
    flow = Workflow()
    flow.add("a", "job", cpus=2)
    harness.start(flow)
    assert (harness.why("a").state, "quota of 1 CPU" in harness.why("a").message) == ("failed", True)


def test_a_merged_workflow_keeps_its_own_cap_within_the_outer_one(harness):
    flow = Workflow(max_jobs=2)
    flow.add("inner", include=diamond(max_jobs=1))
    flow.add("beside", "job")
    flow.add("after", "job", parents="inner")
    harness.start(flow)
    harness.end("beside", "inner+top")
    assert (harness.running(), harness.why("inner+right").code) == (["inner+left"], "workflow-cap")
    assert harness.flows.nodes(harness.id)["inner+top"].within == harness.flows.nodes(harness.id)["inner"].id
    harness.end("inner+left", "inner+right", "inner+bottom")
    assert harness.running() == ["after"]


def test_a_nested_file_is_read_when_its_node_starts_and_rescued_at_every_level(harness, tmp_path):
    (tmp_path / "outer.yaml").write_text("nodes: {a: {command: job}, deep: {file: inner.yaml, parents: a}}")
    (tmp_path / "inner.yaml").write_text("nodes: {stale: {command: job}}")
    flow = Workflow()
    flow.add("sub", file=tmp_path / "outer.yaml")
    harness.start(flow)
    (tmp_path / "inner.yaml").write_text("nodes: {good: {command: job}, bad: {command: [wrong]}}")
    harness.end("sub+a", "sub+deep+good")
    harness.end("sub+deep+bad", code=1)
    assert "the node sub+deep+bad failed" in harness.why().message

    (tmp_path / "inner.yaml").write_text("nodes: {bad: {command: [right]}, good: {command: job}}")
    harness.cluster.restart("workflow")
    harness.flows.rescue(harness.id)
    harness.end("sub+deep+bad")

    assert sorted(harness.ran()) == ["sub+a", "sub+deep+bad", "sub+deep+bad", "sub+deep+good"]
    assert (harness.spec("sub+deep+bad").command, harness.why().state) == (("right",), "succeeded")


def test_a_file_that_is_broken_when_its_node_starts_fails_the_node_with_its_line(harness, tmp_path):
    (file := tmp_path / "inner.yaml").write_text("nodes: {a: {command: job}}")
    flow = Workflow()
    flow.add("sub", file=file, parents=flow.add("first", "job"))
    harness.start(flow)
    file.write_text("nodes:\n  a: {command: job, parents: a}")
    harness.end("first")
    assert (harness.why("sub").code, "inner.yaml:2: these nodes form a cycle" in harness.why("sub").message) == (
        "bad-file",
        True,
    )


def test_dagman_exit_codes_skip_stop_retries_and_abort(harness, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pre").touch()
    (tmp_path / "a.sub").write_text("executable = /bin/true\narguments = $(JOB) $(RETRY) $(Cluster)\nqueue")
    jobs = "".join(f"JOB {name} a.sub\n" for name in ("skipped", "fatal", "aborts", "bystander"))
    rules = "SCRIPT PRE skipped pre\nPRE_SKIP skipped 9\nRETRY fatal 5 UNLESS-EXIT 2\nABORT-DAG-ON aborts 4\n"
    (tmp_path / "a.dag").write_text(jobs + rules)
    flow = Workflow()
    flow.add("d", file="a.dag")
    harness.start(flow)
    harness.end("d+skipped (pre)", code=9)
    harness.end("d+fatal", code=1)
    assert harness.spec("d+fatal").command[1:] == ("fatal", "1", harness.flows.nodes(harness.id)["d+fatal"].jobs[0])
    harness.end("d+fatal", code=2)
    harness.end("d+aborts", code=4)
    states = {"skipped": "succeeded", "fatal": "failed", "aborts": "failed", "bystander": "cancelled"}
    assert harness.states() == {"d": "failed"} | {f"d+{name}": state for name, state in states.items()}


def test_mistakes_in_python_are_refused_with_their_line():
    flow = Workflow()
    flow.add("a", "job", parents="b")
    with pytest.raises(BadInput, match=r"test_workflows.py:\d+: the node a has the unknown parent b"):
        flow.describe()
    flow.add("b", "job", parents="a")
    with pytest.raises(BadInput, match="cycle: a -> b -> a"):
        flow.describe()


def test_the_service_refuses_a_draft_that_is_incomplete(harness):
    (links,) = in_parts(diamond().describe().nodes)
    harness.cluster.ask(AddNodes(draft="d", part="0", links=links[:3]))
    with pytest.raises(BadInput, match="3 of the workflow's 4 nodes"):
        harness.cluster.ask(StartWorkflow(id="1", draft="d", nodes=4, name="w", owner="user"))
    harness.cluster.advance(3601)
    assert not harness.cluster.parts["workflow"].stored


@pytest.mark.parametrize("work", ["job", "file"])
def test_the_service_refuses_a_node_within_one_that_is_not_a_group(harness, work):
    flow = Workflow()
    flow.add("outer", "job") if work == "job" else flow.add("outer", file="outer.dag")
    flow.add("inner", "job")
    outer, inner = flow.describe().nodes
    (links,) = in_parts([outer, inner.model_copy(update={"within": "outer"})])
    harness.cluster.ask(AddNodes(draft="d", part="0", links=links))
    id = harness.cluster.ask(ReserveId(owner="user")).id

    with pytest.raises(BadInput, match=f"the node inner is within outer, which has a {work}"):
        harness.cluster.ask(StartWorkflow(id=id, draft="d", nodes=2, name="w", owner="user"))


def test_a_finished_workflow_expires_whole(harness):
    flow = Workflow()
    flow.add("a", "job")
    harness.start(flow)
    harness.end("a")
    harness.cluster.advance(31 * 86400)
    assert not harness.cluster.parts["workflow"].stored


def test_a_node_with_more_parents_than_fit_in_a_message():
    cluster, flow = MemoryCluster(checked=False), Workflow()
    flow.add("sink", parents=[flow.add(f"{number:0100}") for number in range(11_000)])
    described = flow.describe()
    sizes = [len(AddNodes(draft="d", part="0", links=links).model_dump_json()) for links in in_parts(described.nodes)]
    assert max(sizes) < MAX_EVENT_BYTES / 2 < sum(map(len, described.nodes[-1].parents)) / 2

    id = cluster.workflows.submit(described)

    page = cluster.workflows.views.graph(GetGraph(id=id, after="11000:0"))
    assert [(node.state, len(node.parents)) for node in page.nodes] == [("succeeded", 10_000), ("succeeded", 1000)]


def random_flow(chance, depth=0):
    flow, names = Workflow(max_jobs=chance.choice([None, 2])), []
    flow.category("c", max_jobs=1, submit_delay=chance.choice([0, 1]))
    for name in "abcde":
        what = (
            {"include": random_flow(chance, depth + 1)} if depth < 2 and chance.random() < 0.2 else {"command": "job"}
        )
        parents = [parent for parent in names if chance.random() < 0.3]
        names.append(flow.add(name, **what, parents=parents, category=chance.choice([None, "c"])))
    return flow


@pytest.mark.parametrize("seed", range(8))
def test_no_node_that_has_succeeded_runs_again_whatever_happens(harness, seed):
    chance, succeeded = random.Random(seed), []
    id = harness.start(random_flow(chance))
    for _ in range(1000):
        if (state := harness.why().state) == "succeeded":
            break
        dice = chance.random()
        if state in ("failed", "cancelled"):
            harness.flows.rescue(id)
        elif dice < 0.2:
            harness.cluster.restart(chance.choice(["workflow", "scheduler"]))
        elif dice < 0.3 or state == "held":
            harness.flows.change("release" if state == "held" else chance.choice(["hold", "hold", "cancel"]), id)
        elif running := harness.running():
            assert not set(running) & set(succeeded)
            assert len(running) == len(set(running))
            harness.end(name := chance.choice(running), code=int(dice > 0.85))
            succeeded += [name] * (dice <= 0.85)
        harness.cluster.advance(0.5)
    assert sorted(succeeded) == sorted(name for name, node in harness.flows.nodes(id).items() if node.kind == "job")


def test_a_wide_workflow_keeps_only_so_many_jobs_queued(monkeypatch, harness):
    monkeypatch.setattr("refab_workflow.domain.graph.MOST_QUEUED", 2)
    flow = Workflow()
    for name in "abcdef":
        harness.flows.behaviours[flow.add(name, "job", cpus=16)] = Behaviour(1, 0)
    harness.start(flow)
    assert (len(harness.cluster.published(JobSubmitted)), harness.why("f").code) == (3, "queue-full")
    harness.cluster.advance(10)
    assert harness.why().state == "succeeded"


@pytest.mark.parametrize(("notify", "occasions"), [(None, ("fail",)), ("none", ())])
def test_notify_none_overrides_what_the_jobs_ask_for_also_after_a_restart_and_a_rescue(harness, notify, occasions):
    flow = Workflow()
    flow.add("only", "job", notify="fail")
    id = harness.flows.submit(flow.describe().with_notify(notify, None))
    assert harness.spec("only").notify == occasions

    harness.end("only", code=1)
    harness.cluster.restart("workflow")
    harness.flows.rescue(id)

    assert (harness.running(), harness.spec("only").notify) == (["only"], occasions)
