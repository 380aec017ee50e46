"""What `refab up`, `refab down` and `refab status` do on this machine."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from refab_common.errors import RefabError
from refab_common.storage.formats import check_folder
from refab_common.system.file_locks import locked
from refab_ops.local_cluster import control
from refab_ops.local_cluster.control import Process
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import Identity

__all__ = ["Process", "down", "processes", "up"]


def up(
    home: Path, cluster_file: Path | None, detach: bool, on_ready: Callable[[str], None], listen_all: bool = False
) -> None:
    """Start the home's cluster and pass its URL to `on_ready`. Unless detached, stay until interrupted, then stop it.

    A cluster that was already running is left running, and the call returns at once.
    """
    from refab_ops.local_cluster.startup import ensure_running  # `processes` has no need of the client or of YAML.

    if sys.platform != "linux":
        raise RefabError("a local cluster needs Linux; set REFAB_URL and REFAB_TOKEN to use a remote one")
    layout = HomePaths(home)
    with _interrupted_by_signals():
        url, supervisor = ensure_running(layout, cluster_file, listen_all)
        if supervisor is None:
            print(f"A cluster is already running in {layout.root}.", file=sys.stderr)
        if supervisor is None or detach:
            on_ready(url)
            return
        try:
            on_ready(url)
            status = supervisor.wait()
        except BaseException as error:
            down(home)
            if isinstance(error, KeyboardInterrupt):
                return
            raise
    if status:
        raise RefabError(
            f"the supervisor died, and its parts run on; run `refab up` to take them over or `refab down` to end them. "
            f"Its log is {layout.log('supervisor')}"
        )


def down(home: Path) -> bool:
    """Stop the home's cluster and all that it started, keeping its state. False if nothing was running."""
    layout = HomePaths(home)
    if not layout.lock.exists():
        return False
    check_folder(layout.local)
    with locked(layout.lock):
        return control.stop(layout, Identity.load(layout).mark(layout))


def processes(home: Path) -> list[Process]:
    """Empty if the home has never had a cluster, and after `down`."""
    check_folder(HomePaths(home).local)
    return control.describe(HomePaths(home))


@contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """Treat SIGTERM and a closed terminal as Ctrl-C, unless `nohup` asked for the latter to be ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
