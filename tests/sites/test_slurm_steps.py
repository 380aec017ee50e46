"""Runs the same job steps on Debian's Slurm and on Refab, and compares what they print and their exit statuses."""

import pytest

from support.batch_systems import sites
from support.batch_systems.slurm_commands import SlurmCommands
from support.cluster import LocalCluster

NODES = "nodes: [{name: one, cpus: 2, memory: 4G}, {name: two, cpus: 2, memory: 4G}]"
PRELUDE = """#!/bin/bash
exec 2>/dev/null
show() { for name in "$@"; do printf '%s ' "$(printenv SLURM_$name)"; done; echo; }
# Slurm also counts the memory of steps, and Refab does not, so these ask for little.
hold() {
    srun --mem=10 "$@" sh -c 'touch held; until [ -e go ]; do sleep 0.1; done' &
    until [ -e held ]; do sleep 0.1; done
}
try() { srun --mem=10 --immediate=2 "$@" echo ran; echo $?; }
export -f show
rm -f held go
"""
RANKS = "bash -c 'show PROCID LOCALID NODEID NTASKS NNODES STEP_TASKS_PER_NODE GTIDS' | sort"
SCRIPTS = [
    ("-N 2 -n 3", "show NNODES JOB_NUM_NODES NTASKS NPROCS TASKS_PER_NODE PROCID NODEID"),
    ("-n 4", "show NNODES TASKS_PER_NODE JOB_CPUS_PER_NODE CPUS_ON_NODE"),
    ("-N 2 --ntasks-per-node=2", "show NTASKS NTASKS_PER_NODE"),
    ("-N 2 -n 4", f"srun {RANKS}"),
    ("-N 2 -n 3", f"srun {RANKS}"),
    ("-N 2 -n 4", f"srun -m cyclic {RANKS}"),
    ("-N 2 -n 4", f"srun -n 2 {RANKS}"),
    ("-N 2 -n 4", f"srun -N 1 -n 2 -r 1 {RANKS}"),
    ("-N 2", f"srun {RANKS}; srun -N 1 {RANKS}"),
    ("-N 2 -n 4", "srun -N 1 -n 1 bash -c 'show STEP_ID JOB_NUM_NODES CPUS_ON_NODE'"),
    ("-n 2", "srun -n 1 true; srun -n 1 -c 1 bash -c 'show STEP_ID CPUS_PER_TASK CPUS_ON_NODE'"),
    ("-N 2", "printf 'a\\nb' | srun -l cat | sort"),
    ("-n 2", "echo text | srun -l -i 1 sh -c 'echo [$(cat)]' | sort; srun -o none echo hidden"),
    ("-n 2", "srun -o out-%2t-%s.txt sh -c 'echo out; echo error >&2'; sort out-01-0.txt; rm out-*"),
    ("-n 1", "A=1 B=2 srun --export=A,C=3 /bin/sh -c 'echo $A,$B,$C'; srun -D /usr pwd"),
    ("-n 2", "printf '1 echo b %%t %%o\\n* echo a %%t\\n' > commands; srun -l --multi-prog commands | sort"),
    ("-N 2", "srun sh -c 'exit $((SLURM_PROCID + 3))'; echo $?"),
    ("-n 2", "srun sh -c '[ $SLURM_PROCID = 1 ] && exit 200; kill -USR1 $$'; echo $?"),
    ("-n 2", "srun -K1 sh -c '[ $SLURM_PROCID = 1 ] && exit 9; sleep 50'; echo $?"),
    ("-n 1", "srun sh -c 'kill -9 $$'; echo $?; srun no-such-program; echo $?; srun; echo $?; srun --no-such; echo $?"),
    ("-n 2", "srun -n 3 true; echo $?; srun -N 2 true; echo $?; srun -n 3 -O echo ran"),
    ("-n 2", "hold -n 1; try -n 1 --exact; try -n 1 --overlap; touch go; wait"),
    ("-n 2", "hold -n 1 --exact; try -n 1 --exact; try -n 1; touch go; wait"),
]
OUTSIDE_A_JOB = [
    f"srun -N 2 -n 4 --mem=100 {RANKS}",
    "echo text | srun --mem=100 sh -c 'cat; exit 3'",
    "salloc -N 2 --mem=100 sh -c 'echo $SLURM_JOB_NUM_NODES $SLURM_JOB_NAME; srun -l true; exit 4'",
]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    with (
        sites.slurm(tmp_path_factory.mktemp("site")) as env,
        LocalCluster(tmp_path_factory.mktemp("home"), NODES) as cluster,
    ):
        slurm = SlurmCommands(env, tmp_path_factory.mktemp("slurm"))
        slurm.output("scontrol update PartitionName=main Nodes=one,two")
        yield slurm, SlurmCommands.of_refab(cluster, tmp_path_factory.mktemp("refab"))


@pytest.mark.parametrize(("options", "body"), SCRIPTS)
def test_a_script_prints_what_it_does_under_slurm(both, options, body):
    slurm, refab = (one.output(f"sbatch -WQ --mem=200 -o output {options}; cat output", PRELUDE + body) for one in both)

    assert slurm
    assert refab == slurm


@pytest.mark.parametrize("line", OUTSIDE_A_JOB)
def test_a_command_outside_a_job_ends_as_it_does_under_slurm(both, line):
    slurm, refab = (one.run(PRELUDE + line) for one in both)

    assert slurm.stdout
    assert (refab.stdout, refab.returncode) == (slurm.stdout, slurm.returncode)
