"""The worker service: its core, joined to launchers, devices and the bus."""

import asyncio
import logging
import os
import secrets
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any

from refab_common.bus.connection import on_refusal
from refab_common.bus.readers import Reader, WorkerReader
from refab_common.bus.rpc import ask
from refab_common.bus.streams import Session
from refab_common.bus.wire import Numbering
from refab_common.contracts.base import Done
from refab_common.contracts.cluster import NodeConfig
from refab_common.contracts.events import JobUsageSampled
from refab_common.contracts.health import GetVitals, Vitals
from refab_common.contracts.requests.gateway import FileChunk, ReadFile
from refab_common.contracts.requests.worker import ReadTerminal, TerminalChunk, WriteTerminal
from refab_common.contracts.resources import Allocation
from refab_common.contracts.usage import PACE
from refab_common.core import handles
from refab_common.errors import RefabError, Refused
from refab_common.runtime.process import serve_terms
from refab_common.runtime.service import Service, SessionTask
from refab_common.settings import RuntimeSettings, from_environment
from refab_common.storage.store import Position
from refab_common.subjects import HEARTBEATS, USAGE, token
from refab_common.system.sockets import remove_socket_folder
from refab_worker.devices import grants
from refab_worker.devices.hardware import Hardware, Preloads
from refab_worker.devices.manager import DeviceManager
from refab_worker.domain import effects
from refab_worker.domain.core import WorkerCore, WorkerSettings
from refab_worker.execution.journal import News
from refab_worker.execution.launcher_pool import LauncherPool
from refab_worker.file_cache import FileCache
from refab_worker.isolation import hardening
from refab_worker.isolation.cgroups import Cgroups
from refab_worker.isolation.device_isolation import DeviceIsolation
from refab_worker.launcher.attempt import Variables
from refab_worker.node.lifetime import Lifetime, LifetimeLimits
from refab_worker.output.spool import Spool, SpoolSettings
from refab_worker.output.terminals import Terminals
from refab_worker.staging.attempt import StagingSettings
from refab_worker.staging.manager import StagingManager
from refab_worker.threads import in_thread

FAREWELL_SECONDS = 10.0
"""How long a stopping worker waits for the control plane, beyond its jobs' grace."""

FOR_GOOD = LifetimeLimits()
USAGE_SECONDS = 0.25
UNSENT_SAMPLES = 50_000

log = logging.getLogger(__name__)


class Worker(Service[WorkerCore]):
    def __init__(
        self,
        core: WorkerCore,
        settings: RuntimeSettings,
        node: NodeConfig,
        preloads: Preloads,
        stop: asyncio.Event,
        limits: LifetimeLimits = FOR_GOOD,
        refusals: Sequence[str] = (),
    ) -> None:
        super().__init__(core, settings.model_copy(update={"database_url": None}), f"worker:{node.name}")
        self.node_name, self._stop = node.name, stop
        self.boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.spool = Spool(self.folder / "spool", node.name, from_environment(SpoolSettings))
        self._hardware = Hardware(node, preloads, self.folder)
        self._files = FileCache(self.folder / "files", self._read_file)
        self._upkeep = DeviceManager(self, self._hardware, self._files)
        self._cgroups = Cgroups(str(self.folder / "cgroups"), prefix=f"refab-{secrets.token_hex(4)}")
        self._isolation = DeviceIsolation(self._cgroups)
        self._shifts = LauncherPool(self, core.settings, most_idle=min(ceil(self._hardware.cpus), 64))
        self._staging = StagingManager(self, self._shifts, from_environment(StagingSettings))
        self._terminals = Terminals(core, self._shifts, self.spool, self.until)
        self._limits, self._refusals = limits, refusals
        self._tenure = Lifetime(limits, core, stop, lambda report: self.notify(self._staging.screen(report)))
        self._samples: deque[JobUsageSampled] = deque(maxlen=UNSENT_SAMPLES)
        self._sampled = asyncio.Event()
        self._probed = self._dismissed = False
        self._performers: dict[type, Callable[[Any], object]] = {
            effects.Launch: self._staging.launch,
            effects.Adopt: self._staging.adopt,
            effects.Recall: self._staging.recall,
            effects.StopRunner: self._staging.end,
            effects.Resume: self._shifts.resume,
            effects.ForgetRunner: self._shifts.forget,
            effects.LoadImage: lambda effect: self.tasks.create_task(self._load(effect)),
            effects.InspectRegion: self._inspect,
            effects.Quit: self._quit,
        }

    def make_reader(self, position: Position, applied: dict[str, int]) -> Reader:
        touch_seconds = max(1, 2 * self.settings.heartbeat_interval)
        return WorkerReader(self.node_name, position, applied, self.deliver, touch_seconds)

    def session_tasks(self) -> list[SessionTask]:
        return [self._beat, self._send_usage, self._follow_pace, self.spool.ship]

    def perform(self, effects: list[object]) -> None:
        for effect in effects:
            self._performers[type(effect)](effect)

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            self._shifts.close()

    async def prepare(self) -> None:
        self._shifts.start_ahead()
        self._staging.remove_leftovers()
        await self._remove_unused_cgroups()
        worker = self.source.partition("/")[2]
        used = {key for shift in self.core.allocations.values() for key in shift.allocation.regions}
        node = await in_thread(partial(self._hardware.probe, worker, self.core.known_node, used, self._upkeep.busy()))
        node = await in_thread(partial(self._staging.describe, node))
        files, expects_nodes = self._hardware.all_files(), self._hardware.expects_files()
        isolation = await in_thread(partial(self._isolation.choose, files, expects_nodes=expects_nodes))
        await self.tighten()
        async with self.committed:  # So that the very next step is the one that takes the probe.
            known = {"isolation": isolation, "ends_at": self._limits.ends_at}
            self.notify(effects.NodeProbed(node=node.model_copy(update=known), boot=self.boot))
            self._probed = True

    async def attend(self) -> None:
        if self._limits != FOR_GOOD:
            self.tasks.create_task(self._tenure.watch(self.notify))
        if not os.getuid():
            self.tasks.create_task(hardening.watch_launchers(self._shifts.launchers, self.settings.heartbeat_interval))
        await self.ready.wait()
        self.tasks.create_task(self._upkeep.watch())
        self.tasks.create_task(self._staging.serve_submit_side())
        while True:
            self._files.drop_unused()
            await asyncio.sleep(3600)

    async def leave(self) -> None:
        if not self._probed:
            return
        self.notify(effects.Leave())
        deadline = time.monotonic() + self.core.settings.stop_grace + FAREWELL_SECONDS
        while not (self._dismissed and not self.core.allocations and self.spool.is_empty() and not self._samples):
            if self._refusals and not self.core.allocations:  # No word can come.
                break
            if time.monotonic() > deadline:
                log.warning("stopping without the control plane's word; what is unsent goes out at the next start")
                break
            await asyncio.sleep(0.02)
        await self._remove_unused_cgroups()
        await asyncio.to_thread(self._hardware.close)
        remove_socket_folder(self.folder)

    def _quit(self, effect: effects.Quit) -> None:
        if effect.replaced:
            log.error("another worker has joined as %s; stopping. Give each node its own name", self.node_name)
        self._dismissed = True
        self._stop.set()

    @handles
    async def get_vitals(self, query: GetVitals) -> Vitals:
        vitals = await super().get_vitals(query)
        return vitals.model_copy(update={"memory_cgroups": self._shifts.has_memory_cgroups})

    # For shifts

    def report(self, report: effects.LauncherReported | None, news: News) -> None:
        if report:
            self._tenure.report(report)
        if news.has_output:
            self.spool.stirred.set()
        if news.samples:
            self._samples += news.samples
            self._sampled.set()

    def terminal_changed(self) -> None:
        self.tasks.create_task(self._wake_queries())

    async def _wake_queries(self) -> None:
        async with self.committed:
            self.committed.notify_all()

    def is_plain(self, allocation: Allocation) -> bool:
        return not (allocation.instances or allocation.whole or self._isolation.mechanism)

    def equip(self, shift: str, allocation: Allocation) -> tuple[Variables, list[str], list[str]]:
        variables, granted = self.devices_of(allocation)
        cgroups = self._isolation.confine(shift, self._hardware.all_files(), granted)
        return variables, cgroups, grants.lent_sockets(self._hardware, allocation)

    def devices_of(self, allocation: Allocation) -> tuple[Variables, list[Path]]:
        return grants.job_variables(self._hardware, allocation), grants.granted_files(self._hardware, allocation)

    def unequip(self, shift: str) -> None:
        if self._cgroups.of(shift):
            in_thread(partial(self._isolation.release, shift))

    def environment(self, digest: str) -> tuple[Path, Callable[[], Coroutine[Any, Any, object]] | None]:
        return self._files.path(digest), None if self._files.has(digest) else partial(self._try_fetch, digest)

    async def _try_fetch(self, digest: str) -> None:
        # Without the file, the launcher fails the job and says why.
        with suppress(RefabError, OSError):
            await self._files.fetch(digest)

    async def _read_file(self, query: ReadFile) -> FileChunk:
        await self.ready.wait()
        return await ask(self.client, query)

    # Terminals

    @handles
    async def read_terminal(self, query: ReadTerminal) -> TerminalChunk:
        return await self._terminals.read(query)

    @handles
    async def write_terminal(self, query: WriteTerminal) -> Done:
        await self._terminals.write(query)
        return Done()

    # Devices

    async def _load(self, effect: effects.LoadImage) -> None:
        await self._upkeep.load(effect)
        if effect.reset:  # It may have mended a fault, which would otherwise stand until the next health check.
            async with self.committed:
                await self.committed.wait_for(lambda: str(effect.region) not in self.core.loads)
            await self._upkeep.check((effect.region.device, effect.region.index))

    def _inspect(self, effect: effects.InspectRegion) -> None:
        if self._probed:  # Otherwise the core asks again when it has the probe.
            self.tasks.create_task(self._upkeep.inspect(effect))

    async def tighten(self) -> None:
        if self._isolation.mechanism:
            granted = {
                name: grants.granted_files(self._hardware, s.allocation) for name, s in self.core.allocations.items()
            }
            await in_thread(partial(self._isolation.tighten, self._hardware.all_files(), granted))

    async def _remove_unused_cgroups(self) -> None:
        for name in self._cgroups.names() - set(self.core.allocations):
            await in_thread(partial(self._isolation.release, name))

    # The bus

    async def _beat(self, session: Session) -> None:
        heartbeat = f"{self.node_name} {self.source.partition('/')[2]}".encode()
        while True:
            await session.client.publish(f"{HEARTBEATS}.{token(self.node_name)}", heartbeat)
            await asyncio.sleep(self.settings.heartbeat_interval)

    async def _follow_pace(self, session: Session) -> None:
        async for message in (await session.client.subscribe(PACE)).messages:
            with suppress(ValueError):
                if 1 <= (seconds := float(message.data)) <= 3600:
                    self._shifts.set_pace(seconds)

    async def _send_usage(self, session: Session) -> None:
        """Samples bypass the outbox. One that is lost costs nothing: the next carries the peak so far."""
        numbering = Numbering(f"{self.name}/{secrets.token_hex(4)}", prefix=USAGE)
        while True:
            await self._sampled.wait()
            await asyncio.sleep(USAGE_SECONDS)
            self._sampled.clear()
            packets = numbering.pack(time.time(), [(sample, "") for sample in self._samples])
            self._samples.clear()
            for packet in packets:
                headers = packet.headers(numbering.source, confirmed=packet.first - 1)
                await session.jetstream.publish(packet.subject, packet.data, headers=headers)


async def serve(node: NodeConfig, preloads: Preloads, stop: asyncio.Event, limits: LifetimeLimits = FOR_GOOD) -> None:
    hardening.hide_own_process()
    settings, runtime = from_environment(WorkerSettings), from_environment(RuntimeSettings)
    refusals: list[str] = []

    def hear(refusal: str) -> None:
        """A removed host's jobs run again elsewhere, so they must not go on here."""
        refusals.append(refusal)
        stop.set()

    on_refusal.set(hear)
    await serve_terms(lambda: Worker(WorkerCore(settings), runtime, node, preloads, stop, limits, refusals), stop)
    if refusals:
        raise Refused(f"the bus at {refusals[0]}. `refab nodes join-token` prints the command that enrols a host")
