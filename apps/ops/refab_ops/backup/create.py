"""Writes a backup. The databases are copied before the files, so every file that they refer to is included."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import IO

from pydantic_core import to_json

from refab_common.errors import BadInput, RefabError
from refab_common.runtime.store_check import REPORT_SECONDS
from refab_common.storage import formats
from refab_common.storage.marks import JOB_SERVICES, read_marks_files
from refab_common.storage.upgrade import stored_revisions
from refab_gateway.storage.json_import import emptied_files
from refab_monitor.output import DROPPED, ROTATED, StreamFiles
from refab_ops.backup.archive import ArchiveWriter, Manifest, writing
from refab_ops.backup.installation import Installation, open_store
from refab_ops.backup.lost_stores import lost_stores
from refab_ops.backup.snapshot import DatabaseSnapshot, open_snapshots, unapplied_events
from refab_ops.local_cluster.store_versions import check_folders
from refab_ops.services import IDS_PER_SECOND, SERVICES

PROCESS_FILES = ("lock", "plan.json", "supervisor.json", "parts.json", "nats.conf")
"""The files in a home's `local/` that describe the processes that run now. They are never backed up or replaced."""
_TEMPORARY = ("drafts", "holdings", "draft", "*.draft", "*.lock", "*.cache", "*.cache-journal", ".*")
"""Locks, caches, files that are still being written, and `holdings`, the gateway's notes of who uploaded which file."""
_LEFT_OUT = (*PROCESS_FILES, *_TEMPORARY, formats.FORMAT_FILE, formats.MARKS_FILE, "state.sqlite*")


def create_backup(installation: Installation, file: IO[bytes], without: Collection[str] = ()) -> Manifest:
    """`without` names the services whose databases are left out, so that they start afresh after a restore."""
    left_out = _services_left_out(without)
    services = [service for service in SERVICES if service not in left_out]
    data = installation.data
    home = installation.home
    check_folders(data, home)
    if errors := lost_stores(installation, services):  # Such a backup could replace the last good one.
        raise errors[0]
    gateway_folder = data / "gateway"
    # These files held the gateway's users and hosts, until it moved them to its database.
    imported = emptied_files(gateway_folder)
    with open_snapshots(installation, services) as (taken_at, snapshots):
        if "scheduler" not in snapshots and "scheduler" in services:
            raise BadInput(
                f"no cluster has kept its state in {installation}. A backup is taken where the services run: "
                "set REFAB_HOME, or REFAB_DATA_DIR and REFAB_DATABASE_URL, as they have them"
            )
        _check_folders_are_mounted(installation, has_monitor="monitor" in snapshots, has_gateway="gateway" in services)
        manifest = Manifest(
            format=formats.BACKUP_FORMAT,
            release=version("refab"),
            taken_at=taken_at,
            folder_format=formats.FOLDER_FORMAT,
            last_job=_last_job(snapshots.get("scheduler"), data),
            revisions={service: sorted(stored_revisions(one.connection)) for service, one in snapshots.items()},
            without=left_out,
        )
        with writing(file, manifest) as writer:
            for service, snapshot in snapshots.items():
                writer.add_bytes(f"unapplied/{service}.json", to_json(unapplied_events(snapshot, snapshots)))
            for service, snapshot in snapshots.items():
                for number, (table, rows) in enumerate(snapshot.rows()):
                    writer.add_bytes(f"databases/{service}/{table}/{number}.jsonl", b"\n".join(map(to_json, rows)))
                snapshot.connection.rollback()
            if "gateway" in services:
                _add_folder(writer, "data/gateway", gateway_folder)
            else:  # Its other files hold users and hosts, or say that a database does.
                _add_folder(writer, "data/gateway/files", gateway_folder / "files")
            if emptied_files(gateway_folder) != imported:  # Its users would be in neither the snapshot nor the files.
                raise RefabError("the gateway has just moved its users and hosts to its database; try again")
            if installation.file_store:
                _add_store(writer, installation.file_store, already=gateway_folder / "files")
            _add_output(writer, data / "monitor" / "output")
            if home:
                _add_folder(writer, "local", home.local)
    return manifest


def _services_left_out(without: Collection[str]) -> tuple[str, ...]:
    if unknown := sorted(set(without) - set(SERVICES)):
        raise BadInput(f"--without takes one of {', '.join(SERVICES)}, and not {unknown[0]!r}")
    together = JOB_SERVICES if set(without) & set(JOB_SERVICES) else ()
    return tuple(service for service in SERVICES if service in (*without, *together))


def _last_job(scheduler: DatabaseSnapshot | None, data: Path) -> int:
    """Without the scheduler's database, this is an upper bound from its marks and from the jobs' stored output."""
    if scheduler:
        return int(scheduler.records("counters").get("all", {}).get("submission", 0))
    marked = [marks["scheduler"].last_job for marks in read_marks_files(data).values() if "scheduler" in marks]
    with_output = [int(path.name) for path in data.glob("monitor/output/*/") if path.name.isdecimal()]
    # A mark can wait for one interval before the scheduler reports it, and for another before it is in a file.
    return max([*marked, *with_output], default=0) + int(2 * REPORT_SECONDS * IDS_PER_SECOND)


def _check_folders_are_mounted(installation: Installation, has_monitor: bool, has_gateway: bool) -> None:
    """Otherwise the backup would silently lack a volume, and nobody would notice until it was needed."""
    for service, is_wanted in (("gateway", has_gateway), ("monitor", has_monitor)):
        if is_wanted and not formats.check_folder(folder := installation.data / service):
            raise BadInput(f"{folder} is not the {service}'s data folder; mount its volume there")
    if has_gateway and not (installation.file_store or (installation.data / "gateway" / "files").is_dir()):
        raise BadInput("the gateway keeps its files elsewhere; set REFAB_FILE_STORE as it has it")


def _add_file(writer: ArchiveWriter, name: str, file: IO[bytes]) -> None:
    found = os.fstat(file.fileno())
    writer.add(name, file, found.st_size, found.st_mtime)


def _add_folder(writer: ArchiveWriter, prefix: str, folder: Path) -> None:
    """The folder is walked twice, because the gateway may move a file between two subfolders during one walk."""
    added = set()
    for path in chain(_files_in(folder), _files_in(folder)):
        if path not in added:
            with suppress(FileNotFoundError), path.open("rb") as file:
                _add_file(writer, f"{prefix}/{path.relative_to(folder)}", file)
                added.add(path)


def _files_in(top: Path) -> Iterator[Path]:
    folders = [(top, 0)]
    while folders:
        folder, depth = folders.pop()
        with suppress(FileNotFoundError):
            for path in sorted(folder.iterdir()):
                # Deeper files are copies of images, whose names users chose and may match a pattern by chance.
                if depth < 2 and any(fnmatch(path.name, pattern) for pattern in _LEFT_OUT):
                    continue
                if path.is_dir():
                    folders.append((path, depth + 1))
                elif path.is_file():
                    yield path


def _add_store(writer: ArchiveWriter, url: str, already: Path) -> None:
    """Adds the files of an outside store, which are named by their SHA-256. It too is walked twice."""
    system, root = open_store(url)
    added = set()
    for _ in range(2):
        system.invalidate_cache()
        for path in system.find(root):
            name = path.removeprefix(root).lstrip("/")
            if len(name.rpartition("/")[2]) == 64 and name not in added and not (already / name).exists():
                with suppress(FileNotFoundError), system.open(path, "rb") as file:
                    size = system.size(path)
                    modified = system.modified(path).timestamp()
                    writer.add(f"data/gateway/files/{name}", file, size, modified)
                    added.add(name)


def _add_output(writer: ArchiveWriter, folder: Path) -> None:
    for submission in sorted(folder.glob("[0-9]*/")):
        with suppress(FileNotFoundError):
            streams = {name.removesuffix(ROTATED).removesuffix(DROPPED) for name in os.listdir(submission)}
            for name in sorted(name for name in streams if name.endswith((".stdout", ".stderr"))):
                while not _add_stream(writer, submission / name, folder):
                    pass


def _add_stream(writer: ArchiveWriter, live: Path, root: Path) -> bool:
    """Adds the files of one job's stdout or stderr. Returns False, having added nothing, if they were just rotated.

    The live file begins where the rotated ones end, so all of them must be opened between two rotations.

    The link that ends in `DROPPED` records the oldest output that has been deleted.
    """
    before = StreamFiles(live)
    link = Path(f"{live}{DROPPED}")
    with ExitStack() as stack:
        try:
            paths = [*map(before.path, before.rotated), *([live] if live.exists() else [])]
            files = {path: stack.enter_context(path.open("rb")) for path in paths}
            dropped = os.readlink(link) if before.dropped else None
        except FileNotFoundError:
            return False
        after = StreamFiles(live)
        if after.rotated != before.rotated or after.dropped != before.dropped:
            return False
        for path, file in files.items():
            _add_file(writer, f"data/monitor/output/{path.relative_to(root)}", file)
        if dropped:
            writer.add_bytes(f"data/monitor/output/{link.relative_to(root)}", dropped.encode())
    return True
