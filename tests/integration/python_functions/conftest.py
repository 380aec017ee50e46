import pytest

from refab import Executor
from support.cluster import LocalCluster

CLUSTER = """
nodes: [{name: n1, cpus: 2, memory: 4G, devices: [{name: fpga0, driver: emulated, type: emu, loaded: zip}]}]
images: [{name: zip, type: emu, functions: {gzip: 1}}]
"""


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER, {"REFAB_STOP_GRACE": "1s"}) as cluster:
        yield cluster


@pytest.fixture
def gate(tmp_path):
    """The file for which `wait_for_file` waits."""
    yield tmp_path / "go"
    (tmp_path / "go").touch()


@pytest.fixture
def pool(local, gate):
    with Executor(local.client) as executor:
        yield executor
        gate.touch()


@pytest.fixture
def serial(local, gate):
    """Its calls take the whole node, so they run one after another in one allocation."""
    with Executor(local.client, cpus=2) as executor:
        yield executor
        gate.touch()
