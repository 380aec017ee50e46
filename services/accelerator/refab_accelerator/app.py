"""Runs the accelerator's core as a service."""

import asyncio
from functools import partial

from refab_accelerator import build_results
from refab_accelerator.domain.build_tools import RecordNodeLabels
from refab_accelerator.domain.core import AcceleratorCore
from refab_accelerator.domain.image_builds import CollectImageBuild
from refab_accelerator.domain.settings import AcceleratorSettings
from refab_common.bus.readers import Reader
from refab_common.bus.rpc import ask_until_answered
from refab_common.contracts.events import AllocationGranted, AllocationRefused, AllocationReleased, AllocationRequested
from refab_common.contracts.requests.accelerator import (
    FailedLoads,
    Files,
    FindUnusedFiles,
    Images,
    ListFailedLoads,
    ListImages,
)
from refab_common.core import handles
from refab_common.runtime.process import serve_terms
from refab_common.runtime.service import Service
from refab_common.settings import RuntimeSettings, from_environment
from refab_common.storage.store import Position


class Accelerator(Service[AcceleratorCore]):
    """The accelerator's process. It answers queries about images, and collects the results of image builds."""

    routine_events = (AllocationRequested, AllocationGranted, AllocationRefused, AllocationReleased)

    def is_unused(self) -> bool:
        return not self.core.has_regions

    def make_reader(self, position: Position, applied: dict[str, int]) -> Reader:
        self.notify(RecordNodeLabels(has_missed_nodes=bool(applied)))  # It then comes before the first event.
        return super().make_reader(position, applied)

    @handles
    async def list_images(self, query: ListImages) -> Images:
        return self.core.list_images(query.owner)

    @handles
    async def list_failed_loads(self, query: ListFailedLoads) -> FailedLoads:
        return self.core.failed_loads()

    @handles
    async def find_unused_files(self, query: FindUnusedFiles) -> Files:
        return self.core.unused_files(query.digests)

    def perform(self, effects: list[object]) -> None:
        for effect in effects:
            if isinstance(effect, CollectImageBuild):
                self.tasks.create_task(self._collect(effect))

    async def _collect(self, effect: CollectImageBuild) -> None:
        await self.ready.wait()
        self.notify(await build_results.collect(partial(ask_until_answered, self.client), effect))


async def serve(stop: asyncio.Event) -> None:
    """Waits for the lease, and runs a new `Accelerator` for each term in which this process is the leader."""
    settings = from_environment(AcceleratorSettings)
    runtime = from_environment(RuntimeSettings)
    await serve_terms(lambda: Accelerator(AcceleratorCore(settings), runtime), stop)
