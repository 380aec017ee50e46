"""Runs a local cluster for the length of one demo, whatever cluster the user's own settings name."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from refab import Client
from refab_ops.local_cluster import cluster as local


@contextmanager
def throwaway_cluster(cluster_file: Path) -> Iterator[tuple[Client, Path]]:
    """Yields a client and a new folder. The cluster's state and logs stay in its subfolder `home`."""
    folder = Path(tempfile.mkdtemp(prefix="refab-demo-"))
    home = folder / "home"
    # The user's own settings could point the throwaway cluster at a real database or file store.
    for name in [name for name in os.environ if name.startswith("REFAB_") and name != "REFAB_NATS_SERVER"]:
        del os.environ[name]
    os.environ["REFAB_HOME"] = str(home)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    try:
        local.up(home, cluster_file, detach=True, on_ready=lambda url: None)
        yield Client(), folder
    finally:
        local.down(home)
