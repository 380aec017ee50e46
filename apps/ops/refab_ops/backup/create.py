"""Writes a backup. The databases come first, so every file that they name is there to be copied."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import IO

from pydantic_core import to_json

from refab_common.errors import BadInput
from refab_common.storage import formats
from refab_common.storage.upgrade import stored_revisions
from refab_monitor.output import DROPPED, ROTATED, StreamFiles
from refab_ops.backup.archive import Manifest, Writer, writing
from refab_ops.backup.installation import Installation, open_store
from refab_ops.backup.snapshot import cut, unapplied
from refab_ops.local_cluster.store_versions import check_folders

OF_THE_MOMENT = ("lock", "plan.json", "supervisor.json", "parts.json", "nats.conf")
"""What `local/` holds about the processes that run now."""
_LEFT_OUT = (*OF_THE_MOMENT, formats.FORMAT_FILE, "drafts", "holdings", "draft", "*.draft", "*.lock", ".*")


def create_backup(installation: Installation, file: IO[bytes]) -> Manifest:
    data, home = installation.data, installation.home
    check_folders(data, home)
    with cut(installation) as (at, copies):
        if "scheduler" not in copies:
            raise BadInput(
                f"no cluster has kept its state in {installation}. A backup is taken where the services run: "
                "set REFAB_HOME, or REFAB_DATA_DIR and REFAB_DATABASE_URL, as they have them"
            )
        _check_reach(installation, has_monitor="monitor" in copies)
        manifest = Manifest(
            format=formats.BACKUP_FORMAT,
            release=version("refab"),
            taken_at=at,
            folder_format=formats.FOLDER_FORMAT,
            last_job=copies["scheduler"].records("counters").get("all", {}).get("submission", 0),
            revisions={service: sorted(stored_revisions(copy.connection)) for service, copy in copies.items()},
        )
        with writing(file, manifest) as writer:
            for service, copy in copies.items():
                writer.add_bytes(f"unapplied/{service}.json", to_json(unapplied(copy, copies)))
            for service, copy in copies.items():
                for number, (table, rows) in enumerate(copy.rows()):
                    writer.add_bytes(f"databases/{service}/{table}/{number}.jsonl", b"\n".join(map(to_json, rows)))
                copy.connection.rollback()
            _add_folder(writer, "data/gateway", data / "gateway")
            if installation.file_store:
                _add_store(writer, installation.file_store, already=data / "gateway" / "files")
            _add_output(writer, data / "monitor" / "output")
            if home:
                _add_folder(writer, "local", home.local)
    return manifest


def _check_reach(installation: Installation, has_monitor: bool) -> None:
    """A backup that quietly lacks a volume would be found out only when it is needed."""
    for service in ("gateway", "monitor") if has_monitor else ("gateway",):
        if not formats.check_folder(folder := installation.data / service):
            raise BadInput(f"{folder} is not the {service}'s data folder; mount its volume there")
    if not (installation.file_store or (installation.data / "gateway" / "files").is_dir()):
        raise BadInput("the gateway keeps its files elsewhere; set REFAB_FILE_STORE as it has it")


def _add_file(writer: Writer, name: str, file: IO[bytes]) -> None:
    found = os.fstat(file.fileno())
    writer.add(name, file, found.st_size, found.st_mtime)


def _add_folder(writer: Writer, prefix: str, folder: Path) -> None:
    """Its files are replaced whole. A sweep may move one between folders, and the second walk then finds it."""
    added = set()
    for path in chain(_files_in(folder), _files_in(folder)):
        if path not in added:
            with suppress(FileNotFoundError), path.open("rb") as file:
                _add_file(writer, f"{prefix}/{path.relative_to(folder)}", file)
                added.add(path)


def _files_in(folder: Path, depth: int = 0) -> Iterator[Path]:
    with suppress(FileNotFoundError):
        for path in sorted(folder.iterdir()):
            # Further down are copies of images, under names that users chose.
            if depth < 2 and any(fnmatch(path.name, pattern) for pattern in _LEFT_OUT):
                continue
            if path.is_dir():
                yield from _files_in(path, depth + 1)
            elif path.is_file():
                yield path


def _add_store(writer: Writer, url: str, already: Path) -> None:
    system, root = open_store(url)
    added = set()
    for _ in range(2):
        system.invalidate_cache()
        for path in system.find(root):
            name = path.removeprefix(root).lstrip("/")
            if len(name.rpartition("/")[2]) == 64 and name not in added and not (already / name).exists():
                with suppress(FileNotFoundError), system.open(path, "rb") as file:
                    size, modified = system.size(path), system.modified(path).timestamp()
                    writer.add(f"data/gateway/files/{name}", file, size, modified)
                    added.add(name)


def _add_output(writer: Writer, folder: Path) -> None:
    for submission in sorted(folder.glob("[0-9]*/")):
        with suppress(FileNotFoundError):
            streams = {name.removesuffix(ROTATED).removesuffix(DROPPED) for name in os.listdir(submission)}
            for name in sorted(name for name in streams if name.endswith((".stdout", ".stderr"))):
                while not _add_stream(writer, submission / name, folder):
                    pass


def _add_stream(writer: Writer, live: Path, root: Path) -> bool:
    """The live file begins where the others end. So all are opened first, and again if it was rotated meanwhile."""
    before, link = StreamFiles(live), Path(f"{live}{DROPPED}")
    with ExitStack() as stack:
        try:
            paths = [*map(before.path, before.rotated), *([live] if live.exists() else [])]
            files = {path: stack.enter_context(path.open("rb")) for path in paths}
            dropped = os.readlink(link) if before.dropped else None
        except FileNotFoundError:
            return False
        if ((after := StreamFiles(live)).rotated, after.dropped) != (before.rotated, before.dropped):
            return False
        for path, file in files.items():
            _add_file(writer, f"data/monitor/output/{path.relative_to(root)}", file)
        if dropped:
            writer.add_bytes(f"data/monitor/output/{link.relative_to(root)}", dropped.encode())
    return True
