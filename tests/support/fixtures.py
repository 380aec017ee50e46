"""Fixtures and small helpers that tests of any package may use."""

import os

import pytest

from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.policy import Policy
from refab_simulator.cluster import MemoryCluster
from support.in_memory.memory_site import MemorySite
from support.programs.debian_packages import find_program


@pytest.fixture
def cluster():
    """The services' real cores on a fake clock. It raises as soon as anything is allocated twice or goes unstored."""
    return MemoryCluster()


@pytest.fixture
def site(cluster):
    return MemorySite(cluster)


@pytest.fixture
def openssl_on_path(monkeypatch):
    """The first release makes its certificates with the `openssl` program."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{find_program('openssl').parent}")


def cluster_with(**policy):
    return MemoryCluster(policy=Policy.model_validate(policy))


def starts(cluster):
    """When each job last started."""
    return {execution.job: execution.start for execution in cluster.executions}


def fpga(name="fpga0", **options):
    return DeviceConfig(**{"name": name, "driver": "emulated", "type": "emu"} | options)
