"""Real MPI and PyTorch programs on two workers, each in a network namespace of its own. Run it with `make test-mpi`.

The workers are joined by a bridge. No node's name resolves, and as on Debian each host's own name stands for
127.0.1.1, so the nodes have only their addresses.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from support.batch_systems import sites
from support.batch_systems.slurm_commands import SlurmCommands
from support.cluster import LocalCluster
from support.programs.parallel_programs import MPIS, fetch_mpi, fetch_pytorch
from support.shared import shared_path
from support.waiting import wait_until

GATEWAY = "10.77.0.1"
ADDRESSES = {"n1": "10.77.0.11", "n2": "10.77.0.12"}
MAKE_BRIDGE = f"""
mount -t tmpfs none /run
ip link add bridge0 type bridge
ip address add {GATEWAY}/24 dev bridge0
ip link set bridge0 up
"""
MAKE_HOST = """
ip netns add {node}
ip link add to-{node} type veth peer name eth-{node} netns {node}
ip link set to-{node} master bridge0 up
ip -n {node} address add {address}/24 dev eth-{node}
ip -n {node} link set eth-{node} up
ip -n {node} link set lo up
"""
ALL_REDUCE = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **arguments) {
    int rank, size, sum, neighbours;
    MPI_Comm node;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (count > 1 && rank == 1) MPI_Abort(MPI_COMM_WORLD, 7);
    int square = (rank + 1) * (rank + 1);
    MPI_Allreduce(&square, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    printf("rank %d of %d is one of %d on %s and has %d\n", rank, size, neighbours, getenv(getenv("VARIABLE")), sum);
    return MPI_Finalize();
}
"""
ON_TWO_NODES = [f"rank {rank} of 4 is one of 2 on n{rank // 2 + 1} and has 30" for rank in range(4)]
TRAINING = """
import os, torch, torch.distributed as distributed
distributed.init_process_group("gloo")
rank, size = distributed.get_rank(), distributed.get_world_size()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
for _ in range(40):
    optimizer.zero_grad()
    (model(torch.ones(1)) - 10 * (rank + 1)).square().sum().backward()
    optimizer.step()
print(f"rank {rank} of {size} on {os.environ['REFAB_NODE']} learned {model.module.weight.item():.3f}", flush=True)
distributed.barrier()
del model, optimizer  # Otherwise they keep the threads of Gloo alive, which can abort the exit.
distributed.destroy_process_group()
"""
TRAINED = ["rank 0 of 2 on n1 learned 15.000", "rank 1 of 2 on n2 learned 15.000"]
"""The ranks have the targets 10 and 20, so only gradients that are averaged over both lead to 15."""


@contextmanager
def _worker(cluster, folder, node):
    subprocess.run(["sh", "-ec", MAKE_HOST.format(node=node, address=ADDRESSES[node])], check=True)
    (folder / "node.yaml").write_text(f"nodes: [{{name: {node}, cpus: 4, memory: 8G, address: {ADDRESSES[node]}}}]")
    url = cluster.client.url.replace("127.0.0.1", GATEWAY)
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 host-{node}\n")
    prepare = f'hostname host-{node} && mount --bind {folder}/hosts /etc/hosts && exec "$@"'
    enter = ["ip", "netns", "exec", node, "unshare", "--uts", "--mount", "sh", "-c", prepare, "sh"]
    command = [*enter, sys.executable, "-m", "refab_cli", "worker", "--join", url, "--cluster", folder / "node.yaml"]
    own = {"REFAB_HOME": str(folder), "REFAB_ALLOW_ROOT_JOBS": "true"}
    with subprocess.Popen(
        command, env=os.environ | own | {"REFAB_JOIN_TOKEN": cluster.client.join_token().token}
    ) as worker:
        try:
            yield
        finally:
            worker.terminate()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    sites.require_isolation()
    subprocess.run(["sh", "-ec", MAKE_BRIDGE], check=True)
    nodes = "nodes: [{name: head, cpus: 1, memory: 1G, taints: [head]}]"
    with (
        LocalCluster(tmp_path_factory.mktemp("home"), nodes, options=["--listen-all"]) as cluster,
        ExitStack() as workers,
    ):
        for node in ADDRESSES:
            workers.enter_context(_worker(cluster, tmp_path_factory.mktemp(node), node))
        wait_until(lambda: [node.state for node in cluster.client.nodes()] == ["ready"] * 3, "the workers")
        yield cluster


@pytest.fixture
def slurm(cluster, tmp_path):
    return SlurmCommands.of_refab(cluster, tmp_path)


def run_script(slurm, options, body):
    """Returns the script's exit status and its output."""
    done = slurm.run(f"sbatch --wait --time=1:30 --mem=3G -o output {options}", f"#!/bin/bash\n{body}\n")
    return done.returncode, (slurm.folder / "output").read_text()


def ranks(result):
    status, output = result
    assert status == 0, output
    return sorted(line for line in output.splitlines() if line.startswith("rank "))


def build(slurm, name, source=ALL_REDUCE):
    mpi = fetch_mpi(name)
    subprocess.run(
        ["cc", "-o", slurm.folder / "sum", "-x", "c", "-", "-x", "none", *mpi.compiler_options],
        input=source,
        text=True,
        check=True,
    )
    # The program finds the name of its node only if it has both the script's variables and its own node's.
    slurm.env |= mpi.variables | {
        "VARIABLE": "REFAB_NODE",
        "PATH": f"{os.path.dirname(mpi.mpirun)}:{slurm.env['PATH']}",
    }
    return mpi


def test_the_nodes_are_listed_by_addresses_at_which_they_are_reached(slurm):
    body = "echo $SLURM_JOB_NODELIST; srun -l readlink /proc/self/ns/net | cut -d' ' -f2 | sort -u | wc -l"
    assert run_script(slurm, "-N 2", body) == (0, "10.77.0.11,10.77.0.12\n2\n")


def test_salloc_and_srun_reach_the_nodes_from_another_host(slurm):
    assert slurm.output("salloc -N 2 srun -l hostname | sort") == "0: host-n1\n1: host-n2\n"
    assert slurm.output("echo text | srun -w n2 sh -c 'cat; hostname'") == "text\nhost-n2\n"


@pytest.mark.parametrize("name", MPIS)
def test_mpirun_sums_across_nodes(slurm, name):
    mpi = build(slurm, name)
    assert ranks(run_script(slurm, "-N 2 -n 4", f"{mpi.mpirun} ./sum")) == ON_TWO_NODES


@pytest.mark.parametrize("name", MPIS)
def test_mpirun_sums_on_one_node(slurm, name):
    mpi = build(slurm, name)
    expected = [f"rank {rank} of 2 is one of 2 on n2 and has 5" for rank in range(2)]
    assert ranks(run_script(slurm, "-n 2 -w n2", f"{mpi.mpirun} -np 2 ./sum")) == expected


@pytest.mark.parametrize("name", [name for name in MPIS if name.startswith("mpich")])
def test_srun_forms_one_world_with_mpich(slurm, name):
    build(slurm, name)
    assert ranks(run_script(slurm, "-N 2 -n 4", "srun ./sum")) == ON_TWO_NODES
    in_turn = [f"rank {rank} of 3 is one of {2 - rank % 2} on n{rank % 2 + 1} and has 14" for rank in range(3)]
    assert ranks(run_script(slurm, "-N 2 -n 3", "srun -m cyclic ./sum")) == in_turn
    assert run_script(slurm, "-N 2 -n 4", "srun ./sum abort")[0] == 7
    assert run_script(slurm, "-N 2", "srun sh -c '[ $SLURM_PROCID = 1 ] && exit 5; ./sum'")[0] == 5


@pytest.mark.parametrize("name", [name for name in MPIS if name.startswith("openmpi")])
@pytest.mark.parametrize("nodes", [1, 2])
def test_srun_never_runs_open_mpi_as_separate_worlds(slurm, name, nodes):
    build(slurm, name)
    status, output = run_script(slurm, f"-N {nodes} -n 2", "srun ./sum")
    assert (bool(status), "start it with mpirun" in output, "rank 0 of" in output) == (True, True, False), output


def test_pytorch_trains_under_srun_and_torchrun(slurm):
    (slurm.folder / "train.py").write_text(TRAINING)
    body = f"""
        first=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -1)
        srun bash -c "{fetch_pytorch()}/torchrun --nnodes 2 --node-rank \\$SLURM_NODEID --master-addr $first train.py"
    """
    assert ranks(run_script(slurm, "-N 2", body)) == TRAINED


ACROSS_THE_GANG = "--nnodes $WORLD_SIZE --node-rank $NODE_RANK --master-addr $MASTER_ADDR --master-port $MASTER_PORT"


@pytest.mark.parametrize("program", [f"torchrun {ACROSS_THE_GANG}", "python"], ids=["torchrun", "python"])
def test_pytorch_trains_in_a_plain_gang_with_its_variables(cluster, tmp_path, program):
    (tmp_path / "train.py").write_text(TRAINING)
    options = ["--gang", 2, "--cpus", 3, "--memory", "3G", "--time", "2m"]
    done = cluster.refab("run", *options, "--", "sh", "-c", f"{fetch_pytorch()}/{program} train.py", cwd=tmp_path)
    assert ranks((0, done.stdout)) == TRAINED


def test_the_shared_case_forms_one_world_under_srun_and_under_mpirun(slurm):
    build(slurm, "mpich-conda", shared_path("cases/mpi-world.c").read_text())
    (slurm.folder / "sum").rename(slurm.folder / "mpi-world")
    slurm.output(f"sbatch --wait -o output {shared_path('cases/mpi-world.sbatch')}")
    lines = (slurm.folder / "output").read_text().splitlines()
    world = ["rank 0 of 2", "rank 1 of 2"]
    assert (lines[0], sorted(lines[1:3]), lines[3], sorted(lines[4:])) == ("srun:", world, "mpirun:", world)
