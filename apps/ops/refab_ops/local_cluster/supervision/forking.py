"""Starts `refab` commands as forks of the supervisor, so that the libraries that they share are imported only once.

The forks also share the memory of those libraries. In other respects a fork is like a process that `subprocess.Popen`
starts: it has its own session, environment, log and command line, and none of the supervisor's open files or signal
handlers. Two things differ. Its /proc/PID/environ shows the supervisor's environment, which has the cluster's mark. Its
memory holds the whole plan, which it could also read from the home. Jobs see neither, because they are new programs.
"""

import ctypes
import gc
import logging
import os
import runpy
import signal
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

from refab_ops.local_cluster.supervision.process_records import REFAB_COMMAND, ProcessSpec

EARLY_MODULES = ("refab_cli.main", "pydantic.fields")
"""What the supervisor imports while it waits for the plan. More would delay the start of NATS."""

SHARED_MODULES = (
    *EARLY_MODULES,
    "refab_common.contracts.image_builds",
    "refab_common.contracts.pools",
    "refab_common.contracts.requests.accelerator",
    "refab_common.contracts.requests.monitor",
    "refab_common.contracts.transfers",
    "refab_common.contracts.workflows",
    "refab_common.runtime.process",
    "refab_common.runtime.service",
    "anyio._backends._asyncio",
    "anyio.streams.stapled",
    "sqlalchemy.dialects.sqlite",
    "yaml",
)
"""What most of the processes import. None may start a thread, keep a file open or read a setting as it is imported."""

SLOWEST_PROCESS = "gateway"
LATE_MODULES = (
    "refab_accelerator.app",
    "refab_inventory.app",
    "refab_monitor.app",
    "refab_ops.node.worker",
    "refab_provisioner.app",
    "refab_workflow.app",
)
"""What the supervisor imports after it has forked the slowest process, and before it forks the others.

The gateway then has a CPU to itself for its own imports. On two CPUs, it would otherwise be ready long after the rest.
The scheduler is left out because NumPy starts threads. The rules for SHARED_MODULES apply here too.
"""

log = logging.getLogger("refab.supervisor")


class InFork(BaseException):
    """Raised in a new fork, so that it leaves the supervisor's loop. Whoever catches it must call `run_in_fork`."""

    def __init__(self, spec: ProcessSpec) -> None:
        self.spec = spec


class ForkedProcess:
    """A child that runs a `refab` command. It offers the part of `subprocess.Popen` that the supervisor uses."""

    def __init__(self, spec: ProcessSpec, log_descriptor: int) -> None:
        # Until the child has dropped the supervisor's handlers, a signal to the child would wake the supervisor.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.pid = os.fork()
        except OSError:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            raise
        if not self.pid:
            os.dup2(log_descriptor, 1)
            os.dup2(log_descriptor, 2)
            raise InFork(spec)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def poll(self) -> int | None:
        """Returns None while the child runs. After it has returned the exit status, it must not be called again."""
        ended, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if ended else None

    def send_signal(self, number: int) -> None:
        os.kill(self.pid, number)


def can_fork(spec: ProcessSpec) -> bool:
    if spec.command[: len(REFAB_COMMAND)] != REFAB_COMMAND:
        return False
    return import_for_forks(SHARED_MODULES) and (spec.name == SLOWEST_PROCESS or import_for_forks(LATE_MODULES))


@cache
def import_for_forks(modules: tuple[str, ...]) -> bool:
    """Returns False if an import fails. Each process then starts by itself, and `refab up` shows its error."""
    gc.disable()
    try:
        for name in modules:
            import_module(name)
    except Exception:
        log.exception("could not import the libraries that the services share")
        return False
    finally:
        gc.freeze()  # The collector writes to each object that it visits, which would copy the shared pages.
        gc.enable()
    return True


def run_in_fork(spec: ProcessSpec) -> None:
    """Runs the command as `python -m` would. The fork then ends as any Python program does."""
    _detach_from_supervisor()
    os.environ.update(spec.variables)
    _set_command_line(spec.command)
    sys.argv[1:] = spec.command[len(REFAB_COMMAND) :]
    runpy.run_module(REFAB_COMMAND[-1], run_name="__main__")


def _detach_from_supervisor() -> None:
    os.setsid()
    # The supervisor's stderr and log handler would reopen the supervisor's own log.
    sys.stderr = sys.__stderr__
    sys.excepthook = sys.__excepthook__
    logging.root.handlers.clear()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _set_command_line(command: list[str]) -> None:
    """Overwrites the arguments that `ps` shows. `control.start` pads the supervisor's own, so that there is room."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields[45:47])  # `man 5 proc` calls these arg_start and arg_end.
    if size := end - start:  # Some sandboxes report no addresses.
        words = b"\0".join(map(os.fsencode, command))
        ctypes.memmove(start, words[: size - 1].ljust(size, b"\0"), size)
