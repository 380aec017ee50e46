"""One new line in JobSpec, in a copy of the source, gives a job option that works everywhere."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from support.cluster import LocalCluster

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[3]
HELP = "Let the job tidy up for this long."
DECLARATION = f'    grace_seconds: float | None = option(DURATION, "{HELP}", keyword="grace", default=None, gt=0)\n'


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in ("libs/common/refab_common", "tools/generate_docs", "docs/reference"):
        shutil.copytree(ROOT / folder, copy / folder)
    (copy / "libs/client/refab").mkdir(parents=True)
    contract = copy / "libs/common/refab_common/contracts/jobs/spec.py"
    before, marker, after = contract.read_text().partition("    retries: int = ")
    contract.write_text(before + DECLARATION + marker + after)
    return copy


@pytest.fixture(scope="module")
def cluster(source):
    with LocalCluster(source / "home", env={"PYTHONPATH": str(source / "libs/common")}, real_processes=True) as cluster:
        yield cluster


def python(cluster, *arguments):
    done = subprocess.run([sys.executable, *arguments], env=cluster.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def http(cluster, path, body=None):
    headers = {"Authorization": f"Bearer {cluster.client.token}"}
    request = Request(f"{cluster.client.url}/api/v1{path}", body and json.dumps(body).encode(), headers)
    with urlopen(request) as reply:
        return json.load(reply)


def grace_of(cluster, id):
    """Reads the option from the spec that the scheduler stored, for the job or for a workflow's first node."""
    assert cluster.client.wait(id).jobs["succeeded"] == 1
    if cluster.client.job(id).workflow:
        id = cluster.client.graph(id).nodes[0].jobs[0]
    return http(cluster, f"/jobs/{id}")["spec"]["grace_seconds"]


def test_the_commands_take_it(cluster, source):
    python(cluster, source / "tools/generate_docs/job_flags.py")
    assert grace_of(cluster, cluster.json("submit", "--grace", "1m", "--", "true")["id"]) == 60
    assert (
        grace_of(cluster, cluster.refab("run", "--grace", "2m", "--", "printenv", "REFAB_JOB_ID").stdout.strip()) == 120
    )
    assert f"--grace DURATION {HELP}" in " ".join(cluster.refab("run", "--help").stdout.split())


def test_the_client_takes_it(cluster):
    code = "import refab; print(refab.Client().submit('true', grace='3m').id)"
    assert grace_of(cluster, python(cluster, "-c", code)) == 180
    assert "grace: str | float | None = None" in python(cluster, "-c", "import refab; help(refab.Client.submit)")


def test_a_workflow_built_in_python_takes_it(cluster):
    code = "import refab; flow = refab.Workflow(); flow.add('a', 'true', grace='4m'); "
    code += "print(refab.Client().submit_workflow(flow).id)"
    assert grace_of(cluster, python(cluster, "-c", code)) == 240


@pytest.mark.parametrize("text", ["command: 'true'\ngrace: %s", "nodes:\n  a: {command: 'true', grace: %s}"])
def test_yaml_takes_it_and_names_the_line_of_a_bad_value(cluster, tmp_path, text):
    (file := tmp_path / "given.yaml").write_text(text % "5m")
    assert grace_of(cluster, cluster.json("submit", file)["id"]) == 300
    file.write_text(text % "0s")
    assert "given.yaml:2: grace: must be greater than 0" in cluster.refab("submit", file, check=False).stderr


def test_the_http_api_takes_it_and_describes_it(cluster):
    submitted = http(cluster, "/jobs", {"spec": {"command": ["true"], "folder": "/", "grace_seconds": 360}})
    assert grace_of(cluster, submitted["id"]) == 360
    assert HELP in json.dumps(http(cluster, "/openapi.json"))


def test_the_manual_and_the_stub_get_it(cluster, source):
    python(cluster, source / "tools/generate_docs/job_options.py")
    python(cluster, source / "tools/generate_docs/job_keywords.py")
    row = f"| `--grace DURATION` | `grace` | `grace` |  | {HELP} |"
    assert row in (source / "docs/reference/job-options.md").read_text()
    assert "    grace: str | float | None\n" in (source / "libs/client/refab/job_keywords.pyi").read_text()
