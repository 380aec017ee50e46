"""The program that starts a local cluster's processes, restarts them when they die, and rotates their logs.

It sleeps until a signal arrives, or a restart or a sweep of the logs is due. It starts NATS before it imports most of
the services' libraries (see `forking.py`), so that the bus is ready when the services are.
"""

import logging
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from refab_common.errors import BadInput
from refab_common.system.retention import Retention
from refab_common.system.service_log import start_logging
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.supervision.forking import (
    EARLY_MODULES,
    SLOWEST_PROCESS,
    ForkedProcess,
    InFork,
    can_fork,
    import_for_forks,
    run_in_fork,
)
from refab_ops.local_cluster.supervision.log_rotation import LogRotation
from refab_ops.local_cluster.supervision.pids import Pid
from refab_ops.local_cluster.supervision.process_records import (
    BUS,
    ProcessRecord,
    ProcessSpec,
    log_tail,
    read_plan,
    stop_processes,
    write_records,
)

STEADY_SECONDS = 10
"""A process that dies sooner than this after its start counts as crashing."""
IMMEDIATE_RESTARTS = 3
LONGEST_PAUSE_SECONDS = 30
LONGEST_SWEEP_PAUSE = 10

log = logging.getLogger("refab.supervisor")


def pause_after(crashes: int) -> float:
    """The pause before a restart, after this many crashes in a row. It starts at 0.5 s, and doubles each time."""
    excess = crashes - IMMEDIATE_RESTARTS
    return min(0.5 * 2.0 ** min(excess - 1, 16), LONGEST_PAUSE_SECONDS) if excess > 0 else 0


class SupervisedProcess:
    """One process of the plan, across all its restarts. Only the loop in `supervise` changes it."""

    def __init__(self, spec: ProcessSpec, log: Path) -> None:
        self.record = ProcessRecord(spec.name, spec.stage)
        self.start_at: float | None = 0
        """When it is to be started, or None while it runs."""
        self._spec = spec
        self._log = log
        self._log_start = 0
        self._process: subprocess.Popen[bytes] | ForkedProcess | None = None
        self._started = 0.0
        self._crashes = 0
        self._certificate: list[bytes] = []

    def poll(self) -> None:
        """Notices if the process has died, and starts it if that is due."""
        if self._process and (status := self._process.poll()) is not None:
            how = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
            self._died(f"{how}\n{log_tail(self._log, self._log_start)}".strip())
        if self.start_at is not None and self.start_at <= time.monotonic():
            self._start()

    def reopen_log_if_rotated(self, rotated: list[Path]) -> None:
        if self._log in rotated:
            self._log_start = 0
            if self._process and self._spec.stage == BUS:  # Refab's own processes notice by themselves.
                self._process.send_signal(signal.SIGUSR1)

    def reload_certificate_if_renewed(self) -> None:
        """NATS reads its certificate again on SIGHUP. Refab's own processes notice by themselves."""
        if self._process and self._spec.stage == BUS and self._certificate != (found := self._certificate_files()):
            self._certificate = found
            self._process.send_signal(signal.SIGHUP)

    def _certificate_files(self) -> list[bytes]:
        try:
            paths = filter(None, map(self._spec.variables.get, ("REFAB_TLS_CERT", "REFAB_TLS_KEY")))
            return [Path(path).read_bytes() for path in paths]
        except OSError:
            return []

    def _start(self) -> None:
        self._started = time.monotonic()
        self.start_at = None
        self._certificate = self._certificate_files()
        if self.record.last_error:
            self.record = self.record._replace(restarts=self.record.restarts + 1)
        try:
            self._log.parent.mkdir(mode=0o700, exist_ok=True)
            with self._log.open("ab") as log:
                self._log_start = log.tell()
                # A restart is never a fork. After an upgrade, it would mix the supervisor's old modules with new ones.
                if not self.record.restarts and can_fork(self._spec):
                    self._process = ForkedProcess(self._spec, log.fileno())
                else:
                    environment = os.environ | self._spec.variables
                    self._process = subprocess.Popen(
                        self._spec.command, env=environment, stdout=log, stderr=log, start_new_session=True
                    )
        except OSError as error:
            self._died(f"could not be started: {error}")
        else:
            self.record = self.record._replace(pid=Pid.of(self._process.pid))

    def _died(self, error: str) -> None:
        now = time.monotonic()
        self._crashes = self._crashes + 1 if now - self._started < STEADY_SECONDS else 0
        pause = pause_after(self._crashes)
        self._process = None
        self.start_at = now + pause
        self.record = self.record._replace(pid=None, last_error=error)
        name = self._spec.name
        log.warning("%s %s; next start in %g s", name, error.splitlines()[0], pause, extra={"part": name})


def supervise(home: HomePaths) -> None:
    # Signals arrive as bytes in a pipe, so one that comes just before the sleep still ends it.
    signals, signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(signal_writer)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    children = [SupervisedProcess(spec, home.log(spec.name)) for spec in read_plan(home)]
    start_order = sorted(children, key=lambda child: (child.record.stage != BUS, child.record.name != SLOWEST_PROCESS))
    saved: list[ProcessRecord] = []
    rules = _retention()
    rotation = LogRotation(home.logs, rules)
    pause = rules.sweep_seconds(LONGEST_SWEEP_PAUSE)
    sweep_at = time.monotonic() + pause
    while True:
        if time.monotonic() >= sweep_at:
            _sweep(rotation, children)
            for child in children:
                child.reload_certificate_if_renewed()
            sweep_at = time.monotonic() + pause
        for child in start_order:
            child.poll()
            # This is saved after every start, because it is how the orphans of a killed supervisor are found.
            if (records := [each.record for each in children]) != saved:
                try:
                    write_records(home, records)
                    saved = records
                except OSError as error:
                    log.error("could not save the state of the parts: %s", error)
        due = min([sweep_at, *(child.start_at for child in children if child.start_at is not None)])
        readable, _, _ = select.select([signals], [], [], max(due - time.monotonic(), 0))
        if readable and set(os.read(signals, 4096)) - {signal.SIGCHLD}:
            break
    log.info("stopping")
    stop_processes([child.record for child in children])
    with suppress(ChildProcessError):  # Some containers have no init that would reap them.
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _retention() -> Retention:
    try:
        return Retention.from_environment()
    except BadInput:  # The monitor will refuse the same setting, and `refab up` then shows its error.
        return Retention()


def _sweep(rotation: LogRotation, children: list[SupervisedProcess]) -> None:
    try:
        rotated = rotation.sweep(time.time())
    except OSError as error:  # A full disk must not stop the restarts.
        log.error("the logs were not rotated: %s", error)
        return
    for child in children:
        child.reopen_log_if_rotated(rotated)


def main() -> None:
    start_logging()
    import_for_forks(EARLY_MODULES)
    if not os.read(0, 1):  # `refab up` ended before it had saved the plan. See `control.start`.
        return
    with open(os.devnull) as empty:  # The cluster's processes inherit the standard input.
        os.dup2(empty.fileno(), 0)
    try:
        supervise(HomePaths(Path(sys.argv[1])))
        return
    except InFork as fork:
        spec = fork.spec
    run_in_fork(spec)  # Inside the `except`, every error of the command would be chained to InFork.


if __name__ == "__main__":
    main()
