"""The submit side: the worker that sees the submitters' folders, and reads and writes them for jobs on any node.

It takes every path from the job's spec, which it gets from the scheduler. So another node can make it touch only files
that the submitters of that node's jobs have named. As root, it touches them as the submitter's Unix user.
"""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from refab_common.bus.long_operations import LongOperations
from refab_common.bus.responder import Answer
from refab_common.contracts.files import OfAttempt
from refab_common.contracts.image_files import StoreImageFile
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.transfers import (
    AwaitOutputs,
    Credentials,
    DeliverOutputs,
    GetAssignedJob,
    OperationStatus,
    ReadCredentials,
    StoreInputs,
)
from refab_common.errors import BadInput, Refused
from refab_common.escaped_bytes import escape_bytes, restore_bytes
from refab_common.limits import LARGEST_IMAGE, check_size
from refab_common.system.listings import PathPlaceholders, Unpacking, explaining, find_inputs
from refab_common.system.threads import in_thread, in_thread_as
from refab_common.system.unix_users import NoUnixUser, UnixUser, acting_as, choose_user, expand_home, opener
from refab_common.units import KIB, MIB
from refab_worker.file_transfer import PIECE_BYTES, FileTransfer
from refab_worker.launcher.user_files import UserFiles

CREDENTIAL_BYTES = 32 * KIB
MANIFEST_BYTES = MIB


@dataclass
class SubmitSide:
    """The answers to the requests that workers send to the submit side, on a worker that has that role.

    Storing and delivering can take longer than a request may, so they run as long operations that the asker polls.
    """

    transfer: FileTransfer
    folder_timeout: float
    """How long an output may take to show in a shared folder."""
    allow_root: bool
    long_operations: LongOperations = field(default_factory=LongOperations)

    def answers(self) -> dict[Any, Answer]:
        """The function that answers each type of request."""
        slow: dict[Any, Any] = {
            StoreInputs: self._store_inputs,
            StoreImageFile: self._store_image_file,
            DeliverOutputs: self._deliver,
            AwaitOutputs: self._await_outputs,
        }
        return {kind: partial(self._run, work) for kind, work in slow.items()} | {ReadCredentials: self._credentials}

    async def _run(self, work: Callable[[Any], Coroutine[Any, Any, str | None]], query: OfAttempt) -> OperationStatus:
        return await self.long_operations.run(query.model_dump_json(), partial(work, query))

    async def _look_up(self, query: OfAttempt) -> tuple[JobSpec, UnixUser | None]:
        """Returns the job's spec and Unix user.

        The scheduler refuses unless this attempt is the job's current one, on the node that asks.
        """
        job = await self.transfer.ask(GetAssignedJob(job=query.job, attempt=query.attempt, node=query.node))
        return job.spec, await self._user(job.unix_user)

    async def _user(self, unix_user: str | None) -> UnixUser | None:
        try:
            return await in_thread(choose_user, unix_user, self.allow_root)
        except NoUnixUser as error:
            raise Refused(f"the submit side did not touch its files: {error}") from None

    async def _store_inputs(self, query: StoreInputs) -> str:
        spec, user = await self._look_up(query)
        return await self.transfer.store(query.job, find_inputs(spec, spec.unstored_inputs, _placeholders(query)), user)

    async def _store_image_file(self, query: StoreImageFile) -> str:
        return await self.transfer.store(query.job, _image_and_manifest(query), await self._user(query.unix_user))

    async def _deliver(self, query: DeliverOutputs) -> None:
        spec, user = await self._look_up(query)
        with await in_thread(Unpacking, _folder(spec), durable=True, user=user, umask=query.umask) as unpacking:
            await self._deliver_streams(query, spec, user)
            await self.transfer.unpack(query.outputs, unpacking)
            await self._look_up(query)  # Checks again, since a later attempt may have delivered meanwhile.
            await in_thread(unpacking.finish)

    async def _deliver_streams(self, query: DeliverOutputs, spec: JobSpec, user: UnixUser | None) -> None:
        # The job read a copy of its stdin, so here an output may overwrite that file.
        streams = spec.for_launcher() | {"stdin": None}
        files = UserFiles(streams, str(_folder(spec)), query.job, query.attempt, query.node, query.umask)
        for entry in await self.transfer.entries(query.streams):
            if entry.digest and entry.path in ("stdout", "stderr"):
                async with self.transfer.borrow(entry.digest, entry.size) as path:
                    await in_thread(_copy_stream, path, files, entry.path, user)

    async def _await_outputs(self, query: AwaitOutputs) -> None:
        """Waits until outputs that were written to a shared folder show here at their full size."""
        spec, user = await self._look_up(query)
        deadline = time.monotonic() + self.folder_timeout
        for name in (_placeholders(query).fill(output.source) for output in spec.outputs if not output.optional):
            size = query.sizes.get(escape_bytes(name), 0)
            while not await in_thread_as(user, _has_arrived, _folder(spec) / name, size):
                if time.monotonic() > deadline:
                    raise BadInput(f"its output {name} is not complete in {spec.folder} on the submit side")
                await asyncio.sleep(0.1)

    async def _credentials(self, query: ReadCredentials) -> Credentials:
        spec, user = await self._look_up(query)

        def read() -> dict[str, bytes]:
            paths = {name: expand_home(restore_bytes(path)) for name, path in spec.credentials.items()}
            return {name: _read_small(_folder(spec) / path) for name, path in paths.items()}

        return Credentials(contents=await in_thread_as(user, read))


def _folder(spec: JobSpec) -> Path:
    return Path(restore_bytes(spec.folder))


def _placeholders(query: OfAttempt) -> PathPlaceholders:
    return PathPlaceholders(query.job, query.attempt, query.node)


def _image_and_manifest(query: StoreImageFile) -> Iterator[tuple[str, Path]]:
    """Yields an image's file and its manifest, the YAML file beside it that describes it.

    This is a generator so that it runs where it is consumed, with the user's rights.
    """
    file = Path(restore_bytes(query.folder), expand_home(restore_bytes(query.path)))
    if not file.is_file():
        raise BadInput(f"{file} {'is not a file' if file.exists() else 'does not exist on the submit side'}")
    check_size(file, file.stat().st_size, LARGEST_IMAGE)
    yield file.name, file
    for manifest in (Path(f"{file}.yaml"), Path(f"{file}.yml")):
        if manifest.is_file():
            check_size(manifest, manifest.stat().st_size, MANIFEST_BYTES)
            yield manifest.name, manifest


def _copy_stream(source: Path, files: UserFiles, name: str, user: UnixUser | None) -> None:
    with explaining("write"), source.open("rb") as content, acting_as(user):
        if file := files.output(name):
            while data := content.read(PIECE_BYTES):
                file.write(data)
            file.close()
            if file.problem:
                raise BadInput(file.problem)


def _has_arrived(path: Path, size: int) -> bool:
    try:
        # Opening makes a network file system drop what it remembers of the folder and of the file.
        os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK) if path.is_file() else os.devnull, "rb"):
            return path.stat().st_size >= size
    except OSError:
        return False


def _read_small(path: Path) -> bytes:
    with explaining("read"):
        if not path.is_file():
            raise BadInput(f"the credential {path} is not a file")
        with open(path, "rb", opener=opener) as file:
            content = file.read(CREDENTIAL_BYTES + 1)
    if not 0 < len(content) <= CREDENTIAL_BYTES:
        raise BadInput(f"the credential {path} is empty, or over {CREDENTIAL_BYTES // KIB} KiB")
    return content
