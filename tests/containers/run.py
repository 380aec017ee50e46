"""Starts a container engine, makes the images, and runs the tests that need them. The arguments go to pytest."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from compatibility import released

from support.containers import stand_ins
from support.containers.engine import running_engine
from support.deployment.compose import REPOSITORY
from support.programs.nats_releases import nats_server_of, new_nats_server
from support.programs.tools import find_tool
from support.servers import may_pull_images


def make_stand_ins() -> dict[str, str]:
    """Returns the name of each stand-in, by the name of the image that it stands in for.

    The name with a version is the first release's.
    """
    with tempfile.TemporaryDirectory() as first_release, ThreadPoolExecutor() as pool:
        projects = [REPOSITORY]
        if released.is_in_history():
            released.unpack(Path(first_release))
            projects.append(Path(first_release))
        making = {
            "python": pool.submit(stand_ins.python_image, *projects),
            "nats": pool.submit(lambda: stand_ins.nats_image(new_nats_server())),
            "nats:2.10.29-alpine": pool.submit(lambda: stand_ins.nats_image(nats_server_of("trixie"))),
            "postgres": pool.submit(stand_ins.postgres_image),
            "prom/prometheus": pool.submit(lambda: stand_ins.prometheus_image(find_tool("prometheus", "prometheus"))),
        }
        return {name: future.result() for name, future in making.items()}


if __name__ == "__main__":
    with running_engine() as engine:
        # Everything is fetched first, because podman's network namespace has no route out.
        os.environ["TEST_STAND_INS"] = json.dumps({} if may_pull_images() else make_stand_ins())
        sys.exit(subprocess.run([*engine.network_prefix, sys.executable, "-m", "pytest", *sys.argv[1:]]).returncode)
