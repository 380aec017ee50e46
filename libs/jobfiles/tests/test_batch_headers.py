"""Forms of #SBATCH lines that Slurm takes."""

import pytest

from refab_common.errors import BadInput
from refab_common.units import GIB


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        (" --array=[1-20]%10", {"array": "1-20%10"}),
        (" -a [1-3,7%2]", {"array": "1-3,7%2"}),
        (" --array=1,3,", {"array": "1,3"}),
        ("--mem=4g", {"memory_bytes": 4 * GIB}),
        ("-n 48 # cores", {"cpus": 48}),
        (" -c 2 \\", {"cpus": 2}),
        (" --mail-user= --exclude= --dependency= --gres= -J ''", {"require": (), "after": (), "name": "given"}),
        (" --nice=-5", {"priority": 5}),
        (" --nodes=1,2 -n 3", {"cpus": 3}),
        (" --gres=gres:gpu:1g.10gb:2", {"gpus": 2, "gpu_model": "1g.10gb"}),
        (" --gpus=2 --ntasks-per-gpu=3 -c 2", {"gpus": 2, "cpus": 12}),
        (" -n 6 --ntasks-per-gpu=3", {"gpus": 2, "cpus": 6}),
        (" -N 2 -n 5 -c 2 --mem-per-cpu=1G", {"gang": 2, "cpus": 6, "memory_bytes": 6 * GIB}),
        (" -n 8 --ntasks-per-node=4 --gpus-per-task=1", {"gang": 2, "cpus": 4, "gpus": 4}),
        (" -N 2 --gpus=4 --gpus-per-task=1", {"gang": 2, "cpus": 2, "gpus": 2}),
        (" -N 4 -n 2", {"gang": 2, "cpus": 1}),
        (" -w a,b", {"gang": 2}),
        (" -w a,b -n 1", {"gang": None}),
        (" -n 2 --tres-per-task=cpu=3,gres/gpu:a100=1", {"cpus": 6, "gpus": 2, "gpu_model": "a100"}),
        (" --signal=B:USR1@30", {"signal": "USR1@30s"}),
        (" --signal=10", {"signal": "tasks:USR1@60s"}),
        (" -d afterok:4_*", {"after": ("ok:4",)}),
        (" -o none", {"stdout": "/dev/null"}),
        (" -w 'r[1-2]n[08-09] a-b'", {"require": ("node=r1n08,r1n09,r2n08,r2n09,a-b",)}),
        (" --exclude=./hosts", {"require": ("node!=a,b1,b2",)}),
    ],
)
def test_a_line_is_read_as_slurm_reads_it(read, line, fields):
    spec = read(f"#!/bin/sh\n#SBATCH{line}\ntrue", {"hosts": "a # slow\nb[1-2]\n"}).nodes[0].job.spec
    assert {name: getattr(spec, name) for name in fields} == fields


def test_hundreds_of_hosts_can_be_excluded(read):
    selectors = read("#SBATCH --exclude=gpu-node[001-500]").nodes[0].job.spec.require
    hosts = [host for selector in selectors for host in selector.removeprefix("node!=").split(",")]
    assert sorted(hosts) == [f"gpu-node{number:03}" for number in range(1, 501)]


def test_a_list_of_hosts_that_is_not_there_is_missing(read):
    assert list(read("#SBATCH -x ./hosts").missing) == ["given:1: the list of hosts hosts does not exist"]


@pytest.mark.parametrize("line", ["--mem=", "--mem", "-J= fit", "-w n[1", "-x n[3-1]", "--nice=--1", "-a [a]"])
def test_a_broken_line_is_refused(read, line):
    with pytest.raises(BadInput, match=r"^given:1: "):
        read(f"#SBATCH {line}")


def test_a_job_of_an_array_has_an_integer_id_of_its_own(read):
    spec = read("#SBATCH -a 1-9 -o %12j-%A_%a").nodes[0].job.spec.with_slurm_id(1_000_000_003).filled("7.4", 1, "n1")
    assert (spec.variables["SLURM_JOB_ID"], spec.variables["SLURM_ARRAY_JOB_ID"]) == ("1000000003", "7")
    assert spec.stdout == "1000000003-{submission}_{index}"


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("-N 2 --array=1-3", "a job on several nodes cannot be an array"),
        ("-N 2 -n 9 --ntasks-per-node=4", "the job needs 3 nodes, and may have at most 2"),
        ("-N 2 -w a", "--nodelist must name at least that many"),
        ("-N 2000", "may have at most 1024"),
        ("--tres-per-task=license/x:1", "but not for license/x"),
    ],
)
def test_nodes_and_tasks_that_cannot_be_given_are_refused(read, line, problem):
    with pytest.raises(BadInput, match=f"^given:1: .*{problem}"):
        read(f"#SBATCH {line}")
