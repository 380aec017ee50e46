"""Keeps launchers ready, gives one to each allocation, and finds them again after the worker restarts.

A *runner* is one launcher process at work for one allocation. The worker sends it *orders*. It appends what happens to
its *journal* file, and sends a one-byte *sign* when there is something to read. To *adopt* a runner is to reconnect to
one that an earlier worker process started. In reports, `shift` is the stored name for a runner.
"""

import asyncio
import logging
import os
import resource
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from refab_common.batching import BUSY_REPORT_INTERVAL_SECONDS, LAUNCHER_REPORT_DELAY_SECONDS
from refab_common.system.folders import remove_tree
from refab_common.system.threads import in_thread
from refab_worker.domain import effects
from refab_worker.domain.core import WorkerSettings
from refab_worker.domain.notices import LauncherReported
from refab_worker.execution.launcher_connection import MAX_FILE_LIMIT, LauncherConnection, start_launcher
from refab_worker.execution.python_calls import RESULTS_FOLDER
from refab_worker.execution.runner import AllocationRunner, RunnerContext
from refab_worker.execution.temporary_folders import remove_all
from refab_worker.isolation import memory_cgroups
from refab_worker.isolation.core_pinning import CorePinning
from refab_worker.launcher import signs

INITIAL_LAUNCHERS = 2
RETRY_SECONDS = 1.0
"""The delay before jobs are returned because no launcher would start. They may come straight back to this node."""
PACE_SECONDS = 60.0
"""How long a *pace* applies: the least time between usage samples, which a busy monitor announces and repeats."""

log = logging.getLogger(__name__)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class LauncherPool:
    """All of the worker's launchers. It owns the idle ones and the runners, and carries out the effects on runners.

    Starting a launcher costs much more than starting a job, so up to `max_idle` launchers are kept for reuse.
    """

    def __init__(
        self, context: RunnerContext, settings: WorkerSettings, max_idle: int, pinning: CorePinning | None
    ) -> None:
        self._context = context
        self._settings = settings
        self._max_idle = max_idle
        self._pinning = pinning
        self._journals = context.folder / "journals"
        self._journals.mkdir(exist_ok=True)
        resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_FILE_LIMIT, MAX_FILE_LIMIT))  # A runner takes two descriptors.
        self._runners: dict[str, AllocationRunner] = {}
        self._idle: list[LauncherConnection] = []
        self._unread: dict[str, AllocationRunner] = {}
        """The runners whose journals have new lines. They are read together, so that their reports share a commit."""
        self._next_read_at = 0.0
        self._failed: set[str] = set()
        """The names of the runners for which no launcher could be started."""
        self._closed = False
        self._cgroups = memory_cgroups.CgroupLocation()
        self._pace = (0.0, 0.0)
        """The least number of seconds between usage samples, and the time until which that holds."""

    @property
    def has_memory_cgroups(self) -> bool | None:
        """None if the settings have switched them off."""
        return bool(self._cgroups.parent) if self._settings.memory_cgroups else None

    def start(self) -> None:
        """Deletes the files of runners that were not adopted, and starts the first idle launchers."""
        if self._settings.memory_cgroups:
            self._cgroups = memory_cgroups.find_location()
            memory_cgroups.remove_abandoned(self._cgroups)
        for stale in set(os.listdir(self._journals)) - set(self._runners):
            (self._journals / stale).unlink()
        for results in (self._context.folder / RESULTS_FOLDER).glob("*"):
            if results.name not in self._runners:
                remove_tree(str(results))
        if leftovers := self._context.temporary_folders.leftovers(self._runners):
            in_thread(remove_all, leftovers)
        if self._pinning:
            self._pinning.keep_only(self._runners)
        self._idle += [self._start_launcher() for _ in range(min(INITIAL_LAUNCHERS, self._max_idle))]

    def close(self) -> None:
        """Idle launchers exit. Those with a job carry on, for the next worker to adopt."""
        self._closed = True
        for connection in self._idle:
            connection.close()
        for runner in self._runners.values():
            runner.connection.close()
            runner.journal.close()

    def _start_launcher(self) -> LauncherConnection:
        process, socket = start_launcher(self._settings, self._cgroups)
        connection = LauncherConnection(self._connection_lost, process)
        connection.order("pace", *self._pace)
        self._context.start_task(asyncio.get_running_loop().create_unix_connection(lambda: connection, sock=socket))
        return connection

    def _add_runner(self, name: str, connection: LauncherConnection) -> AllocationRunner:
        runner = self._runners[name] = AllocationRunner(name, connection, self._context)
        connection.on_signs = partial(self._handle_signs, runner)
        return runner

    def live_runners(self) -> list[AllocationRunner]:
        return [runner for runner in self._runners.values() if not runner.ended]

    def runner_of(self, job: str) -> AllocationRunner | None:
        """The runner that is running the job at this moment."""
        runners = self.live_runners()
        return next((one for one in runners if one.journal.current and one.journal.current.job == job), None)

    def busy_pids(self) -> list[int]:
        return list(self._launcher_pids().values())

    def _launcher_pids(self) -> dict[str, int]:
        return {runner.name: runner.connection.pid for runner in self.live_runners() if runner.connection.pid}

    def set_pace(self, seconds: float) -> None:
        self._pace = (seconds, time.monotonic() + PACE_SECONDS)
        for connection in (*self._idle, *(runner.connection for runner in self.live_runners())):
            connection.order("pace", *self._pace)

    # Effects

    def launch(self, effect: effects.Launch) -> None:
        name = effect.runner
        if name in self._failed:
            return
        if name not in self._runners:
            try:
                self._idle = self._idle or [self._start_launcher()]
                self._add_runner(name, self._idle[-1])
            except OSError as error:
                log.error("no launcher could be started, so its jobs are returned: %s", error)
                self._failed.add(name)
                asyncio.get_running_loop().call_later(RETRY_SECONDS, self.stop_runner, effects.StopRunner(name))
                return
            self._idle.pop()
            if self._pinning:
                self._pinning.pin(name, effect.allocation, self._launcher_pids())
            self._runners[name].begin(effect.allocation)
        self._runners[name].enqueue(effect.batches, effect.allocation)

    def recall(self, effect: effects.Recall) -> None:
        if (runner := self._runners.get(effect.runner)) and not runner.ended and effect.tickets:
            # Only a job with a warning signal has a `warning`, and no launcher of an earlier release runs such a job.
            warning = () if effect.warning is None else (effect.warning,)
            runner.connection.order("recall", effect.tickets, effect.stop, effect.grace, *warning)

    def send_signal(self, effect: effects.SendSignal) -> None:
        if (runner := self._runners.get(effect.runner)) and not runner.ended:
            # A launcher from before an upgrade would die of a further argument, but ignores a pair as another ticket.
            addressee = effect.ticket if effect.step is None else [effect.ticket, effect.step]
            runner.connection.order_if_known("signal", addressee, effect.signal, effect.to)

    def resume(self, effect: effects.Resume) -> None:
        if (runner := self._runners.get(effect.runner)) and not runner.ended:
            runner.connection.order("resume", effect.ticket, effect.resource)

    def change_time_limit(self, effect: effects.ChangeTimeLimit) -> None:
        if (runner := self._runners.get(effect.runner)) and not runner.ended:
            runner.connection.order_if_known("time_limit", effect.ticket, effect.time_limit)

    def stop_runner(self, effect: effects.StopRunner) -> None:
        if not (runner := self._runners.get(effect.runner)):
            self._context.report(LauncherReported(shift=effect.runner, ended=True))
        elif not (runner.ended or runner.stopping):
            runner.stopping = True
            runner.connection.order("end")

    def forget(self, effect: effects.ForgetRunner) -> None:
        self._failed.discard(effect.runner)
        self._context.access.revoke(effect.runner)
        if runner := self._runners.pop(effect.runner, None):
            runner.journal.close()
            runner.journal.path.unlink(missing_ok=True)
            runner.address.unlink(missing_ok=True)
            runner.remove_call_files()
        if self._pinning:
            self._pinning.release(effect.runner, self._launcher_pids())

    def adopt(self, effect: effects.Adopt) -> None:
        if effect.runner not in self._runners:
            runner = self._add_runner(effect.runner, LauncherConnection(self._connection_lost))
            self._context.start_task(self._reconnect(runner, rebooted=effect.boot != boot_id()))

    # Reading journals

    def _handle_signs(self, runner: AllocationRunner, received: bytes) -> None:
        if signs.TERMINAL_FULL in received or signs.TERMINAL_READY in received:
            runner.terminal_is_full = received.rfind(signs.TERMINAL_FULL) > received.rfind(signs.TERMINAL_READY)
        if signs.TERMINAL_OUTPUT in received or signs.TERMINAL_READY in received:
            self._context.on_terminal_change()
        if signs.MORE_OUTPUT in received:
            self._context.spool.follow(signs.MORE_OUTPUT_SECONDS)
        if signs.READ_NOW in received:
            self.read_journal(runner)
        # While the worker stalls, signs of output can fill the socket, and the launcher then drops its other signs.
        elif signs.READ_SOON in received or signs.MORE_OUTPUT in received:
            if not self._unread:
                delay = max(LAUNCHER_REPORT_DELAY_SECONDS, self._next_read_at - time.monotonic())
                asyncio.get_running_loop().call_later(delay, self._read_unread_journals)
            self._unread[runner.name] = runner

    def _read_unread_journals(self) -> None:
        self._next_read_at = time.monotonic() + BUSY_REPORT_INTERVAL_SECONDS
        while self._unread:
            self.read_journal(self._unread.pop(next(iter(self._unread))))

    def read_journal(self, runner: AllocationRunner, connected: bool = True) -> None:
        """Reports the journal's new lines. If the runner has ended, its launcher becomes idle or is closed."""
        if runner.ended or self._closed:
            return
        runner.read_journal()
        if runner.ended:
            runner.connection.on_signs = None
            # An adopted launcher may be of an earlier release, which would ignore what new jobs ask for.
            if connected and runner.connection.process and len(self._idle) < self._max_idle:
                self._idle.append(runner.connection)
            else:
                runner.connection.close()

    # Launchers that were lost

    def _connection_lost(self, connection: LauncherConnection) -> None:
        if self._closed:
            return
        if connection in self._idle:
            self._idle.remove(connection)
        if connection.process:
            self._context.start_task(self._reap(connection.process))
        for runner in self.live_runners():
            if runner.connection is connection:
                self._context.start_task(self._end_lost_runner(runner, rebooted=False))

    async def _reconnect(self, runner: AllocationRunner, rebooted: bool) -> None:
        while not runner.journal.take_over():
            with suppress(OSError):
                await asyncio.get_running_loop().create_unix_connection(lambda: runner.connection, str(runner.address))
                self.read_journal(runner)
                return
            # The launcher lives, but it does not listen yet, or its socket file was deleted. In the second case it
            # runs its queued jobs and then exits, and its journal is polled until then.
            self.read_journal(runner, connected=False)
            await asyncio.sleep(0.1)
            if runner.ended:
                return
        await self._end_lost_runner(runner, rebooted)

    async def _end_lost_runner(self, runner: AllocationRunner, rebooted: bool) -> None:
        """Ends a runner whose launcher is gone. If a job was running, it is killed and reported as lost."""
        while not (runner.ended or runner.journal.take_over()):
            await asyncio.sleep(0.01)
        self.read_journal(runner, connected=False)
        if runner.ended:
            return
        runner.ended = True
        lost = []
        if job := runner.journal.current:
            lost.append(await runner.end_lost_job(job, rebooted))
            memory_cgroups.remove_abandoned(self._cgroups)
        elif runner.connection.process and not runner.journal.has_had_a_job:
            await asyncio.sleep(RETRY_SECONDS)  # The next launcher may fail in the same way.
        await in_thread(self._context.temporary_folders.remove_those_of, runner.name)
        runner.reports.report(
            LauncherReported(shift=runner.name, exited=tuple(lost), ended=True, complete=not rebooted)
        )

    async def _reap(self, process: subprocess.Popen[bytes]) -> None:
        while process.poll() is None:
            await asyncio.sleep(0.1)
        if process.returncode:
            memory_cgroups.remove_abandoned(self._cgroups)
