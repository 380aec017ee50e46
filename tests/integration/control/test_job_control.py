"""Signals, requeues, holds of running jobs and filters, on a real cluster."""

import sys
import time

import pytest

from refab import BadInput, Client, Forbidden, Refused, Workflow
from support.cluster import LocalCluster
from support.waiting import wait_until

NOTE_SIGNALS = 'for s in USR1 USR2; do trap "echo $s" $s; done; echo ready; while :; do sleep 0.02; done'


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    nodes = "nodes: [{name: n1, cpus: 8, memory: 16G}]"
    with LocalCluster(tmp_path_factory.mktemp("home"), nodes, {"REFAB_STOP_GRACE": "300ms"}) as cluster:
        yield cluster


def await_words(local, job, count):
    return wait_until(lambda: len(words := local.client.logs(job).decode().split()) >= count and words, "output")


def states(local, job):
    return [one.state for one in local.client.jobs(job)]


def test_a_signal_arrives_once_also_when_the_worker_restarts(local):
    job = local.client.submit(["sh", "-c", NOTE_SIGNALS]).id
    await_words(local, job, 1)
    local.await_state(job, "running")
    assert local.refab("signal", job, "usr1").stdout == f"Sent SIGUSR1 to {job}\n"
    await_words(local, job, 2)
    local.kill("worker:n1")
    local.client.signal(job, "USR2")
    assert await_words(local, job, 3) == ["ready", "USR1", "USR2"]
    assert "sends SIGUSR2" in " ".join(event["text"] for event in local.client.story(job))

    local.client.signal(job, 9, to="all")
    assert local.await_state(job, "failed").reason.message == "ended by SIGKILL on n1"
    refused = local.refab("signal", job, "USR1", check=False)
    assert (refused.returncode, "is not running" in refused.stderr) == (1, True)


def test_a_job_that_is_warned_of_its_limit_can_requeue_itself(local):
    requeue = f"{sys.executable} -P -m refab_cli requeue $REFAB_JOB_ID"
    script = f"[ $REFAB_ATTEMPT = 2 ] && exit; trap '{requeue}; exit 1' USR1; sleep 600 & wait"
    job = local.json("submit", "--time", "60s", "--signal", "USR1@59s", "--", "sh", "-c", script)["id"]
    first, second = local.await_state(job, "succeeded").attempts
    assert (first.outcome, first.reason.code, second.exit_code) == ("evicted", "requeued", 0)


def test_a_running_job_is_held_only_with_stop(local):
    job = local.client.submit(["sh", "-c", "[ $REFAB_ATTEMPT = 2 ] || sleep 600"]).id
    local.await_state(job, "running")
    assert "refab hold --stop" in local.refab("hold", job, check=False).stderr
    local.refab("hold", "--stop", job)
    local.await_state(job, "held")
    local.refab("release", job)
    local.await_state(job, "succeeded")


def test_a_workflows_id_or_name_stands_for_its_jobs(local):
    client, flow = local.client, Workflow("pipeline")
    flow.add("first", ["sh", "-c", NOTE_SIGNALS])
    flow.add("second", "true", parents="first")
    id = client.submit_workflow(flow).id
    job = wait_until(lambda: client.jobs(id, state="running"), "its first job")[0].id
    await_words(local, job, 1)
    assert client.signal(id, "USR1").jobs == 1
    assert await_words(local, job, 2) == ["ready", "USR1"]
    assert client.requeue(client.graph(id).nodes[0].id).jobs == 1
    await_words(local, job, 3)
    client.hold(id, stop=True)
    local.await_state(job, "held")
    client.release(name="pipeline")
    await_words(local, job, 4)
    assert "The unfinished workflow" in local.refab("jobs", "--name", "pipeline").stderr
    assert local.refab("cancel", "--name", "pipeline").stdout == "Cancelled 2 jobs\n"
    local.await_state(id, "cancelled")


def test_a_filter_changes_only_the_callers_own_jobs_and_states_can_be_combined(local):
    local.client.add_user("ann")
    ann = Client(local.client.url, local.client.create_token("ann").token)
    hers, other = (one.submit(["true"], name="sweep", array="1-3", cpus=64).id for one in (ann, local.client))
    for forbidden in (
        lambda: ann.cancel(user=local.client.job(other).owner),
        lambda: ann.cancel(other, state="pending"),
        lambda: ann.signal(other, "KILL"),
        lambda: ann.requeue(other),
    ):
        with pytest.raises(Forbidden):
            forbidden()
    assert ann.cancel(f"{hers}.1", state=["pending", "held"]).jobs == 1
    assert ann.hold(name="sweep").jobs == 2
    ann.release(f"{hers}.3")
    assert (states(local, hers), states(local, other)) == (["cancelled", "held", "pending"], ["pending"] * 3)

    for words in (["--state", "held,cancelled"], ["--state", "cancelled", "--state", "held"]):
        assert [job["id"] for job in local.json("jobs", "--name", "sweep", *words)] == [f"{hers}.1", f"{hers}.2"]
    assert local.json("cancel", "--name", "sweep", "--state", "held,pending")["jobs"] == 5
    assert local.refab("cancel", "--name", "sweep").stdout == "Cancelled 0 jobs\n"


def test_an_update_chooses_jobs_by_their_present_name_among_those_of_the_caller(local):
    local.client.add_user("bob")
    bob = Client(local.client.url, local.client.create_token("bob").token)
    his, other = (one.submit(["true"], name="old", array="1-2", cpus=64).id for one in (bob, local.client))
    bob.hold(f"{his}.2")
    assert bob.update(where_name="old", state="held", time="2h").jobs == 1
    assert [job.spec.time_limit for job in bob.jobs(name="old")] == [None, 7200, None, None]
    with pytest.raises(Refused, match="share their --name"):
        bob.update(where_name="old", state="held", name="new")
    with pytest.raises(Forbidden):
        bob.update(other, state="pending", time="1h")

    done = local.refab("update", "--where-name", "old", "--user", "bob", "--name", "new")
    assert done.stdout.startswith("Updated 2 jobs\n")
    assert [local.client.job(id).name for id in (his, other)] == ["new", "old"]
    assert local.json("update", "--where-name", "none", "--time", "1h")["jobs"] == 0
    in_namespace = ("update", other, "--priority", "1", "--namespace")
    assert local.json(*in_namespace, "elsewhere")["jobs"] == 0
    assert local.json(*in_namespace, "default")["jobs"] > 0


def test_the_warning_follows_a_changed_time_limit(local):
    job = local.client.submit(["sh", "-c", NOTE_SIGNALS], time="2h", signal="USR1@1h").id
    await_words(local, job, 1)
    local.client.update(job, time="3601s")
    await_words(local, job, 2)
    # The job is warned again only if the new moment is later than its last warning.
    seconds_run = time.time() - local.client.job(job).attempts[0].started_at
    local.client.update(job, time=3600 + seconds_run + 0.3)
    assert await_words(local, job, 3) == ["ready", "USR1", "USR1"]
    local.client.cancel(job)


def test_ended_jobs_of_several_states_are_listed_in_order(local):
    job = local.client.run(["sh", "-c", "exit $((REFAB_ARRAY_INDEX % 2))"], array="1-4")
    listed = local.client.jobs(job.id, state=["succeeded", "failed"])
    assert [one.state for one in listed] == ["failed", "succeeded"] * 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["cancel"], "say which jobs are meant"),
        (["update", "--name", "x", "--time", "1h"], "--where-name"),
        (["cancel", "--name", ""], "name"),
        (["cancel", ""], "''"),
        (["hold", "--state", ""], "is not a state"),
        (["release", "--state", "failed"], "pending"),
        (["jobs", "--state", "running,done"], "'done' is not a state"),
        (["signal", "1"], "name the jobs and then the signal"),
        (["signal", "1", "NOPE"], "is not a signal"),
        (["signal", "1", "USR1", "--to", "some"], "children"),
    ],
)
def test_a_missing_or_bad_choice_is_an_error(local, words, message):
    done = local.refab(*words, check=False)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_the_api_refuses_an_empty_filter(local):
    with pytest.raises(BadInput, match="say which jobs are meant"):
        local.client.cancel()


@pytest.mark.parametrize(("script", "is_named"), [("kill -KILL $$", True), ("exit 137", False)])
def test_a_signal_is_named_and_told_from_an_exit_with_the_same_status(local, script, is_named):
    run = local.refab("run", "--name", script, "--", "sh", "-c", script, check=False)
    (job,) = local.client.jobs(name=script)
    texts = [run.stderr, local.refab("show", job.id).stdout, local.refab("why", job.id).stdout]
    assert (run.returncode, ["ended by SIGKILL" in text for text in texts]) == (137, [is_named] * 3)


@pytest.mark.parametrize("options", [[], ["--redact"]])
def test_signals_requeues_and_filters_replay(local, tmp_path, options):
    job = local.client.submit(["sleep", "600"], name="replayed", signal="USR1").id
    local.await_state(job, "running")
    local.client.signal(job, "CONT")
    local.client.requeue(name="replayed")
    local.client.hold(job, stop=True)
    local.await_state(job, "held")
    local.client.cancel(name="replayed", user=local.client.job(job).owner)
    (tmp_path / "export").write_text(local.refab("events", "export", *options).stdout)
    local.refab("events", "replay", "--verify", tmp_path / "export")
