"""The workflow service's decisions, on a cluster in memory."""

import random

import pytest

from refab import BadInput, Refused, Workflow
from refab_common.bus.wire import MAX_EVENT_BYTES
from refab_common.contracts.events import JobSubmitted
from refab_common.contracts.workflows import AddNodes, GetGraph, NodeJobChanged, StartWorkflow
from refab_common.graphs import in_parts
from refab_simulator.cluster import MemoryCluster
from refab_simulator.machine import Behaviour
from support.in_memory.plays import Play


@pytest.fixture
def play(cluster):
    return Play(cluster)


def diamond(**options):
    flow = Workflow(**options)
    top = flow.add("top", "job")
    flow.add("bottom", "job", parents=[flow.add(side, "job", parents=top) for side in ("left", "right")])
    return flow


def test_a_node_starts_when_all_its_parents_have_succeeded(play):
    play.start(diamond())
    play.end("top", "left")
    assert play.running() == ["right"]
    assert (play.why("bottom").code, play.why("bottom").message) == ("parent", "it waits for its parent right")
    assert not play.progress().settled

    play.end("right", "bottom")

    assert (play.progress().settled, play.progress().jobs["succeeded"], play.why().state) == (True, 4, "succeeded")


def test_a_failure_stops_only_its_descendants_and_a_rescue_runs_only_those(play):
    play.start(diamond())
    play.end("top")
    play.end("left", code=3)
    with pytest.raises(Refused, match="has not ended"):
        play.flows.rescue(play.id)
    play.end("right")
    assert play.states() == {"top": "succeeded", "left": "failed", "right": "succeeded", "bottom": "cancelled"}
    assert "the node left failed" in play.why().message
    assert "exited with 3" in play.why().message
    assert play.why("bottom").message == "it needs the node left, which failed"

    play.flows.rescue(play.id)
    play.end("left", "bottom")

    assert sorted(play.ran()) == ["bottom", "left", "left", "right", "top"]
    with pytest.raises(Refused, match="has succeeded"):
        play.flows.rescue(play.id)


def test_a_rescue_takes_a_corrected_graph_and_knows_nodes_by_name(play):
    play.start(diamond())
    play.end("top", "right")
    play.end("left", code=1)
    corrected = Workflow()
    corrected.add("extra", "job", parents="right")
    corrected.add("left", ["mended"])
    corrected.add("right", "job")

    play.flows.rescue(play.id, corrected.describe())

    assert play.running() == ["extra", "left"]
    assert play.spec("left").command == ("mended",)
    assert set(play.states()) == {"extra", "left", "right"}


def test_a_retry_repeats_every_step_and_the_post_step_decides(play):
    flow = Workflow()
    flow.add("a", "job", pre="before", post=["after", "$REFAB_RETURN"], retries=2)
    play.start(flow)
    play.end("a (pre)", code=1)
    play.end("a (pre)", "a")
    play.end("a (post)", code=1)
    play.end("a (pre)")
    play.end("a", code=7)
    assert play.spec("a (post)").command == ("after", "7")
    assert (play.spec("a (post)").local, play.spec("a").variables["REFAB_RETRY"]) == (True, "2")
    play.end("a (post)")
    assert play.why().state == "succeeded"


def test_a_plain_node_is_retried_as_attempts_of_one_job(play):
    flow = Workflow()
    flow.add("a", "job", retries=1)
    play.start(flow)
    play.end("a", "a", code=1)
    assert play.why().state == "failed"
    assert len(play.cluster.job(play.flows.nodes(play.id)["a"].jobs[0]).attempts) == 2


@pytest.mark.parametrize(("ending", "status"), [("success", "0"), ("failure", "2"), ("cancel", "4")])
def test_the_final_node_runs_however_the_others_end(play, ending, status):
    flow = Workflow()
    flow.add("last", "job", final=True)
    flow.add("a", "job")
    play.start(flow)
    assert play.why("last").code == "final"
    play.flows.change("cancel", play.id) if ending == "cancel" else play.end("a", code=int(ending == "failure"))
    assert play.running() == ["last"]
    assert play.spec("last").variables["REFAB_WORKFLOW_STATUS"] == status
    play.end("last")
    assert play.why().state == {"success": "succeeded", "failure": "failed", "cancel": "cancelled"}[ending]


def test_a_category_has_a_cap_and_its_nodes_go_by_priority(play):
    flow = Workflow()
    flow.category("io", max_jobs=2)
    for priority, name in enumerate("abcd"):
        flow.add(name, "job", category="io", priority=priority)
    flow.add("free", "job")
    play.start(flow)
    assert play.running() == ["c", "d", "free"]
    assert play.spec("d").priority == 3
    assert (play.why("a").code, play.why("a").message) == (
        "category-cap",
        "the category io runs at most 2 nodes at once",
    )
    play.end("d")
    assert play.running() == ["b", "c", "free"]


def test_a_submit_delay_staggers_nodes_also_across_a_restart(play):
    flow = Workflow()
    flow.category("heavy", submit_delay="10s")
    for name in "abc":
        flow.add(name, "job", category="heavy")
    play.start(flow)
    play.end("a")
    play.cluster.advance(4)
    play.cluster.restart("workflow")
    assert not play.progress().settled
    assert play.why("b").message == "the category heavy has a submit delay of 10s; the next turn is in 6s"
    play.cluster.advance(100)
    assert [execution.start for execution in play.cluster.executions] == [0, 10, 20]


def test_a_hold_pauses_and_kills_nothing_and_a_release_goes_on(play):
    flow = diamond()
    flow.add("queued", "job", cpus=16)
    play.start(flow)

    play.flows.change("hold", play.id)
    assert (play.running(), play.progress().settled) == (["top"], False)
    play.end("top")
    assert (play.running(), play.progress().settled, play.progress().jobs["held"]) == ([], True, 4)
    assert play.why("left").code == "held-by-user"

    play.flows.change("release", play.id)
    while play.running():
        play.end(*play.running())
    assert sorted(play.ran()) == ["bottom", "left", "queued", "right", "top"]


def test_a_late_report_of_a_hold_does_not_settle_a_released_workflow(play):
    flow = Workflow()
    flow.add("a", "job", cpus=99)
    play.start(flow)
    play.flows.change("hold", play.id)
    held = play.cluster.published(NodeJobChanged)[-1]
    play.flows.change("release", play.id)
    play.cluster.tell("workflow", held)
    play.cluster.settle()
    assert (held.state, play.progress().settled) == ("held", False)


def test_a_job_that_the_scheduler_refuses_fails_its_node(play):
    play.cluster.set_namespace("default", max_cpus=1)
    flow = Workflow()
    flow.add("a", "job", cpus=2)
    play.start(flow)
    assert (play.why("a").state, "quota of 1 CPU" in play.why("a").message) == ("failed", True)


def test_a_merged_workflow_keeps_its_own_cap_within_the_outer_one(play):
    flow = Workflow(max_jobs=2)
    flow.add("inner", include=diamond(max_jobs=1))
    flow.add("beside", "job")
    flow.add("after", "job", parents="inner")
    play.start(flow)
    play.end("beside", "inner+top")
    assert (play.running(), play.why("inner+right").code) == (["inner+left"], "workflow-cap")
    assert play.flows.nodes(play.id)["inner+top"].within == play.flows.nodes(play.id)["inner"].id
    play.end("inner+left", "inner+right", "inner+bottom")
    assert play.running() == ["after"]


def test_a_nested_file_is_read_when_its_node_starts_and_rescued_at_every_level(play, tmp_path):
    (tmp_path / "outer.yaml").write_text("nodes: {a: {command: job}, deep: {file: inner.yaml, parents: a}}")
    (tmp_path / "inner.yaml").write_text("nodes: {stale: {command: job}}")
    flow = Workflow()
    flow.add("sub", file=tmp_path / "outer.yaml")
    play.start(flow)
    (tmp_path / "inner.yaml").write_text("nodes: {good: {command: job}, bad: {command: [wrong]}}")
    play.end("sub+a", "sub+deep+good")
    play.end("sub+deep+bad", code=1)
    assert "the node sub+deep+bad failed" in play.why().message

    (tmp_path / "inner.yaml").write_text("nodes: {bad: {command: [right]}, good: {command: job}}")
    play.cluster.restart("workflow")
    play.flows.rescue(play.id)
    play.end("sub+deep+bad")

    assert sorted(play.ran()) == ["sub+a", "sub+deep+bad", "sub+deep+bad", "sub+deep+good"]
    assert (play.spec("sub+deep+bad").command, play.why().state) == (("right",), "succeeded")


def test_a_file_that_is_broken_when_its_node_starts_fails_the_node_with_its_line(play, tmp_path):
    (file := tmp_path / "inner.yaml").write_text("nodes: {a: {command: job}}")
    flow = Workflow()
    flow.add("sub", file=file, parents=flow.add("first", "job"))
    play.start(flow)
    file.write_text("nodes:\n  a: {command: job, parents: a}")
    play.end("first")
    assert (play.why("sub").code, "inner.yaml:2: these nodes form a cycle" in play.why("sub").message) == (
        "bad-file",
        True,
    )


def test_dagman_exit_codes_skip_stop_retries_and_abort(play, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pre").touch()
    (tmp_path / "a.sub").write_text("executable = /bin/true\narguments = $(JOB) $(RETRY) $(Cluster)\nqueue")
    jobs = "".join(f"JOB {name} a.sub\n" for name in ("skipped", "fatal", "aborts", "bystander"))
    rules = "SCRIPT PRE skipped pre\nPRE_SKIP skipped 9\nRETRY fatal 5 UNLESS-EXIT 2\nABORT-DAG-ON aborts 4\n"
    (tmp_path / "a.dag").write_text(jobs + rules)
    flow = Workflow()
    flow.add("d", file="a.dag")
    play.start(flow)
    play.end("d+skipped (pre)", code=9)
    play.end("d+fatal", code=1)
    assert play.spec("d+fatal").command[1:] == ("fatal", "1", play.flows.nodes(play.id)["d+fatal"].jobs[0])
    play.end("d+fatal", code=2)
    play.end("d+aborts", code=4)
    states = {"skipped": "succeeded", "fatal": "failed", "aborts": "failed", "bystander": "cancelled"}
    assert play.states() == {"d": "failed"} | {f"d+{name}": state for name, state in states.items()}


def test_mistakes_in_python_are_refused_with_their_line():
    flow = Workflow()
    flow.add("a", "job", parents="b")
    with pytest.raises(BadInput, match=r"test_workflows.py:\d+: the node a has the unknown parent b"):
        flow.describe()
    flow.add("b", "job", parents="a")
    with pytest.raises(BadInput, match="cycle: a -> b -> a"):
        flow.describe()


def test_the_service_refuses_a_draft_that_is_incomplete(play):
    (links,) = in_parts(diamond().describe().nodes)
    play.cluster.ask(AddNodes(draft="d", part="0", links=links[:3]))
    with pytest.raises(BadInput, match="3 of the workflow's 4 nodes"):
        play.cluster.ask(StartWorkflow(id="1", draft="d", nodes=4, name="w", owner="user"))
    play.cluster.advance(3601)
    assert not play.cluster.parts["workflow"].stored


def test_a_finished_workflow_expires_whole(play):
    flow = Workflow()
    flow.add("a", "job")
    play.start(flow)
    play.end("a")
    play.cluster.advance(31 * 86400)
    assert not play.cluster.parts["workflow"].stored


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
def test_no_node_that_has_succeeded_runs_again_whatever_happens(play, seed):
    chance, succeeded = random.Random(seed), []
    id = play.start(random_flow(chance))
    for _ in range(1000):
        if (state := play.why().state) == "succeeded":
            break
        dice = chance.random()
        if state in ("failed", "cancelled"):
            play.flows.rescue(id)
        elif dice < 0.2:
            play.cluster.restart(chance.choice(["workflow", "scheduler"]))
        elif dice < 0.3 or state == "held":
            play.flows.change("release" if state == "held" else chance.choice(["hold", "hold", "cancel"]), id)
        elif running := play.running():
            assert not set(running) & set(succeeded)
            assert len(running) == len(set(running))
            play.end(name := chance.choice(running), code=int(dice > 0.85))
            succeeded += [name] * (dice <= 0.85)
        play.cluster.advance(0.5)
    assert sorted(succeeded) == sorted(name for name, node in play.flows.nodes(id).items() if node.kind == "job")


def test_a_wide_workflow_keeps_only_so_many_jobs_queued(monkeypatch, play):
    monkeypatch.setattr("refab_workflow.domain.graph.MOST_QUEUED", 2)
    flow = Workflow()
    for name in "abcdef":
        play.flows.behaviours[flow.add(name, "job", cpus=16)] = Behaviour(1, 0)
    play.start(flow)
    assert (len(play.cluster.published(JobSubmitted)), play.why("f").code) == (3, "queue-full")
    play.cluster.advance(10)
    assert play.why().state == "succeeded"
