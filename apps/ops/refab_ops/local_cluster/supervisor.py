"""Keeps the parts of a home's plan running. It sleeps until a signal comes, or a restart or a sweep is due."""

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
from refab_ops.local_cluster.log_rotation import LogRotation
from refab_ops.local_cluster.pids import Pid
from refab_ops.local_cluster.process_records import BUS, Part, Record, log_tail, read_plan, stop_parts, write_records

STEADY_SECONDS = 10
PROMPT_RESTARTS = 3
LONGEST_PAUSE_SECONDS = 30
LONGEST_SWEEP_PAUSE = 10

log = logging.getLogger("refab.supervisor")


def pause_after(quick_deaths: int) -> float:
    excess = quick_deaths - PROMPT_RESTARTS
    return min(0.5 * 2.0 ** min(excess - 1, 16), LONGEST_PAUSE_SECONDS) if excess > 0 else 0


class Supervised:
    def __init__(self, part: Part, log: Path) -> None:
        self.record = Record(part.name, part.stage)
        self.due: float | None = 0
        self._part = part
        self._log = log
        self._log_start = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._started = 0.0
        self._quick_deaths = 0
        self._certificate: list[bytes] = []

    def tend(self) -> None:
        if self._process and (status := self._process.poll()) is not None:
            how = f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"
            self._died(f"{how}\n{log_tail(self._log, self._log_start)}".strip())
        if self.due is not None and self.due <= time.monotonic():
            self._start()

    def follow_rotation(self, rotated: list[Path]) -> None:
        if self._log in rotated:
            self._log_start = 0
            if self._process and self._part.stage == BUS:  # Refab's own parts notice by themselves.
                self._process.send_signal(signal.SIGUSR1)

    def follow_renewal(self) -> None:
        """NATS reads its certificate again on SIGHUP. Refab's own parts notice by themselves."""
        if self._process and self._part.stage == BUS and self._certificate != (found := self._certificate_files()):
            self._certificate = found
            self._process.send_signal(signal.SIGHUP)

    def _certificate_files(self) -> list[bytes]:
        try:
            paths = filter(None, map(self._part.variables.get, ("REFAB_TLS_CERT", "REFAB_TLS_KEY")))
            return [Path(path).read_bytes() for path in paths]
        except OSError:
            return []

    def _start(self) -> None:
        self._started, self.due, self._certificate = time.monotonic(), None, self._certificate_files()
        if self.record.last_error:
            self.record = self.record._replace(restarts=self.record.restarts + 1)
        try:
            self._log.parent.mkdir(mode=0o700, exist_ok=True)
            with self._log.open("ab") as log:
                self._log_start = log.tell()
                self._process = subprocess.Popen(
                    self._part.command,
                    env=os.environ | self._part.variables,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            self._died(f"could not be started: {error}")
        else:
            self.record = self.record._replace(pid=Pid.of(self._process.pid))

    def _died(self, error: str) -> None:
        now = time.monotonic()
        self._quick_deaths = self._quick_deaths + 1 if now - self._started < STEADY_SECONDS else 0
        pause = pause_after(self._quick_deaths)
        self._process, self.due = None, now + pause
        self.record = self.record._replace(pid=None, last_error=error)
        name = self._part.name
        log.warning("%s %s; next start in %g s", name, error.splitlines()[0], pause, extra={"part": name})


def supervise(home: HomePaths) -> None:
    # Signals arrive as bytes in a pipe, so one that comes between a look and the sleep still ends the sleep.
    signals, signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(signal_writer)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    parts = [Supervised(part, home.log(part.name)) for part in read_plan(home)]
    saved: list[Record] = []
    rules = _retention()
    rotation, pause = LogRotation(home.logs, rules), rules.sweep_seconds(LONGEST_SWEEP_PAUSE)
    sweep_at = time.monotonic() + pause
    while True:
        if time.monotonic() >= sweep_at:
            _sweep(rotation, parts)
            for part in parts:
                part.follow_renewal()
            sweep_at = time.monotonic() + pause
        for part in parts:
            part.tend()
            # Saved after each start: should the supervisor be killed, the record is how its orphans are found.
            if (records := [each.record for each in parts]) != saved:
                try:
                    write_records(home, records)
                    saved = records
                except OSError as error:
                    log.error("could not save the state of the parts: %s", error)
        due = min([sweep_at, *(part.due for part in parts if part.due is not None)])
        readable, _, _ = select.select([signals], [], [], max(due - time.monotonic(), 0))
        if readable and set(os.read(signals, 4096)) - {signal.SIGCHLD}:
            break
    log.info("stopping")
    stop_parts([part.record for part in parts])
    with suppress(ChildProcessError):  # Some containers have no init that would reap them.
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _retention() -> Retention:
    try:
        return Retention.from_environment()
    except BadInput:  # The monitor refuses to start over it, and `refab up` shows that.
        return Retention()


def _sweep(rotation: LogRotation, parts: list[Supervised]) -> None:
    try:
        rotated = rotation.sweep(time.time())
    except OSError as error:  # A full disk must not stop the restarts.
        log.error("the logs were not rotated: %s", error)
        return
    for part in parts:
        part.follow_rotation(rotated)


if __name__ == "__main__":
    start_logging()
    supervise(HomePaths(Path(sys.argv[1])))
