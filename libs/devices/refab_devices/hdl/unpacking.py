"""Turns an image file into a folder that a simulator can run.

An image of the `icarus` or `verilator` recipe is a tar archive, with the simulator in `.refab-simulator/` and the
design's data files beside it. An image of the `ice40` recipe is a plain bitstream.

A `Confinement` is the unprivileged Unix user, and the memory limit, with which a user's design is decoded and run.
"""

import errno
import os
import shutil
import signal
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import BinaryIO

from refab_common.errors import BadInput
from refab_common.units import GIB, format_duration, format_size
from refab_devices.driver import DeviceError
from refab_devices.hdl import confinement
from refab_devices.hdl.confinement import Confinement
from refab_devices.hdl.recipes import SUPPORT_FOLDER
from refab_devices.images import open_unpacked
from refab_devices.tools import MissingTool

ICARUS_PROGRAMS = {"vvp": "iverilog"}
ICE40_PROGRAMS = {"iceunpack": "fpga-icestorm", "icebox_vlog": "fpga-icestorm", "iverilog": "iverilog"}

_ICARUS_FILE = ".refab-simulator/icarus"
_VERILATOR_FILE = ".refab-simulator/verilator"
_ICE40_SYNC_WORD = bytes.fromhex("7eaa997e")
_MAX_UNPACKED_BYTES = GIB
_MAX_FOLDER_DEPTH = 200
_NOT_AN_IMAGE = "it is neither an iCE40 bitstream nor the result of the icarus or verilator recipe"


def unpack_image(file: Path, folder: Path, confined: Confinement, timeout: float) -> list[str]:
    """Fills the empty folder, and returns the command that simulates the design.

    The confined user must be able to enter the folder's parent.
    Raises BadInput if the file is at fault, and DeviceError if this machine is.
    """
    _require(confinement.PROGRAMS)
    with open_unpacked(file) as content:
        start = content.read(512)
        content.seek(0)
        if start[257:262] == b"ustar":
            _extract(content, folder)
        elif _ICE40_SYNC_WORD in start:
            _require(ICE40_PROGRAMS | ICARUS_PROGRAMS)
            _decode(content, folder, confined, timeout)
    _let_group_read(folder, confined.gid)
    if (folder / _VERILATOR_FILE).is_file():
        return [str(folder / _VERILATOR_FILE)]
    if (folder / _ICARUS_FILE).is_file():
        _require(ICARUS_PROGRAMS)
        return ["vvp", "-n", str(folder / _ICARUS_FILE)]  # With -n, $stop ends the run instead of prompting.
    raise BadInput(_NOT_AN_IMAGE)


def _require(programs: Mapping[str, str]) -> None:
    if missing := {program: package for program, package in programs.items() if not shutil.which(program)}:
        packages = " ".join(sorted(set(missing.values())))
        raise MissingTool(
            f"simulating this image needs {', '.join(missing)} on the worker's PATH; on Debian, run "
            f"`apt-get install {packages}` on the node"
        )


def _extract(content: BinaryIO, folder: Path) -> None:
    """Extracts only the content of plain files, since a user may have made the archive and root may be running."""
    total_bytes = 0
    try:
        with tarfile.open(fileobj=content, mode="r:") as archive:
            for member in archive:
                if member.isdir():
                    continue
                path = PurePosixPath(member.name)
                if not member.isfile() or path.is_absolute() or ".." in path.parts:
                    raise BadInput(f"its entry {member.name!r} is not a plain file within the archive")
                if len(path.parts) > _MAX_FOLDER_DEPTH:
                    raise BadInput(f"its folders nest too deeply, past the limit of {_MAX_FOLDER_DEPTH} levels")
                total_bytes += member.size
                if total_bytes > _MAX_UNPACKED_BYTES:
                    raise BadInput(f"it holds more than {format_size(_MAX_UNPACKED_BYTES)}")
                source = archive.extractfile(member)
                assert source
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                with (folder / path).open("wb") as target:
                    shutil.copyfileobj(source, target)
    except (tarfile.TarError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise BadInput(f"it is a damaged archive ({error})") from None
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise BadInput("the path of one of its entries is too long") from None
        raise


def _decode(content: BinaryIO, folder: Path, confined: Confinement, timeout: float) -> None:
    target = folder / _ICARUS_FILE
    target.parent.mkdir()
    # The decoder's user may be unable to read Refab's own files, so it gets a copy of them.
    with TemporaryDirectory(dir=folder.parent) as support, target.open("wb") as simulation:
        for file in SUPPORT_FOLDER.iterdir():
            shutil.copyfile(file, Path(support, file.name))
        _let_group_read(Path(support), confined.gid)
        pipes = {"stdin": subprocess.PIPE, "stdout": simulation, "stderr": subprocess.PIPE}
        with confined.start(["sh", "decode.sh", support], may_fork=True, cwd=support, **pipes) as decoder:
            try:
                _, errors = decoder.communicate(content.read(), timeout)
            except subprocess.TimeoutExpired:
                raise DeviceError(f"the bitstream was not decoded within {format_duration(timeout)}") from None
            finally:
                if decoder.returncode is None:
                    os.killpg(decoder.pid, signal.SIGKILL)
    if decoder.returncode:
        last_lines = " / ".join(errors.decode(errors="replace").strip().splitlines()[-3:])[-400:]
        raise BadInput(f"its bitstream could not be decoded: {last_lines}")


def _let_group_read(folder: Path, gid: int) -> None:
    for path in (*folder.rglob("*"), folder):
        if os.getuid() == 0:
            os.chown(path, -1, gid)
        path.chmod(0o750 if path.is_dir() else 0o550)
