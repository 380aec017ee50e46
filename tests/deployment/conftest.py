import pytest

from support.deployment.compose import Project, free_ports
from support.programs.tools import find_tool


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    """Gives a checkout in which `refab deploy --no-start` has run with these options."""
    compose = find_tool("docker-compose", "docker-compose")

    def make(*options, ports=True):
        names = ("GATEWAY_PORT", "GATEWAY2_PORT", "BUS_PORT", "BUS2_PORT", "BUS3_PORT") if ports else ()
        chosen = dict(zip(names, free_ports(len(names)), strict=True))
        project = Project(tmp_path_factory.mktemp("deployment"), compose, **chosen)
        project.deploy("--no-start", *options)
        return project

    return make
