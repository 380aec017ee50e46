"""Tell an image file's format by its content, and describe the image."""

import hashlib
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from refab_common.contracts.base import Digest
from refab_common.contracts.cluster import ImageConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput
from refab_common.validation import describe_errors
from refab_devices.formats.base import Contents
from refab_devices.formats.xclbin import XCLBIN

_FORMATS = (XCLBIN,)
_SUFFIXES = [suffix for known in _FORMATS for suffix in known.suffixes]


class ImageInfo(Contents):
    sha256: Digest
    size: int


def inspect_image(path: Path) -> ImageInfo:
    return _inspect(path, any_format=False)


def describe_image(config: ImageConfig) -> Image:
    """What the operator wrote wins over the file, which may be of any format if they gave both type and functions."""
    found = Contents(format="")
    digest = None
    if config.file:
        # A file that is named like a known format, but is not one, is damaged.
        any_format = bool(config.type and config.functions) and config.file.suffix.lower() not in _SUFFIXES
        found = _inspect(config.file, any_format)
        digest = found.sha256
    device_type, functions = config.type or found.type, config.functions or found.functions
    source = f"{config.file} does not say" if config.file else "it has no file"
    if not functions:
        raise BadInput(f"image {config.name} has no functions, and {source}; list them, like functions: {{gzip: 2}}")
    if not device_type:
        raise BadInput(f"image {config.name} has no type, and {source}; give the type of the devices that it fits")
    return Image(
        name=config.name,
        type=device_type,
        functions=functions,
        file=digest,
        format=found.format or None,
        uuid=found.uuid if found.uuid and found.uuid.strip("0-") else None,  # A blank card reports all zeros too.
        part=found.part,
    )


def _inspect(path: Path, any_format: bool) -> ImageInfo:
    try:
        if not path.is_file():  # Opening a pipe would hang.
            raise BadInput(f"{'is not a file' if path.exists() else 'no such file'}; give the path of an image file")
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            size = file.tell()
            return ImageInfo(**dict(_read(file, size, any_format)), sha256=digest, size=size)
    except OSError as error:
        raise BadInput(f"{path}: cannot be read ({error.strerror}); check the path and its permissions") from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def _read(file: BinaryIO, size: int, any_format: bool) -> Contents:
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
    if start.startswith(b"version https://git-lfs"):
        raise BadInput("is a Git LFS pointer, not the image; run `git lfs pull`")
    if not any_format:
        raise BadInput(f"is not an image, or its start is damaged; give a file of type {' or '.join(_SUFFIXES)}")
    return Contents(format="raw")
