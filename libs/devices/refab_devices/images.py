"""Recognises an image file's format by its content, and describes the image.

A *manifest* is a YAML file beside an image that says what the file itself does not. An image's *type* says which
devices it fits. Its *virtual functions* are the SR-IOV PCI devices through which its instances are reached.
"""

import gzip
import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from pydantic import ValidationError

from refab_common.contracts.base import Digest
from refab_common.contracts.cluster import ImageConfig
from refab_common.contracts.resources import FunctionCounts, Image, VirtualFunctionNames
from refab_common.errors import BadInput
from refab_common.limits import LARGEST_IMAGE, check_size
from refab_common.placement.instances import describe
from refab_common.units import MIB
from refab_common.validation import describe_errors
from refab_devices.driver import DeviceError
from refab_devices.formats.agfi import AGFI
from refab_devices.formats.base import Contents
from refab_devices.formats.bit import BIT
from refab_devices.formats.dfx_bundle import read_bundle
from refab_devices.formats.gbs import GBS, SIGNED_MAGIC
from refab_devices.formats.xclbin import XCLBIN
from refab_devices.manifest import read_manifest

_FORMATS = (XCLBIN, GBS, BIT, AGFI)
_SUFFIXES = [suffix for known in _FORMATS for suffix in known.suffixes]


class ImageInfo(Contents):
    """What `refab images inspect` shows about a file."""

    sha256: Digest
    """This and `size` describe the file as it is stored, so before it is unpacked."""
    size: int
    virtual_functions: VirtualFunctionNames = ()
    virtual_function_driver: str | None = None


def inspect_image(path: Path) -> ImageInfo:
    """Returns what the file says about itself, overridden by its manifest."""
    info = _inspect(path, described=False)
    if not info.virtual_functions:
        return info
    functions = _count_instances(path.name, info.virtual_functions, read_manifest(path).functions)
    return info.model_copy(update={"functions": functions})


def describe_image(config: ImageConfig, need_functions: bool = True) -> Image:
    """Builds an `Image`. The config overrides the manifest, and the manifest overrides the file.

    The file may have any format if the config or the manifest gives its type.
    """
    found = _inspect(config.file, described=bool(config.type)) if config.file else Contents(format="")
    device_type = config.type or found.type
    functions = config.functions or found.functions
    stated = with_manifest(config)
    if stated.virtual_functions:
        functions = _count_instances(config.name, stated.virtual_functions, stated.functions)
    elif stated.virtual_function_driver:
        raise BadInput(f"image {config.name} has a `virtual_function_driver`, but no `virtual_functions`; list them")
    source = f"{config.file} does not say" if config.file else "it has no file"
    if need_functions and not functions:
        where = f" in {config.file.name}.yaml beside it" if config.file else ""
        advice = f"list them, like functions: {{gzip: 2}}{where}"
        raise BadInput(f"image {config.name} has no functions, and {source}; {advice}")
    if not device_type:
        raise BadInput(f"image {config.name} has no type, and {source}; give the type of the devices that it fits")
    return Image(
        name=config.name,
        type=device_type,
        functions=functions,
        file=found.sha256 if isinstance(found, ImageInfo) else None,
        format=found.format or None,
        uuid=found.uuid if found.uuid and found.uuid.strip("0-") else None,  # A blank card reports all zeros too.
        part=found.part,
        interface_uuid=found.interface_uuid if device_type == found.type else None,
        slots=found.slots,
        virtual_functions=stated.virtual_functions or (),
        virtual_function_driver=stated.virtual_function_driver,
    )


def describe_own_image(config: ImageConfig) -> Image:
    """Describes a file that a job brings.

    Such a job gets the whole card, so the image may not list virtual functions.
    """
    image = describe_image(config, need_functions=False)
    if image.virtual_functions:
        raise BadInput(
            f"{config.file} lists `virtual_functions`, which only an image in the catalogue can have; "
            "ask an operator to add it with `refab images add FILE`"
        )
    return image


def _count_instances(
    name: str, virtual_functions: VirtualFunctionNames, stated: FunctionCounts | None
) -> FunctionCounts:
    """Counts the instances of each function from the list of virtual functions.

    Every instance needs a virtual function, since its job would otherwise have to be given the whole card.
    """
    counts = dict(Counter(function for function in virtual_functions if function))
    if not counts:
        raise BadInput(f"`virtual_functions` of image {name} names no function; write it like [gzip, gzip, sha256]")
    if stated and stated != counts:
        raise BadInput(
            f"image {name} has {describe(stated)} in `functions`, but {describe(counts)} in `virtual_functions`; "
            "make them agree, or leave `functions` out"
        )
    return counts


def with_manifest(config: ImageConfig) -> ImageConfig:
    """Returns the config with the manifest's values filled in, so that the file can be copied without its manifest."""
    manifest = dict(read_manifest(config.file)) if config.file else {}
    return config.model_copy(update={key: getattr(config, key) or value for key, value in manifest.items()})


def default_name(file: Path) -> str:
    stem = Path(file.name.removesuffix(".gz")).stem
    return re.sub(r"[^A-Za-z0-9_.+-]", "_", stem).lstrip(".+-")[:128] or "image"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify_checksum(file: Path, image: Image) -> None:
    if checksum(file) != image.file:
        raise DeviceError(f"{file} does not have the checksum of image {image.name}; fetch it again")


@contextmanager
def open_unpacked(path: Path) -> Iterator[BinaryIO]:
    """Opens a file for reading, and unpacks it on the way if it is gzipped."""
    with path.open("rb") as file:
        gzipped = file.read(3) == b"\x1f\x8b\x08"
        file.seek(0)
        try:
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if gzipped else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise BadInput(f"is a damaged gzip file ({error}); copy or pack it again") from None


def read_contents(path: Path) -> Contents:
    """Reads a file in any format, gzipped or not. An unknown format is reported as `raw`."""
    with open_unpacked(path) as file:
        size = _unpacked_size(file) if isinstance(file, gzip.GzipFile) else file.seek(0, 2)
        if not size:
            raise BadInput("is empty; copy or build it again")
        file.seek(0)
        start = file.read(64)
        file.seek(0)
        for known in _FORMATS:
            if known.magic.startswith(start[: len(known.magic)]):
                try:
                    return known.read(file, size)
                except (BadInput, ValidationError) as error:
                    cause = describe_errors(error) if isinstance(error, ValidationError) else error
                    raise BadInput(f"is damaged: {cause}; copy or build it again") from None
        if bundle := read_bundle(file, size):
            return bundle
    if start.startswith(SIGNED_MAGIC):
        raise BadInput("is a signed Intel update, which may rewrite flash, firmware or keys; give the unsigned .gbs")
    if start.startswith(b"version https://git-lfs"):
        raise BadInput("is a Git LFS pointer, not the image; run `git lfs pull`")
    return Contents(format="raw")


def _unpacked_size(file: gzip.GzipFile) -> int:
    while file.read(MIB):
        check_size("unpacked, it", file.tell(), LARGEST_IMAGE)
    return file.tell()


def _inspect(path: Path, described: bool) -> ImageInfo:
    """Reads a file and its manifest.

    `described` says that the caller knows its type, so an unknown format is no error.
    """
    manifest = read_manifest(path)
    try:
        if not path.is_file():  # Opening a pipe would hang.
            raise BadInput(f"{'is not a file' if path.exists() else 'no such file'}; give the path of an image file")
        check_size("it", path.stat().st_size, LARGEST_IMAGE)
        found = read_contents(path)
        if found.format == "raw" and path.name.lower().removesuffix(".gz").endswith(tuple(_SUFFIXES)):
            # Lattice's .bit files share only the name with Xilinx's.
            if not ((described or manifest.type) and _is_lattice(path)):
                raise BadInput("is not an image of the format that its name says, or its start is damaged")
        elif found.format == "raw" and not (described or manifest.type):
            raise BadInput(
                f"is not an image of a known format ({', '.join(_SUFFIXES)}); "
                f"if it is an image, give its `type` and `functions` in {path.name}.yaml beside it"
            )
        facts = dict(found) | {key: value for key, value in manifest if value}
        if facts["type"] != found.type:  # An image with a type of the operator's own goes only to devices of that type.
            facts["interface_uuid"] = None
        return ImageInfo(**facts, sha256=checksum(path), size=path.stat().st_size)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read ({error.strerror}); check the path and its permissions") from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def _is_lattice(path: Path) -> bool:
    with open_unpacked(path) as file:
        return file.read(4).startswith((b"\xff\x00", b"LSCC"))
