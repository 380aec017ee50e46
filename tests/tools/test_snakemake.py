"""The profile in examples/snakemake, with the real Snakemake."""

import subprocess
import sys
from pathlib import Path

from refab_common.units import MIB
from support.cluster import LocalCluster
from support.tools import installed_once

PROFILE = Path(__file__).parents[2] / "examples/snakemake"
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
    shell: "exit 1"
"""


def test_rules_run_as_jobs_with_their_resources_and_a_failure_is_seen(tmp_path):
    pip = [sys.executable, "-m", "pip", "--python", None, "install", "--quiet", *PACKAGES]
    programs = installed_once("snakemake", [sys.executable, "-m", "venv", "--without-pip", None], pip)
    (folder := tmp_path / "work").mkdir()
    (folder / "Snakefile").write_text(SNAKEFILE)
    with LocalCluster(tmp_path / "home", "nodes: [{name: n1, cpus: 2, memory: 4G}]") as local:
        variables = local.env | {"PATH": f"{Path(sys.executable).parent}:{local.env['PATH']}"}
        command = [programs / "snakemake", "--profile", PROFILE, "--seconds-between-status-checks", "1"]
        assert subprocess.run([*command, "total"], cwd=folder, env=variables).returncode == 0
        assert subprocess.run([*command, "never"], cwd=folder, env=variables).returncode == 1
        jobs = [(j.name, j.state, j.spec.cpus, j.spec.memory_bytes // MIB) for j in local.client.jobs()]
        assert local.client.jobs(name="total")[0].spec.time_limit == 300
    assert (folder / "total").read_text() == "1 n1\n2 n1\n"
    part = ("part", "succeeded", 1, 1024)
    assert jobs == [part, part, ("total", "succeeded", 2, 700), ("broken", "failed", 1, 1024)]
