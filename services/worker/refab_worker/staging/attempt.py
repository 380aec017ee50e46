"""All that a worker does around one attempt that has files or software: before it, while it runs, and after it."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from refab_common.contracts.base import Duration, Model, Size
from refab_common.contracts.files import STDIN, Results
from refab_common.contracts.jobs import JobSpec, Outcome, Program
from refab_common.contracts.streams import Streams, literal
from refab_common.contracts.transfers import AwaitOutputs, DeliverOutputs, ReadCredentials, StoreInputs
from refab_common.errors import BadInput, RefabError, Unreachable
from refab_common.system.listings import Unpacking
from refab_common.system.unix_users import choose_user
from refab_common.units import GIB, format_size
from refab_worker.domain.effects import Exit
from refab_worker.staging.attempt_directory import AttemptDirectory, StagingState
from refab_worker.staging.file_transfer import FileTransfer
from refab_worker.staging.scratch import Scratch
from refab_worker.threads import Result, in_thread, in_thread_as

ASKED_TO_STOP = ("stopped", "interrupted", "time-limit")
DISK_SECONDS = 1.0

log = logging.getLogger(__name__)


class StagingSettings(Model):
    scratch_dir: Path | None = None
    cache_size: Size = 10 * GIB
    submit_side: bool = False
    credential_interval: Duration = 30.0
    shared_folder_patience: Duration = 60.0
    container_runtime: str | None = None


class StagedAttempt:
    def __init__(self, note: StagingState, courier: FileTransfer) -> None:
        self.note, self._courier = note, courier
        self.program = Program.model_validate_json(note.program)
        assert self.program.staged
        self.spec: JobSpec = self.program.staged
        self._of = note.which._asdict()
        self.exited = asyncio.Future[Exit]()
        self.stopped_as: Outcome | None = None
        """Set once it is to be ended, and so no longer waits for a submit side that is away."""
        self.container_peak = 0
        self._outgrown: str | None = None

    @property
    def home(self) -> AttemptDirectory:
        return AttemptDirectory(self.note.folder)

    def _as_user(self, call: Callable[[], Result]) -> asyncio.Future[Result]:
        return in_thread_as(self.note.user, call)

    # Before

    async def prepare(self, scratch: Scratch, allow_root: bool) -> Program:
        """The program that the launcher is to run."""
        if user := await in_thread(partial(choose_user, self.program.unix_user, allow_root)):
            self.note = self.note.model_copy(update={"user": user, "folder": scratch.reachable(self.note.folder)})
        home, spec, courier = self.home, self.spec, self._courier
        await in_thread(partial(home.make, user))
        variables = self.program.variables | {name: str(home.credentials / name) for name in spec.credentials}
        if spec.credentials:
            await self._renew_credentials()
        if not spec.has_sandbox:
            return self.program.model_copy(update={"variables": variables})
        late = (await courier.ask(StoreInputs(**self._of))).listing if spec.unstored_inputs else None
        await self._unpack(spec.stored_inputs, late)
        command, sent = self.program.command, spec.program_file
        name = self.note.which.fill(sent.target) if sent else None
        self.note = self.note.model_copy(update={"inputs": await self._as_user(partial(home.mark_inputs, name))})
        await self._unpack(self.program.checkpoint)
        changes = {
            "command": (f"./{name}", *command[1:]) if name else command,
            "folder": str(home.sandbox),
            "variables": variables | dict.fromkeys(("REFAB_SANDBOX", "_CONDOR_SCRATCH_DIR"), str(home.sandbox)),
            "streams": self._private_streams(),
            "stop_signal": spec.checkpoint_signal and signal.Signals[spec.checkpoint_signal].value,
        }
        return self.program.model_copy(update=changes)

    async def _unpack(self, *listings: str | None) -> None:
        with Unpacking(self.home.sandbox, durable=False, user=self.note.user) as unpacking:
            for listing in listings:
                await self._courier.unpack(await self._courier.entries(listing), unpacking)
            unpacking.finish()

    def _private_streams(self) -> Streams | None:
        if not (given := self.program.streams):
            return None
        folder = literal(str(self.home.folder))
        return Streams(
            stdin=given.stdin and (given.stdin if given.stdin == "/dev/null" else STDIN),
            stdout=given.stdout and f"{folder}/stdout",
            stderr=given.stderr and f"{folder}/{'stdout' if given.stderr == given.stdout else 'stderr'}",
        )

    async def _renew_credentials(self) -> None:
        reply = await self._courier.ask(ReadCredentials(**self._of))
        await self._as_user(partial(self.home.write_credentials, reply.contents))

    # Meanwhile

    async def follow_credentials(self, interval: float) -> None:
        while self.spec.credentials:
            await asyncio.sleep(interval)
            try:
                await self._renew_credentials()
            except RefabError as error:
                log.warning("job %s keeps the credentials that it has: %s", self.note.which.job, error)

    async def outgrows_disk(self) -> bool:
        pause = DISK_SECONDS
        while limit := self.spec.disk_bytes:
            await asyncio.sleep(pause)
            began = time.monotonic()
            if (used := await self._as_user(self.home.used_bytes)) > limit:
                self._outgrown = f"filled {format_size(used)} of disk, where it asked for {format_size(limit)},"
                return True
            pause = max(DISK_SECONDS, 100 * (time.monotonic() - began))
        return False

    # After

    async def collect(self, exit: Exit) -> Exit:
        """What the scheduler is to hear, now that the attempt's files are where they belong."""
        spec, problems = self.spec, list[str]()
        if self._outgrown and exit.outcome == "stopped":
            exit = exit._replace(outcome="over-disk", detail=self._outgrown)
        if self.container_peak > (exit.peak_memory_bytes or 0):
            exit = exit._replace(peak_memory_bytes=self.container_peak)
        agreed = exit.exit_code is not None and exit.exit_code == spec.checkpoint_exit_code and not exit.detail
        pauses = agreed and exit.outcome == "exited"
        # Only a job that has said so is known not to be in the middle of writing.
        is_tidy = pauses or (exit.outcome in ASKED_TO_STOP and (agreed or exit.exit_code == 0))
        is_over = exit.outcome == "exited" and not pauses
        checkpoint = outputs = None
        outcome: Outcome = "missing-output"
        try:
            if spec.checkpoints and is_tidy:
                checkpoint = await self._store_checkpoint(problems)
            if is_over and not spec.has_sandbox:
                await self._await_outputs(exit, problems)
            elif is_over and (found := await self._as_user(partial(self.home.outputs, spec, self.note, problems))):
                outputs = await self._courier.store(found.items(), self.note.user, problems)
            outcome = "missing-output" if problems else "undelivered"
            await self._deliver(outputs if spec.deliver else None, is_over)
        except RefabError as error:
            problems.append(str(error))
            if isinstance(error, Unreachable) and is_over:
                exit = exit._replace(outcome=self.stopped_as or "interrupted")
        problem = "; ".join(problems[:3])[:2000] + f" (and {len(problems) - 3} more)" * (len(problems) > 3) or None
        if pauses and checkpoint:
            exit = exit._replace(outcome="checkpointed")
        elif problem and exit.outcome == "exited" and not exit.exit_code:
            exit, problem = exit._replace(outcome=outcome, detail=problem), None
        return exit._replace(at=time.time(), results=Results(outputs=outputs, checkpoint=checkpoint, problem=problem))

    async def _store_checkpoint(self, problems: list[str]) -> str | None:
        """All of it or none."""
        home, names = self.home, self.spec.checkpoint_files
        if names:
            found = await self._as_user(partial(home.named, zip(names, names, strict=True), problems))
        else:
            found = await self._as_user(partial(home.new_files, self.note.inputs, deep=True))
        if problems or not found:
            problems[:] = [f"no checkpoint was kept, since {problems[0] if problems else 'it made no file'}"]
            return None
        return await self._courier.store(found.items(), self.note.user)

    async def _deliver(self, outputs: str | None, is_over: bool) -> None:
        found = await self._as_user(self.home.streams)
        streams = await self._courier.store(found.items(), self.note.user) if found else None
        if outputs or streams:
            query = DeliverOutputs(**self._of, outputs=outputs, streams=streams)
            try:
                await self._courier.ask(query, lambda: is_over and not self.stopped_as)
            except BadInput as error:
                raise BadInput(f"the submit side did not take its files: {error}") from None

    async def _await_outputs(self, exit: Exit, problems: list[str]) -> None:
        folder = Path(self.spec.folder)
        names = [self.note.which.fill(one.source) for one in self.spec.outputs if not one.optional]
        sizes = await self._as_user(lambda: {name: _size(folder / name) for name in names})
        problems += [f"it did not make {name}" for name, size in sizes.items() if size is None]
        if names and self.spec.deliver and not (problems or exit.exit_code):
            query = AwaitOutputs(**self._of, sizes={name: size or 0 for name, size in sizes.items()})
            await self._courier.ask(query, lambda: not self.stopped_as)


def _size(path: Path) -> int | None:
    try:
        return 0 if path.is_dir() else path.stat().st_size
    except OSError:
        return None
