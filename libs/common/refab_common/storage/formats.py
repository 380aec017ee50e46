"""Numbers the formats of what Refab stores, and refuses data that a newer release wrote.

docs/operations/upgrades.md has the rules.
"""

import json
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from refab_common.errors import RefabError

FOLDER_FORMAT = 1
"""Covers a home, and the files in each data folder: the launchers' journals, the spool, output and the file store."""
EXPORT_FORMAT = 2
"""In format 1, step records were numbered among their service's events. Since format 2 they have their own numbers."""
BACKUP_FORMAT = 2
"""In format 1, users, tokens and hosts were files of the gateway's folder. Since format 2 they are a database."""

FORMAT_FILE = "format"
SWAP_FILE = ".half-restored"
SWAP_SCHEMA = "half_restored"
"""While a restore replaces the state, each data folder has SWAP_FILE and each PostgreSQL database this empty schema."""
MARKS_FILE = "marks.json"
MARKS_FOLDER = "marks"
"""Each service writes the marks that it knows (see `marks.py`) to a file in its own folder, and to the shared one."""
RUNTIME_REVISIONS = Path(__file__).parent / "migrations" / "versions"
_ADVICE_FOR_STORED_DATA = "it is left as it is. Run that release, or restore a backup from before the upgrade"


def newer(what: object, evidence: str, advice: str = _ADVICE_FOR_STORED_DATA) -> RefabError:
    """Returns the error for data that a newer release wrote. `evidence` says how that is known."""
    return RefabError(f"{what} was written by a newer Refab ({evidence}); {advice}")


def half_restored(what: object) -> RefabError:
    return RefabError(f"a restore of {what} has not finished; unless it still runs, run it again with --force")


def check_format(what: object, found: int, known: int, advice: str = "open it with that release") -> None:
    if found > known:
        raise newer(what, f"its format is {found}, and this release reads up to {known}", advice)


def check_export(path: Path, first_line: str | bytes) -> None:
    """Refuses an export of a newer format, which its first event names. Other faults are left to the reader."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        check_format(path, json.loads(first_line)["format"], EXPORT_FORMAT)


def check_folder(folder: Path) -> bool:
    """Refuses a folder that is newer or half restored. Returns whether the folder states its format."""
    if os.path.exists(folder / SWAP_FILE):
        raise half_restored(folder)
    try:
        text = (folder / FORMAT_FILE).read_text(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return False
    if text and not (text.isdecimal() and len(text) < 10):
        raise RefabError(f"{folder / FORMAT_FILE} should hold a number, and is damaged; restore a backup")
    check_format(folder, int(text or 0), FOLDER_FORMAT, _ADVICE_FOR_STORED_DATA)
    return bool(text)


def claim_folder(folder: Path) -> None:
    """Checks the folder, and writes its format if it has none. Call it before using anything in the folder."""
    if not check_folder(folder):
        with suppress(OSError):  # A service should start even on a full disk. Its next start tries again.
            (folder / FORMAT_FILE).write_text(f"{FOLDER_FORMAT}\n")


def revisions_in(service_versions: Iterable[Path]) -> list[str]:
    """Returns the known revisions, oldest first.

    A migration's file is named for its revision, such as `runtime_1`, so Alembic is not needed to list them.
    """
    files = (name for folder in (RUNTIME_REVISIONS, *service_versions) for name in os.listdir(folder))
    names = (name.removesuffix(".py") for name in files if name.endswith(".py"))
    return sorted(names, key=lambda name: int(name.rpartition("_")[2]))


def newest(revisions: Iterable[str]) -> set[str]:
    """Returns the last revision of each series, such as `runtime_1` and `scheduler_3`."""
    return set({name.rpartition("_")[0]: name for name in revisions}.values())


def check_revisions(what: object, found: Iterable[str], known: Collection[str]) -> None:
    if unknown := sorted(set(found) - set(known)):
        raise newer(what, f"it has the unknown revision {unknown[0]}; or else it is another service's")
