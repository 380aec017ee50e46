"""Samples the node's real GPUs. It tells each launcher what its job uses, and the core what is used outside Refab.

The worker samples for all jobs, because one reading of a GPU covers every process on it. The launchers keep the
figures and apply the policies, so that both outlast a restart of the worker.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field

from pydantic import Field

from refab_common.contracts.base import Duration, Model, Notice, Size
from refab_common.contracts.resources import Gpu
from refab_common.system.processes import read_process_stat
from refab_common.system.threads import in_thread
from refab_common.units import MIB
from refab_devices import nvidia
from refab_devices.nvidia_usage import GpuReader, GpuReading
from refab_worker.devices import gpu_attribution
from refab_worker.devices.gpu_attribution import JobReading, Other, Owner
from refab_worker.domain.core import WorkerCore
from refab_worker.domain.notices import OutsideGpuUseChanged
from refab_worker.execution.runner import AllocationRunner
from refab_worker.launcher.meter import GpuSample, interval

YOUNG_SECONDS = 30.0
SHORT_INTERVALS = 4
"""The sample interval is divided by this while a job is younger than `YOUNG_SECONDS`."""
STEADY_READINGS = 3
"""Outside use changes only when this many readings agree, since a job that starts or ends can distort one."""
OUTSIDE_STEPS = 20
"""Outside use is rounded up to one of this many parts of a GPU, so that the node is not reported for every change."""
BUSY_UTILIZATION = 0.25
"""Outside processes that compute this much count however little memory they have."""

log = logging.getLogger(__name__)


class GpuSettings(Model):
    gpu_sample_interval: Duration = Field(default=4.0, ge=0.01)
    """The time between readings. While a job is young, it is a quarter of this, so that short jobs are measured too."""
    gpu_outside_allowance: Size = 2048 * MIB
    """Use outside Refab does not count up to this much memory, or up to a quarter of a smaller GPU."""
    gpu_idle_warning: Duration = Field(default=900.0, gt=0)
    gpu_idle_timeout: Duration | None = Field(default=None, gt=0)
    """A job that leaves its GPUs idle for this long is ended."""


@dataclass
class _GpuState:
    gpu: Gpu
    owners: dict[int, Owner] = field(default_factory=dict)
    """The owner of each process in the last reading."""
    outside_bytes: int = 0
    recent_shares: deque[float] = field(default_factory=lambda: deque(maxlen=STEADY_READINGS))
    outside_share: float = 0


@dataclass
class _JobState:
    ticket: int
    sampled_at: float
    sent_at: float = 0
    peak: int = -1
    overused_by: str | None = None
    unsent: list[GpuSample] = field(default_factory=list)


class GpuSampler:
    """The one reader of the node's real GPUs. It only reads the core, and reports to it with a notice.

    `runners` returns the runners that have not ended. `container_pid` returns the first process of a job's Docker or
    Podman container, which does not descend from the launcher.
    """

    def __init__(
        self,
        settings: GpuSettings,
        gpus: Mapping[str, Gpu],
        core: WorkerCore,
        runners: Callable[[], list[AllocationRunner]],
        container_pid: Callable[[str, int], int | None],
    ) -> None:
        self._settings = settings
        self._states = {name: _GpuState(gpu) for name, gpu in gpus.items() if nvidia.is_real(gpu)}
        self._reader = GpuReader(state.gpu for state in self._states.values())
        self._core = core
        self._runners = runners
        self._container_pid = container_pid
        self._may_be_hidden = bool(self._states) and gpu_attribution.is_in_pid_namespace()
        self._jobs: dict[str, _JobState] = {}
        self._roots: dict[int, str] = {}
        """The runner of each process from which a job's processes descend."""

    async def with_outside_use(self, gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
        """Completes the node's first report, so that no job is placed on a GPU that is already in use."""
        if not self._states:
            return gpus
        for known in self._core.known_node.gpus if self._core.known_node else ():
            if known.name in self._states:
                self._states[known.name].outside_share = known.outside_share
        for name, reading in (await in_thread(self._reader.read)).items():
            if not self._shares_of(name):  # The launchers of adopted jobs may not have been reached yet.
                self._note_owners(self._states[name], reading, has_jobs=False)
                self._note_outside_use(self._states[name], reading, {})
        shares = self._outside_shares()
        return tuple(gpu.model_copy(update={"outside_share": shares.get(gpu.name, 0)}) for gpu in gpus)

    async def run(self, notify: Callable[[Notice], None]) -> None:
        with closing(self._reader):
            while self._states:
                await self._wait_for_next_reading()
                runners = self._runners()  # A job that starts during the reading is left for the next one.
                tickets = {runner.name: runner.journal.current.ticket for runner in runners if runner.journal.current}
                self._divide(await in_thread(self._reader.read), runners, tickets)
                shares = self._outside_shares()
                if shares != {gpu.name: gpu.outside_share for gpu in self._core.node.gpus if gpu.outside_share}:
                    notify(OutsideGpuUseChanged(shares=shares))

    async def _wait_for_next_reading(self) -> None:
        for _ in range(SHORT_INTERVALS):
            await asyncio.sleep(self._settings.gpu_sample_interval / SHORT_INTERVALS)
            young_since = time.time() - YOUNG_SECONDS
            for runner in self._runners():
                if (job := runner.journal.current) and job.started_at > young_since and self._has_gpus(runner):
                    return

    def _has_gpus(self, runner: AllocationRunner) -> bool:
        record = self._core.allocations.get(runner.name)
        return bool(record and record.allocation.gpus)

    def _outside_shares(self) -> dict[str, float]:
        return {name: state.outside_share for name, state in self._states.items() if state.outside_share}

    def _shares_of(self, gpu: str) -> dict[str, float]:
        """The share of the GPU that each runner has."""
        records = self._core.allocations.items()
        return {name: part.share for name, record in records for part in record.allocation.gpus if part.gpu == gpu}

    def _divide(
        self, readings: dict[str, GpuReading], runners: list[AllocationRunner], tickets: dict[str, int]
    ) -> None:
        self._find_roots()
        job_ids = {runner.name: runner.journal.current.job for runner in runners if runner.journal.current}
        of_jobs: dict[str, list[JobReading]] = {}
        for name, reading in readings.items():
            state = self._states[name]
            shares = self._shares_of(name)
            self._note_owners(state, reading, has_jobs=bool(shares))
            self._note_outside_use(state, reading, shares)
            on_gpu = {
                one: gpu_attribution.job_reading(reading, state.owners, one, share == 1, state.outside_bytes)
                for one, share in shares.items()
            }
            over = [one for one in shares if (on_gpu[one].memory_bytes or 0) > state.gpu.bytes_of(shares[one]) > 0]
            for runner_name, found in on_gpu.items():
                found.overused_by = next((job_ids.get(one) for one in over if one != runner_name), None)
                of_jobs.setdefault(runner_name, []).append(found)
        self._jobs = {name: job for name, job in self._jobs.items() if tickets.get(name) == job.ticket}
        for runner in runners:
            record = self._core.allocations.get(runner.name)
            if record and runner.name in of_jobs and runner.name in tickets:
                self._tell_launcher(runner, tickets[runner.name], of_jobs[runner.name], len(record.allocation.gpus))

    def _find_roots(self) -> None:
        roots: dict[int, str] = {}
        for runner in self._runners():
            job = runner.journal.current
            container = self._container_pid(runner.name, job.ticket) if job else None
            roots |= dict.fromkeys(filter(None, (runner.connection.pid, container)), runner.name)
        if roots != self._roots:  # A process that seemed to be outside may belong to one of the new ones.
            for state in self._states.values():
                state.owners = {pid: one for pid, one in state.owners.items() if not read_process_stat(pid)}
        self._roots = roots

    def _note_owners(self, state: _GpuState, reading: GpuReading, has_jobs: bool) -> None:
        owners: dict[int, Owner] = {}
        for pid in reading.process_memory or ():
            owner = state.owners.get(pid) or gpu_attribution.find_owner(pid, self._roots, self._may_be_hidden)
            # A hidden process that is there while the GPU has no job stays known as an outside one.
            owners[pid] = Other.OUTSIDE if owner is Other.HIDDEN and not has_jobs else owner
        state.owners = owners

    def _note_outside_use(self, state: _GpuState, reading: GpuReading, shares: dict[str, float]) -> None:
        size = state.gpu.memory_bytes
        if not (size and (use := gpu_attribution.outside_use(reading, state.owners, shares))):
            return
        state.outside_bytes, utilization = use
        allowance = min(self._settings.gpu_outside_allowance, size // 4)
        counts = state.outside_bytes > allowance or utilization >= BUSY_UTILIZATION
        steps = math.ceil(OUTSIDE_STEPS * state.outside_bytes / size) if counts else 0
        state.recent_shares.append(min(1, steps / OUTSIDE_STEPS))
        # The share rises only as far as all recent readings agree, and falls in the same way.
        share = max(state.outside_share, min(state.recent_shares))
        share = min(share, max(state.recent_shares))
        if share != state.outside_share:
            log.info("processes outside Refab use %.0f%% of %s", 100 * share, state.gpu.name)
        state.outside_share = share

    def _tell_launcher(self, runner: AllocationRunner, ticket: int, readings: list[JobReading], gpus: int) -> None:
        """Samples are sent in batches, since waking a launcher costs more than a sample. A new peak is sent at once."""
        now = time.monotonic()
        age = max(0, time.time() - runner.journal.current.started_at) if runner.journal.current else 0
        first_seconds = min(age, self._settings.gpu_sample_interval)
        job = self._jobs.setdefault(runner.name, _JobState(ticket, sampled_at=now - first_seconds))
        memory = max((one.memory_bytes for one in readings if one.memory_bytes is not None), default=None)
        known = [one.utilization for one in readings if one.utilization is not None]
        sample = GpuSample(
            seconds=now - job.sampled_at,
            memory_bytes=memory,
            utilization=sum(known) / gpus if len(known) == gpus else None,
            is_of_whole_device=any(one.is_of_whole_device for one in readings),
            note=next((one.note for one in readings if one.note), None),
            overused_by=readings[0].overused_by,  # A job that shares a GPU has no other.
        )
        job.unsent.append(sample)
        job.sampled_at = now
        is_urgent = (memory or 0) > job.peak or sample.overused_by != job.overused_by
        job.overused_by = sample.overused_by
        if is_urgent or now - job.sent_at >= interval(age):
            if runner.connection.can_measure_gpus:
                idle = (self._settings.gpu_idle_warning, self._settings.gpu_idle_timeout)
                runner.connection.order("gpu", ticket, job.unsent, *idle)
            job.peak = max(job.peak, memory or 0)
            job.sent_at = now
            job.unsent = []
