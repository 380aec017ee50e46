"""Reads a dfx-mgr bundle, which is a tar archive of one accelerator's firmware folder.

For an accelerator AES128 it has the folders AES128/AES128_slot0, AES128/AES128_slot1 and so on. Each holds a partial
bitstream, a device-tree overlay and an accel.json. If the archive has the shell's folder above AES128, the name of
that folder is the image's type.

dfx-mgr is AMD's daemon that loads such images into the *slots* of a *shell*, which is the fixed part of a board's
design.
"""

import re
import tarfile
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal

from pydantic import ValidationError

from refab_common.contracts.base import Model
from refab_common.errors import BadInput
from refab_common.limits import check_size
from refab_common.units import MIB
from refab_common.validation import describe_errors
from refab_devices.formats.base import Contents

FORMAT = "dfx"
ACCEL_JSON = "accel.json"

_TAR_MAGIC = b"ustar"
_TAR_MAGIC_OFFSET = 257
_OVERLAY_MAGIC = b"\xd0\x0d\xfe\xed"
_MOST_MEMBERS = 1000
_SAFE_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,127}"  # The daemon runs as root, and hands file names to a shell.
_SLOT_FOLDER = re.compile(rf"({_SAFE_NAME})_slot(0|[1-9][0-9]?)")

_Files = dict[str, tarfile.TarInfo]


class _AccelDevice(Model):
    dev_name: str = ""


class AccelJson(Model):
    """The parts of a slot's accel.json that Refab uses."""

    accel_type: Literal["SIHA_PL_DFX", "XRT_PL_DFX", "XRT_AIE_DFX"]
    accel_devices: tuple[_AccelDevice, ...] = ()


def read_bundle(file: BinaryIO, size: int) -> Contents | None:
    """Describes a bundle, or raises BadInput if it is faulty. Returns None for any other file, even a tar archive."""
    file.seek(_TAR_MAGIC_OFFSET)
    if file.read(len(_TAR_MAGIC)) != _TAR_MAGIC:
        return None
    file.seek(0)
    try:
        archive = tarfile.TarFile(fileobj=file)
    except (tarfile.TarError, ValueError):
        return None
    folders, is_complete = _slot_folders(archive, size)
    if not folders:
        return None
    if not is_complete:
        raise BadInput(f"is a bundle that is cut short, damaged or has over {_MOST_MEMBERS} entries; pack it again")
    accelerators = sorted({(folder.parent, _parse(folder)[0]) for folder in folders})
    if len(accelerators) > 1:
        names = ", ".join(name for _, name in accelerators[:3])
        raise BadInput(f"holds more than one accelerator ({names}); pack each one by itself")
    for folder, files in folders.items():
        _check_slot(archive, folder.name, files)
    [(accelerator_folder, name)] = accelerators
    return Contents(
        format=FORMAT,
        design=name,
        partial=True,
        functions={name: 1},
        type=accelerator_folder.parent.name or None,
        slots=tuple(sorted(_parse(folder)[1] for folder in folders)),
    )


def slot_files(bundle: Path, slot: int) -> dict[str, bytes]:
    """Returns one slot's files by name, from a bundle that `read_bundle` accepted. No path in the archive is used."""
    with tarfile.TarFile(bundle) as archive:
        folders, _ = _slot_folders(archive, bundle.stat().st_size)
        files = next(files for folder, files in folders.items() if _parse(folder)[1] == slot)
        return {name: _read(archive, member) for name, member in files.items()}


def _slot_folders(archive: tarfile.TarFile, size: int) -> tuple[dict[PurePosixPath, _Files], bool]:
    """Returns the entries of each slot folder, and whether the archive was read to its end."""
    folders: dict[PurePosixPath, _Files] = {}
    try:
        for count, member in enumerate(archive):
            if count >= _MOST_MEMBERS:
                return folders, False
            path = PurePosixPath(member.name)
            # The tar of macOS adds a ._NAME for each file.
            if _SLOT_FOLDER.fullmatch(path.parent.name) and not path.name.startswith("._"):
                folders.setdefault(path.parent, {})[path.name] = member
    except (tarfile.TarError, ValueError):
        return folders, False
    # The library takes a damaged header for the end. The real end is a block of zeros.
    archive.fileobj.seek(min(archive.offset, size))
    return folders, archive.fileobj.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)


def _parse(folder: PurePosixPath) -> tuple[str, int]:
    """Splits a folder's name such as `AES128_slot1` into the accelerator's name and the slot's number."""
    name, _, slot = folder.name.rpartition("_slot")
    return name, int(slot)


def _check_slot(archive: tarfile.TarFile, folder: str, files: _Files) -> None:
    for name, member in files.items():
        if not member.isfile() or member.issparse():
            raise BadInput(
                f"has {name!r} in {folder}, which is not a plain file; pack with `tar -h --hard-dereference`"
            )
        if not re.fullmatch(_SAFE_NAME, name):
            raise BadInput(f"has {name!r} in {folder}; use only letters, digits and _ . + - in file names")
    bitstreams = [name for name in files if name.lower().endswith((".bin", ".bit", ".pdi")) and files[name].size]
    # A second overlay, NAME_d.dtbo, may list the devices that need a kernel driver.
    overlays = [name for name in files if name.lower().endswith(".dtbo") and not name.lower().endswith("_d.dtbo")]
    descriptions = [name for name in files if name == ACCEL_JSON]
    for what, found in {"bitstream": bitstreams, "overlay (.dtbo)": overlays, ACCEL_JSON: descriptions}.items():
        if len(found) != 1:
            raise BadInput(f"needs exactly one {what} in {folder}, but has {' and '.join(found) or 'none'}")
    for name in (overlays[0], ACCEL_JSON):
        check_size(f"{folder}/{name}", files[name].size, MIB)
    overlay = _read(archive, files[overlays[0]])
    if not overlay.startswith(_OVERLAY_MAGIC):
        raise BadInput(f"has {folder}/{overlays[0]}, which is not a compiled overlay; compile it with `dtc -@`")
    if b"partial-fpga-config\0" not in overlay:
        raise BadInput(
            f"has {folder}/{overlays[0]} without `partial-fpga-config`, so loading it would wipe the other slots"
        )
    try:
        AccelJson.model_validate_json(_read(archive, files[ACCEL_JSON]))
    except ValidationError as error:
        raise BadInput(f"has a faulty {folder}/{ACCEL_JSON}: {describe_errors(error)}") from None


def _read(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    content = archive.extractfile(member)
    return content.read() if content else b""
