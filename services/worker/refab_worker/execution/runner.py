"""Runs the jobs of one allocation on one launcher, and cleans up if that launcher dies.

The worker sends the launcher *orders*, and reads what has happened from the launcher's *journal* file.
`refab_worker.launcher` lists both. A `Batch` is a group of jobs that share one program, and its *environment file*
holds the submitter's environment variables.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from refab_common.contracts.events import Batch
from refab_common.contracts.resources import Allocation
from refab_common.contracts.usage import Overuse
from refab_common.escaped_bytes import restore_bytes
from refab_common.system.folders import remove_tree
from refab_common.system.sockets import socket_folder
from refab_common.system.threads import in_thread
from refab_worker.devices.access import DeviceAccess, DeviceGrant
from refab_worker.domain.notices import Exit, LauncherReported
from refab_worker.execution.job_tokens import JobTokens
from refab_worker.execution.journal import CurrentJob, Journal
from refab_worker.execution.launcher_connection import INHERITED_MARKS, LauncherConnection, own_variables
from refab_worker.execution.orphans import RUNNER_MARK, end_orphans
from refab_worker.execution.python_calls import (
    LARGEST_RESULT_IN_JOURNAL,
    RESULTS_FOLDER,
    CallInputs,
    CallResults,
    CombinedUploads,
    FetchedCalls,
)
from refab_worker.execution.slurm_path import slurm_path_variable, with_step_daemon
from refab_worker.execution.temporary_folders import TemporaryFolders
from refab_worker.file_cache import FileCache
from refab_worker.file_transfer import FileTransfer
from refab_worker.output.spool import Spool
from refab_worker.output.usage import UsageSender

PROGRAM_FIELDS = {"time_limit", "terminal", "stop_signal", "warning_signal", "profile"}
"""The fields of a `Program` that go to the launcher as they are."""

DEFAULT_OVERUSE = Overuse().model_dump()

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunnerContext:
    """What the code that runs jobs needs from the rest of the worker."""

    node: str
    folder: Path
    """The worker's data folder."""
    allow_root_jobs: bool
    spool: Spool
    usage: UsageSender
    files: FileCache
    transfer: FileTransfer
    result_uploads: CombinedUploads
    access: DeviceAccess
    job_tokens: JobTokens
    temporary_folders: TemporaryFolders
    start_task: Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]
    source: Callable[[], str]
    """Returns the worker's name on the bus, which is known only once its database is open."""
    report: Callable[[LauncherReported], None]
    """Passes a launcher's report on to the core."""
    on_terminal_change: Callable[[], object]


class AllocationRunner:
    """One launcher at work for one allocation. It owns the launcher's journal, and reports what it reads there.

    `LauncherPool` creates it, passes it the core's effects, and takes the launcher back when the runner has ended.
    """

    def __init__(self, name: str, connection: LauncherConnection, context: RunnerContext) -> None:
        self.name = name
        self.connection = connection
        self._context = context
        self._mark = f"{context.source()}/{name}"
        """The value of `RUNNER_MARK` in its jobs' environment."""
        self.address = socket_folder(context.folder) / name
        """Where the launcher listens for a restarted worker."""
        self.journal = Journal(context.folder / "journals" / name, context.node)
        self._temporary_prefix = context.temporary_folders.prefix(name)
        self.ended = False
        self.stopping = False
        self.terminal_is_full = False
        """Whether the running job's terminal takes no more keys for now."""
        self._unsent: list[Batch] = []
        """The first of these batches waits for its files, and the others wait behind it."""
        self._call_inputs = CallInputs(context.transfer, context.start_task)
        results = context.folder / RESULTS_FOLDER / name
        self.reports = CallResults(
            results, context.transfer, context.result_uploads, context.start_task, context.report
        )
        """Every report about this runner goes through it, so that none overtakes one that waits for an upload."""

    def begin(self, allocation: Allocation) -> None:
        """Tells a launcher that has been idle which allocation it serves from now on."""
        if self._context.access.grant_blocks(allocation):  # Granting these devices takes time, so it needs a thread.
            self.connection.paused = True
            self._context.start_task(self._serve_when_granted(allocation))
        else:
            self._serve(self._context.access.grant(self.name, allocation))

    def _serve(self, grant: DeviceGrant) -> None:
        # Marks are environment variables by which a supervisor or a later worker finds these processes.
        marks = {**own_variables(*INHERITED_MARKS), RUNNER_MARK: self._mark}
        variables = {**grant.variables, **self._context.job_tokens.variables, **marks}
        paths = (self.journal.path, self.address, self._context.spool.folder)
        self.connection.order_first("serve", *map(str, paths), variables, grant.cgroups, grant.sockets)

    async def _serve_when_granted(self, allocation: Allocation) -> None:
        try:
            self._serve(await in_thread(self._context.access.grant, self.name, allocation))
        except Exception as error:  # No job may start without its limits, or unaware of its devices.
            log.error("the devices of allocation %s are not ready, so its jobs are returned: %s", allocation.id, error)
            self.connection.close()
        if self.ended:  # The launcher died meanwhile, so the runner may have been forgotten before it had its cgroups.
            self._context.access.revoke(self.name)

    def enqueue(self, batches: tuple[Batch, ...], allocation: Allocation) -> None:
        """Sends jobs to the launcher in order, each once its environment file is on this node."""
        ready = []
        for batch in batches:
            if self._unsent:
                self._unsent.append(batch)
            elif batch.program.call or self._lacks_environment(batch):
                self._unsent.append(batch)
                self._context.start_task(self._send_when_fetched(allocation))
            else:
                ready.append(batch)
        self._send(ready, allocation)

    def _lacks_environment(self, batch: Batch) -> bool:
        return bool(batch.program.environment and not self._context.files.has(batch.program.environment))

    async def _send_when_fetched(self, allocation: Allocation) -> None:
        while self._unsent and not (self.ended or self.stopping):
            if environment := self._unsent[0].program.environment:
                await self._context.files.try_fetch(environment)  # Without it, the launcher fails the job and says why.
            if self._unsent[0].program.call:
                await self._send_calls(self._unsent[0], allocation)
                del self._unsent[0]
            else:
                self._send([self._unsent.pop(0)], allocation)

    async def _send_calls(self, batch: Batch, allocation: Allocation) -> None:
        self.reports.shape = allocation.shape
        groups = await self._call_inputs.fetch(batch)
        if self.ended:
            self._call_inputs.release()
        elif not self.stopping:
            with suppress(OSError):  # On a full disk, the launcher fails the calls and says why.
                self.reports.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.connection.order_all(self._run_order(batch, allocation, calls) for calls in groups)

    def _send(self, batches: list[Batch], allocation: Allocation) -> None:
        if not (self.ended or self.stopping):
            self.connection.order_all(self._run_order(batch, allocation) for batch in batches)

    def _run_order(self, batch: Batch, allocation: Allocation, calls: FetchedCalls | None = None) -> tuple[object, ...]:
        program = batch.program
        runs = calls.runs if calls else batch.runs
        overuse = program.overuse.model_dump() if program.overuse else DEFAULT_OVERUSE
        variables = program.variables | slurm_path_variable(program, self._context.folder)
        description = program.model_dump(include=PROGRAM_FIELDS) | {
            "command": list(map(restore_bytes, with_step_daemon(program.command, variables))),
            "folder": restore_bytes(program.folder),
            "streams": program.streams and program.streams.for_launcher(),
            "environment": str(self._context.files.path(program.environment)) if program.environment else None,
            "variables": {restore_bytes(name): restore_bytes(value) for name, value in variables.items()},
            "limits": {"memory_bytes": allocation.memory_bytes, "cpus": allocation.cpus, **overuse},
            "unix_user": program.unix_user,
            "allow_root": self._context.allow_root_jobs,
        }
        if self.connection.can_exec:  # A launcher of the first release would fail on the field.
            description["job_tokens"] = self._context.job_tokens.by_job(runs)
            description["temporary_prefix"] = self._temporary_prefix
        if program.max_processes:
            description["max_processes"] = program.max_processes
        if allocation.gpus and self.connection.can_measure_gpus:
            description["gpus"] = self._context.access.gpu_grant(allocation)
        if program.call and calls:
            description["call"] = program.call.model_dump(include={"executor", "other_pythons"}) | {
                "files": calls.files,
                "problem": calls.problem,
                "results": str(self.reports.folder),
                "largest_result_in_journal": LARGEST_RESULT_IN_JOURNAL,
            }
        return "run", description, [(run.ticket, run.job, run.attempt) for run in runs]

    def read_journal(self) -> None:
        """Reports the journal's new lines. If they include the runner's end, `ended` is set."""
        update = self.journal.read()
        facts = {name: getattr(update, name) for name in ("started", "suspended", "exited", "returned", "ended")}
        if any(facts.values()):
            # `shift` is the stored name for a runner.
            report = LauncherReported.model_validate({"shift": self.name, **facts})
            self.reports.report(report, update.results, update.job_with_result)
            self._call_inputs.release(chain((exit[0] for exit in update.exited), update.returned))
        if update.has_output:
            self._context.spool.has_new_output.set()
        self._context.usage.add(update.samples)
        self.ended = update.ended

    def remove_call_files(self) -> None:
        self._call_inputs.release()
        if self.reports.folder.exists():
            in_thread(remove_tree, str(self.reports.folder))

    async def end_lost_job(self, job: CurrentJob, rebooted: bool) -> Exit:
        """Does what the dead launcher would have done for its job: ends its processes and closes its output."""
        log.warning("the launcher of job %s is gone; ending the job's processes", job.job)
        known_pids = {} if rebooted or job.pid is None else {job.pid: job.started_at, **job.children}
        await asyncio.to_thread(end_orphans, self._mark, known_pids, self.journal.cgroup)
        stdout, stderr = self._context.spool.seal(job.job, job.attempt)
        self._context.spool.has_new_output.set()
        peak = usage = None
        if job.sample and job.sample.usage:
            peak = job.sample.peak_memory_bytes
            usage = job.sample.usage.cut_short()
            self._context.usage.add([job.sample.model_copy(update={"usage": usage, "final": True})])
        detail = "lost in a reboot" if rebooted else "its launcher died"
        return Exit(job.ticket, time.time(), "lost", None, detail, peak, stdout, stderr, usage)
