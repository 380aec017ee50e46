"""Stands between the core and the launchers for the jobs that have files or software, and lets all others pass.

Such a job reaches its launcher once its folder is ready, and its exit reaches the core once its outputs are delivered.
"""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from nats.aio.client import Client

from refab_common.bus.responder import answering
from refab_common.bus.rpc import ask
from refab_common.contracts.base import Notice, Request
from refab_common.contracts.events import Batch
from refab_common.contracts.files import SUBMIT_SIDE
from refab_common.contracts.jobs import Outcome, Run
from refab_common.contracts.resources import Allocation, Node
from refab_common.errors import RefabError
from refab_common.settings import RuntimeSettings
from refab_common.system.listings import Which
from refab_common.system.unix_users import NoUnixUser
from refab_worker.domain import effects
from refab_worker.domain.core import WorkerCore
from refab_worker.execution.launcher_pool import LauncherPool
from refab_worker.launcher.attempt import Variables
from refab_worker.staging.attempt import StagedAttempt, StagingSettings
from refab_worker.staging.attempt_directory import AttemptDirectory, StagingState
from refab_worker.staging.file_transfer import FileTransfer
from refab_worker.staging.scratch import Scratch
from refab_worker.staging.software import ContainerAccess, Software, memory_of
from refab_worker.staging.submit_side import SubmitSide
from refab_worker.threads import in_thread

log = logging.getLogger(__name__)


class Host(Protocol):
    core: WorkerCore
    settings: RuntimeSettings
    tasks: asyncio.TaskGroup
    committed: asyncio.Condition
    ready: asyncio.Event
    client: Client
    folder: Path
    node_name: str

    def notify(self, *notices: Notice) -> None: ...

    def devices_of(self, allocation: Allocation) -> tuple[Variables, list[Path]]: ...

    def environment(self, digest: str) -> tuple[Path, Callable[[], Coroutine[Any, Any, object]] | None]: ...


class StagingManager:
    def __init__(self, host: Host, shifts: LauncherPool, settings: StagingSettings) -> None:
        self._host, self._shifts, self._settings = host, shifts, settings
        self._scratch = Scratch(settings.scratch_dir, host.folder, host.node_name)
        self._courier = FileTransfer(host.folder / "cache", settings.cache_size, self._ask)
        self._software = Software(settings.container_runtime)
        self._is_submit_side = False
        self._trips: dict[str, dict[int, tuple[StagedAttempt, asyncio.Task[None]]]] = {}
        self._endings: dict[str, effects.LauncherReported] = {}
        """Of shifts whose last job is still being collected."""

    async def _ask(self, query: Request[Any]) -> Any:
        await self._host.ready.wait()
        return await ask(self._host.client, query, retry_timeout=0)

    def describe(self, node: Node) -> Node:
        """Adds what the node can do. It blocks."""
        labels = self._software.labels() | ({SUBMIT_SIDE: ""} if self._settings.submit_side else {}) | node.labels
        self._is_submit_side = SUBMIT_SIDE in labels
        disk = node.disk_bytes or shutil.disk_usage(self._scratch.folder).free
        return node.model_copy(update={"labels": labels, "disk_bytes": disk})

    def remove_leftovers(self) -> None:
        notes = (trip.note for trips in self._trips.values() for trip, _ in trips.values())
        for folder in self._scratch.leftovers(notes):
            in_thread(AttemptDirectory(folder).remove)

    async def serve_submit_side(self) -> None:
        if self._is_submit_side:
            side = SubmitSide(self._courier, self._settings.shared_folder_patience, self._host.settings.allow_root_jobs)
            try:
                async with answering(self._host.settings, SUBMIT_SIDE, side.answers()):
                    await asyncio.Future()
            finally:
                side.long_operations.cancel()

    # From the core

    def launch(self, effect: effects.Launch) -> None:
        staged = [batch for batch in effect.batches if batch.program.staged]
        plain = tuple(batch for batch in effect.batches if not batch.program.staged)
        self._shifts.launch(replace(effect, batches=plain) if staged else effect)
        for batch in staged:
            for run in batch.runs:
                which = Which(run.job, run.attempt, self._host.node_name)
                folder, program = self._scratch.own(effect.shift, run.ticket), batch.program.model_dump_json()
                note = StagingState(shift=effect.shift, ticket=run.ticket, which=which, program=program, folder=folder)
                self._begin(note, effect)

    def adopt(self, effect: effects.Adopt) -> None:
        shift = self._host.core.allocations.get(effect.shift)
        for ticket in shift.jobs.keys() - self._trips.get(effect.shift, {}).keys() if shift else ():
            try:
                self._begin(self._scratch.read_note(effect.shift, ticket), None)
            except (OSError, ValueError):  # It is a plain job, or one that never reached its launcher.
                continue
        self._shifts.adopt(effect)

    def recall(self, effect: effects.Recall) -> None:
        for ticket, (trip, _) in self._trips.get(effect.shift, {}).items():
            if effect.stop and ticket in effect.tickets:
                trip.stopped_as = "stopped"
        self._shifts.recall(effect)

    def end(self, effect: effects.StopRunner) -> None:
        for trip, _ in self._trips.get(effect.shift, {}).values():
            trip.stopped_as = trip.stopped_as or "interrupted"
        self._shifts.end(effect)

    # From launchers

    def screen(self, report: effects.LauncherReported) -> effects.LauncherReported:
        """What of the report the core may hear now."""
        if not (trips := self._trips.get(report.shift)):
            return report
        passing = tuple(exit for exit in report.exited if exit.ticket not in trips)
        for exit in report.exited:
            if exit.ticket in trips and not trips[exit.ticket][0].exited.done():
                trips[exit.ticket][0].exited.set_result(exit)
        for ticket, (trip, task) in list(trips.items()):
            has_left = (report.ended or ticket in report.returned) and not trip.exited.done()
            if has_left or not report.complete:  # A reboot may have cost its files their last blocks.
                task.cancel()
                self._forget(trip)
                self._host.tasks.create_task(self._clear(trip))
        if report.ended and trips:
            self._endings[report.shift] = effects.LauncherReported(shift=report.shift, ended=True)
        return report.model_copy(update={"exited": passing, "ended": report.ended and not trips})

    # Trips

    def _begin(self, note: StagingState, launch: effects.Launch | None) -> None:
        trip = StagedAttempt(note, self._courier)
        task = self._host.tasks.create_task(self._make(trip, launch))
        self._trips.setdefault(note.shift, {})[note.ticket] = trip, task

    def _forget(self, trip: StagedAttempt) -> None:
        del self._trips[trip.note.shift][trip.note.ticket]
        if not self._trips[trip.note.shift]:
            del self._trips[trip.note.shift]

    async def _make(self, trip: StagedAttempt, launch: effects.Launch | None) -> None:
        shift, ticket = trip.note.shift, trip.note.ticket
        try:
            if launch:
                await self._hand_over(trip, launch)
            exit = await trip.collect(await self._watch(trip))
        except Exception as error:  # It must cost this job, and not the node.
            if not isinstance(error, RefabError):
                log.exception("the files of job %s failed", trip.note.which.job)
            if trip.exited.done():
                exit = trip.exited.result()._replace(outcome="undelivered", detail=repr(error)[:2000])
            else:
                outcome: Outcome = "no-unix-user" if isinstance(error, NoUnixUser) else "missing-input"
                exit = effects.Exit(ticket, time.time(), outcome, None, str(error)[:2000], None, 0, 0)
        self._forget(trip)
        self._host.notify(effects.LauncherReported(shift=shift, exited=(exit,)))
        if shift not in self._trips and (ending := self._endings.pop(shift, None)):
            self._host.notify(ending)
        await self._clear(trip)

    async def _hand_over(self, trip: StagedAttempt, launch: effects.Launch) -> None:
        program = await trip.prepare(self._scratch, self._host.settings.allow_root_jobs)
        if trip.spec.conda:
            program = await in_thread(partial(self._software.in_conda, program, trip.spec.conda, trip.note.user))
        elif trip.spec.container:
            environment, fetch = self._host.environment(program.environment) if program.environment else (None, None)
            if fetch:
                await fetch()
            devices = await in_thread(partial(self._host.devices_of, launch.allocation))
            setting = ContainerAccess(trip.home.folder, *devices, environment, trip.note.user)
            program = await in_thread(partial(self._software.in_container, program, trip.spec, setting))
        await in_thread(partial(self._scratch.write_note, trip.note))
        run = Run(ticket=trip.note.ticket, job=trip.note.which.job, attempt=trip.note.which.attempt)
        self._shifts.launch(replace(launch, batches=(Batch(program=program, runs=(run,)),)))

    async def _watch(self, trip: StagedAttempt) -> effects.Exit:
        async def keep_to_disk() -> None:
            if await trip.outgrows_disk():
                self._shifts.recall(effects.Recall(trip.note.shift, [trip.note.ticket], stop=True))

        async def measure_container() -> None:
            pid: int | None = None
            pause = 0.1
            while is_detached:
                await asyncio.sleep(pause := min(pause * 1.2, 2))
                if pid := pid or await in_thread(partial(self._software.find_container, trip.home.folder, user)):
                    trip.container_peak = max(trip.container_peak, await in_thread(partial(memory_of, pid)))

        is_detached, user = trip.spec.container and self._software.detaches, trip.note.user
        async with asyncio.TaskGroup() as tasks:
            session_tasks = (
                keep_to_disk(),
                measure_container(),
                trip.follow_credentials(self._settings.credential_interval),
            )
            watchers = [tasks.create_task(duty) for duty in session_tasks]
            exit = await trip.exited
            for watcher in watchers:
                watcher.cancel()
        if is_detached:  # A killed client leaves its container running.
            await in_thread(partial(self._software.remove_container, trip.home.folder, user))
        return exit

    async def _clear(self, trip: StagedAttempt) -> None:
        """Only once its end is committed, since a later worker would have to collect it again."""

        def is_reported() -> bool:
            shift = self._host.core.allocations.get(trip.note.shift)
            return not (shift and trip.note.ticket in shift.jobs)

        async with self._host.committed:
            await self._host.committed.wait_for(is_reported)
        await in_thread(partial(self._scratch.remove, trip.note))
