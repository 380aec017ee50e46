"""Gangs, namespaces, drains, preemption and explanations, on a live cluster."""

import signal
import sys
from contextlib import suppress

import pytest

from refab import NotFound, Refused
from support.cluster import LocalCluster
from support.waiting import wait_until

CLUSTER = """
nodes:
  - {name: a, cpus: 2, memory: 4G, labels: {zone: a}, traits: [avx512], address: 127.0.0.1}
  - {name: b, cpus: 2, memory: 4G, labels: {zone: b}, address: 127.0.0.2, gpus: [{model: T4}]}
  - {name: old, cpus: 1, memory: 1G, taints: [old=yes], address: 127.0.0.3}
policy: {plugins: {preemption: {after: 0s, grace: 1s}}}
"""
# Each member listens at its own address, and then greets the next. Ports are passed through the job's folder.
RING = """
import os, pathlib, socket, time
rank, size = int(os.environ["REFAB_GANG_RANK"]), int(os.environ["REFAB_GANG_SIZE"])
peers, following = os.environ["REFAB_GANG_PEERS"].split(","), (rank + 1) % size
listener = socket.create_server((peers[rank], 0))
os.symlink(str(listener.getsockname()[1]), f"port{rank}")
while not os.path.islink(f"port{following}"):
    time.sleep(0.02)
with socket.create_connection((peers[following], int(os.readlink(f"port{following}")))) as out:
    out.sendall(str(rank).encode())
print(rank, os.environ["REFAB_NODE"], peers[rank], listener.accept()[0].recv(16).decode())
"""
UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER) as cluster:
        yield cluster


@pytest.fixture
def local(shared):
    """Each test finds the nodes idle."""
    yield shared
    for job in shared.client.jobs():
        if job.state in ("pending", "running", "held"):
            with suppress(Refused):  # It has just ended.
                shared.client.cancel(job.id)
    assert not any(node.cpus.used for node in shared.client.wait_until_idle("a", "b", "old", timeout=60))


def running(local, command="sleep 600", **options):
    return local.await_state(local.client.submit(command, **options).id, "running").id


def succeeds(local, job):
    jobs = local.client.wait(job, timeout=60).jobs
    assert jobs["succeeded"] == sum(jobs.values()), local.client.why(job)
    return local.client.job(job)


def await_reason(local, job, words):
    wait_until(lambda: words in local.client.why(job).message, f"job {job} to wait with {words!r}")
    return local.client.why(job)


def test_the_cluster_files_policy_traits_and_taints_are_in_force(local, monkeypatch):
    policy = local.json("policy")
    assert policy["options"]["preemption"]["grace"] == 1
    assert "preemption" in policy["points"]["after-failure"]
    assert "preemption" in local.refab("policy").stdout
    monkeypatch.setitem(local.env, "COLUMNS", "300")
    rows = {line.split()[0]: line.split() for line in local.refab("nodes").stdout.splitlines()[1:4]}
    assert ({"avx512", "zone=a"} < set(rows["a"]), rows["a"][-1], rows["old"][-1]) == (True, "-", "old=yes:no-schedule")

    def node_of(*options):
        return local.refab("run", *options, "--", "printenv", "REFAB_NODE").stdout.strip()

    assert node_of("--require", "avx512") == "a"
    assert node_of("--prefer", "zone=b") == "b"
    assert node_of("--require", "!zone", "--tolerate", "old") == "old"


def test_a_gangs_members_reach_each_other(local, tmp_path):
    done = local.refab("run", "--gang", "4", "--", sys.executable, "-c", RING, cwd=tmp_path)

    members = [line.split() for line in done.stdout.splitlines()]
    assert [(rank, heard) for rank, _, _, heard in members] == [("0", "3"), ("1", "0"), ("2", "1"), ("3", "2")]
    assert {(node, address) for _, node, address, _ in members} == {("a", "127.0.0.1"), ("b", "127.0.0.2")}


def test_a_gang_waits_whole_and_is_shown_as_an_array(local, tmp_path):
    running(local, UNTIL_GO, folder=tmp_path)
    gang = local.json("submit", "--gang", "4", "--name", "ring", "--", "printenv", "REFAB_GANG_RANK")
    id = gang["id"]

    assert (gang["jobs"], local.json("wait", id, "--timeout", "0", check=False)["jobs"]["pending"]) == (4, 4)
    assert local.refab("jobs", "--name", "ring").stdout.splitlines()[1].split()[0] == f"{id}[0-3]"
    assert "0-3: 4 pending" in local.refab("show", id).stdout
    (tmp_path / "go").touch()
    assert local.refab("logs", "-f", id).stdout.split() == ["0", "1", "2", "3"]
    assert [event["data"]["job"] for event in local.client.events(job=f"{id}.3", types="job-started")] == [f"{id}.3"]


def test_run_exits_with_the_status_of_the_member_that_failed(local):
    script = '[ "$REFAB_GANG_RANK" = 1 ] && exit 7; sleep 600'

    assert local.refab("run", "--gang", "2", "--", "sh", "-c", script, check=False).returncode == 7


def test_set_changes_only_the_limits_that_are_given(local):
    local.refab("namespaces", "set", "team", "--max-cpus", "2.5", "--max-memory", "1G", "--require", "zone!=a")
    local.refab("namespaces", "set", "team", "--max-gpus", "0", "--tolerations", "old,spot", "--lift", "require")

    assert local.json("namespaces", "set", "team", "--lift", "max-cpus") == {
        "name": "team",
        "max_cpus": None,
        "max_memory_bytes": 2**30,
        "max_gpus": 0,
        "max_jobs": None,
        "max_priority": None,
        "require": [],
        "tolerations": ["old", "spot"],
    }
    local.refab("namespaces", "remove", "team")
    assert "team" not in [namespace["name"] for namespace in local.json("namespaces")]
    with pytest.raises(NotFound, match="team"):
        local.client.submit(["true"], namespace="team")


def test_a_namespace_is_enforced_at_admission_and_at_scheduling(local):
    client = local.client
    local.refab("namespaces", "set", "lab", "--max-jobs", "1", "--require", "zone!=a", "--tolerations", "none")
    refused = local.refab("submit", "--namespace", "lab", "--tolerate", "old", "--", "true", check=False)
    assert (refused.returncode, "old" in refused.stderr) == (1, True)
    in_zone_a = client.submit(["true"], namespace="lab", require="zone=a").id
    await_reason(local, in_zone_a, "lab")

    first = running(local, namespace="lab")
    second = client.submit(["true"], namespace="lab").id
    assert "quota" in await_reason(local, second, "lab").code
    assert [(view.jobs, view.waiting) for view in client.namespaces() if view.name == "lab"] == [(1, 2)]
    assert ["Namespace", "lab"] in [line.split() for line in local.refab("show", first).stdout.splitlines()]
    assert local.refab("namespaces", "remove", "lab", check=False).returncode == 1

    client.set_namespace("lab", max_jobs=None)
    assert succeeds(local, second).attempts[0].node == "b"
    client.set_namespace("lab", require=None)
    assert succeeds(local, in_zone_a).attempts[0].node == "a"


def test_a_drain_moves_jobs_at_no_cost_and_a_cordon_leaves_them(local):
    job = running(local, '[ "$REFAB_ATTEMPT" = 2 ] || sleep 600', prefer="zone=a")
    local.refab("nodes", "cordon", "a")
    late = local.client.submit(["true"], require="zone=a").id
    await_reason(local, late, "cordoned")
    patient = local.refab("nodes", "drain", "a", "--after", "1h", "--timeout", "100ms", check=False)
    assert (patient.returncode, local.client.job(job).state) == (1, "running")

    assert local.json("nodes", "drain", "a", "--wait")["cpus"]["used"] == 0

    evicted, second = succeeds(local, job).attempts
    assert [(evicted.node, evicted.outcome), (second.node, second.outcome)] == [("a", "evicted"), ("b", "exited")]
    assert f"Attempt 1: {evicted.reason.message}" in local.refab("show", job).stdout
    assert local.json("nodes", "uncordon", "a")["taints"] == []
    succeeds(local, late)


def test_the_gateway_tells_the_scheduler_of_each_change_of_a_node(local):
    def times_told():
        steps = [event["data"] for event in local.client.events() if event["type"] == "step-recorded"]
        commands = [given for step in steps for given in step["inputs"] if isinstance(given, dict)]
        return sum(command["type"] == "expect-node-change" for command in commands)

    before = times_told()
    local.refab("nodes", "cordon", "a")
    local.refab("nodes", "uncordon", "a")
    succeeds(local, local.client.submit(["true"]).id)  # Records of steps that change nothing wait for a commit.
    assert times_told() == before + 2


def test_operators_labels_and_taints_steer_jobs_and_outlast_a_worker(local):
    job = local.client.submit(["true"], require=["rack=7", "ssd"]).id
    local.refab("nodes", "taint", "b", "noisy")
    local.refab("nodes", "label", "b", "rack=7", "ssd")
    local.kill("worker:b")
    await_reason(local, job, "noisy")

    local.refab("nodes", "untaint", "b", "noisy")

    assert succeeds(local, job).attempts[0].node == "b"
    labels = local.json("nodes", "label", "b", "--remove", "rack", "--remove", "ssd")["labels"]
    assert {key: labels[key] for key in labels.keys() & {"zone", "rack", "ssd"}} == {"zone": "b"}


def test_a_preempted_job_is_warned_given_its_grace_and_run_again(local, tmp_path):
    # The shell's status shows the warning, however slow the job is. Its child ignores that, and lasts until SIGKILL.
    stubborn = f'[ "$REFAB_ATTEMPT" = 2 ] && exit; (trap "" TERM; touch ready; {UNTIL_GO}) & wait'
    low = running(local, stubborn, cpus=2, require="zone=a", folder=tmp_path)
    wait_until((tmp_path / "ready").exists, "the trap to be set")

    urgent = succeeds(local, local.client.submit(["true"], cpus=2, require="zone=a", priority=10).id)

    evicted, _ = succeeds(local, low).attempts
    assert (evicted.outcome, evicted.exit_code) == ("evicted", 128 + signal.SIGTERM)
    assert (evicted.reason.code, "priority 10" in evicted.reason.message) == ("preempted", True)
    assert urgent.attempts[0].started_at >= evicted.ended_at >= urgent.submitted_at + 1


def test_why_gives_the_numbers_behind_a_wait(local):
    blocker = running(local, cpus=1.5, require="zone=a", time="1h")
    first, second = (local.client.submit(["true"], require="zone=a").id for _ in range(2))

    why = wait_until(lambda: (why := local.client.why(first)).expected_start and why, "an expected start")

    assert why.nodes == {"labels": 2, "cpus-busy": 1}
    assert why.expected_start == pytest.approx(local.client.job(blocker).attempts[0].started_at + 3600, abs=60)
    shown = local.refab("why", first).stdout
    for text in (why.message, "2 nodes: labels", "a has 0.5 CPUs free", "Expected start", "--cpus 0.5"):
        assert text in shown
    lines = [" ".join(line.split()) for line in local.refab("why", second).stdout.splitlines()]
    assert {f"Waits behind job {first}", "Queued before it 1 job of its kind"} < set(lines)


def test_why_names_a_gpu_model_that_no_node_has(local):
    job = local.client.submit(["true"], gpus=1, gpu_model="H100").id

    assert "busy" not in await_reason(local, job, "H100").code
