"""`refab why` and `refab logs` on the failed jobs of a live cluster."""

import json
import urllib.error

import pytest

from refab import BadInput, Client, Forbidden, Workflow
from support.cluster import LocalCluster, fetch
from support.command_line.in_process import run_in_this_process
from support.waiting import wait_until

THREE_CAUSES = """
i=$REFAB_ARRAY_INDEX
echo "out $i"
echo starting >&2
case $i in
  *0) ;;
  *[1-5]) echo "No such file: /data/set$i/part.csv" >&2; exit 1;;
  *[6-8]) printf '10%%\\r\\033[31mdiverged at step %d\\033[0m\\n' $((i * 37)) >&2; exit 1;;
  *) kill -SEGV $$;;
esac
"""


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), "nodes: [{name: n1, cpus: 4, memory: 4G}]") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def array(local):
    return run(local, THREE_CAUSES, array="1-20")


def run(local, script, **options):
    return local.client.run(["sh", "-c", script], timeout=300, **options).id


def logs(local, *words):
    return run_in_this_process(["logs", *words], local.env)


def summary(groups):
    return [(group["count"], group["code"], group["message"], group["last_line"]) for group in groups]


def expected_groups(tens):
    return [
        (5 * tens, "exit-code", "exited with 1 on n1", "No such file: /data/set1/part.csv"),
        (3 * tens, "exit-code", "exited with 1 on n1", "diverged at step 222"),
        (tens, "signal", "ended by SIGSEGV on n1", "starting"),
    ]


def test_an_arrays_failures_are_grouped_with_counts_and_indexes(local, array):
    groups = local.json("why", array)["failures"]
    assert summary(groups) == expected_groups(2)
    assert groups[2]["jobs"] == [f"{array}.9", f"{array}.19"]
    assert json.loads(fetch(local, f"/api/v1/jobs/{array}/why"))["failures"] == groups
    shown = local.refab("why", array).stdout
    assert "6 failed:  exited with 1 on n1\n  Last line  diverged at step 222\n  Indexes    6-8,16-18\n" in shown
    assert "Last line  diverged at step 259\n" in local.refab("why", f"{array}.7").stdout


@pytest.mark.heavy
def test_an_array_of_a_thousand_with_three_causes_is_understood_in_one_command(local):
    array = run(local, THREE_CAUSES, array="1-1000")
    assert summary(local.json("why", array)["failures"]) == expected_groups(100)
    assert len(local.refab("why", array).stdout.splitlines()) < 20


def test_failures_are_shown_while_the_rest_runs(local):
    array = local.client.submit("[ $REFAB_ARRAY_INDEX = 3 ] && exec sleep 600; echo no >&2; exit 4", array="1-3").id
    wait_until(lambda: {"failed": 2, "running": 1}.items() <= local.client.job(array).counts.items(), "two failures")
    why = local.json("why", array)
    local.client.cancel(array)
    assert (why["state"], summary(why["failures"])) == ("running", [(2, "exit-code", "exited with 4 on n1", "no")])


def test_the_line_shows_only_to_those_who_may_read_the_output(local, array):
    local.client.set_namespace("other")
    local.client.add_user("eve", namespaces=["other"])
    outsider = Client(local.client.url, local.client.create_token("eve").token)
    groups = outsider.why(array).failures
    # Even the division into groups must not depend on the lines.
    assert [(one.count, one.message, one.last_line) for one in groups] == [(16, "exit code", None), (2, "signal", None)]
    with pytest.raises(Forbidden):
        outsider.logs(array, state="failed", label=True)


@pytest.mark.parametrize("stdout", ["out.txt", "./err.txt"])
def test_the_line_is_found_if_stderr_went_to_a_file(local, tmp_path, stdout):
    job = run(local, "echo out; echo bad >&2; exit 1", folder=str(tmp_path), stdout=stdout, stderr="err.txt")
    assert local.client.why(job).failures[0].last_line == "bad"


def test_a_workflows_failures_name_its_nodes(local):
    flow = Workflow("fits")
    first = flow.add("a", "echo 'no input 1' >&2; exit 2")
    flow.add("b", "echo 'no input 22' >&2; exit 2")
    flow.add("c", "exit 5")
    flow.add("fine", "true")
    flow.add("never", "true", parents=[first])
    workflow = local.client.submit_workflow(flow).id
    local.client.wait(workflow, timeout=90)
    groups = local.client.why(workflow).failures
    assert [(one.count, one.workflow_nodes, one.last_line) for one in groups] == [
        (2, ("a", "b"), "no input 1"),
        (1, ("c",), None),
    ]
    assert local.client.logs(groups[0].jobs, stderr=True) == b"no input 1\nno input 22\n"
    assert local.client.why(f"{workflow}.2").failures == groups[1:]
    assert "Last line  (none: nothing was written to stderr)\n  Nodes      c\n" in local.refab("why", workflow).stdout


def test_logs_takes_states(local, array):
    assert logs(local, array, "--state", "succeeded").stdout == "out 10\nout 20\n"
    assert len(logs(local, array, "--state", "failed", "--state", "held,cancelled").stdout.splitlines()) == 18
    assert local.client.logs(f"{array}.10", state=["failed", "running"]) == b""
    with pytest.raises(BadInput, match="'broken' is not a state"):
        local.client.logs(array, state="broken")


def test_logs_takes_several_ids_and_labels_each_job_and_attempt(local, array):
    job = run(local, 'printf "try $REFAB_ATTEMPT"; [ $REFAB_ATTEMPT = 2 ]', retries=1)
    assert logs(local, job).stdout == "try 1try 2"
    assert logs(local, f"{array}.3", job).stdout == "out 3\ntry 1try 2"
    labelled = f"[{array}.3 attempt 1] out 3\n[{job} attempt 1] try 1\n[{job} attempt 2] try 2\n"
    assert logs(local, f"{array}.3", job, "--label").stdout == labelled
    assert fetch(local, f"/api/v1/logs?job={array}.3&job={job}&label=true&state=failed&state=succeeded") == labelled
    entries = json.loads(logs(local, f"{array}.3", job, "--json").stdout)
    assert [(one["id"], one["attempt"], one["text"]) for one in entries] == [
        (f"{array}.3", 1, "out 3\n"),
        (job, 1, "try 1"),
        (job, 2, "try 2"),
    ]
    with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
        fetch(local, f"/api/v1/logs?job={job}&job=999999")
    refusal.value.close()
