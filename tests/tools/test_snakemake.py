"""The profile in examples/snakemake, with the real Snakemake."""

import hashlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from refab_common.units import MIB
from support.cluster import LocalCluster
from support.programs.tools import installed_once
from support.waiting import wait_until

PROFILE = Path(__file__).parents[2] / "examples/snakemake"
EXAMPLES = PROFILE.parent
PACKAGES = ("snakemake", "snakemake-executor-plugin-cluster-generic")
SNAKEFILE = """
rule total:
    input: expand("part.{n}", n=[1, 2])
    output: "total"
    threads: 2
    resources: mem_mb=700, runtime=5
    shell: "cat {input} > {output}"

rule part:
    output: "part.{n}"
    shell: "echo {wildcards.n} $REFAB_NODE > {output}"

rule broken:
    output: "never"
    shell: "echo the disk is on fire >&2; exit 1"

rule digest:
    input: "Snakefile"
    output: "digest"
    resources: function="sha256:2,gzip"
    shell: "{config[python]} {config[examples]}/checksum.py {input} > {output}"

rule endless:
    output: "endless.{n}"
    shell: "sleep 600"
"""
CLUSTER = """
nodes: [{name: n1, cpus: 2, memory: 4G, devices: [{name: fpga0, driver: emulated, type: emu, load_time: 10ms}]}]
images: [{name: mixed, type: emu, functions: {gzip: 1, sha256: 2}}]
"""


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("snakemake"), CLUSTER) as cluster:
        yield cluster


@pytest.fixture
def start_snakemake(local, tmp_path):
    pip = [sys.executable, "-m", "pip", "--python", None, "install", "--quiet", *PACKAGES]
    programs = installed_once("snakemake", [sys.executable, "-m", "venv", "--without-pip", None], pip)
    (tmp_path / "Snakefile").write_text(SNAKEFILE)
    variables = local.env | {"PATH": f"{Path(sys.executable).parent}:{local.env['PATH']}"}
    options = ["--profile", PROFILE, "--seconds-between-status-checks", "1"]
    options += ["--config", f"python={sys.executable}", f"examples={EXAMPLES}"]

    def start(*targets):
        command = [programs / "snakemake", *targets, *options]
        return subprocess.Popen(
            command, cwd=tmp_path, env=variables, stderr=subprocess.PIPE, text=True, preexec_fn=allow_ctrl_c
        )

    return start


def allow_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell starts its background commands with SIGINT ignored.


def messages_of(snakemake, exit_status):
    messages = snakemake.communicate()[1]
    assert snakemake.returncode == exit_status, messages
    return messages


def test_rules_run_as_jobs_with_their_resources(local, start_snakemake, tmp_path):
    local.client.set_namespace("default", max_time="1h")
    messages_of(start_snakemake("total"), 0)
    assert (tmp_path / "total").read_text() == "1 n1\n2 n1\n"
    jobs = local.client.jobs(name="part") + local.client.jobs(name="total")
    needs = [(job.spec.cpus, job.spec.memory_bytes // MIB, job.spec.functions) for job in jobs]
    assert needs == [(1, 1024, {}), (1, 1024, {}), (2, 700, {})]
    assert [job.spec.time_limit for job in jobs] == [3600, 3600, 300]


def test_a_rule_gets_its_fpga_functions(local, start_snakemake, tmp_path):
    messages_of(start_snakemake("digest"), 0)
    assert (tmp_path / "digest").read_text() == f"{hashlib.sha256(SNAKEFILE.encode()).hexdigest()} Snakefile\n"
    assert local.client.jobs(name="digest")[0].spec.functions == {"sha256": 2, "gzip": 1}


def test_the_user_is_told_where_a_failed_rules_log_is(local, start_snakemake):
    messages = messages_of(start_snakemake("never"), 1)
    (job,) = local.client.jobs(name="broken", state="failed")
    assert f"Rule broken did not succeed as Refab job {job.id}: " in messages
    assert f"`refab logs {job.id} --stderr`" in messages
    assert "\nthe disk is on fire\n" in local.refab("logs", job.id, "--stderr").stdout


def test_ctrl_c_cancels_the_jobs(local, start_snakemake):
    snakemake = start_snakemake("endless.1", "endless.2")
    submitted = (line for line in snakemake.stderr if line.startswith("Submitted job"))
    next(submitted)
    next(submitted)
    wait_until(lambda: len(local.client.jobs(name="endless", state="running")) == 2, "both jobs to run")
    snakemake.send_signal(signal.SIGINT)
    snakemake.communicate()
    wait_until(lambda: len(local.client.jobs(name="endless", state="cancelled")) == 2, "both jobs to be cancelled")
