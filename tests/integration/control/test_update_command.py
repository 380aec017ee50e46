"""`refab update`, and `refab rescue` with new options, on a real cluster."""

import getpass
import time

import pytest

from refab import BadInput, Client, Forbidden, Refused, Workflow
from support.cluster import LocalCluster
from support.waiting import wait_until


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    nodes = "nodes: [{name: n1, cpus: 12, memory: 16G}]"
    with LocalCluster(tmp_path_factory.mktemp("home"), nodes, {"REFAB_STOP_GRACE": "300ms"}) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def empty_queue(local):
    yield
    local.client.cancel(state=["pending", "running", "held"])


@pytest.fixture(scope="module")
def ann(local):
    local.client.add_user("ann", unix_user=getpass.getuser())
    return Client(local.client.url, local.client.create_token("ann").token)


def test_a_waiting_job_is_updated_and_its_dependant_then_runs(local):
    job = local.client.submit("true", cpus=64, time="1h", require="nowhere").id
    dependant = local.client.submit("true", after=job).id

    printed = local.refab(
        "update", job, "--cpus", "2", "--name", "fits", "--reset", "time", "--reset", "require"
    ).stdout

    assert printed == f"Updated {job}: changed --cpus, --require, --time, --name\n"
    local.await_state(dependant, "succeeded")
    (shown,) = local.client.jobs(name="fits")
    assert (shown.id, shown.spec.cpus, shown.spec.time_limit) == (job, 2, None)
    assert "changed cpus, require, time_limit, name" in " ".join(one["text"] for one in local.client.story(job))


def test_a_running_job_passes_its_old_limit_and_ends_at_one_that_was_set_while_its_worker_was_away(local):
    job = local.client.submit("sleep 600", time="3s").id
    started = local.await_state(job, "running").attempts[0].started_at
    local.client.update(job, time="10m")
    refused = local.refab("update", job, "--memory", "1G", "--time", "1h", check=False)
    assert (refused.returncode, "--memory cannot change; only --time and --name can" in refused.stderr) == (1, True)
    wait_until(lambda: time.time() > started + 3.5, "the old limit to pass")
    assert local.client.job(job).state == "running"

    local.kill("worker:n1")
    limit = int(time.time() - started) + 3
    local.client.update(job, time=limit)

    ended = local.await_state(job, "failed")
    assert ended.reason.message == f"reached its time limit of {limit}s on n1"
    assert ended.attempts[0].ended_at - started >= limit - 0.1


def test_the_update_of_a_partly_running_array_says_what_it_changed(local):
    array = local.client.submit("[ $REFAB_ARRAY_INDEX = 1 ] && exit 1; sleep 600", array="1-6", cpus=6, time="1h").id
    local.await_state(f"{array}.1", "failed")
    for index in (2, 3):
        local.await_state(f"{array}.{index}", "running")
    local.client.hold(array)  # This takes back the jobs that were sent ahead to the worker.
    wait_until(lambda: local.client.job(array).counts["held"] == 3, "the hold")

    printed = local.refab("update", array, "--time", "2h", "--memory", "1G").stdout

    assert printed.splitlines() == [
        f"Updated {array} (5 jobs)",
        f"  3 waiting or held ({array}.[4-6]): changed --memory, --time",
        f"  2 running ({array}.[2-3]): changed --time; did not change --memory, "
        "because a running job cannot change that",
        f"  1 ended ({array}.1): not changed",
    ]
    assert [one.spec.time_limit for one in local.client.jobs(array)] == [3600] + 5 * [7200]


def test_ten_jobs_that_hit_their_limit_are_rescued_with_more_time(local):
    array = local.client.run("[ $REFAB_ATTEMPT = 1 ] && sleep 600; sleep 0.4", array="1-10", time="200ms").id
    assert local.client.job(array).counts["failed"] == 10
    assert local.refab("rescue", array, "--time", "5m", "--wait").stdout == f"Rescued {array} (10 jobs to run)\n"
    assert local.client.job(array).state == "succeeded"


def test_a_workflow_is_updated_and_rescued_with_more_time(local):
    client, flow = local.client, Workflow("before")
    flow.add("last", "sleep 0.4", parents=flow.add("wide", "true", cpus=64), cpus=64, time="100ms")
    id = client.submit_workflow(flow).id
    assert client.update(id, cpus=1, name="after").jobs == 2
    local.await_state(id, "failed")
    with pytest.raises(BadInput, match="the node last: a GPU model needs"):
        client.rescue(id, gpu_model="A100")

    client.rescue(id, flow, time="5m")

    assert local.await_state(id, "succeeded").name == "after"
    assert [(one.name, one.spec.cpus) for one in client.jobs(id)] == [("wide", 1), ("last", 1)]


@pytest.mark.parametrize("cause", ["time-limit", "start-by-passed"])
def test_the_advice_for_a_workflows_job_rescues_its_node_and_leaves_the_options_of_the_others(local, cause):
    client, flow = local.client, Workflow()
    options = {"time": "1s"} if cause == "time-limit" else {"start_by": time.time() + 2, "hold": True}
    first = flow.add("first", "sleep 1.05", **options)
    flow.add("last", "true", parents=first, time="1h")
    id = client.submit_workflow(flow).id
    local.await_state(id, "failed")
    job = client.job(f"{id}.0").current_job
    advice = client.why(job).advice
    local.refab(*advice.split("`")[1].split()[1:])
    if cause == "start-by-passed":
        local.await_state(id, "held")
        client.release(id)
    local.await_state(id, "succeeded")
    assert client.job(f"{id}.1").spec.time_limit == 3600


def test_a_rescue_gives_options_to_one_node_of_a_corrected_workflow(local):
    client, flow = local.client, Workflow()
    for name, command in (("good", "true"), ("bad", "false"), ("other", "false")):
        flow.add(name, command, time="1h")
    id = client.submit_workflow(flow).id
    local.await_state(id, "failed")
    corrected = Workflow()
    corrected.add("other", "true", time="1h")
    with pytest.raises(Refused, match="the node good has succeeded"):
        client.rescue(f"{id}.0", time="5m")
    with pytest.raises(Refused, match="no longer has the node bad"):
        client.rescue(f"{id}.1", corrected, time="5m")
    corrected.add("bad", "true", time="1h")

    assert client.rescue(f"{id}.1", corrected, time="5m").id == id

    local.await_state(id, "succeeded")
    assert [client.job(f"{id}.{node}").spec.time_limit for node in (1, 2)] == [300, 3600]


def test_only_an_operator_may_update_the_jobs_of_others_or_delay_a_reserved_start(local, ann):
    job = ann.submit("sleep 600", time="1m", priority=-1).id
    local.await_state(job, "running")
    wide = local.client.submit("true", cpus=12, time="1ms", priority=-1).id
    wait_until(lambda: local.client.why(wide).expected_start, "the reservation")
    with pytest.raises(Forbidden):
        ann.update(wide, priority=-5)
    with pytest.raises(Refused, match=f"would delay job {wide}"):
        ann.update(job, time="1h")
    assert f"would delay job {wide}" in local.refab("update", job, "--time", "1h").stderr
    assert ann.job(job).spec.time_limit == 3600
    for id in (wide, job):
        local.client.cancel(id)


def test_memory_auto_goes_by_past_runs(local):
    job = local.client.submit("sleep 0.2", name="measured", memory="4G", hold=True).id
    with pytest.raises(Refused, match="there are none"):
        local.client.update(job, memory="auto")
    local.client.run("sleep 0.2", name="measured")
    suggested = wait_until(lambda: local.client.usage_profile("measured").suggested_memory_bytes, "the profile")
    local.client.update(job, memory="auto")
    assert local.client.job(job).spec.memory_bytes == suggested


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["update", "1"], "nothing to change"),
        (["update", "1", "--array", "1-5"], "--array cannot be changed after a job is submitted"),
        (["rescue", "1", "--env", "A=b"], "--env cannot be changed"),
        (["update", "1", "--time", "soon"], "'soon'"),
        (["update", "1", "--reset", "colour"], "'colour' is not a job option"),
    ],
)
def test_a_bad_option_is_an_error(local, words, message):
    done = local.refab(*words, check=False)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("options", [[], ["--redact"]])
def test_updates_replay(local, tmp_path, options):
    job = local.client.submit("true", array="1-3", hold=True).id
    local.client.update(f"{job}.2", cpus=2)
    local.client.update(job, name="secret-name", time="1m")
    local.client.release(job)
    local.await_state(job, "succeeded")
    export = local.refab("events", "export", *options).stdout
    (tmp_path / "export").write_text(export)
    local.refab("events", "replay", "--verify", tmp_path / "export")
    assert ("job-updated" in export, "secret-name" in export) == (True, not options)
