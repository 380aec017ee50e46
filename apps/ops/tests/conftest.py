from collections.abc import Iterator
from pathlib import Path

import pytest

from refab_ops.local_cluster.cluster import down
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import ClusterIdentity


@pytest.fixture
def home(tmp_path: Path) -> Iterator[HomePaths]:
    home = HomePaths(tmp_path / "a home")
    home.create()
    home.lock.touch()
    ClusterIdentity().save(home)
    yield home
    down(home.root)
