"""Does the work around the commands of staged jobs: those with files, credentials, a conda environment or a container.

It only carries out effects and reports facts. `domain.staged_jobs` decides what the facts mean for a job's outcome.

A *runner* is one launcher process at work for one allocation. To *adopt* an attempt is to take it over from an earlier
worker process. An attempt's `which` holds its job, its number and its node.
"""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from refab_common.bus.responder import answering
from refab_common.compat import StrictTaskGroup
from refab_common.contracts.base import Duration, Model, Notice, Size
from refab_common.contracts.events import Batch
from refab_common.contracts.files import SUBMIT_SIDE
from refab_common.contracts.jobs import Run
from refab_common.contracts.resources import Node
from refab_common.errors import RefabError
from refab_common.settings import RuntimeSettings
from refab_common.system.listings import PathPlaceholders
from refab_common.system.threads import in_thread
from refab_common.system.unix_users import NoUnixUser
from refab_common.units import GIB
from refab_worker.domain import effects, notices
from refab_worker.execution.launcher_pool import LauncherPool
from refab_worker.execution.runner import RunnerContext
from refab_worker.file_transfer import FileTransfer
from refab_worker.staging.attempt import MAX_DETAIL_LENGTH, StagedAttempt
from refab_worker.staging.attempt_directory import AttemptDirectory
from refab_worker.staging.scratch import Scratch, StagingState
from refab_worker.staging.software import ContainerAccess, Software, memory_of
from refab_worker.staging.submit_side import SubmitSide

FAILED_INSIDE = "handling its files failed inside Refab; the worker's log has more"
NOT_WATCHED = "it was stopped, since the worker could not go on watching its files; the worker's log has more"

log = logging.getLogger(__name__)


class StagingSettings(Model):
    scratch_dir: Path | None = None
    cache_size: Size = 10 * GIB
    submit_side: bool = False
    credential_interval: Duration = 30.0
    shared_folder_patience: Duration = 60.0
    """How long the submit side waits for an output to appear in a shared folder."""
    container_runtime: str | None = None


@dataclass(eq=False)
class StagingManager:
    """The owner of the node's staged attempts, each of which has one task from its assignment until its end.

    The core's effects on runners pass through it on their way to the `LauncherPool`. It holds back a staged job until
    the job's folder is ready, and lets every other job through at once.
    """

    settings: StagingSettings
    context: RunnerContext
    launchers: LauncherPool
    transfer: FileTransfer
    notify: Callable[[Notice], None]

    def __post_init__(self) -> None:
        self._scratch = Scratch(self.settings.scratch_dir, self.context.folder, self.context.node)
        self._software = Software(self.settings.container_runtime)
        self._is_submit_side = False
        self._attempts: dict[tuple[str, int], StagedAttempt] = {}
        """By runner and ticket. An attempt stays here until the core discards it."""

    def describe(self, node: Node) -> Node:
        """Adds the node's free disk space, and the labels that say which software it has. This call blocks."""
        labels = self._software.labels() | ({SUBMIT_SIDE: ""} if self.settings.submit_side else {}) | node.labels
        self._is_submit_side = SUBMIT_SIDE in labels
        disk = node.disk_bytes or shutil.disk_usage(self._scratch.folder).free
        return node.model_copy(update={"labels": labels, "disk_bytes": disk})

    def remove_leftovers(self) -> None:
        """Deletes, in the background, what an earlier worker left of attempts that were not adopted."""
        for path in self._scratch.leftovers(attempt.state for attempt in self._attempts.values()):
            in_thread(AttemptDirectory(path).remove)

    async def serve_submit_side(self, runtime: RuntimeSettings) -> None:
        if self._is_submit_side:
            side = SubmitSide(self.transfer, self.settings.shared_folder_patience, runtime.allow_root_jobs)
            try:
                async with answering(runtime, SUBMIT_SIDE, side.answers()):
                    await asyncio.Future()
            finally:
                side.long_operations.cancel()

    def wrapped_words(self, runner: str, ticket: int) -> int:
        """The number of words in a job's own command if conda or a container runtime starts it, and otherwise 0."""
        attempt = self._attempts.get((runner, ticket))
        return len(attempt.program.command) if attempt and (attempt.spec.conda or attempt.spec.container) else 0

    def is_in_detached_container(self, runner: str, ticket: int) -> bool:
        attempt = self._attempts.get((runner, ticket))
        return bool(attempt and self._has_detached_container(attempt))

    def container_pid(self, runner: str, ticket: int) -> int | None:
        """The first process of a job's container, if that runs outside the launcher's process tree."""
        attempt = self._attempts.get((runner, ticket))
        return attempt.container_pid if attempt else None

    # Effects

    def launch(self, effect: effects.Launch) -> None:
        staged = [batch for batch in effect.batches if batch.program.staged]
        plain = tuple(batch for batch in effect.batches if not batch.program.staged)
        self.launchers.launch(replace(effect, batches=plain) if staged else effect)
        for batch in staged:
            for run in batch.runs:
                state = StagingState(
                    runner=effect.runner,
                    ticket=run.ticket,
                    which=PathPlaceholders(run.job, run.attempt, self.context.node),
                    program=batch.program.model_dump_json(),
                    folder=self._scratch.folder_for_own_user(effect.runner, run.ticket),
                )
                self._begin(state, effect)

    def adopt(self, effect: effects.Adopt) -> None:
        for ticket in effect.tickets:
            if (effect.runner, ticket) not in self._attempts:
                # A job has no state file if it is not staged, or if it never reached its launcher.
                with suppress(OSError, ValueError):
                    self._begin(self._scratch.read_state(effect.runner, ticket), launch=None)
        self.launchers.adopt(effect)

    def recall(self, effect: effects.Recall) -> None:
        for ticket in effect.tickets:
            if effect.stop and (attempt := self._attempts.get((effect.runner, ticket))):
                attempt.is_stopping = True
        self.launchers.recall(effect)

    def stop_runner(self, effect: effects.StopRunner) -> None:
        for (runner, _), attempt in self._attempts.items():
            if runner == effect.runner:
                attempt.is_stopping = True
        self.launchers.stop_runner(effect)

    def collect(self, effect: effects.CollectFiles) -> None:
        if not (attempt := self._attempts.get((effect.runner, effect.ticket))):
            self._fail(effect.runner, effect.ticket, "state-lost", "its files on the node were lost")
        elif not attempt.collection.done():
            attempt.collection.set_result(effect)

    def discard(self, effect: effects.DiscardStaging) -> None:
        if attempt := self._attempts.pop((effect.runner, effect.ticket), None):
            attempt.task.cancel()
            in_thread(self._scratch.remove, attempt.state)

    # One attempt's task

    def _begin(self, state: StagingState, launch: effects.Launch | None) -> None:
        """`launch` is None for an attempt that an earlier worker has already given to its launcher."""
        attempt = self._attempts[state.runner, state.ticket] = StagedAttempt(state, self.transfer)
        attempt.task = self.context.start_task(self._run(attempt, launch))
        self.notify(notices.AttemptStaged.of(state.runner, state.ticket, attempt.spec))

    async def _run(self, attempt: StagedAttempt, launch: effects.Launch | None) -> None:
        try:
            if launch:
                await self._prepare_and_launch(attempt, launch)
            is_watched = await self._watch(attempt)
            collection = await attempt.collection
            if self._has_detached_container(attempt):  # Killing `docker` or `podman` leaves its container running.
                await in_thread(self._software.remove_container, attempt.state.folder, attempt.state.user)
            collected = await attempt.collect(collection)
            if not is_watched:
                raise RefabError(NOT_WATCHED)
            self.notify(collected)
        except Exception as error:  # A fault here must fail only this job, and not the worker.
            if not isinstance(error, RefabError):
                log.exception("the files of job %s failed", attempt.state.which.job)
            detail = str(error) if isinstance(error, RefabError) else FAILED_INSIDE
            kind: notices.FailureKind = "no-unix-user" if isinstance(error, NoUnixUser) else "error"
            self._fail(attempt.state.runner, attempt.state.ticket, kind, detail[:MAX_DETAIL_LENGTH])

    def _fail(self, runner: str, ticket: int, kind: notices.FailureKind, detail: str) -> None:
        self.notify(notices.StagingFailed(runner=runner, ticket=ticket, at=time.time(), detail=detail, kind=kind))

    async def _prepare_and_launch(self, attempt: StagedAttempt, launch: effects.Launch) -> None:
        digest = attempt.program.environment
        environment = await self.context.files.try_fetch(digest) if digest else None
        program = await attempt.prepare(self._scratch, self.context.allow_root_jobs, environment)
        state, spec = attempt.state, attempt.spec
        if spec.conda:
            program = await in_thread(self._software.in_conda, program, spec.conda, state.user)
        elif spec.container:
            variables, device_files = await in_thread(self.context.access.variables_and_files, launch.allocation)
            temporary_parent = self.context.temporary_folders.parent
            access = ContainerAccess(state.folder, variables, device_files, environment, state.user, temporary_parent)
            program = await in_thread(self._software.in_container, program, spec, access)
        await in_thread(self._scratch.write_state, state)
        run = Run(ticket=state.ticket, job=state.which.job, attempt=state.which.attempt)
        self.launchers.launch(replace(launch, batches=(Batch(program=program, runs=(run,)),)))

    def _has_detached_container(self, attempt: StagedAttempt) -> bool:
        return bool(attempt.spec.container and self._software.detaches)

    async def _watch(self, attempt: StagedAttempt) -> bool:
        """Looks after a running attempt until the core asks for its files.

        If that fails, nothing enforces the job's disk limit. This then has the command stopped, and returns False.
        """
        try:
            async with StrictTaskGroup() as tasks:
                watchers = [
                    tasks.create_task(attempt.watch_disk(self.notify)),
                    tasks.create_task(attempt.keep_credentials_fresh(self.settings.credential_interval)),
                ]
                if self._has_detached_container(attempt):
                    watchers.append(tasks.create_task(self._measure_container(attempt)))
                await asyncio.shield(attempt.collection)  # A watcher that fails must not cancel it.
                for watcher in watchers:
                    watcher.cancel()
        except Exception:
            log.exception("watching job %s failed", attempt.state.which.job)
            self._fail(attempt.state.runner, attempt.state.ticket, "while-running", NOT_WATCHED)
            return False
        return True

    async def _measure_container(self, attempt: StagedAttempt) -> None:
        pid: int | None = None
        pause = 0.1
        while True:
            pause = min(pause * 1.2, 2)
            await asyncio.sleep(pause)
            pid = pid or await in_thread(self._software.find_container, attempt.state.folder, attempt.state.user)
            if pid:
                attempt.container_pid = pid
                attempt.container_peak = max(attempt.container_peak, await in_thread(memory_of, pid))
