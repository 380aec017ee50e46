import pytest

from support.batch_systems.slurm_clients import SlurmClient
from support.cluster import LocalCluster

NODES = "nodes: [{name: n1, cpus: 4, memory: 8G}, {name: n2, cpus: 4, memory: 8G}]"


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), NODES) as cluster:
        yield cluster


@pytest.fixture
def tool(request, shared_cluster, tmp_path):
    """The tool that the test's module names in `TOOL`."""
    client = SlurmClient(request.module.TOOL, shared_cluster, tmp_path)
    yield client
    client.cancel_remaining_jobs()
