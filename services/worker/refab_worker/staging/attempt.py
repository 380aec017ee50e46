"""The file work for one staged attempt: before its command starts, while it runs, and after it has ended.

`state.which` names the attempt by its job, number and node, and fills placeholders such as `{job}` in paths. A
*listing* is a file in the file store that describes a tree of files, and is passed around as its digest.
"""

import asyncio
import json
import logging
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from refab_common.contracts.base import Notice
from refab_common.contracts.files import STDIN, Results
from refab_common.contracts.jobs import JobSpec, Program
from refab_common.contracts.streams import Streams, literal
from refab_common.contracts.transfers import AwaitOutputs, DeliverOutputs, ReadCredentials, StoreInputs
from refab_common.errors import BadInput, FileStoreFull, RefabError, StorageLimitReached, Unreachable
from refab_common.escaped_bytes import escape_bytes, restore_bytes, show_bytes
from refab_common.job_environment.process_settings import parse_umask
from refab_common.system.listings import Found, Unpacking
from refab_common.system.shared_folders import is_same_folder
from refab_common.system.threads import Result, in_thread, in_thread_as
from refab_common.system.unix_users import choose_user
from refab_worker.domain.effects import CollectFiles
from refab_worker.domain.notices import DiskExceeded, FilesCollected
from refab_worker.file_transfer import FileTransfer
from refab_worker.staging.attempt_directory import AttemptDirectory
from refab_worker.staging.scratch import Scratch, StagingState

DISK_CHECK_SECONDS = 1.0
MAX_DETAIL_LENGTH = 2000
MAX_LISTED_PROBLEMS = 3

log = logging.getLogger(__name__)


class StagedAttempt:
    """One attempt of a staged job on this node. It owns the attempt's directory, and `StagingManager` drives it."""

    task: asyncio.Task[None]
    """The task in which `StagingManager` takes the attempt through its steps."""

    def __init__(self, state: StagingState, transfer: FileTransfer) -> None:
        self.state = state
        self._transfer = transfer
        self.program = Program.model_validate_json(state.program)
        assert self.program.staged
        self.spec: JobSpec = self.program.staged
        self._notice_ids: dict[str, Any] = {"runner": state.runner, "ticket": state.ticket}
        """The fields that name the attempt in a notice to the core."""
        self._which = state.which._asdict()
        """The fields that name the attempt in a request to the submit side."""
        self.collection = asyncio.Future[CollectFiles]()
        """The core's request for the attempt's files, which comes when the command has ended."""
        self.is_stopping = False
        """Once this is set, the attempt no longer waits for a submit side that is away, or for a full file store."""
        self.container_peak = 0
        self.container_pid: int | None = None

    @property
    def _directory(self) -> AttemptDirectory:
        return AttemptDirectory(self.state.folder)

    def _as_user(self, call: Callable[..., Result], *args: object) -> asyncio.Future[Result]:
        return in_thread_as(self.state.user, call, *args)

    # Before the command starts

    async def prepare(self, scratch: Scratch, allow_root: bool, environment: Path | None) -> Program:
        """Makes and fills the attempt's directory. Returns the program that the launcher is to run in it."""
        program, spec = self.program, self.spec
        if environment:
            umask = parse_umask(json.loads(await in_thread(environment.read_bytes)))
            self.state = self.state.model_copy(update={"umask": umask})
        if user := await in_thread(choose_user, program.unix_user, allow_root):
            folder = scratch.folder_for_other_user(self.state.folder)
            self.state = self.state.model_copy(update={"user": user, "folder": folder})
        directory = self._directory
        await in_thread(directory.make, user)
        variables = program.variables | {name: str(directory.credentials / name) for name in spec.credentials}
        if spec.credentials:
            await self._renew_credentials()
        if spec.folder_inode is not None and await self._as_user(self._shares_folder):
            spec = self._run_in_place()
            program = self.program
            variables["_CONDOR_SCRATCH_DIR"] = str(directory.sandbox)
        if not spec.has_sandbox:
            return program.model_copy(update={"variables": variables})
        # Some inputs were stored when the job was submitted. The submit side reads the others now.
        late_inputs = (await self._transfer.ask(StoreInputs(**self._which))).listing if spec.unstored_inputs else None
        await self._unpack(spec.stored_inputs, late_inputs)
        executable = self.state.which.fill(spec.program_file.target) if spec.program_file else None
        inputs = await self._as_user(directory.record_inputs, executable)
        self.state = self.state.model_copy(update={"inputs": inputs})
        await self._unpack(program.checkpoint)  # It comes last, so that its files count as the job's own.
        changes = {
            "command": (f"./{executable}", *program.command[1:]) if executable else program.command,
            "folder": str(directory.sandbox),
            "variables": variables | dict.fromkeys(("REFAB_SANDBOX", "_CONDOR_SCRATCH_DIR"), str(directory.sandbox)),
            "streams": self._local_streams(),
            "stop_signal": signal.Signals[spec.checkpoint_signal].value if spec.checkpoint_signal else None,
        }
        return program.model_copy(update=changes)

    def _shares_folder(self) -> bool:
        """Whether this node sees the folder that the job was submitted from, with all the job's inputs."""
        folder = Path(restore_bytes(self.spec.folder))
        program = self.spec.program_file
        try:
            if program and not (folder / self.state.which.fill(program.source)).stat().st_mode & 0o111:
                return False  # Only the copy in a sandbox is made executable.
            inputs = [folder / self.state.which.fill(one.source) for one in self.spec.all_inputs if not one.optional]
            is_shared = is_same_folder(folder, self.spec.folder_inode, self.spec.folder_machine)
            return is_shared and all(path.exists() for path in inputs)
        except OSError:
            return False

    def _run_in_place(self) -> JobSpec:
        """Gives up the sandbox. The state changes too, since a worker that restarts collects the files by it."""
        self.spec = self.spec.in_place()
        self.program = self.program.model_copy(update={"staged": self.spec})
        self.state = self.state.model_copy(update={"program": self.program.model_dump_json()})
        return self.spec

    async def _unpack(self, *listings: str | None) -> None:
        with Unpacking(self._directory.sandbox, durable=False, user=self.state.user) as unpacking:
            for listing in listings:
                await self._transfer.unpack(listing, unpacking)
            await in_thread(unpacking.finish)

    def _local_streams(self) -> Streams | None:
        """A sandboxed job's stdout and stderr go to files on the node, and are delivered when it ends."""
        if not (given := self.program.streams):
            return None
        folder = literal(str(self.state.folder))
        return Streams(
            stdin=given.stdin and (given.stdin if given.stdin == "/dev/null" else STDIN),
            stdout=given.stdout and f"{folder}/stdout",
            stderr=given.stderr and f"{folder}/{'stdout' if given.stderr == given.stdout else 'stderr'}",
        )

    async def _renew_credentials(self) -> None:
        reply = await self._transfer.ask(ReadCredentials(**self._which))
        await self._as_user(self._directory.write_credentials, reply.contents)

    # While the command runs

    async def keep_credentials_fresh(self, interval: float) -> None:
        while self.spec.credentials:
            await asyncio.sleep(interval)
            try:
                await self._renew_credentials()
            except RefabError as error:
                log.warning("job %s keeps the credentials that it has: %s", self.state.which.job, error)

    async def watch_disk(self, notify: Callable[[Notice], None]) -> None:
        """Tells the core if the sandbox outgrows the job's request. Measuring takes at most 1% of the time."""
        pause = DISK_CHECK_SECONDS
        while limit := self.spec.disk_bytes:
            await asyncio.sleep(pause)
            began = time.monotonic()
            used = await self._as_user(self._directory.used_bytes)
            if used > limit:
                notify(DiskExceeded(**self._notice_ids, used_bytes=used, limit_bytes=limit))
                return
            pause = max(DISK_CHECK_SECONDS, 100 * (time.monotonic() - began))

    # After the command has ended

    async def collect(self, wanted: CollectFiles) -> FilesCollected:
        """Stores and delivers the files that the core has asked for, and says how that went."""
        problems: list[str] = []
        checkpoint = outputs = None
        found_all = unreachable = over_storage_limit = False
        try:
            if wanted.checkpoint:
                checkpoint = await self._store_checkpoint(problems)
            if wanted.outputs and self.spec.has_sandbox:
                outputs = await self._store_outputs(problems)
            elif wanted.outputs:
                await self._check_shared_outputs(wanted.succeeded, problems)
            found_all = not problems
            await self._deliver(outputs if self.spec.deliver else None, wait=wanted.outputs)
        except RefabError as error:
            problems.append(str(error))
            unreachable = isinstance(error, Unreachable) or (isinstance(error, FileStoreFull) and self.is_stopping)
            over_storage_limit = isinstance(error, StorageLimitReached)
        return FilesCollected(
            **self._notice_ids,
            at=time.time(),
            results=Results(outputs=outputs, checkpoint=checkpoint, problem=_summary(problems)),
            files_missing=not found_all,
            unreachable=unreachable,
            over_storage_limit=over_storage_limit,
            container_peak_bytes=self.container_peak,
        )

    async def _store(self, found: Found, problems: list[str] | None = None) -> str:
        return await self._transfer.store(
            self.state.which.job, found, self.state.user, problems, wait_for_room=lambda: not self.is_stopping
        )

    async def _store_checkpoint(self, problems: list[str]) -> str | None:
        """Stores all of the checkpoint's files, or none of them."""
        if names := self.spec.checkpoint_files:
            found = await self._as_user(
                self._directory.named_files, [(name, name) for name in map(restore_bytes, names)], problems
            )
        else:
            found = await self._as_user(
                lambda: self._directory.new_files(self.state.inputs, recursive=True, problems=problems)
            )
        if problems or not found:
            problems[:] = [f"no checkpoint was kept, since {problems[0] if problems else 'it made no file'}"]
            return None
        return await self._store(found.items())

    async def _store_outputs(self, problems: list[str]) -> str | None:
        found = await self._as_user(self._directory.outputs, self.spec, self.state.which, self.state.inputs, problems)
        return await self._store(found.items(), problems) if found else None

    async def _check_shared_outputs(self, succeeded: bool, problems: list[str]) -> None:
        """A job without a sandbox writes to a shared folder, where the submit side may see its outputs only later."""
        names = [self.state.which.fill(output.source) for output in self.spec.outputs if not output.optional]
        folder = Path(restore_bytes(self.spec.folder))
        sizes = await self._as_user(lambda: {escape_bytes(name): _size(folder / name) for name in names})
        problems += [f"it did not make {name}" for name, size in sizes.items() if size is None]
        if names and self.spec.deliver and succeeded and not problems:
            query = AwaitOutputs(**self._which, sizes={name: size or 0 for name, size in sizes.items()})
            await self._transfer.ask(query, keep_waiting=lambda: not self.is_stopping)

    async def _deliver(self, outputs: str | None, wait: bool) -> None:
        """Has the submit side write the outputs, stdout and stderr. `wait` says whether to wait while it is away."""
        found = await self._as_user(self._directory.streams)
        streams = await self._store(found.items()) if found else None
        if outputs or streams:
            query = DeliverOutputs(**self._which, outputs=outputs, streams=streams, umask=self.state.umask)
            try:
                await self._transfer.ask(query, keep_waiting=lambda: wait and not self.is_stopping)
            except BadInput as error:
                raise BadInput(f"the submit side did not take its files: {error}") from None


def _summary(problems: list[str]) -> str | None:
    text = show_bytes("; ".join(problems[:MAX_LISTED_PROBLEMS]))[:MAX_DETAIL_LENGTH]
    if len(problems) > MAX_LISTED_PROBLEMS:
        text += f" (and {len(problems) - MAX_LISTED_PROBLEMS} more)"
    return text or None


def _size(path: Path) -> int | None:
    """None if the file does not exist. A folder counts as empty."""
    try:
        return 0 if path.is_dir() else path.stat().st_size
    except OSError:
        return None
