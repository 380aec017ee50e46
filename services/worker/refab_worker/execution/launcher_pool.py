"""The worker's side of its launchers: start them ahead, pass orders on, read their journals, find them again."""

import asyncio
import json
import logging
import os
import resource
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import refab_common
import refab_worker
from refab_common.batching import LAUNCHER_REPORT_DELAY_SECONDS
from refab_common.contracts.events import Batch
from refab_common.contracts.pools import PILOT_MARK
from refab_common.contracts.resources import Allocation
from refab_common.contracts.usage import Overuse
from refab_common.settings import RuntimeSettings
from refab_common.system.sockets import socket_folder
from refab_worker.domain import effects
from refab_worker.domain.core import WorkerSettings
from refab_worker.execution.journal import Journal, News
from refab_worker.execution.orphans import LOCAL_CLUSTER_MARK, RUNNER_MARK, end_orphans
from refab_worker.isolation import memory_cgroups
from refab_worker.launcher.attempt import Variables
from refab_worker.launcher.main import CLEAR, CLOGGED, ROUTINE, SHOWN, URGENT
from refab_worker.output.spool import Spool
from refab_worker.threads import in_thread

INSTALLED_IN = sorted({str(Path(package.__path__[0]).parent) for package in (refab_worker, refab_common)})
START = f"import sys; sys.path += {INSTALLED_IN!r}; from refab_worker.launcher.main import main; main()"
STARTED_AHEAD = 2
USERS_FILE_LIMIT, MOST_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)
PAUSE_SECONDS = 1.0
FOR_LAUNCHER = {"command", "folder", "time_limit", "terminal", "variables", "streams", "stop_signal", "profile"}
USUAL_OVERUSE = Overuse().model_dump()
PACE_LASTS = 60.0
"""The monitor repeats its word for as long as it holds."""
PASSED_ON = (LOCAL_CLUSTER_MARK, PILOT_MARK)

log = logging.getLogger(__name__)


class Host(Protocol):
    """What shifts need from the worker."""

    source: str
    settings: RuntimeSettings
    tasks: asyncio.TaskGroup
    folder: Path
    spool: Spool
    node_name: str
    boot: str

    def report(self, report: effects.LauncherReported | None, news: News) -> None: ...

    def terminal_changed(self) -> None: ...

    def is_plain(self, allocation: Allocation) -> bool:
        """Whether `equip` returns at once."""

    def equip(self, shift: str, allocation: Allocation) -> tuple[Variables, list[str], list[str]]:
        """The variables, the cgroups and the device sockets of its jobs."""

    def unequip(self, shift: str) -> None: ...

    def environment(self, digest: str) -> tuple[Path, Callable[[], Coroutine[Any, Any, object]] | None]:
        """Where the file is, and how to fetch it if it is not there yet."""


class LauncherConnection(asyncio.Protocol):
    """The connection to one launcher. Orders can be given before it is made."""

    def __init__(self, shifts: "LauncherPool", process: "subprocess.Popen[bytes] | None" = None) -> None:
        self._shifts, self.process = shifts, process
        self.pid = process.pid if process else 0
        self.shift: AllocationRunner | None = None
        self._transport: asyncio.WriteTransport | None = None
        self._unsent = b""
        self._closed = self.held = False
        """While it is held, orders wait for the one that has to go first."""

    def order(self, *order: object) -> None:
        self._unsent += json.dumps(order).encode() + b"\n"
        self._flush()

    def order_first(self, *order: object) -> None:
        self._unsent, self.held = json.dumps(order).encode() + b"\n" + self._unsent, False
        self._flush()

    def _flush(self) -> None:
        if self._transport and not (self.held or self._transport.is_closing()):
            self._transport.write(self._unsent)
            self._unsent = b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if not self.pid:  # An earlier worker started it.
            peer = transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            self.pid = struct.unpack("3i", peer)[0]
        self._flush()
        if self._closed:
            transport.close()

    def data_received(self, data: bytes) -> None:
        if self.shift:
            self._shifts.nudged(self.shift, data)

    def connection_lost(self, error: Exception | None) -> None:
        self._shifts.lost(self)

    def close(self) -> None:
        self._closed = True
        if self._transport:
            self._transport.close()


@dataclass(eq=False)
class AllocationRunner:
    name: str
    journal: Journal
    link: LauncherConnection
    ended: bool = False
    ending: bool = False
    clogged: bool = False
    """Its job's terminal takes no more keys for now."""
    fetching: list[Batch] = field(default_factory=list)
    """Batches that wait, in order, for an environment."""
    request: dict[str, object] = field(default_factory=dict)


class LauncherPool:
    def __init__(self, host: Host, settings: WorkerSettings, most_idle: int) -> None:
        self._host, self._settings, self._most_idle = host, settings, most_idle
        self._journals = host.folder / "journals"
        self._journals.mkdir(exist_ok=True)
        resource.setrlimit(resource.RLIMIT_NOFILE, (MOST_FILES, MOST_FILES))  # Each shift takes two descriptors.
        self._shifts: dict[str, AllocationRunner] = {}
        self._idle: list[LauncherConnection] = []
        self._nudged: dict[str, AllocationRunner] = {}
        self._failed: set[str] = set()
        self._closed = False
        self._place = memory_cgroups.Place()
        self._pace = (0.0, 0.0)

    @property
    def has_memory_cgroups(self) -> bool | None:
        return bool(self._place.parent) if self._settings.memory_cgroups else None

    def start_ahead(self) -> None:
        if self._settings.memory_cgroups:
            self._place = memory_cgroups.find_place()
            memory_cgroups.sweep(self._place)
        for stale in set(os.listdir(self._journals)) - set(self._shifts):
            (self._journals / stale).unlink()
        self._idle += [self._start_launcher() for _ in range(min(STARTED_AHEAD, self._most_idle))]

    def close(self) -> None:
        """Idle launchers exit. Those with a job carry on, for the next worker to adopt."""
        self._closed = True
        for link in (*self._idle, *(shift.link for shift in self._shifts.values())):
            link.close()
        for shift in self._shifts.values():
            shift.journal.close()

    def _start_launcher(self) -> LauncherConnection:
        ours, theirs = socket.socketpair()
        limits = [str(self._settings.stop_grace), str(self._settings.queue_patience), str(USERS_FILE_LIMIT)]
        variables = {name: os.environ[name] for name in ("HOME", "LD_LIBRARY_PATH", *PASSED_ON) if name in os.environ}
        with theirs:
            command = [sys.executable, "-I", "-S", "-X", "utf8", "-c", START, *limits, *self._place]
            process = subprocess.Popen(command, stdin=theirs.fileno(), env=variables, cwd="/", start_new_session=True)
        link = LauncherConnection(self, process)
        link.order("pace", *self._pace)
        self._host.tasks.create_task(asyncio.get_running_loop().create_unix_connection(lambda: link, sock=ours))
        return link

    def _address(self, name: str) -> Path:
        return socket_folder(self._host.folder) / name

    def _mark(self, name: str) -> str:
        return f"{self._host.source}/{name}"

    def _open(self, name: str, link: LauncherConnection) -> AllocationRunner:
        link.shift = self._shifts[name] = AllocationRunner(
            name, Journal(self._journals / name, self._host.node_name), link
        )
        return link.shift

    def running(self, job: str) -> AllocationRunner | None:
        shifts = (shift for shift in self._shifts.values() if not shift.ended)
        return next((shift for shift in shifts if shift.journal.current and shift.journal.current.job == job), None)

    def launchers(self) -> list[int]:
        return [shift.link.pid for shift in self._shifts.values() if shift.link.pid and not shift.ended]

    # Effects

    def launch(self, effect: effects.Launch) -> None:
        if (name := effect.shift) in self._failed:
            return
        if not (shift := self._shifts.get(name)):
            try:
                self._idle = self._idle or [self._start_launcher()]
                shift = self._open(name, self._idle[-1])
            except OSError as error:
                log.error("no launcher could be started, so its jobs are returned: %s", error)
                self._failed.add(name)
                asyncio.get_running_loop().call_later(PAUSE_SECONDS, self.end, effects.StopRunner(name))
                return
            self._idle.pop()
            if self._host.is_plain(effect.allocation):
                self._serve(shift, *self._host.equip(name, effect.allocation))
            else:
                shift.link.held = True
                self._host.tasks.create_task(self._serve_when_equipped(shift, effect.allocation))
        waiting = bool(shift.fetching)
        shift.request = {"memory_bytes": effect.allocation.memory_bytes, "cpus": effect.allocation.cpus}
        shift.fetching += effect.batches
        if not waiting and (fetch := self._send_ready(shift)):
            self._host.tasks.create_task(self._send_when_fetched(shift, fetch))

    def _serve(self, shift: AllocationRunner, of_devices: Variables, cgroups: list[str], sockets: list[str]) -> None:
        passed_on = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        variables = {**of_devices, **passed_on, RUNNER_MARK: self._mark(shift.name)}
        paths = (self._journals / shift.name, self._address(shift.name), self._host.spool.folder)
        shift.link.order_first("serve", *map(str, paths), variables, cgroups, sockets)

    async def _serve_when_equipped(self, shift: AllocationRunner, allocation: Allocation) -> None:
        try:
            self._serve(shift, *await in_thread(partial(self._host.equip, shift.name, allocation)))
        except Exception as error:  # No job may start without its limits, or unaware of its devices.
            log.error("the devices of allocation %s are not ready, so its jobs are returned: %s", allocation.id, error)
            shift.link.close()
        if shift.ended:  # Its launcher died meanwhile.
            self._host.unequip(shift.name)

    def _send_ready(
        self, shift: AllocationRunner, tried: bool = False
    ) -> Callable[[], Coroutine[Any, Any, object]] | None:
        while shift.fetching and not (shift.ended or shift.ending):
            program = shift.fetching[0].program
            path, fetch = self._host.environment(program.environment) if program.environment else (None, None)
            if fetch and not tried:
                return fetch
            tried = False
            runs = [(run.ticket, run.job, run.attempt) for run in shift.fetching.pop(0).runs]
            limits = shift.request | (program.overuse.model_dump() if program.overuse else USUAL_OVERUSE)
            resolved = {"environment": path and str(path), "limits": limits}
            who = {"unix_user": program.unix_user, "allow_root": self._host.settings.allow_root_jobs}
            shift.link.order("run", program.model_dump(include=FOR_LAUNCHER) | resolved | who, runs)
        return None

    async def _send_when_fetched(
        self, shift: AllocationRunner, fetch: Callable[[], Coroutine[Any, Any, object]] | None
    ) -> None:
        while fetch:
            await fetch()
            fetch = self._send_ready(shift, tried=True)

    def recall(self, effect: effects.Recall) -> None:
        if (shift := self._shifts.get(effect.shift)) and not shift.ended and effect.tickets:
            shift.link.order("recall", effect.tickets, effect.stop, effect.grace)

    def resume(self, effect: effects.Resume) -> None:
        if (shift := self._shifts.get(effect.shift)) and not shift.ended:
            shift.link.order("resume", effect.ticket, effect.resource)

    def set_pace(self, seconds: float) -> None:
        self._pace = (seconds, time.monotonic() + PACE_LASTS)
        for link in (*self._idle, *(shift.link for shift in self._shifts.values() if not shift.ended)):
            link.order("pace", *self._pace)

    def end(self, effect: effects.StopRunner) -> None:
        if not (shift := self._shifts.get(effect.shift)):
            self._host.report(effects.LauncherReported(shift=effect.shift, ended=True), News())
        elif not (shift.ended or shift.ending):
            shift.ending = True
            shift.link.order("end")

    def forget(self, effect: effects.ForgetRunner) -> None:
        self._failed.discard(effect.shift)
        self._host.unequip(effect.shift)
        if shift := self._shifts.pop(effect.shift, None):
            shift.journal.close()
            (self._journals / shift.name).unlink(missing_ok=True)
            self._address(shift.name).unlink(missing_ok=True)

    def adopt(self, effect: effects.Adopt) -> None:
        if effect.shift not in self._shifts:
            shift = self._open(effect.shift, LauncherConnection(self))
            self._host.tasks.create_task(self._reconnect(shift, rebooted=effect.boot != self._host.boot))

    # News from launchers

    def nudged(self, shift: AllocationRunner, signs: bytes) -> None:
        if CLOGGED in signs or CLEAR in signs:
            shift.clogged = signs.rfind(CLOGGED) > signs.rfind(CLEAR)
        if SHOWN in signs or CLEAR in signs:
            self._host.terminal_changed()
        if URGENT in signs:
            self._read(shift)
        elif ROUTINE in signs:
            if not self._nudged:
                asyncio.get_running_loop().call_later(LAUNCHER_REPORT_DELAY_SECONDS, self._read_nudged)
            self._nudged[shift.name] = shift

    def _read_nudged(self) -> None:
        nudged, self._nudged = self._nudged, {}
        for shift in nudged.values():
            self._read(shift)

    def _read(self, shift: AllocationRunner, connected: bool = True) -> None:
        if shift.ended or self._closed:
            return
        news = shift.journal.read()
        facts = {name: getattr(news, name) for name in ("started", "suspended", "exited", "returned", "ended")}
        report = (
            effects.LauncherReported.model_validate({"shift": shift.name, **facts}) if any(facts.values()) else None
        )
        self._host.report(report, news)
        if news.ended:
            shift.ended, shift.link.shift = True, None
            if connected and len(self._idle) < self._most_idle:
                self._idle.append(shift.link)
            else:
                shift.link.close()

    def lost(self, link: LauncherConnection) -> None:
        if self._closed:
            return
        if link in self._idle:
            self._idle.remove(link)
        if link.process:
            self._host.tasks.create_task(self._reap(link.process))
        if link.shift:
            self._host.tasks.create_task(self._give_up(link.shift, rebooted=False))

    async def _reconnect(self, shift: AllocationRunner, rebooted: bool) -> None:
        while not shift.journal.take_over():
            with suppress(OSError):
                address = str(self._address(shift.name))
                await asyncio.get_running_loop().create_unix_connection(lambda: shift.link, address)
                self._read(shift)
                return
            # It lives but does not listen: not yet, or its socket was swept away. It ends with its queue.
            self._read(shift, connected=False)
            await asyncio.sleep(0.1)
            if shift.ended:
                return
        await self._give_up(shift, rebooted)

    async def _give_up(self, shift: AllocationRunner, rebooted: bool) -> None:
        """The launcher is gone. A job with an intent and no exit is ended, and reported as lost."""
        while not (shift.ended or shift.journal.take_over()):
            await asyncio.sleep(0.01)
        self._read(shift, connected=False)
        if shift.ended:
            return
        shift.ended, lost, samples = True, [], []
        if job := shift.journal.current:
            log.warning("the launcher of job %s is gone; ending the job's processes", job.job)
            seen = {} if rebooted or job.pid is None else {job.pid: job.at, **job.children}
            await asyncio.to_thread(end_orphans, self._mark(shift.name), seen, shift.journal.cgroup)
            memory_cgroups.sweep(self._place)
            stdout, stderr = self._host.spool.seal(job.job, job.attempt)
            detail = "lost in a reboot" if rebooted else "its launcher died"
            peak, usage = None, None
            if job.sample and job.sample.usage:
                peak, usage = job.sample.peak_memory_bytes, job.sample.usage.cut_short()
                samples.append(job.sample.model_copy(update={"usage": usage, "final": True}))
            lost.append(effects.Exit(job.ticket, time.time(), "lost", None, detail, peak, stdout, stderr, usage))
        elif shift.link.process and not shift.journal.has_had_a_job:
            await asyncio.sleep(PAUSE_SECONDS)  # The next launcher may fail in the same way.
        report = effects.LauncherReported(shift=shift.name, exited=tuple(lost), ended=True, complete=not rebooted)
        self._host.report(report, News(samples=samples, has_output=bool(lost)))

    async def _reap(self, process: "subprocess.Popen[bytes]") -> None:
        while process.poll() is None:
            await asyncio.sleep(0.1)
        if process.returncode:
            memory_cgroups.sweep(self._place)
