"""Restores a backup. All of it is checked, then laid out beside the present state, and only then takes its place."""

import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from nats.aio.client import Client
from pydantic import TypeAdapter
from sqlalchemy.util import await_only

from refab_common.bus.connection import BUS_ERRORS, connect
from refab_common.contracts.base import Model, Time
from refab_common.contracts.events import LocalInput
from refab_common.contracts.restoring import Restoration
from refab_common.errors import BadInput, Refused, Unreachable
from refab_common.storage import formats
from refab_common.storage.database import open_database
from refab_common.system.file_locks import locked
from refab_monitor.output import DROPPED
from refab_ops.backup import archive, existing_state
from refab_ops.backup.create import OF_THE_MOMENT
from refab_ops.backup.database_loader import Load
from refab_ops.backup.installation import DATABASES, Installation, naming_failures, open_store
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import Identity
from refab_ops.local_cluster.store_versions import revisions_of

IDS_PER_SECOND = 10_000
"""More than a scheduler hands out. The backup cannot know how many followed it, but the clock bounds them."""

STAGED, REPLACED = ".restoring", ".replaced"
_SERVICE, _STREAM = f"({'|'.join(DATABASES)})", r"data/monitor/output/[0-9]+/([0-9.]+)-([0-9]+)\.std(?:out|err)"
_MEMBERS = re.compile(
    rf"databases/{_SERVICE}/\w+/[0-9]+\.jsonl|unapplied/{_SERVICE}\.json|(data/gateway|local)/[^.].*"
    rf"|{_STREAM}(\.dropped|\.rotated/[0-9]+-[0-9]+(\.gz|\.lost)?)?"
)
_unapplied = TypeAdapter(tuple[LocalInput, ...])


class Restored(Model):
    taken_at: Time
    next_id: str


def restore_backup(
    installation: Installation, file: IO[bytes], label: str, force: bool, next_id: int | None
) -> Restored:
    manifest = archive.verify(file, label, _MEMBERS)
    if "scheduler" not in manifest.revisions:
        raise BadInput(f"{label} has no scheduler's database, so `refab backup` did not write it")
    for service, revisions in manifest.revisions.items():
        formats.check_revisions(label, revisions, revisions_of(service) if service in DATABASES else ())
    with ExitStack() as stack:
        if home := installation.home:
            home.create()
            stack.enter_context(locked(home.lock))
        found = existing_state.survey(installation)
        bus = None if home else stack.enter_context(_bus(installation))
        if found.has_state and not force:
            raise Refused(
                f"{installation} holds a cluster's state, which a restore would replace for good; "
                "back it up if you may need it, and add --force"
            )
        staged = _Staged(installation, manifest, stack)
        try:
            staged.fill(file)
        except (LookupError, ValueError) as error:
            raise BadInput(f"{label} holds what no backup does ({error!r:.200}); nothing was changed") from None
        seconds = abs(time.time() - manifest.taken_at)
        known = max(staged.last_job, found.last_job)
        if next_id is not None and next_id <= known:
            raise BadInput(f"ids up to {known} have been used; give a higher --next-id")
        bound = (staged.last_job // IDS_PER_SECOND + math.ceil(seconds) + 2) * IDS_PER_SECOND
        next_id = next_id or max(bound, (known // IDS_PER_SECOND + 1) * IDS_PER_SECOND)
        staged.renew(Restoration(id=secrets.token_hex(4), seconds=seconds, next_job=next_id))
        if bus:
            await_only(existing_state.delete_streams(bus))
        elif (installation.data / "nats").exists():
            shutil.rmtree(installation.data / "nats")
        staged.put_in_place()
    return Restored(taken_at=manifest.taken_at, next_id=str(next_id))


@contextmanager
def _bus(installation: Installation) -> Iterator[Client]:
    try:
        client = await_only(connect(installation.settings, "restore"))
    except BUS_ERRORS as error:
        raise Unreachable(f"the bus does not answer ({error}), and a restore must empty it; start NATS") from None
    try:
        await_only(existing_state.refuse_a_gateway(client))
        yield client
    except BUS_ERRORS as error:
        raise Unreachable(f"the bus failed ({error!r}), and the services' state is unchanged; try again") from None
    finally:
        with suppress(*BUS_ERRORS):
            await_only(client.close())


class _Staged:
    """Each folder is staged inside the one that it replaces, which may be a volume of its own."""

    def __init__(self, installation: Installation, manifest: archive.Manifest, stack: ExitStack) -> None:
        self._installation, self._manifest = installation, manifest
        self._folders = {f"data/{name}": installation.data / name for name in (*DATABASES, "gateway")}
        self._folders |= {"local": installation.home.local} if installation.home else {}
        self._unapplied: dict[str, tuple[LocalInput, ...]] = {}
        self._attempts: dict[str, int] = {}
        for folder in self._folders.values():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for leftover in (STAGED, REPLACED):
                shutil.rmtree(folder / leftover, ignore_errors=True)
                stack.callback(shutil.rmtree, folder / leftover, ignore_errors=True)
                (folder / leftover).mkdir(mode=0o700)
            (folder / STAGED / formats.FORMAT_FILE).write_text(f"{manifest.folder_format}\n")
        self._connections, self._loads = {}, {}
        for service in DATABASES:
            with naming_failures(service):
                await_only(self._create(service))
                engine = stack.enter_context(installation.engine(service, installation.data / service / STAGED))
                connection = self._connections[service] = stack.enter_context(engine.connect())
                self._loads[service] = Load(service, connection, manifest.revisions.get(service, []))

    async def _create(self, service: str) -> None:
        """As the service would, if PostgreSQL lacks its database."""
        folder = self._installation.data / service / STAGED
        database = open_database(self._installation.settings.database_url, service, folder)
        try:
            await database.run(lambda connection: None)
        finally:
            await database.close()

    @property
    def last_job(self) -> int:
        earlier = self._loads["scheduler"].unused_restoration()
        return max(self._manifest.last_job, earlier.next_job if earlier else 0)

    def fill(self, file: IO[bytes]) -> None:
        for member in archive.members(file):
            match member.name.split("/"):
                case ["databases", service, table, _]:
                    with naming_failures(service):
                        self._loads[service].add_rows(table, member.content)
                case ["unapplied", name]:
                    self._unapplied[name.removesuffix(".json")] = _unapplied.validate_json(member.content.read())
                case ["data", part, *path]:
                    self._write(member, self._folders[f"data/{part}"].joinpath(STAGED, *path))
                case ["local", *path] if "local" in self._folders:
                    self._write(member, self._folders["local"].joinpath(STAGED, *path))
        (files := self._folders["data/gateway"] / STAGED / "files").mkdir(mode=0o700, exist_ok=True)
        if url := self._installation.file_store:  # A file is named by its content, so none is overwritten by another.
            system, root = open_store(url)
            for stored in filter(Path.is_file, files.rglob("*")):
                system.makedirs((target := f"{root}/{stored.relative_to(files)}").rpartition("/")[0], exist_ok=True)
                if not system.exists(target):
                    system.put_file(str(stored), f"{target}.partial")
                    system.mv(f"{target}.partial", target)
            shutil.rmtree(files)

    def _write(self, member: archive.Member, path: Path) -> None:
        for folder in reversed(path.parents[: member.name.count("/")]):
            folder.mkdir(mode=0o700, exist_ok=True)
        if stream := re.match(_STREAM, member.name):
            if member.modified > self._manifest.taken_at - 5:
                self._attempts[stream[1]] = max(int(stream[2]), self._attempts.get(stream[1], 0))
            if path.name.endswith(DROPPED):  # The monitor reads the link's text, and never follows it.
                path.symlink_to(member.content.read(4096).decode())
                return
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            shutil.copyfileobj(member.content, file)
        os.utime(path, (member.modified, member.modified))

    def renew(self, restoration: Restoration) -> None:
        for service in self._manifest.revisions:
            own = {
                "unapplied": self._unapplied.get(service, ()),
                "attempts": self._attempts if service == "scheduler" else {},
            }
            with naming_failures(service):
                self._loads[service].renew(restoration.model_copy(update=own))

    def put_in_place(self) -> None:
        home = self._installation.home
        own_id = Identity.load(home).id if home and home.identity.exists() else None
        self._mark_the_swap(True)
        for service, connection in self._connections.items():
            with naming_failures(service):
                connection.commit()
                connection.close()
                connection.engine.dispose()
        for name, folder in self._folders.items():
            if name == "local" and not (folder / STAGED / "cluster.yaml").exists():  # A deployment's backup.
                continue
            # The folders of pilots that may still run, and the supervisor's record of the workers.
            kept = {STAGED, REPLACED, formats.SWAP_FILE, *(OF_THE_MOMENT if name == "local" else ("pilots",))}
            for entry in set(os.listdir(folder)) - kept:
                (folder / entry).rename(folder / REPLACED / entry)
            for entry in set(os.listdir(folder / STAGED)) - kept:
                (folder / STAGED / entry).rename(folder / entry)
        if home and own_id:
            _keep_id(home, own_id)
        os.sync()
        self._mark_the_swap(False)

    def _mark_the_swap(self, is_under_way: bool) -> None:
        """No service starts on marked state, of which some may be the backup's and some not."""
        for name in (*DATABASES, "gateway"):
            mark = self._installation.data / name / formats.SWAP_FILE
            (mark.touch if is_under_way else mark.unlink)()
        change = "CREATE SCHEMA IF NOT EXISTS" if is_under_way else "DROP SCHEMA"
        for service in DATABASES if self._installation.settings.database_url else ():
            with naming_failures(service), self._installation.engine(service) as engine, engine.begin() as connection:
                connection.exec_driver_sql(f"{change} {formats.SWAP_SCHEMA}")
        os.sync()


def _keep_id(home: HomePaths, own_id: str) -> None:
    """By it, `refab down` knows the jobs that have survived."""
    Identity.load(home).model_copy(update={"id": own_id}).save(home)
