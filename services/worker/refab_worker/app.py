"""The worker service. It builds the worker's parts, and connects them to its core and to the bus.

The *core* decides, and returns *effects*: requests for I/O, which the other parts carry out. A *runner* is one launcher
process at work for one allocation.
"""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from refab_common.bus.connection import on_refusal
from refab_common.bus.readers import Reader, WorkerReader
from refab_common.bus.rpc import ask
from refab_common.bus.streams import Session
from refab_common.contracts.base import Done, Request
from refab_common.contracts.cluster import NodeConfig
from refab_common.contracts.health import GetVitals, Vitals
from refab_common.contracts.requests.channels import EncryptedCall, EncryptedReply, GetPublicKey, PublicKey
from refab_common.contracts.requests.job_tokens import GetJobTokenDigest, JobTokenDigest
from refab_common.contracts.requests.worker import ReadTerminal, TerminalChunk, WriteTerminal
from refab_common.core import handles
from refab_common.errors import Refused
from refab_common.runtime.process import serve_terms
from refab_common.runtime.service import Service, SessionTask, handles_unlocked
from refab_common.runtime.waiters import EVERY_COMMIT
from refab_common.settings import RuntimeSettings, from_environment
from refab_common.storage.store import Position
from refab_common.subjects import HEARTBEATS, token
from refab_common.system.sockets import remove_socket_folder
from refab_common.system.threads import in_thread
from refab_worker.channels.manager import ChannelManager
from refab_worker.devices.access import DeviceAccess
from refab_worker.devices.hardware import Hardware, Preloads
from refab_worker.devices.manager import DeviceManager
from refab_worker.domain import effects, notices
from refab_worker.domain.core import WorkerCore, WorkerSettings
from refab_worker.execution.gpu_sampler import GpuSampler, GpuSettings
from refab_worker.execution.job_tokens import JobTokens, JobTokenSettings
from refab_worker.execution.launcher_pool import LauncherPool, boot_id
from refab_worker.execution.python_calls import CombinedUploads
from refab_worker.execution.runner import RunnerContext
from refab_worker.execution.temporary_folders import TemporaryFolders, TemporaryFolderSettings
from refab_worker.execution.terminals import Terminals
from refab_worker.file_cache import FileCache
from refab_worker.file_transfer import FileTransfer
from refab_worker.isolation import hardening
from refab_worker.isolation.core_pinning import CorePinning, PinningSettings
from refab_worker.node.credential import restrict_credential, seconds_to_await_admission
from refab_worker.node.lifetime import Lifetime, LifetimeLimits
from refab_worker.node.restart import RestartSignal
from refab_worker.output.spool import Spool, SpoolSettings
from refab_worker.output.usage import UsageSender, follow_pace
from refab_worker.staging.manager import StagingManager, StagingSettings

LEAVE_TIMEOUT = 10.0
"""How long a stopping worker waits for the control plane, beyond its jobs' grace period."""

MAX_IDLE_LAUNCHERS = 64

log = logging.getLogger(__name__)


class Worker(Service[WorkerCore]):
    """The service that runs on each node. It owns the parts that do the worker's I/O, and decides nothing itself.

    It passes each effect of the core to the part that carries it out, and the parts answer through `notify`.
    No part is given the worker itself.
    """

    def __init__(
        self,
        core: WorkerCore,
        settings: RuntimeSettings,
        node: NodeConfig,
        preloads: Preloads,
        stop: asyncio.Event,
        limits: LifetimeLimits,
        refusals: Sequence[str],
    ) -> None:
        """`refusals` gains an entry when the bus refuses the worker's credentials."""
        super().__init__(core, settings.model_copy(update={"database_url": None}), f"worker:{node.name}")
        self._node_name = node.name
        self._refusals = refusals
        self._probed = self._dismissed = False
        """Whether the machine has been described to the core, and whether the control plane has let the worker go."""
        self._spool = Spool(self.folder / "spool", node.name, from_environment(SpoolSettings))
        self._usage = UsageSender(self.name)
        self._lifetime = Lifetime(limits, core, stop, self.notify)
        self._files = FileCache(self.folder / "files", self._ask)
        self._hardware = Hardware(node, preloads, self.folder)
        self._access = DeviceAccess(self._hardware, self.folder / "cgroups", core.allocations)
        self._devices = DeviceManager(core, self._hardware, self._files, self.notify, self._access.deny_new_files)
        self._job_tokens = JobTokens(self.folder, from_environment(JobTokenSettings), settings.tls_ca)
        staging = from_environment(StagingSettings)
        transfer = FileTransfer(self.folder / "cache", staging.cache_size, partial(self._ask, retry_timeout=0))
        context = RunnerContext(
            node=node.name,
            folder=self.folder,
            allow_root_jobs=settings.allow_root_jobs,
            spool=self._spool,
            usage=self._usage,
            files=self._files,
            transfer=transfer,
            result_uploads=CombinedUploads(transfer),
            access=self._access,
            job_tokens=self._job_tokens,
            temporary_folders=TemporaryFolders(from_environment(TemporaryFolderSettings), self.folder, node.name),
            start_task=self._start_task,
            source=lambda: self.source,
            report=self._lifetime.forward,
            on_terminal_change=lambda: self._start_task(self._wake_queries()),
        )
        self._pinning = None
        if from_environment(PinningSettings).pin_cores:
            self._pinning = CorePinning(self.folder / "pinned-cores.json", os.sched_getaffinity(0), self._hardware.cpus)
        max_idle = min(math.ceil(self._hardware.cpus), MAX_IDLE_LAUNCHERS)
        self._launchers = LauncherPool(context, core.settings, max_idle, self._pinning)
        self._staging = StagingManager(staging, context, self._launchers, transfer, self.notify)
        self._gpu_sampler = GpuSampler(
            from_environment(GpuSettings),
            self._hardware.gpus,
            core,
            self._launchers.live_runners,
            self._staging.container_pid,
        )
        self._terminals = Terminals(core.allocations, self._launchers, self._spool, self.until)
        self._channels = ChannelManager(context, self._launchers, self._staging)
        self._performers: dict[type, Callable[[Any], object]] = {
            effects.Launch: self._staging.launch,
            effects.Adopt: self._staging.adopt,
            effects.Recall: self._staging.recall,
            effects.StopRunner: self._staging.stop_runner,
            effects.CollectFiles: self._staging.collect,
            effects.DiscardStaging: self._staging.discard,
            effects.SendSignal: self._launchers.send_signal,
            effects.ChangeTimeLimit: self._launchers.change_time_limit,
            effects.Resume: self._launchers.resume,
            effects.ForgetRunner: self._launchers.forget,
            effects.SealOutput: self._seal_output,
            effects.LoadImage: lambda effect: self._start_task(self._load(effect)),
            effects.InspectRegion: self._inspect,
            effects.Quit: self._quit,
        }

    def make_reader(self, position: Position, applied: dict[str, int]) -> Reader:
        max_silence = max(1, 2 * self.settings.heartbeat_interval)
        return WorkerReader(self._node_name, position, applied, self.deliver, max_silence)

    def session_tasks(self) -> list[SessionTask]:
        """The tasks that run for as long as one connection to the bus lasts."""
        follow_sampling_pace = partial(follow_pace, self._launchers.set_pace)
        restrict = partial(restrict_credential, self.settings)
        return [self._send_heartbeats, self._usage.send, follow_sampling_pace, self._spool.ship, restrict]

    def perform(self, effects: list[object]) -> None:
        for effect in effects:
            self._performers[type(effect)](effect)

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            self._channels.close()
            self._launchers.close()

    async def prepare(self) -> None:
        """Clears away what an earlier worker left, and probes the machine. Its runners have been adopted by now."""
        self._launchers.start()
        self._staging.remove_leftovers()
        await self._access.remove_unused_cgroups()
        node = await self._devices.probe(self._worker_id)
        node = await in_thread(self._staging.describe, node)
        node = node.model_copy(update={"gpus": await self._gpu_sampler.with_outside_use(node.gpus)})
        if self._pinning:
            self._pinning.locate_devices(await in_thread(self._hardware.pci_addresses))
        isolation = await self._access.choose_isolation()
        boot = boot_id()
        node = node.model_copy(update={"isolation": isolation, "ends_at": self._lifetime.limits.ends_at, "boot": boot})
        async with self.committed:  # The lock ensures that the very next step is the one that handles this notice.
            self.notify(notices.NodeProbed(node=node, boot=boot))
            self._probed = True

    async def run_background_work(self) -> None:
        if self._lifetime.limits != LifetimeLimits():
            self._start_task(self._lifetime.watch())
        if not os.getuid():
            self._start_task(hardening.watch_launchers(self._launchers.busy_pids, self.settings.heartbeat_interval))
        await self.ready.wait()
        self._start_task(self._devices.watch_health())
        self._start_task(self._gpu_sampler.run(self.notify))
        self._start_task(self._staging.serve_submit_side(self.settings))
        while True:
            self._files.drop_unused()
            await asyncio.sleep(3600)

    async def leave(self) -> None:
        """Interrupts the jobs, and waits until their reports and output are sent and the worker is dismissed."""
        if not self._probed:
            return
        self.notify(notices.Leave())
        deadline = time.monotonic() + self.core.settings.stop_grace + LEAVE_TIMEOUT
        while not (self._dismissed and not self.core.allocations and self._spool.is_empty() and self._usage.is_empty()):
            if self._refusals and not self.core.allocations:  # Without the bus, no dismissal can come.
                break
            if time.monotonic() > deadline:
                log.warning("stopping without the control plane's word; what is unsent goes out at the next start")
                break
            await asyncio.sleep(0.02)
        await self._access.remove_unused_cgroups()
        await asyncio.to_thread(self._hardware.close)
        remove_socket_folder(self.folder)

    # Queries

    @handles
    async def get_vitals(self, query: GetVitals) -> Vitals:
        vitals = await super().get_vitals(query)
        return vitals.model_copy(update={"memory_cgroups": self._launchers.has_memory_cgroups})

    @handles
    async def read_terminal(self, query: ReadTerminal) -> TerminalChunk:
        return await self._terminals.read(query)

    @handles
    async def write_terminal(self, query: WriteTerminal) -> Done:
        await self._terminals.write(query)
        return Done()

    @handles_unlocked
    async def get_public_key(self, query: GetPublicKey) -> PublicKey:
        return PublicKey(key=self._channels.keys.public_key)

    @handles_unlocked
    async def answer_encrypted_call(self, request: EncryptedCall) -> EncryptedReply:
        return await self._channels.answer(request)

    @handles_unlocked
    async def get_job_token_digest(self, query: GetJobTokenDigest) -> JobTokenDigest:
        return self._job_tokens.digest(query)

    async def _wake_queries(self) -> None:
        """Makes the queries that wait for a terminal check their conditions again."""
        async with self.committed:
            self.waiters.note_change(EVERY_COMMIT)

    # Effects that involve the service itself

    def _quit(self, effect: effects.Quit) -> None:
        if effect.replaced:
            log.error("another worker has joined as %s; stopping. Give each node its own name", self._node_name)
        self._dismissed = True
        self._lifetime.stop.set()

    def _seal_output(self, effect: effects.SealOutput) -> None:
        self._spool.seal(effect.job, effect.attempt)
        self._spool.has_new_output.set()

    async def _load(self, effect: effects.LoadImage) -> None:
        await self._devices.load(effect)
        if effect.reset:  # The reset may have cleared a fault, which would otherwise stand until the next health check.
            async with self.committed:
                await self.until(lambda: str(effect.region) not in self.core.loads, math.inf)
            await self._devices.check((effect.region.device, effect.region.index))

    def _inspect(self, effect: effects.InspectRegion) -> None:
        if self._probed:  # Otherwise the core asks again when it gets the probe.
            self._start_task(self._devices.inspect(effect))

    # The task group and the bus, which do not exist yet when the parts are built

    def _start_task(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        return self.tasks.create_task(work)

    async def _ask(self, query: Request[Any], **options: Any) -> Any:
        await self.ready.wait()
        return await ask(self.client, query, **options)

    @property
    def _worker_id(self) -> str:
        """The id that is created with the worker's database. It survives a restart, but not the loss of that file."""
        return self.source.partition("/")[2]

    async def _send_heartbeats(self, session: Session) -> None:
        heartbeat = f"{self._node_name} {self._worker_id}".encode()
        while True:
            await session.client.publish(f"{HEARTBEATS}.{token(self._node_name)}", heartbeat)
            await asyncio.sleep(self.settings.heartbeat_interval)


async def serve(node: NodeConfig, preloads: Preloads, stop: asyncio.Event, limits: LifetimeLimits) -> None:
    """Runs a worker until `stop` is set."""
    hardening.hide_own_process()
    settings, runtime = from_environment(WorkerSettings), from_environment(RuntimeSettings)
    refusals: list[str] = []
    admitted_by = time.monotonic() + seconds_to_await_admission(runtime)
    worker: Worker | None = None

    def stop_on_refusal(refusal: str) -> None:
        """The bus refuses a host that was removed. Its jobs will run again elsewhere, so they must end here."""
        if (worker and worker.ready.is_set()) or time.monotonic() >= admitted_by:
            refusals.append(refusal)
            stop.set()

    restart = RestartSignal()

    def make_worker() -> Worker:
        nonlocal worker
        restart.core = WorkerCore(settings)
        worker = Worker(restart.core, runtime, node, preloads, stop, limits, refusals)
        return worker

    on_refusal.set(stop_on_refusal)
    await serve_terms(make_worker, stop)
    if refusals:
        raise Refused(f"the bus at {refusals[0]}. `refab nodes join-token` prints the command that enrols a host")
